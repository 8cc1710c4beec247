//! Tagged messages between two ranks.

use std::mem::ManuallyDrop;

use super::issue::{Buffers, Issued, Issuing};
use super::{Comm, Op};
use crate::buffer::{Buffer, CallerBuffers, SendBuffer, Span};
use crate::call::{CallKind, Caller, Descriptor, ElementType, Route, check_rank};
use crate::element::Element;
use crate::team::{P2pCall, RecvTarget};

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
        self.message(Descriptor::send(to, tag).element(ElementType::of::<S::Item>()), buffer)
    }

    /// Fills `buffer` with a message from rank `from`.
    #[track_caller]
    pub fn recv<R: Buffer>(&mut self, buffer: R, from: usize, tag: u64) -> Op<R> {
        self.message(Descriptor::recv(from, tag).element(ElementType::of::<R::Item>()), buffer)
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
        let call = Descriptor::sendrecv(to, from, tag).element(ElementType::of::<S::Item>());
        self.message(call, (send, recv))
    }

    #[inline(always)]
    fn message<B: Buffers>(&mut self, call: Descriptor, mut buffers: B) -> Op<B> {
        let (mut call, mut is_sent) = (ManuallyDrop::new(call), false);
        if !B::ON_DEVICE
            && let CallKind::Message(route) = call.kind
        {
            call.buffers = buffers.describe();
            if self.try_message(route, &call, &mut is_sent) {
                return Op::done(buffers);
            }
        }
        self.submit_rest_with(ManuallyDrop::into_inner(call), buffers, is_sent)
    }

    /// The fast path. Returns whether the call has finished. If not, `is_sent` says whether its
    /// sending half has.
    #[inline(always)]
    pub(super) fn try_message(&self, route: Route, call: &Descriptor, is_sent: &mut bool) -> bool {
        // SAFETY: the call holds its buffers until this returns.
        let Some((memory, spans)) = (unsafe { CallerBuffers::new(&call.buffers) }) else {
            return false;
        };
        let (mut p2p_call, team) = (sized(route, call, spans), self.team);
        let is_done = self.may_take_fast_path()
            && self.engine.with(|context| {
                let spins = context.local.executor.pace.get().spins();
                context.team(team).attempt_p2p_call(&mut p2p_call, &memory, spins)
            });
        *is_sent = p2p_call.is_sent;
        is_done
    }
}

/// Starts the send or receive of a descriptor.
pub(super) fn submit(issuing: Issuing, route: Route, call: &Descriptor, is_sent: bool) -> Issued {
    start(P2pCall { is_sent, ..sized(route, call, issuing.spans) }, issuing)
}

#[inline]
fn sized(Route { to, from, tag }: Route, call: &Descriptor, [send, recv]: [Span; 2]) -> P2pCall {
    let element = call.element.expect("a message has an element type");
    let recv = from.map(|from| (from, RecvTarget::Into(recv)));
    describe(element, call.caller, to.map(|to| (to, send)), recv, tag)
}

pub(super) fn p2p_call<T: Element>(
    call: Issuing,
    send: Option<(usize, Span)>,
    recv: Option<(usize, RecvTarget)>,
    tag: u64,
    is_unsized: bool,
) -> Issued {
    let described = describe(ElementType::of::<T>(), call.caller, send, recv, tag);
    start(P2pCall { is_unsized, ..described }, call)
}

#[inline]
fn describe(
    element: ElementType,
    caller: Caller,
    send: Option<(usize, Span)>,
    recv: Option<(usize, RecvTarget)>,
    tag: u64,
) -> P2pCall {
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

fn start(p2p_call: P2pCall, call: Issuing) -> Issued {
    match p2p_call.peers().try_for_each(|peer| check_rank("rank", peer, call.team.size())) {
        Ok(()) => call.dispatch(p2p_call),
        Err(problem) => call.dismiss(p2p_call.name(), problem),
    }
}
