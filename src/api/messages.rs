//! Tagged messages between two ranks.

use std::panic::Location;
use std::rc::Rc;

use super::arguments::check_rank;
use super::issue::{Buffers, Issued, Issuing};
use super::{Comm, Op};
use crate::buffer::{Buffer, CallerBuffers, SendBuffer, Span};
use crate::call::ElementType;
use crate::element::Element;
use crate::team::{DeviceTransfer, P2pCall, RecvTarget};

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
        self.message::<S::Item, _>(buffer, Some(to), None, tag)
    }

    /// Fills `buffer` with a message from rank `from`.
    #[track_caller]
    pub fn recv<R: Buffer>(&mut self, buffer: R, from: usize, tag: u64) -> Op<R> {
        self.message::<R::Item, _>(buffer, None, Some(from), tag)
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
        self.message::<S::Item, _>((send, recv), Some(to), Some(from), tag)
    }

    #[inline]
    #[track_caller]
    fn message<T: Element, B: Buffers>(
        &mut self,
        mut buffers: B,
        to: Option<usize>,
        from: Option<usize>,
        tag: u64,
    ) -> Op<B> {
        let caller = Location::caller();
        let p2p_call = move |[send, recv]: [Span; 2]| {
            let recv = from.map(|from| (from, RecvTarget::Into(recv)));
            describe::<T>(caller, to.map(|to| (to, send)), recv, tag)
        };
        let mut is_sent = false;
        // SAFETY: the call holds its buffers until this returns.
        if let Some((memory, spans)) = unsafe { CallerBuffers::new(&buffers.views()) }
            && self.may_attempt()
        {
            let (core, mut p2p_call) = (self.engine.lock(), p2p_call(spans));
            let spins = core.executor.pace.get().spins();
            if core.state.team(self.team).attempt_p2p_call(&mut p2p_call, &memory, spins) {
                return Op::done(buffers);
            }
            is_sent = p2p_call.is_sent;
        }
        let describe = move |call: &Issuing| P2pCall { is_sent, ..p2p_call(call.spans) };
        #[cfg(feature = "cuda")]
        if let claims @ ([Some(_), _] | [_, Some(_)]) = buffers.claims() {
            return self.message_on_gpu(buffers, claims, describe);
        }
        self.issue(buffers, |call| start(describe(&call), call, |_| Ok(None)))
    }
}

pub(super) fn p2p_call<T: Element>(
    call: Issuing,
    send: Option<(usize, Span)>,
    recv: Option<(usize, RecvTarget)>,
    tag: u64,
    is_unsized: bool,
) -> Issued {
    start(P2pCall { is_unsized, ..describe::<T>(call.caller, send, recv, tag) }, call, |_| Ok(None))
}

fn describe<T: Element>(
    caller: &'static Location,
    send: Option<(usize, Span)>,
    recv: Option<(usize, RecvTarget)>,
    tag: u64,
) -> P2pCall {
    let element = ElementType::of::<T>();
    P2pCall {
        element,
        tag,
        send,
        recv,
        is_unsized: false,
        is_on_device: false,
        is_sent: false,
        caller,
    }
}

#[inline]
pub(super) fn start(
    p2p_call: P2pCall,
    call: Issuing,
    device_transfer: impl FnOnce(&Issuing) -> Result<Option<Rc<dyn DeviceTransfer>>, String>,
) -> Issued {
    let checked = p2p_call.peers().try_for_each(|peer| check_rank("rank", peer, call.team.size()));
    match checked.and_then(|()| device_transfer(&call)) {
        Ok(device_transfer) => call.dispatch(
            P2pCall { is_on_device: device_transfer.is_some(), ..p2p_call },
            device_transfer,
        ),
        Err(problem) => call.dismiss(p2p_call.name(), problem),
    }
}
