//! Tagged messages between two ranks.

use std::mem::{ManuallyDrop, MaybeUninit};

use super::buffers::Buffers;
use super::issuing::{Issued, Issuing};
use super::op::Output;
use super::request::{Request, UnseenMessage};
use super::{Comm, Op};
use crate::buffer::{Buffer, CallerBuffers, KeepAlive, RawBuffer, Regions, SendBuffer, Span};
use crate::call::{CallKind, Descriptor, ElementType, Route, Source, check_rank};
use crate::p2p::{ANY_SOURCE, P2pCall, Receipt, RecvTarget};

/// The result of a receive whose message may be shorter than its buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received<R> {
    /// The buffer, at its full length. Its first `len` elements are the message.
    pub buffer: R,
    /// The rank that sent the message.
    pub from: usize,
    /// The number of elements in the message.
    pub len: usize,
}

/// # Messages
///
/// A receive pairs up with the oldest send from that rank with that tag. Messages have no place in
/// the order of collectives, and a rank may send to itself.
///
/// **Sends wait for room.** A rank may send another 2 MiB for which that one has posted no receive,
/// and those sends end all the same. A message counts as its length rounded up to 128 bytes, plus 128,
/// so 8,192 short ones fit. Past this allowance a send waits, until the receiver takes earlier
/// messages or posts a receive for this one. So does a message above 2 MiB, or on a GPU. A tag
/// that has used up the allowance leaves each other tag 256 KiB, out of a reserve of 4 MiB.
/// A send whose receive is posted always goes. So a rank holds at most 6.2 MiB of another's messages in
/// each team, and as much for their channels and remote calls together, besides the messages that its
/// dropped receives have returned.
///
/// Errors are as described [above](Comm#errors): a message of another type or length than its
/// receive expects is a [`Mismatch`](crate::Error::Mismatch). A message that its receiver leaves the
/// team without is lost, and its send may or may not fail with [`PeerLost`](crate::Error::PeerLost).
impl Comm {
    /// Sends `buffer` to rank `to`.
    ///
    /// # Cancel safety
    /// Dropping the [`Op`] detaches the send: the message still goes.
    #[track_caller]
    pub fn send<S: SendBuffer>(&mut self, buffer: S, to: usize, tag: u64) -> Op<S> {
        self.message(Descriptor::send(to, tag).element(ElementType::of::<S::Item>()), buffer)
    }

    /// Fills `buffer` with a message from rank `from`.
    ///
    /// # Cancel safety
    /// It is safe in `select!` and under `timeout`. A receive whose [`Op`] is dropped takes no message,
    /// even if one has arrived in part or in full: the next receive gets it. The buffer's values are
    /// then unspecified.
    #[track_caller]
    pub fn recv<R: Buffer>(&mut self, buffer: R, from: usize, tag: u64) -> Op<R> {
        self.message(Descriptor::recv(from, tag).element(ElementType::of::<R::Item>()), buffer)
    }

    /// As [`recv`](Self::recv), for a message that may be shorter than `buffer`.
    ///
    /// # Cancel safety
    /// As for `recv`: a dropped receive takes no message.
    #[track_caller]
    pub fn recv_up_to<R: Buffer>(&mut self, buffer: R, from: usize, tag: u64) -> Op<Received<R>> {
        let call = Descriptor::receiving(Source::UpTo(from), tag);
        self.message(call.element(ElementType::of::<R::Item>()), Received { buffer, from, len: 0 })
    }

    /// As [`recv_up_to`](Self::recv_up_to), from any rank, this one included. Ranks that have
    /// messages waiting take turns.
    ///
    /// ```
    /// # let mut comms = unisono::Comm::local(2)?;
    /// comms[1].send(vec![7, 8], 0, 5).wait()?;
    /// let message = comms[0].recv_any(vec![0; 100], 5).wait()?;
    /// assert_eq!((message.from, &message.buffer[..message.len]), (1, &[7, 8][..]));
    /// # unisono::Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    /// [`PeerLost`](crate::Error::PeerLost) once all other ranks have left without sending.
    ///
    /// # Cancel safety
    /// As for `recv`: a dropped receive takes no message.
    #[track_caller]
    pub fn recv_any<R: Buffer>(&mut self, buffer: R, tag: u64) -> Op<Received<R>> {
        let call = Descriptor::receiving(Source::Any, tag).element(ElementType::of::<R::Item>());
        self.message(call, Received { buffer, from: self.rank, len: 0 })
    }

    /// A [`send`](Self::send) and a [`recv`](Self::recv) at once, so that a ring of them cannot
    /// deadlock.
    ///
    /// # Cancel safety
    /// If the [`Op`] is dropped, the send still goes, and the receive takes no message.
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

    #[inline]
    fn message<B: Buffers>(&mut self, call: Descriptor, buffers: B) -> Op<B> {
        let CallKind::Message(route) = call.kind else { unreachable!("it is a collective") };
        // A finished receive keeps the address of its buffer, which a move of the `Op` must not spoil.
        // A descriptor that the fast path finishes owns nothing, so it need not be dropped.
        let (mut call, mut buffers) = (ManuallyDrop::new(call), MaybeUninit::new(buffers));
        // SAFETY: the value was written just now.
        let described = unsafe { buffers.assume_init_mut() }.describe();
        std::mem::forget(std::mem::replace(&mut call.buffers, described));
        let mut is_sent = false;
        let request = match self.try_message(route, &call, &mut is_sent) {
            // SAFETY: as above.
            Some(Request::Finished) => return Op::done(unsafe { buffers.assume_init() }),
            Some(request) => request,
            None => self.submit_message(route, &mut ManuallyDrop::into_inner(call), is_sent),
        };
        Op::new(request, Output::holding(buffers))
    }

    /// Issues a call that the fast path has not finished, and takes its buffers.
    pub(super) fn submit_message(
        &self,
        route: Route,
        call: &mut Descriptor,
        is_sent: bool,
    ) -> Request {
        self.start(std::mem::take(&mut call.buffers), call.caller, move |issuing| {
            let call = P2pCall { is_sent, ..p2p_call(route, call, issuing.spans) };
            start(issuing, route, call)
        })
    }

    /// The fast path. If it does not finish the call, `is_sent` says whether it has done the sending
    /// half. The request of a receive must be dropped or finished while the call's buffer is alive.
    #[inline]
    pub(super) fn try_message(
        &self,
        route: Route,
        call: &Descriptor,
        is_sent: &mut bool,
    ) -> Option<Request> {
        // SAFETY: the call holds its buffers until this returns.
        let (memory, spans) = unsafe { CallerBuffers::new(&call.buffers) }?;
        if !self.may_take_fast_path() || check_route(route, self.size).is_err() {
            return None;
        }
        let (mut p2p_call, key) = (p2p_call(route, call, spans), self.team);
        // The handle is cloned before the wait for the message, where that costs no latency.
        let engine = route.from.map(|_| self.engine.clone());
        let received = self.engine.with(|context| {
            let team = context.teams.get(key);
            let is_plain = !team.group.has_fault() && !team.group.timeline.is_recorded();
            let receipt = is_plain.then(|| team.messages.try_call(&mut p2p_call, &memory))??;
            Some(receipt.map(|receipt| (team.group.id, receipt)))
        });
        *is_sent = p2p_call.is_sent;
        Some(match received?.zip(engine) {
            Some(((team, receipt), engine)) => {
                let data = memory.address(spans[1]).expose_provenance();
                Request::Received(engine, UnseenMessage { team, receipt, data })
            }
            None => Request::Finished,
        })
    }
}

impl<R: Buffer> Buffers for Received<R> {
    const ON_DEVICE: bool = <R as Buffers>::ON_DEVICE;

    fn describe(&mut self) -> [Option<RawBuffer>; 2] {
        self.buffer.describe()
    }

    fn into_guards(self) -> Vec<KeepAlive> {
        self.buffer.into_guards()
    }

    fn note_receipt(&mut self, receipt: Receipt) {
        (self.from, self.len) = (receipt.source, receipt.len / size_of::<R::Item>().max(1));
    }
}

/// Starts a send of `data`, or a receive that allocates room for its message.
pub(super) fn submit_bytes(issuing: Issuing, route: Route, data: Span) -> Issued {
    let mut call = Descriptor::send(0, route.tag).element(ElementType::of::<u8>());
    call.caller = issuing.caller;
    let call = p2p_call(route, &call, [data; 2]);
    let recv = call.recv.map(|(source, _)| (source, RecvTarget::Allocate));
    start(issuing, route, P2pCall { recv, is_unsized: true, ..call })
}

#[inline]
fn p2p_call(Route { to, from, tag }: Route, call: &Descriptor, [send, recv]: [Span; 2]) -> P2pCall {
    P2pCall {
        send: to.map(|to| (to, send)),
        recv: from.map(|from| match from {
            Source::Exactly(rank) => (rank, RecvTarget::Exactly(recv)),
            Source::UpTo(rank) => (rank, RecvTarget::UpTo(recv)),
            Source::Any => (ANY_SOURCE, RecvTarget::UpTo(recv)),
        }),
        ..P2pCall::new(call.element.expect("a message has an element type"), tag, call.caller)
    }
}

#[inline]
fn check_route(route: Route, size: usize) -> Result<(), String> {
    let mut ranks = route.to.into_iter().chain(route.from.and_then(Source::rank));
    ranks.try_for_each(|rank| check_rank("rank", rank, size))
}

fn start(issuing: Issuing, route: Route, call: P2pCall) -> Issued {
    match check_route(route, issuing.team.group.size()) {
        Ok(()) => issuing.dispatch(call),
        Err(problem) => issuing.dismiss(call.name(), problem),
    }
}
