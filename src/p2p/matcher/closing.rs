//! What becomes of a rank's messages when it leaves.
//!
//! A rank that closes finishes its sends, and waits for each receive whose `Op` still exists. Two
//! such ranks could wait for each other for ever, in two ways. They may hold receives that neither
//! sends to. So a rank that has to wait tells its peers how many sends it has made, and once all of
//! those have arrived, a closing peer fails the receives that are left. Or they may have sends that
//! neither receives. So a rank that has waited for a tick throws away the messages that it has no
//! receive for.
//!
//! A send that has ended may still have its frame on this rank. The rank therefore also waits until
//! the transport has taken all frames, and only then leaves.

use std::time::Duration;

use super::pair::Data;
use super::{Matcher, Receiving};
use crate::error::Error;
use crate::p2p::stream::Stream;
use crate::p2p::{ANY_SOURCE, Notice};

#[derive(Clone, Copy, PartialEq)]
pub(in crate::p2p) enum Phase {
    Open,
    /// The rank will make no more calls, and waits for those that are pending.
    Closing,
    /// It also throws away the messages that match none of them.
    Discarding,
    /// The calls ended at this time, and their last frames are going out.
    Flushing(Duration),
    Closed,
}

impl Matcher {
    pub fn is_closing(&self) -> bool {
        !matches!(self.phase, Phase::Open | Phase::Closed)
    }

    pub fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        let pairs = self.all_pairs().filter(|(_, it)| self.posted_for_any > 0 || !it.is_unlinked());
        let ranks = Vec::from_iter(pairs.map(|(rank, _)| rank));
        match phase {
            Phase::Closing if self.has_calls() => {
                ranks.into_iter().for_each(|rank| self.say_closing(rank));
            }
            Phase::Discarding => {
                std::mem::take(&mut self.unexpected).into_values().for_each(|it| self.discard(it));
                ranks.into_iter().for_each(|rank| self.activate(rank));
            }
            Phase::Flushing(_) => {
                let unflushed = self.all_pairs().filter(|(_, pair)| !pair.is_flushed());
                unflushed.for_each(|(rank, _)| self.scope.notify(rank, Notice::Drain));
            }
            _ => {}
        }
    }

    fn say_closing(&mut self, rank: usize) {
        let is_own = rank == self.scope.rank();
        let pair = self.pair(rank);
        let sends = pair.totals.sends;
        if is_own {
            pair.last_send = Some(sends);
        } else if !std::mem::replace(&mut pair.is_told_of_closing, true) {
            self.scope.notify(rank, Notice::Closing { sends });
        }
    }

    pub fn hear(&mut self, rank: usize, notice: Notice) {
        match notice {
            Notice::Drain if self.phase == Phase::Closed => {}
            Notice::Drain => self.drain(rank),
            Notice::Closing { sends } => {
                self.pair(rank).last_send = Some(sends);
                if self.is_closing() {
                    self.say_closing(rank);
                    self.activate(rank);
                }
            }
            Notice::Left(totals) => {
                let pair = self.pair(rank);
                (pair.last_send, pair.final_totals) = (Some(totals.sends), Some(totals));
                pair.stream.iter_mut().for_each(Stream::abandon_output);
            }
        }
    }

    /// Fails the posted receives that nobody will send to, without failing the scope.
    pub fn fail_unsent_receives(&mut self) {
        let has_sent_all = |rank: usize| {
            let pair = self.pairs[rank].as_ref().expect("a posted receive has its pairs");
            let has_gone =
                self.scope.has_left(rank) || self.scope.is_gone(rank) && pair.is_unlinked();
            pair.has_sent_all() || has_gone && pair.last_send.is_none()
        };
        let named = self.all_pairs().filter(|(_, pair)| pair.posted > 0).map(|(rank, _)| rank);
        let mut sources = Vec::from_iter(named.filter(|&rank| has_sent_all(rank)));
        if self.posted_for_any > 0 && (0..self.scope.size()).all(has_sent_all) {
            sources.push(ANY_SOURCE);
        }
        if sources.is_empty() {
            return;
        }
        for key in Vec::from_iter(self.posted.keys().copied().filter(|it| sources.contains(&it.1)))
        {
            let request = self.unpost(key);
            let rank = if key.1 == ANY_SOURCE { self.others().next().unwrap_or(0) } else { key.1 };
            let reason = "it closed its Comm without sending this message";
            let error = Error::lost(self.scope.named(rank), self.calls[&request].call, reason);
            self.refuse(request, error);
            self.pending(request).receiving = Receiving::Nothing;
            self.complete_if_done(request);
        }
    }

    /// Whether the transport has taken every frame.
    pub fn is_flushed(&self) -> bool {
        self.all_pairs().all(|(_, pair)| pair.is_flushed())
    }

    /// Whether a broken connection to `rank` has cost this rank no message.
    pub fn has_all_from(&mut self, rank: usize) -> bool {
        self.has_received_all(rank) && !self.pair(rank).is_sending()
    }

    /// Whether all messages of `rank`, which has left, have arrived with their data.
    pub fn has_received_all(&mut self, rank: usize) -> bool {
        let pair = self.pair(rank);
        pair.last_send.unwrap_or(0) == pair.totals.received
    }

    /// Gives up what is still under way, and tells each peer its final totals.
    pub fn leave(&mut self) {
        self.fail_all();
        self.unexpected.retain(|_, message| matches!(message.data, Data::AtSender(_)));
        for (rank, pair) in
            self.all_pairs().filter(|(_, it)| it.stream.is_some() && !it.is_unlinked())
        {
            self.scope.notify(rank, Notice::Left(pair.totals));
        }
    }

    /// Has the transports drop what the peers sent in vain. All of the ranks must have left.
    pub fn discard_leftovers(&self) {
        // The receives of the latest envelopes may have been given up before their data came.
        const RECENT: u64 = 1024;
        for (rank, pair) in self.all_pairs() {
            let Some(stream) = &pair.stream else { continue };
            stream.peer.discard(stream.key);
            let Some(theirs) = pair.final_totals.filter(|it| it.sends > pair.totals.received)
            else {
                continue;
            };
            let unmatched = self.unexpected.values().filter_map(|message| match message.data {
                Data::AtSender(serial) if message.receipt.source == rank => Some(serial),
                _ => None,
            });
            let unread = pair.frames_arrived.saturating_sub(RECENT) + 1..=theirs.frames;
            unmatched.chain(unread).for_each(|serial| stream.peer.discard(stream.data_key(serial)));
        }
    }
}
