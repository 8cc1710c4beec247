//! Short messages that finish inside their call, with no request, task or allocation.

use bytemuck::bytes_of;

use super::pair::Data;
use super::{Matcher, Receipt};
use crate::buffer::{CallerBuffers, Regions, Span};
use crate::p2p::frame::{Envelope, Kind};
use crate::p2p::{ANY_SOURCE, P2pCall, RecvTarget};
use crate::transport::shm::Channel;

/// A send of up to so many bytes does not wait for room in a full ring. Its frame is packed with the
/// next ones, which then cross to the other core together.
const PACKED: usize = 512;

impl Matcher {
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.local.executor.pace.get().is_crowded
    }

    /// Must follow a [`try_send`](Self::try_send) that has succeeded.
    #[inline]
    pub fn wake_receiver(&mut self, rank: usize) {
        self.stream(rank).and_then(|it| it.peer.shm_channel()).inspect(|it| it.wake_receiver());
    }

    /// Sends `data` if that needs no waiting. Returns whether it has.
    #[inline]
    pub fn try_send(&mut self, call: &P2pCall, rank: usize, data: &[u8]) -> bool {
        let pace = self.local.executor.pace.get();
        let envelope = Envelope::of_message(call.tag, data.len(), &call.element);
        if envelope.kind == Kind::Rendezvous
            || self.stream(rank).is_none()
            || !self.try_charge(rank, &envelope)
        {
            return false;
        }
        let pair = self.pair(rank);
        let stream = pair.stream.as_ref().expect("the rank is another");
        let (stamped, channel) = (pair.stamp(envelope), stream.peer.shm_channel());
        let is_in_ring = channel.filter(|_| stream.is_flushed()).is_some_and(|channel| {
            let (head, data_key) = (bytes_of(&stamped), || stream.data_key(pair.totals.frames + 1));
            let mut patience = pace.patience(2 * data.len());
            let wait = || data.len() > PACKED && patience.wait();
            match envelope.kind {
                Kind::Eager => channel.try_send([(stream.key, [head, data])], wait),
                _ => channel.try_send([(stream.key, [head, &[]]), (data_key(), [data, &[]])], wait),
            }
        });
        if !is_in_ring && envelope.kind != Kind::Eager {
            pair.send_window.refund(envelope.cost());
            return false;
        }
        let is_on_network = channel.is_none();
        pair.totals.sends += 1;
        if is_in_ring {
            pair.count_frame();
        } else {
            self.write_frame(rank, envelope, data);
            self.scope.counters().count_network_bytes(if is_on_network { data.len() } else { 0 });
        }
        true
    }

    /// Receives a message that is in the unexpected queue, or that is the next in a shared-memory
    /// ring within a moment. It takes nothing unless the message fits the call, so that the
    /// engine reports any mismatch.
    #[inline]
    pub fn try_recv(&mut self, call: &P2pCall, memory: &CallerBuffers) -> Option<Receipt> {
        let pace = self.local.executor.pace.get();
        let (rank, target) = call.recv?;
        let fill = |into: Span, data: &[u8]| {
            // SAFETY: the lengths are equal, and the data is not in the caller's buffer.
            (data.len() == into.len).then(|| unsafe { memory.fill(into, data.as_ptr()) })
        };
        if !self.unexpected.is_empty()
            && let Some(key) = self.find_unexpected(call.tag, rank)
        {
            let message = &self.unexpected[&key];
            let (receipt, cost) = (message.receipt, message.cost);
            let Data::Here(data) = &message.data else { return None };
            let envelope = Envelope::new(message.kind, call.tag, receipt.len, receipt.element);
            let into = target.room_for(receipt.len)?;
            envelope.has_type(&call.element, false).then(|| fill(into, data))??;
            self.unexpected.remove(&key);
            self.next_source = receipt.source + 1;
            self.give_credit(receipt.source, cost);
            return Some(receipt);
        }
        let is_long =
            matches!(target, RecvTarget::Exactly(span) if span.len > Channel::LONGEST_EAGER);
        if rank == ANY_SOURCE || self.posted_for_any > 0 || is_long {
            return None;
        }
        let pair = self.pair(rank);
        let stream = pair.stream.as_ref()?;
        let channel = stream.peer.shm_channel()?;
        if stream.is_listening() || pair.awaits_frames() || !channel.is_next_in_ring(stream.key) {
            return None;
        }
        let mut patience = pace.patience(call.known_bytes().min(Channel::LONGEST_EAGER));
        let wait = move || patience.wait();
        let read_frame = |packet: &[u8]| {
            let (envelope, data, rest) = Envelope::parse(packet.get(stream.bytes_taken..)?)?;
            let is_wanted = envelope.tag == call.tag && envelope.has_type(&call.element, false);
            (is_wanted && pair.is_next(&envelope)).then_some(())?;
            let into = target.room_for(envelope.len())?;
            let data_slots = match envelope.kind {
                Kind::Eager => fill(into, data).map(|()| 0)?,
                Kind::Pushed if rest.is_empty() && stream.bytes_taken == 0 => {
                    let data_key = stream.data_key(pair.frames_arrived + 1);
                    channel.peek((1, data_key), wait, |it| fill(into, it))?.1
                }
                _ => return None,
            };
            Some((
                envelope,
                data_slots,
                if rest.is_empty() { 0 } else { packet.len() - rest.len() },
            ))
        };
        let ((envelope, data_slots, bytes_taken), slots) =
            channel.peek((0, stream.key), wait, read_frame)?;
        // A packet stays in the ring until its last frame has been taken.
        (bytes_taken > 0 || channel.consume(slots + data_slots)).then_some(())?;
        pair.stream.as_mut()?.bytes_taken = bytes_taken;
        pair.count_arrival(&envelope);
        pair.messages_arrived += 1;
        pair.totals.received += 1;
        self.give_credit(rank, envelope.cost());
        Some(self.receipt(rank, &envelope))
    }
}
