//! The correspondence with one rank: matching its envelopes to receives, by tag and in order.

use bytemuck::{Pod, Zeroable};
use futures::channel::oneshot;
use serde::{Deserialize, Serialize};

use crate::sys::Queues;

pub(super) const INLINE: usize = 40;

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
    /// This rank is leaving, and throws away what no receive has claimed.
    pub is_discarding: bool,
    arrived: u64,
    pub unclaimed: Queues<Letter>,
    claims: Queues<oneshot::Sender<Letter>>,
}

impl Account {
    pub fn claim(&mut self, tag: u64) -> oneshot::Receiver<Letter> {
        let (claim, letter) = oneshot::channel();
        match self.unclaimed.pop(tag) {
            Some(waiting) => drop(claim.send(waiting)),
            None => self.claims.push(tag, claim),
        }
        letter
    }

    pub fn arrive(&mut self, letter: Letter) {
        self.arrived += 1;
        match self.claims.pop(letter.0.tag) {
            Some(claim) => drop(claim.send(letter)),
            None => self.unclaimed.push(letter.0.tag, letter),
        }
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
