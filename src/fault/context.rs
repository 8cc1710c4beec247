//! The part of the machine that all teams share: the time, the settings, the peers and the outputs.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::interface::{DataNetwork, Output, PeerAction};
use super::message::{Message, Wait};
use crate::bootstrap::PeerId;
use crate::error::Loss;

/// A team has its turn at least once in so many ticks, which bounds how late its deadlines are noticed.
pub(super) const LONGEST_PERIOD: u32 = 10;

#[derive(Default)]
pub(super) struct Context {
    pub id: PeerId,
    /// The usual time between two ticks.
    pub tick: Duration,
    /// For how long a peer may be silent.
    pub timeout: Duration,
    /// For how long a peer may be late, in a call that has no deadline of its own.
    pub deadline: Duration,
    pub now: Duration,
    pub previous_tick: Duration,
    /// Until when the machine needs ticks, even if the rank has no unfinished operation.
    pub ticks_until: Duration,
    /// The last tick at which an operation was waiting for a user's operator or codec.
    pub callback_ran_at: Option<Duration>,
    /// When this rank last warned that it is waiting.
    pub warned_at: Option<Duration>,
    /// When each peer was sent a query, if no message has come from it since.
    pub queried_at: FxHashMap<PeerId, Duration>,
    /// What each peer last said that it is waiting for.
    pub waits: FxHashMap<PeerId, Vec<Wait>>,
    /// The peers from which no more will be heard, with the reason for the user.
    pub losses: FxHashMap<PeerId, (Loss, String)>,
    pub outputs: VecDeque<Output>,
}

impl Context {
    pub fn emit(&mut self, output: Output) {
        self.outputs.push_back(output);
    }

    pub fn act(&mut self, peer: PeerId, action: PeerAction) {
        self.emit(Output::Peer(peer, action));
    }

    pub fn send(&mut self, peer: PeerId, message: Message) {
        if self.can_reach(peer) {
            self.act(peer, PeerAction::Send(message));
        }
    }

    /// Asks for enough ticks to give every team a turn.
    pub fn keep_ticking(&mut self) {
        self.ticks_until = self.now + (LONGEST_PERIOD + 1) * self.tick;
    }

    pub fn can_reach(&self, peer: PeerId) -> bool {
        peer != self.id && !self.losses.contains_key(&peer)
    }

    /// For how long the peer has owed an answer. Zero if it owes none.
    pub fn silence_of(&self, peer: PeerId) -> Duration {
        self.queried_at.get(&peer).map_or(Duration::ZERO, |&at| self.now - at)
    }

    /// Why the peer must be given up, if it is silent, or if it answers but its data cannot arrive.
    pub fn unresponsive(
        &self,
        peer: PeerId,
        network: impl FnOnce() -> Option<DataNetwork>,
    ) -> Option<String> {
        let (silence, timeout) = (self.silence_of(peer), humantime::format_duration(self.timeout));
        if silence > self.timeout {
            let place =
                network().map(|it| format!(" on the network {}", it.name)).unwrap_or_default();
            return Some(format!(
                "it has been silent for {timeout} (UNISONO_TIMEOUT), so it is frozen or cut off{place}"
            ));
        }
        // A peer that has frozen since it sent its probe is reported as silent in due course.
        let DataNetwork { name, has_lost_probe, .. } =
            (silence < self.timeout / 8).then(network)??;
        has_lost_probe.then(|| {
            format!("it still answers, but none of its data arrives over the network {name}")
        })
    }

    pub fn waits_of(&self, peer: PeerId) -> &[Wait] {
        self.waits.get(&peer).map_or(&[], Vec::as_slice)
    }

    pub fn age(&self, since: Duration) -> Age {
        Age { before: self.previous_tick.saturating_sub(since), now: self.now - since }
    }
}

/// The age of an operation at the previous tick and at this one.
///
/// The clock moves only in ticks, so an operation that is one tick old may have begun a moment ago.
/// It is known to have waited only once `before` is above zero.
#[derive(Clone, Copy)]
pub(super) struct Age {
    pub before: Duration,
    pub now: Duration,
}

impl Age {
    /// Whether the age has just passed `first`, or a doubling of `first`.
    pub fn has_doubled(self, first: Duration) -> bool {
        let doublings = |age: Duration| (age.as_nanos() / first.as_nanos().max(1)).checked_ilog2();
        doublings(self.now) != doublings(self.before)
    }

    /// Whether the age has just passed a multiple of `period`.
    pub fn has_lasted_another(self, period: Duration) -> bool {
        let period = period.as_nanos().max(1);
        self.now.as_nanos() / period != self.before.as_nanos() / period
    }
}
