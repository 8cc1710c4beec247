//! The correspondence with one rank: matching its envelopes to receives, by tag and in order.

use std::rc::Rc;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::{P2pCall, Transfer};
use crate::buffer::{Memory, Span};
use crate::os::Queues;
use crate::transport::shm::Channel;

/// The longest data that travels with its envelope. Copying that much costs less than a second message.
const ENCLOSED: usize = 16 << 10;
pub(super) const LONGEST_LETTER: usize = ENCLOSED + size_of::<Envelope>();
const _: () = assert!(LONGEST_LETTER <= Channel::WHOLE);
/// Added to the serial number of a message that has a device transfer.
pub(super) const ON_DEVICE: u64 = 1 << 63;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Envelope {
    pub tag: u64,
    pub element: u64,
    pub len: usize,
    /// The message's number among those from its sender to its receiver. Zero if it is too large.
    pub serial: u64,
}

impl Envelope {
    #[inline]
    pub fn new(p2p_call: &P2pCall, serial: u64, len: usize) -> Envelope {
        Envelope { tag: p2p_call.tag, element: p2p_call.element.code(), len, serial }
    }

    /// Splits a letter as it travels: its enclosed data comes first, where that is best aligned.
    #[inline]
    pub fn open(letter: &[u8]) -> Option<(Envelope, &[u8])> {
        let (data, envelope) = letter.split_last_chunk::<{ size_of::<Envelope>() }>()?;
        let envelope: Envelope = bytemuck::pod_read_unaligned(envelope);
        (data.len() == envelope.enclosed()).then_some((envelope, data))
    }

    /// How many bytes travel with it.
    #[inline]
    pub fn enclosed(&self) -> usize {
        if self.len <= ENCLOSED && self.carries_data() { self.len } else { 0 }
    }

    /// Whether its message is what `p2p_call` expects, in `len` bytes.
    #[inline]
    pub fn fits(&self, p2p_call: &P2pCall, len: usize) -> bool {
        (self.element, self.len) == (p2p_call.element.code(), len)
            && self.is_on_device() == p2p_call.is_on_device
            && self.serial != 0
    }

    /// Whether its data follows under a key of its own.
    #[inline]
    pub fn is_followed(&self) -> bool {
        self.len > ENCLOSED && self.carries_data()
    }

    #[inline]
    fn carries_data(&self) -> bool {
        self.serial != 0 && !self.is_on_device()
    }

    #[inline]
    pub fn is_on_device(&self) -> bool {
        self.serial >= ON_DEVICE
    }
}

/// The receive of a rank's next envelope.
pub(super) struct Listener {
    pub rank: usize,
    pub transfer: Transfer,
    pub memory: Rc<Memory>,
    pub span: Span,
}

/// An envelope, and the data if it was enclosed or a rank sent it to itself.
pub(super) type Letter = (Envelope, Vec<u8>);

/// How many messages a rank has sent to another, and how many it has received from it in full.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub(super) sent: u64,
    pub(super) taken: u64,
}

#[derive(Default)]
pub(super) struct Account {
    pub tally: Tally,
    /// The other rank's tally, once it has left.
    pub closing: Option<Tally>,
    /// How many messages the other rank has sent in all, once it is closing or has left.
    pub last_sent: Option<u64>,
    /// Whether the other rank has been told that this one is closing.
    pub is_told_of_closing: bool,
    pub is_listening: bool,
    /// Where its envelopes are received.
    pub letterbox: Option<(Rc<Memory>, Span)>,
    /// This rank is leaving, and throws away what no receive has claimed.
    pub is_discarding: bool,
    arrived: u64,
    pub unclaimed: Queues<Letter>,
    /// The keys of pending point-to-point calls, by tag.
    claims: Queues<usize>,
}

impl Account {
    /// Returns the new message's serial number.
    pub fn count_sent(&mut self) -> u64 {
        self.tally.sent += 1;
        self.tally.sent
    }

    /// Whether a receive with `tag` would be the next envelope's only taker.
    #[inline]
    pub fn is_quiet(&self, tag: u64) -> bool {
        !self.is_listening && !self.wants_envelopes() && !self.unclaimed.has(tag)
    }

    #[inline]
    pub fn count_taken_at_once(&mut self) {
        self.arrived += 1;
        self.tally.taken += 1;
    }

    /// The letter for the point-to-point call `key`, or else a place in line for it.
    pub fn claim(&mut self, tag: u64, key: usize) -> Option<Letter> {
        let letter = self.unclaimed.pop(tag);
        if letter.is_none() {
            self.claims.push(tag, key);
        }
        letter
    }

    /// Counts a letter, and returns the key of the point-to-point call that waits for it, if one does.
    pub fn arrive(&mut self, tag: u64) -> Option<usize> {
        self.arrived += 1;
        self.claims.pop(tag)
    }

    pub fn forget_claims(&mut self) {
        self.claims = Queues::default();
    }

    /// The number of receives that wait for an envelope.
    pub fn claims(&self) -> usize {
        self.claims.len()
    }

    pub fn wants_envelopes(&self) -> bool {
        self.claims() > 0 || self.is_discarding
    }

    /// The serial numbers under which data of a rank that has left may still wait for a receive.
    pub fn drain_unreceived(&mut self) -> impl Iterator<Item = u64> + use<> {
        // The receives of the last envelopes may have been given up before their data came.
        const RECENT: u64 = 1024;
        let sent = self.closing.map(|theirs| theirs.sent).filter(|&sent| sent > self.tally.taken);
        let unclaimed = self.unclaimed.drain().map(|(envelope, _)| envelope.serial);
        unclaimed.chain(self.arrived.saturating_sub(RECENT) + 1..=sent.unwrap_or(0))
    }

    pub fn has_left_unread(&self) -> bool {
        self.closing.is_some_and(|theirs| theirs.taken < self.tally.sent)
    }

    /// Whether a receive with `tag` waits for a message that the other rank will never send.
    pub fn is_unsent(&self, tag: u64) -> bool {
        self.last_sent == Some(self.arrived) && self.claims.has(tag)
    }

    /// Gives up the receives that the other rank will never send to, and returns their keys.
    pub fn take_unsent(&mut self) -> Vec<usize> {
        let is_over = self.last_sent == Some(self.arrived);
        if is_over { self.claims.drain().collect() } else { Vec::new() }
    }
}
