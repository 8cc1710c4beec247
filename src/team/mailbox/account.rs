//! The correspondence with one rank: matching its envelopes to receives, by tag and in order.

use std::rc::Rc;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::Transfer;
use crate::buffer::{Memory, Span};
use crate::sys::Queues;

pub(super) const INLINE: usize = 40;
/// Added to the serial number of a message that has a carrier.
pub(super) const ON_DEVICE: u64 = 1 << 63;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Envelope {
    pub tag: u64,
    pub element: u64,
    pub len: usize,
    /// The message's number among those from its sender to its receiver. Zero if it is too large.
    pub serial: u64,
    /// The data if it is short. If not, it follows under a key of its own.
    pub inline: [u8; INLINE],
}

impl Envelope {
    pub fn is_followed(&self) -> bool {
        self.len > INLINE && self.serial != 0 && !self.is_on_device()
    }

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

/// An envelope, and the data if a rank sent it to itself.
pub(super) type Letter = (Envelope, Option<Vec<u8>>);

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
    pub is_listening: bool,
    /// Where its envelopes are received.
    pub letterbox: Option<(Rc<Memory>, Span)>,
    /// This rank is leaving, and throws away what no receive has claimed.
    pub is_discarding: bool,
    arrived: u64,
    pub unclaimed: Queues<Letter>,
    /// The keys of pending errands, by tag.
    claims: Queues<usize>,
}

impl Account {
    /// Returns the new message's serial number.
    pub fn count_sent(&mut self) -> u64 {
        self.tally.sent += 1;
        self.tally.sent
    }

    /// The letter for the errand `key`, or else a place in line for it.
    pub fn claim(&mut self, tag: u64, key: usize) -> Option<Letter> {
        let letter = self.unclaimed.pop(tag);
        if letter.is_none() {
            self.claims.push(tag, key);
        }
        letter
    }

    /// Returns the letter with the key of its errand, or else keeps it.
    pub fn arrive(&mut self, letter: Letter) -> Option<(usize, Letter)> {
        self.arrived += 1;
        let Some(key) = self.claims.pop(letter.0.tag) else {
            self.unclaimed.push(letter.0.tag, letter);
            return None;
        };
        Some((key, letter))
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

    pub fn has_left_unread(&self) -> bool {
        self.closing.is_some_and(|theirs| theirs.taken < self.tally.sent)
    }

    pub fn has_left_unsent(&self, tag: u64) -> bool {
        self.closing.is_some_and(|theirs| theirs.sent == self.arrived) && self.claims.has(tag)
    }
}
