//! The sending half of a call.

use super::Matcher;
use super::pair::Purpose;
use crate::buffer::{Regions, Span};
use crate::engine::RequestId;
use crate::p2p::frame::{Envelope, Kind};

impl Matcher {
    /// The destination, the data and the envelope of a pending send.
    fn outgoing(&self, request: RequestId) -> (usize, Span, Envelope) {
        let call = &self.calls[&request].call;
        let (rank, data) = call.send.expect("the call sends");
        let envelope = Envelope::of_message(call.tag, data.len, &call.element);
        let kind = if call.is_on_device {
            Kind::Device
        } else if call.is_unsized && data.len > self.local.config.max_message {
            Kind::TooLarge
        } else if rank == self.scope.rank() {
            Kind::Eager
        } else {
            envelope.kind
        };
        (rank, data, Envelope { kind, ..envelope })
    }

    pub(super) fn start_send(&mut self, request: RequestId) {
        let (rank, _, envelope) = self.outgoing(request);
        let tag = envelope.tag;
        self.pair(rank).totals.sends += 1;
        if self.try_charge(rank, &envelope) {
            self.transmit(request);
        } else if self.pair(rank).send_window.wait(tag, request, envelope.cost()) {
            self.say_blocked(rank, tag);
            self.activate(rank);
        }
    }

    /// Charges a new send if it may go out now.
    #[inline]
    pub(super) fn try_charge(&mut self, rank: usize, envelope: &Envelope) -> bool {
        self.pair(rank).send_window.try_charge(envelope.tag, envelope.cost()) || {
            self.collect_credit(rank);
            self.pair(rank).send_window.try_charge(envelope.tag, envelope.cost())
        }
    }

    /// Reads the frames that have come from `rank`. A rank that only sends has had no other reason to.
    #[cold]
    fn collect_credit(&mut self, rank: usize) {
        self.pair(rank).wants_credit = true;
        self.poll_pair(rank).unwrap_or_else(|fault| self.report(rank, fault, None));
        self.pair(rank).wants_credit = false;
    }

    /// Sends the envelope of a message that has been charged.
    pub(super) fn transmit(&mut self, request: RequestId) {
        let (rank, data, envelope) = self.outgoing(request);
        let memory = self.local.executor.requests.memory(request);
        let eager = if envelope.kind == Kind::Eager { data } else { Span::EMPTY };
        // SAFETY: the span is the call's input, which nothing writes or stages during this call.
        let serial = self.write_frame(rank, envelope, unsafe { memory.bytes(eager) });
        drop(memory);
        if self.stream(rank).is_some_and(|stream| stream.peer.shm_peer().is_none()) {
            self.scope.counters().count_network_bytes(data.len);
        }
        match envelope.kind {
            Kind::Pushed => self.send_data(request, serial),
            Kind::Rendezvous | Kind::Device => {
                self.pair(rank).announced.insert(serial, request);
                self.activate(rank);
            }
            Kind::TooLarge => {
                self.too_large(request, self.scope.rank(), data.len);
                self.end_send(request);
            }
            _ => self.end_send(request),
        }
    }

    fn send_data(&mut self, request: RequestId, serial: u64) {
        let (rank, data, _) = self.outgoing(request);
        if self.scope.is_gone(rank) {
            // The send stays pending, and fails when the watchdog sees that its receiver has gone.
            return;
        }
        let (memory, device) =
            (self.local.executor.requests.memory(request), self.calls[&request].device.clone());
        let stream = self.stream(rank).expect("a message to this rank itself is eager");
        let (key, purpose) = (stream.data_key(serial), Purpose::Send(request));
        match device {
            Some(device) => self.track(rank, purpose, device.send(rank, key, data)),
            None => {
                let transfer = stream.peer.send(key, &memory, data);
                self.track_whole(rank, purpose, transfer, data);
            }
        }
    }

    pub(super) fn end_send(&mut self, request: RequestId) {
        self.pending(request).is_sending = false;
        self.complete_if_done(request);
    }

    /// Handles a `Clear` or a `Decline`.
    pub(super) fn answer_request_to_send(&mut self, rank: usize, answer: &Envelope) {
        match self.pair(rank).announced.remove(&answer.tag) {
            Some(request) if answer.kind == Kind::Clear => self.send_data(request, answer.tag),
            Some(request) => self.end_send(request),
            None => {}
        }
    }

    /// Handles a `Posted`: the receiver has so many receives for a tag whose sends may be waiting.
    pub(super) fn release_posted(&mut self, rank: usize, posted: &Envelope) {
        if self.pair(rank).send_window.accepts_posted(posted.tag, posted.element) {
            for _ in 0..posted.len {
                let Some(request) = self.pair(rank).send_window.release(posted.tag) else { break };
                self.transmit(request);
            }
            self.say_blocked(rank, posted.tag);
        }
    }

    /// Tells `rank` if sends with `tag` are waiting for credit.
    fn say_blocked(&mut self, rank: usize, tag: u64) {
        let pair = self.pair(rank);
        if pair.send_window.note_blocked(tag, (pair.totals.frames + 1) as u32) {
            self.signal(rank, Kind::Blocked, tag);
        }
    }
}
