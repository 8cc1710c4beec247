//! Tagged messages between two ranks.

use super::arguments::check_rank;
use super::issue::{Issued, Issuing};
use super::{Comm, Op};
use crate::buffer::{Buffer, SendBuffer, Span};
use crate::element::Element;
use crate::team::{ElementType, Errand, Receipt};

/// # Messages
///
/// A receive pairs up with the oldest send from that rank with that tag. Messages have no place in
/// the order of collectives, and a rank may send to itself.
///
/// Errors are as described [above](Comm#errors): a message of another type or length than its
/// receive expects is a [`Mismatch`](crate::Error::Mismatch). Dropping the [`Op`] detaches it, so a
/// dropped receive still takes its message. A message that its receiver leaves the team without is
/// lost, and its send may or may not fail with [`PeerLost`](crate::Error::PeerLost).
impl Comm {
    /// Sends `buffer` to rank `to`. It may not end until that rank receives.
    #[track_caller]
    pub fn send<S: SendBuffer>(&mut self, buffer: S, to: usize, tag: u64) -> Op<S> {
        self.issue(buffer, |call| {
            let send = Some((to, call.spans[0]));
            errand::<S::Item>(call, send, None, tag, false)
        })
    }

    /// Fills `buffer` with a message from rank `from`.
    #[track_caller]
    pub fn recv<R: Buffer>(&mut self, buffer: R, from: usize, tag: u64) -> Op<R> {
        self.issue(buffer, |call| {
            let recv = Some((from, Receipt::Into(call.spans[0])));
            errand::<R::Item>(call, None, recv, tag, false)
        })
    }

    /// A [`send`](Self::send) and a [`recv`](Self::recv) at once, so that a ring of them cannot
    /// deadlock.
    #[track_caller]
    pub fn sendrecv<S: SendBuffer, R: Buffer<Item = S::Item>>(
        &mut self,
        send: S,
        to: usize,
        recv: R,
        from: usize,
        tag: u64,
    ) -> Op<(S, R)> {
        self.issue((send, recv), |call| {
            let [send, recv] = call.spans;
            errand::<S::Item>(call, Some((to, send)), Some((from, Receipt::Into(recv))), tag, false)
        })
    }
}

pub(super) fn errand<T: Element>(
    call: Issuing,
    send: Option<(usize, Span)>,
    recv: Option<(usize, Receipt)>,
    tag: u64,
    is_unsized: bool,
) -> Issued {
    let errand = Errand {
        element: ElementType::of::<T>(),
        tag,
        send,
        recv,
        is_unsized,
        caller: call.caller,
    };
    let checked = errand.peers().try_for_each(|peer| check_rank("rank", peer, call.team.size()));
    match checked.and_then(|()| call.memory.check_on_host()) {
        Ok(()) => call.dispatch(errand),
        Err(problem) => call.dismiss(errand.name(), problem),
    }
}
