//! The matcher: the pending calls of one scope, its posted and unexpected queues, and the protocol
//! that moves their messages.
//!
//! The cost of a pass follows the number of ranks with which something is under way, and not the
//! number of pending calls. Those are only ever found through ordered maps.

pub(super) mod closing;
mod disconnecting;
mod fast_path;
mod pair;
mod receiving;
mod sending;
mod unexpected;
mod watch;

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use rustc_hash::FxHashMap;

pub(super) use self::closing::Phase;
pub(crate) use self::pair::Receipt;
use self::pair::{Pair, Purpose};
use super::frame::{Envelope, Kind};
use super::stream::Stream;
use super::{ANY_SOURCE, DeviceTransfer, Incident, P2pCall, Scope};
use crate::buffer::{Regions, Span};
use crate::call::OperationKind;
use crate::engine::RequestId;
use crate::error::{Error, Fallible, Fault};
use crate::group::LocalRank;
use crate::observe::Track;
use crate::transport::{Transfer, expect_length};

/// The most packets that one pass reads from one rank, so that a flood cannot keep the engine.
const PACKETS_IN_A_PASS: usize = 32;

/// While frames wait for the transport, it gets a turn after so many more.
const FRAMES_BETWEEN_PASSES: u64 = 32;

/// The output of a receive.
pub(crate) struct Delivery {
    pub receipt: Receipt,
    /// The data, if the receive had no buffer.
    pub allocated: Vec<u8>,
    /// Otherwise, where the data is in the request's memory.
    filled: Option<Span>,
    /// The data's address, if it is on a GPU.
    on_device: Option<u64>,
}

struct Pending {
    call: P2pCall,
    device: Option<Rc<dyn DeviceTransfer>>,
    /// The call's place in the order of this matcher's calls.
    order: u64,
    issued_at: Duration,
    deadline: Option<Duration>,
    is_sending: bool,
    receiving: Receiving,
    /// An error that ends this call alone.
    refusal: Option<Box<Error>>,
}

enum Receiving {
    /// The call receives nothing, or no longer does.
    Nothing,
    Posted,
    /// The source, and the key of the transfer in its [`Pair::inbound`].
    Inbound(usize, usize),
    Done(Box<Delivery>),
}

pub(super) struct Matcher {
    scope: Rc<dyn Scope>,
    local: Rc<LocalRank>,
    /// By rank. A pair is made when the two ranks first have to do with each other.
    pairs: Vec<Option<Box<Pair>>>,
    /// The ranks with which something is under way.
    active: Vec<usize>,
    calls: FxHashMap<RequestId, Pending>,
    /// The receives that have no message yet, by tag, source and order.
    posted: BTreeMap<(u64, usize, u64), RequestId>,
    posted_for_any: usize,
    /// The messages that have no receive yet, by tag, source and order.
    unexpected: unexpected::Unexpected,
    /// A receive from any rank looks at this rank first, so that no sender starves.
    next_source: usize,
    /// Numbers the calls and the messages that arrive.
    next_order: u64,
    /// The frames that this rank has sent to itself.
    loopback: VecDeque<(Envelope, Vec<u8>)>,
    index: watch::Index,
    phase: Phase,
    pub incidents: VecDeque<Incident>,
}

impl Matcher {
    pub fn new(scope: Rc<dyn Scope>) -> Matcher {
        Matcher {
            local: scope.local().clone(),
            scope,
            pairs: Vec::new(),
            active: Vec::new(),
            calls: FxHashMap::default(),
            posted: BTreeMap::new(),
            posted_for_any: 0,
            unexpected: Default::default(),
            next_source: 0,
            next_order: 0,
            loopback: VecDeque::new(),
            index: watch::Index::default(),
            phase: Phase::Open,
            incidents: VecDeque::new(),
        }
    }

    /// Starts a call, which fixes its place in the order of messages.
    pub fn start(
        &mut self,
        request: RequestId,
        call: P2pCall,
        device: Option<Rc<dyn DeviceTransfer>>,
    ) {
        let (order, is_sending) = (self.take_order(), call.send.is_some() && !call.is_sent);
        let pending = Pending {
            call,
            device,
            order,
            issued_at: self.local.now(),
            deadline: None,
            is_sending,
            receiving: if call.recv.is_some() { Receiving::Posted } else { Receiving::Nothing },
            refusal: None,
        };
        self.scope.timeline().start(Track::Message(order as usize), call.name(), call);
        self.index.insert(request, &pending);
        self.calls.insert(request, pending);
        if self.scope.has_failed() {
            return;
        }
        if is_sending {
            self.start_send(request);
        }
        if call.recv.is_some() {
            self.post(request);
        }
    }

    /// Whether nothing needs polling.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.calls.is_empty()
            && self.active.is_empty()
            && self.loopback.is_empty()
            && self.incidents.is_empty()
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    /// Takes in what has happened since the last pass.
    pub fn progress(&mut self) {
        let (mut index, first_order) = (0, self.next_order);
        while let Some(&rank) = self.active.get(index) {
            if let Err(fault) = self.poll_pair(rank) {
                self.report(rank, fault, None);
            }
            let wants_frames = self.wants_frames(rank);
            let pair = self.pair(rank);
            pair.is_active = wants_frames || !pair.is_flushed() || !pair.transfers.is_empty();
            match pair.is_active {
                true => index += 1,
                false => _ = self.active.swap_remove(index),
            }
        }
        if self.next_order != first_order && self.active.len() > 1 {
            // The rank that is polled first gets the receives from any rank, so ranks take turns.
            self.active.rotate_left(1);
        }
        while let Some((envelope, data)) = self.loopback.pop_front() {
            self.handle_frame(self.scope.rank(), envelope, Cow::Owned(data));
            self.local.executor.note_progress();
        }
    }

    fn poll_pair(&mut self, rank: usize) -> Fallible {
        let (local, mut cx) = (self.local.clone(), Context::from_waker(Waker::noop()));
        let requests = &local.executor.requests;
        let mut has_moved = self.stream(rank).map_or(Ok(false), |it| it.flush(requests))?;
        for _ in 0..PACKETS_IN_A_PASS {
            let stream = if self.wants_frames(rank) { self.stream(rank) } else { None };
            let Some((memory, packet)) = stream.map_or(Ok(None), |it| it.read(requests))? else {
                break;
            };
            // SAFETY: the packet has arrived, and nothing writes its buffer before the next `read`.
            self.handle_packet(rank, unsafe { memory.bytes(packet) })?;
            has_moved = true;
        }
        while !self.pair(rank).transfers.is_empty()
            && let Poll::Ready(Some(ended)) = self.pair(rank).transfers.poll_next_unpin(&mut cx)
        {
            self.end_transfer(rank, ended);
            has_moved = true;
        }
        if has_moved {
            self.pair(rank).has_moved = true;
            local.executor.note_progress();
        }
        Ok(())
    }

    /// A rank reads another's frames only while it has a use for them. That keeps the engine idle
    /// otherwise, and leaves the next message in the ring, where the fast path finds it.
    fn wants_frames(&mut self, rank: usize) -> bool {
        let wants_all = self.posted_for_any > 0 || self.phase == Phase::Discarding;
        let (is_closed, now) = (self.phase == Phase::Closed, self.local.now());
        let pair = self.pair(rank);
        let is_usable = pair.stream.is_some() && !pair.is_broken && !is_closed;
        // Listening to a rank connects with it, which a receive from any rank must leave to the sender.
        let is_open = (wants_all || pair.drains_until > now) && !pair.is_unlinked();
        let has_more = pair.final_totals.is_none() || !pair.has_sent_all();
        is_usable && (pair.awaits_frames() || pair.wants_credit || is_open && has_more)
    }

    fn handle_packet(&mut self, rank: usize, mut packet: &[u8]) -> Fallible {
        while !packet.is_empty() {
            let from = |problem: String| {
                let rank = self.scope.named(rank).in_job;
                Fault::system(format_args!("read the messages of rank {rank}"), problem)
            };
            let (envelope, data, rest) =
                Envelope::parse(packet).ok_or_else(|| from("a packet is damaged".into()))?;
            let pair = self.pairs[rank].as_ref().expect("the pair is being polled");
            if !pair.is_next(&envelope) {
                let (serial, next) = (envelope.serial, (pair.frames_arrived + 1) as u32);
                let gap = format!("the transport has lost some: {serial} came in place of {next}");
                return Err(from(gap));
            }
            self.handle_frame(rank, envelope, Cow::Borrowed(data));
            packet = rest;
        }
        Ok(())
    }

    fn handle_frame(&mut self, rank: usize, envelope: Envelope, data: Cow<[u8]>) {
        let serial = self.pair(rank).count_arrival(&envelope);
        match envelope.kind {
            Kind::Credit => {}
            Kind::Blocked => self.say_posted(rank, envelope.tag),
            Kind::Posted => self.release_posted(rank, &envelope),
            Kind::Clear | Kind::Decline => self.answer_request_to_send(rank, &envelope),
            _ => self.accept(rank, serial, &envelope, data),
        }
        while let Some(request) = self.pair(rank).send_window.release_by_credit() {
            self.transmit(request);
        }
    }

    /// Appends a frame to the stream to `rank`, and returns its serial number.
    fn write_frame(&mut self, rank: usize, envelope: Envelope, data: &[u8]) -> u64 {
        let (local, is_gone) = (self.local.clone(), self.scope.is_gone(rank));
        let pair = self.pair(rank);
        let (envelope, serial) = (pair.stamp(envelope), pair.count_frame());
        match &mut pair.stream {
            _ if is_gone || pair.is_broken => {}
            None => self.loopback.push_back((envelope, data.to_vec())),
            Some(stream) => match stream.write(&local.executor.requests, &envelope, data) {
                Ok(()) if stream.is_flushed() => {}
                Ok(()) => {
                    self.activate(rank);
                    // A loop of sends that end at once would never make a pass of the engine.
                    if serial.is_multiple_of(FRAMES_BETWEEN_PASSES) {
                        local.executor.progress_sources();
                    }
                }
                Err(fault) => self.report(rank, fault, None),
            },
        }
        serial
    }

    /// Sends a frame that is no message.
    fn signal(&mut self, rank: usize, kind: Kind, tag: u64) {
        self.write_frame(rank, Envelope::new(kind, tag, 0, 0), &[]);
    }

    /// Lets a transfer of data run. The next pass finds it if it has ended at once.
    fn track(
        &mut self,
        rank: usize,
        purpose: Purpose,
        transfer: impl Future<Output = Fallible> + 'static,
    ) {
        self.pair(rank)
            .transfers
            .push(transfer.map(move |outcome| (purpose, outcome)).boxed_local());
        self.activate(rank);
        self.local.executor.note_progress();
    }

    /// Lets a transport's transfer run, which fails unless it moves all of `span`.
    fn track_whole(&mut self, rank: usize, purpose: Purpose, transfer: Transfer, span: Span) {
        self.track(rank, purpose, transfer.map(move |it| expect_length(it, span.len, rank)));
    }

    fn end_transfer(&mut self, rank: usize, (purpose, outcome): (Purpose, Fallible)) {
        match (purpose, outcome) {
            (Purpose::Send(request), Ok(())) => self.end_send(request),
            (Purpose::Inbound(key), Ok(())) => self.end_inbound(rank, key),
            (Purpose::Send(request), Err(fault)) => self.report(rank, fault, Some(request)),
            (Purpose::Inbound(key), Err(fault)) => {
                let receiver = self.pair(rank).inbound[key].receiver;
                self.report(rank, fault, receiver);
            }
        }
    }

    /// Completes a call if both of its halves are done.
    fn complete_if_done(&mut self, request: RequestId) {
        let pending = &self.calls[&request];
        if !pending.is_sending
            && matches!(pending.receiving, Receiving::Nothing | Receiving::Done(_))
        {
            self.complete(request);
        }
    }

    fn complete(&mut self, request: RequestId) {
        let pending = self.calls.remove(&request).expect("a call is completed once");
        self.index.remove(&pending);
        let Pending { call, order, receiving, refusal, device, is_sending, .. } = pending;
        // A device transfer holds the request's memory, which must be free when the request ends.
        drop(device);
        self.scope.timeline().end(Track::Message(order as usize), call.name(), refusal.as_deref());
        if let Some((_, data)) =
            call.send.filter(|_| !call.is_sent && !is_sending && refusal.is_none())
        {
            self.scope.counters().count_sent(data.len);
        }
        let output = match receiving {
            Receiving::Done(delivery) => {
                let kind = OperationKind::Named(call.name());
                self.scope.counters().count_bytes(kind, delivery.allocated.len());
                self.scope.counters().count_received(delivery.receipt.len);
                Some(delivery as _)
            }
            _ => None,
        };
        self.local.executor.requests.complete(request, refusal.map_or(Ok(output), Err));
        self.local.executor.note_progress();
    }

    /// Stops all traffic with `rank` after a fault, and leaves the fault for the owner.
    fn report(&mut self, rank: usize, fault: Box<Fault>, request: Option<RequestId>) {
        let pair = self.pair(rank);
        pair.is_broken = true;
        pair.stream.iter_mut().for_each(Stream::abandon);
        let request = request.or_else(|| self.index.oldest_with(rank));
        let call = request.map(|request| self.calls[&request].call);
        self.incidents.push_back(Incident { rank, fault, call });
    }

    /// Ends every call with the error of the scope, which has failed.
    pub fn fail_all(&mut self) {
        for pair in self.pairs.iter_mut().flatten() {
            pair.stream.iter_mut().for_each(Stream::abandon);
            pair.transfers.clear();
            pair.inbound.clear();
            (pair.is_active, pair.is_broken) = (false, true);
        }
        self.active.clear();
        self.posted.clear();
        self.loopback.clear();
        self.incidents.clear();
        for request in self.calls_in_order() {
            let error = self.scope.abort(&self.calls[&request].call);
            self.refuse(request, error);
            self.complete(request);
        }
    }

    fn calls_in_order(&self) -> Vec<RequestId> {
        let mut requests = Vec::from_iter(self.calls.keys().copied());
        requests.sort_by_cached_key(|request| self.calls[request].order);
        requests
    }

    fn refuse(&mut self, request: RequestId, error: Error) {
        self.pending(request).refusal = Some(error.into());
    }

    fn too_large(&mut self, request: RequestId, sender: usize, bytes: usize) {
        let operation = self.calls[&request].call.to_string();
        let limit = self.local.config.max_message;
        self.refuse(request, Error::TooLarge { rank: sender, operation, bytes, limit });
    }

    /// Lets the receives from any rank listen to a rank that has just connected.
    pub fn notice_new_link(&mut self) {
        if self.posted_for_any > 0 {
            self.activate(ANY_SOURCE);
        }
    }

    fn activate(&mut self, rank: usize) {
        if rank == ANY_SOURCE {
            let (first, size) = (self.next_source, self.scope.size());
            (0..size).for_each(|offset| self.activate((first + offset) % size));
        } else if !std::mem::replace(&mut self.pair(rank).is_active, true) {
            self.active.push(rank);
        }
    }

    #[inline]
    fn pair(&mut self, rank: usize) -> &mut Pair {
        if !matches!(self.pairs.get(rank), Some(Some(_))) {
            self.add_pair(rank);
        }
        self.pairs[rank].as_mut().expect("the pair exists or has just been added")
    }

    #[cold]
    fn add_pair(&mut self, rank: usize) {
        let stream = self.scope.peer(rank).map(|peer| Stream::new(peer, rank, self.scope.id()));
        self.pairs.resize_with(self.pairs.len().max(rank + 1), || None);
        self.pairs[rank] = Some(Box::new(Pair { stream, ..Pair::default() }));
    }

    fn all_pairs(&self) -> impl Iterator<Item = (usize, &Pair)> {
        self.pairs.iter().enumerate().filter_map(|(rank, pair)| Some((rank, &**pair.as_ref()?)))
    }

    fn stream(&mut self, rank: usize) -> Option<&mut Stream> {
        self.pair(rank).stream.as_mut()
    }

    fn pending(&mut self, request: RequestId) -> &mut Pending {
        self.calls.get_mut(&request).expect("the call is pending")
    }

    #[inline]
    fn take_order(&mut self) -> u64 {
        self.next_order += 1;
        self.next_order
    }
}
