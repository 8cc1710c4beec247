//! The receiving half of a call, and what happens to its message if the call is dropped.
//!
//! A dropped receive takes no message. If it has not matched one, it only leaves the posted queue. If
//! it has its data, the data is copied to the unexpected queue, where the message gets its old place.
//! If the data is still arriving, the transfer goes on into the dropped buffer, and the message returns
//! to the unexpected queue at once. The next receive that matches it then copies from that buffer.
//! Data on a GPU is never copied to the host: it stays in the dropped buffer until the next receive.

use std::borrow::Cow;
use std::ops::RangeInclusive;
use std::rc::Rc;

use super::closing::Phase;
use super::pair::{Data, Inbound, Message, Purpose};
use super::{Delivery, Matcher, Receipt, Receiving};
use crate::buffer::{Memory, Span};
use crate::call::ElementType;
use crate::engine::RequestId;
use crate::error::{Error, Fallible};
use crate::p2p::credit::cost_of;
use crate::p2p::frame::{Envelope, Kind};
use crate::p2p::{ANY_SOURCE, P2pCall, RecvTarget};

/// The most receives that one `Posted` frame counts. The sender asks again if it has more to send.
const MOST_POSTED: usize = 64;

/// The keys of one tag and source, in the posted or the unexpected queue.
pub(super) fn keys(tag: u64, source: usize) -> RangeInclusive<(u64, usize, u64)> {
    (tag, source, 0)..=(tag, source, u64::MAX)
}

/// The kind of a message whose data this rank holds, on a GPU or on the host.
fn kind_held(on_device: Option<u64>) -> Kind {
    if on_device.is_some() { Kind::Device } else { Kind::Eager }
}

impl Matcher {
    /// Gives a receive the oldest message that matches it, or else puts it in the posted queue.
    pub(super) fn post(&mut self, request: RequestId) {
        let pending = self.pending(request);
        pending.receiving = Receiving::Posted;
        let (tag, order) = (pending.call.tag, pending.order);
        let (source, _) = pending.call.recv.expect("the call receives");
        if let Some(key) = self.find_unexpected(tag, source) {
            let message = self.unexpected.remove(&key).expect("the key has just been found");
            return self.deliver(request, message);
        }
        self.posted.insert((tag, source, order), request);
        *self.posted_count(source) += 1;
        self.activate(source);
        let sources = if source == ANY_SOURCE { 0..self.pairs.len() } else { source..source + 1 };
        for rank in sources {
            // Draining ends, as the sender can ask for it again, unless the sender has gone.
            if !self.pair(rank).drains_until.is_zero() && !self.scope.is_gone(rank) {
                self.pair(rank).drains_until = Default::default();
            }
            if self.pair(rank).receive_window.is_sender_blocked {
                self.say_posted(rank, tag);
            }
        }
    }

    pub(super) fn find_unexpected(&self, tag: u64, source: usize) -> Option<(u64, usize, u64)> {
        let first_from = |sources: RangeInclusive<usize>| {
            let keys = (tag, *sources.start(), 0)..=(tag, *sources.end(), u64::MAX);
            self.unexpected.range(keys).next().map(|(key, _)| *key)
        };
        match source {
            ANY_SOURCE => first_from(self.next_source..=source).or_else(|| first_from(0..=source)),
            _ => first_from(source..=source),
        }
    }

    fn posted_count(&mut self, source: usize) -> &mut usize {
        if source == ANY_SOURCE { &mut self.posted_for_any } else { &mut self.pair(source).posted }
    }

    pub(super) fn unpost(&mut self, key: (u64, usize, u64)) -> RequestId {
        *self.posted_count(key.1) -= 1;
        self.posted.remove(&key).expect("the receive is posted")
    }

    /// Tells a sender that waits for credit how many receives would take its messages with `tag`.
    pub(super) fn say_posted(&mut self, rank: usize, tag: u64) {
        let [named, any] = [rank, ANY_SOURCE].map(|source| self.posted.range(keys(tag, source)));
        let posted = named.chain(any).take(MOST_POSTED).count();
        let count = if self.discards(tag) { MOST_POSTED } else { posted };
        if count > 0 {
            let seen = self.pair(rank).frames_arrived as u32;
            self.write_frame(rank, Envelope::new(Kind::Posted, tag, count, seen), &[]);
        }
    }

    /// Whether a message with `tag` is thrown away if no receive is posted for it.
    fn discards(&self, tag: u64) -> bool {
        self.phase == Phase::Discarding || !self.scope.keeps_unexpected(tag)
    }

    /// Takes in a message whose envelope has just arrived.
    pub(super) fn accept(
        &mut self,
        rank: usize,
        serial: u64,
        envelope: &Envelope,
        eager: Cow<[u8]>,
    ) {
        let (receipt, pair) = (self.receipt(rank, envelope), self.pair(rank));
        pair.messages_arrived += 1;
        let data = match envelope.kind {
            Kind::Eager | Kind::TooLarge => {
                pair.totals.received += 1;
                Data::Here(eager)
            }
            _ => Data::AtSender(serial),
        };
        self.offer(Message { receipt, kind: envelope.kind, cost: envelope.cost(), data });
    }

    #[inline]
    pub(super) fn receipt(&mut self, source: usize, envelope: &Envelope) -> Receipt {
        let Envelope { tag, element, .. } = *envelope;
        Receipt { source, len: envelope.len(), tag, element, order: self.take_order() }
    }

    /// Gives a message to the oldest receive that matches it, or else puts it in the unexpected queue.
    pub(super) fn offer(&mut self, mut message: Message) {
        let Receipt { tag, source, .. } = message.receipt;
        let oldest = |source| self.posted.range(keys(tag, source)).next().map(|(key, _)| *key);
        let candidates = [oldest(source), oldest(ANY_SOURCE)];
        if let Some(key) = candidates.into_iter().flatten().min_by_key(|key| key.2) {
            let request = self.unpost(key);
            return self.deliver(request, message);
        }
        if self.discards(tag) {
            return self.discard(message);
        }
        if self.local.now() < self.pair(source).drains_until {
            self.keep_draining(source);
            self.take_in_pushed(&mut message);
        }
        let Message { receipt, kind, cost, data } = message;
        let data = match data {
            Data::Here(bytes) => Data::Here(bytes.into_owned().into()),
            Data::AtSender(serial) => Data::AtSender(serial),
            Data::Arriving(key) => Data::Arriving(key),
            Data::OnDevice(memory, address) => Data::OnDevice(memory, address),
        };
        self.unexpected.insert(receipt.key(), Message { receipt, kind, cost, data });
    }

    /// Starts to receive a pushed message into a vector, which lets its send end without a receive.
    pub(super) fn take_in_pushed(&mut self, message: &mut Message) {
        if let (Kind::Pushed, &Data::AtSender(serial)) = (message.kind, &message.data) {
            let (memory, receipt) = (self.local.executor.requests.new_memory(), message.receipt);
            match memory.adopt(receipt.len) {
                Ok(span) => {
                    let inbound = Inbound::new(receipt, (memory, span), true, None);
                    message.data = Data::Arriving(self.start_inbound(serial, inbound));
                }
                Err(fault) => self.report(receipt.source, fault, None),
            }
        }
    }

    /// Throws away a message that no receive will ever take, and lets its send end.
    pub(super) fn discard(&mut self, mut message: Message) {
        let source = message.receipt.source;
        self.take_in_pushed(&mut message);
        if let Data::AtSender(serial) = message.data {
            self.signal(source, Kind::Decline, serial);
            self.pair(source).totals.received += 1;
        }
        self.give_credit(source, message.cost);
    }

    #[inline]
    pub(super) fn give_credit(&mut self, rank: usize, cost: u32) {
        let window = &mut self.pair(rank).receive_window;
        window.consume(cost);
        if window.owes_report() {
            self.signal(rank, Kind::Credit, 0);
        }
    }

    /// Hands a receive the message that it has matched.
    fn deliver(&mut self, request: RequestId, message: Message) {
        let source = message.receipt.source;
        self.next_source = source + 1;
        self.give_credit(source, message.cost);
        // After a fault the call is neither posted nor done, and so stays pending until it is failed.
        self.pending(request).receiving = Receiving::Inbound(source, usize::MAX);
        match self.fill(request, message) {
            Ok(()) => self.complete_if_done(request),
            Err(fault) => self.report(source, fault, Some(request)),
        }
    }

    fn fill(&mut self, request: RequestId, message: Message) -> Fallible {
        let (Message { receipt, kind, data, .. }, call) = (message, self.calls[&request].call);
        let (source, (_, target)) = (receipt.source, call.recv.expect("the call receives"));
        let (buffer, is_allocated) = (target.room_for(receipt.len), call.is_unsized);
        if kind == Kind::TooLarge && is_allocated {
            self.too_large(request, source, receipt.len);
            self.pending(request).receiving = Receiving::Nothing;
            return Ok(());
        }
        let fits = match target {
            RecvTarget::Allocate | RecvTarget::Anything => {
                receipt.len <= self.local.config.max_message
            }
            _ => buffer.is_some() && kind != Kind::TooLarge,
        };
        let envelope = Envelope::new(kind, receipt.tag, receipt.len, receipt.element);
        let has_type = envelope.has_type(&call.element, call.is_on_device);
        if !fits || !has_type && !matches!(target, RecvTarget::Anything) {
            return Err(self.mismatch(&call, source, &envelope).into());
        }
        let memory = self.local.executor.requests.memory(request);
        self.pending(request).receiving = match data {
            Data::Here(bytes) => {
                buffer.inspect(|&buffer| memory.write(buffer, &bytes));
                let allocated = if is_allocated { bytes.into_owned() } else { Vec::new() };
                Receiving::Done(Box::new(Delivery {
                    receipt,
                    allocated,
                    filled: buffer,
                    on_device: None,
                }))
            }
            Data::AtSender(serial) => {
                let span = buffer.map_or_else(|| memory.adopt(receipt.len), Ok)?;
                let receiver = Some(request);
                let key = self.start_inbound(
                    serial,
                    Inbound::new(receipt, (memory, span), is_allocated, receiver),
                );
                if kind != Kind::Pushed {
                    self.signal(source, Kind::Clear, serial);
                }
                Receiving::Inbound(source, key)
            }
            Data::Arriving(key) => {
                self.pair(source).inbound[key].receiver = Some(request);
                Receiving::Inbound(source, key)
            }
            Data::OnDevice(dropped, address) => {
                let device = self.calls[&request].device.clone().expect("the types have matched");
                let span = buffer.expect("a receive on a GPU has a buffer");
                let inbound = Inbound::new(receipt, (memory, span), false, Some(request));
                let inbound =
                    Inbound { on_device: Some(device.address(span)), is_copy: true, ..inbound };
                let key = self.pair(source).inbound.insert(inbound);
                self.track(source, Purpose::Inbound(key), device.copy((dropped, address), span));
                Receiving::Inbound(source, key)
            }
        };
        Ok(())
    }

    fn mismatch(&self, call: &P2pCall, source: usize, envelope: &Envelope) -> Error {
        let (Envelope { len, tag, element, kind, .. }, own) = (*envelope, call.element);
        let data = match envelope.has_type(&own, kind == Kind::Device) {
            true => format!("{} × {own}", len as usize / own.width.max(1)),
            false => format!("{len} bytes of {}", ElementType::name_of(element.into())),
        };
        let (rank, place) =
            (self.scope.rank(), if kind == Kind::Device { "on a GPU, " } else { "" });
        let theirs = format!("send({data} to rank {rank}, {place}tag {tag})");
        Error::mismatch([rank, source].map(|it| self.scope.named(it)), [call.to_string(), theirs])
    }

    /// Starts the transfer of the data whose envelope had that serial number. Returns its key.
    fn start_inbound(&mut self, serial: u64, inbound: Inbound) -> usize {
        let (rank, span, memory) = (inbound.receipt.source, inbound.span, inbound.memory.clone());
        let device = inbound.receiver.and_then(|request| self.calls[&request].device.clone());
        let on_device = device.as_ref().map(|device| device.address(span));
        let key = self.pair(rank).inbound.insert(Inbound { on_device, ..inbound });
        let stream = self.stream(rank).expect("a message from this rank itself is eager");
        let (data_key, purpose) = (stream.data_key(serial), Purpose::Inbound(key));
        match device {
            Some(device) => self.track(rank, purpose, device.recv(rank, data_key, span)),
            None => {
                let transfer = stream.peer.recv(data_key, &memory, span);
                self.track_whole(rank, purpose, transfer, span);
            }
        }
        key
    }

    pub(super) fn end_inbound(&mut self, rank: usize, key: usize) {
        let pair = self.pair(rank);
        let Inbound { receipt, memory, span, is_allocated, receiver, on_device, is_copy } =
            pair.inbound.remove(key);
        if !is_copy {
            pair.totals.received += 1;
        }
        let requests = &self.local.executor.requests;
        if let Some(request) = receiver.filter(|&it| Rc::ptr_eq(&requests.memory(it), &memory)) {
            let allocated = if is_allocated { memory.disown(span) } else { Vec::new() };
            drop(memory);
            let filled = (!is_allocated).then_some(span);
            let delivery = Delivery { receipt, allocated, filled, on_device };
            self.pending(request).receiving = Receiving::Done(delivery.into());
            return self.complete_if_done(request);
        }
        let take = move || match on_device {
            Some(address) => Data::OnDevice(memory, address),
            None if is_allocated => Data::Here(memory.disown(span).into()),
            None => Data::Here(memory.read(span).into()),
        };
        if let Some(request) = receiver {
            self.deliver(
                request,
                Message { receipt, kind: kind_held(on_device), cost: 0, data: take() },
            );
        } else if let Some(message) = self.unexpected.get_mut(&receipt.key()) {
            message.data = take();
        }
    }

    /// Ends the receiving half of a pending call whose `Op` has been dropped. A send goes on.
    pub fn cancel_receive(&mut self, request: RequestId) {
        let Some(pending) = self.calls.get_mut(&request) else { return };
        let Some((source, _)) = pending.call.recv else { return };
        let posted_key = (pending.call.tag, source, pending.order);
        match std::mem::replace(&mut pending.receiving, Receiving::Nothing) {
            Receiving::Nothing => {}
            Receiving::Posted if !self.posted.contains_key(&posted_key) => {}
            Receiving::Posted => _ = self.unpost(posted_key),
            Receiving::Inbound(rank, key) => {
                if let Some(inbound) = self.pair(rank).inbound.get_mut(key) {
                    inbound.receiver = None;
                    let (receipt, kind) = (inbound.receipt, kind_held(inbound.on_device));
                    self.put_back(receipt, kind, Data::Arriving(key));
                }
            }
            Receiving::Done(delivery) => {
                let memory = self.local.executor.requests.memory(request);
                self.undeliver(*delivery, &memory);
            }
        }
        self.complete_if_done(request);
    }

    /// Takes back the message of a receive that has finished, but whose `Op` never gave its result.
    pub fn undeliver(&mut self, delivery: Delivery, memory: &Rc<Memory>) {
        if let Some(address) = delivery.on_device {
            let data = Data::OnDevice(memory.clone(), address);
            return self.put_back(delivery.receipt, Kind::Device, data);
        }
        let read = |span: Span| memory.read(span);
        self.take_back(delivery.receipt, delivery.filled.map_or(delivery.allocated, read));
    }

    /// As [`Self::undeliver`], given a copy of the data.
    pub fn take_back(&mut self, receipt: Receipt, data: Vec<u8>) {
        self.put_back(receipt, Kind::Eager, Data::Here(data.into()));
    }

    fn put_back(&mut self, receipt: Receipt, kind: Kind, data: Data) {
        if self.phase != Phase::Closed && !self.scope.has_failed() {
            let cost = cost_of(receipt.len);
            self.pair(receipt.source).receive_window.hold_again(cost);
            self.offer(Message { receipt, kind, cost, data });
            self.give_credit(receipt.source, 0);
        }
    }
}
