//! An ordered stream of short frames with one peer, for a protocol that does its own matching.

use std::rc::Rc;

use super::frame::{Envelope, Kind};
use super::stream::Stream;
use crate::buffer::Regions;
use crate::engine::Requests;
use crate::error::Fallible;
use crate::transport::Peer;

/// A link has no credits, so its protocol must bound what it sends. A frame has a tag and up to 16 KiB.
pub(crate) struct Link(Stream);

impl Link {
    /// Both ends give the same `id`, which no other link or scope has.
    pub fn new(peer: Rc<Peer>, rank: usize, id: u64) -> Link {
        Link(Stream::new(peer, rank, id))
    }

    #[inline]
    pub fn send(&mut self, requests: &Requests, tag: u64, data: &[u8]) -> Fallible {
        self.0.write(requests, &Envelope::new(Kind::Eager, tag, data.len(), 0), data)
    }

    /// Hands waiting frames to the transport. Returns whether that has finished with any.
    pub fn flush(&mut self, requests: &Requests) -> Fallible<bool> {
        self.0.flush(requests)
    }

    #[inline]
    pub fn is_flushed(&self) -> bool {
        self.0.is_flushed()
    }

    /// Visits the frames of the next packet. Returns whether one had arrived.
    pub fn read(&mut self, requests: &Requests, visit: impl FnMut(u64, &[u8])) -> Fallible<bool> {
        let Some((memory, packet)) = self.0.read(requests)? else { return Ok(false) };
        // SAFETY: the packet has arrived, and nothing writes its buffer before the next `read`.
        visit_frames(unsafe { memory.bytes(packet) }, visit);
        Ok(true)
    }

    /// As `read`, but only for a packet that is the next in a shared-memory ring within `spins` looks.
    #[inline]
    pub fn try_read(&mut self, mut spins: u32, visit: impl FnMut(u64, &[u8])) -> bool {
        let (key, channel) = (self.0.key, self.0.peer.shm_channel());
        channel.filter(|it| !self.0.is_listening() && it.is_next_in_ring(key)).is_some_and(|it| {
            let read = |packet: &[u8]| {
                visit_frames(packet, visit);
                Some(())
            };
            let wait = || {
                std::hint::spin_loop();
                spins.checked_sub(1).map(|fewer| spins = fewer).is_some()
            };
            it.peek((0, key), wait, read).is_some_and(|((), slots)| it.consume(slots))
        })
    }

    /// Has the transport drop what `peer` has sent on the link with that `id`, and nobody will read.
    pub fn discard(peer: &Peer, id: u64) {
        peer.discard(super::stream::key_of(id, 0));
    }
}

#[inline]
fn visit_frames(mut packet: &[u8], mut visit: impl FnMut(u64, &[u8])) {
    while let Some((envelope, data, rest)) = Envelope::parse(packet) {
        visit(envelope.tag, data);
        packet = rest;
    }
}
