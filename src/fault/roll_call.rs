//! Finding the silent ranks among those to which this rank has no channel.
//!
//! A rank that needs all others, and has waited long, begins a numbered *round* four times in each
//! timeout. Every rank that hears of a round answers it in a table, which spreads by gossip. A rank is
//! silent if it has not answered a round of which this rank has known for the timeout. So each rank
//! judges by its own clock and by signs of life alone, and a rank that is itself cut off cannot have
//! another taken for silent.

use std::collections::VecDeque;
use std::time::Duration;

use super::members::Scope;
use super::message::TeamMessage;
use super::table::{Gossip, RankSet, Table};

/// The most ranks that a rank dials at a time, just to see whether they are there.
pub(crate) const MOST_PROBES: usize = 32;

#[derive(Default)]
pub(super) struct RollCall {
    /// The last round that each rank has answered.
    answers: Gossip<u32>,
    /// The latest rounds, oldest first, each with the time at which this rank heard of it.
    rounds: VecDeque<(u32, Duration)>,
}

impl RollCall {
    pub fn has_begun(&self) -> bool {
        !self.rounds.is_empty()
    }

    /// Whether this rank has heard of a new round within `time`.
    pub fn is_within(&self, scope: &Scope, time: Duration) -> bool {
        self.rounds.back().is_some_and(|round| scope.cx.now - round.1 < time)
    }

    /// Stops holding earlier rounds against any rank.
    pub fn forget_rounds(&mut self) {
        self.rounds.clear();
    }

    /// Begins a round if one is due.
    pub fn call(&mut self, scope: &Scope) {
        if !self.is_within(scope, scope.cx.timeout / 4) {
            self.answer(scope, self.answers.table.get(scope.rank()).saturating_add(1));
        }
    }

    pub fn hear(&mut self, scope: &mut Scope, answers: &Table<u32>) {
        self.answer(scope, answers.highest());
        self.answers.merge(answers);
        scope.cx.keep_ticking();
    }

    fn answer(&mut self, scope: &Scope, round: u32) {
        if self.rounds.back().is_none_or(|last| last.0 < round) {
            self.answers.raise(scope.rank(), round);
            self.rounds.push_back((round, scope.cx.now));
        }
        while self.rounds.get(1).is_some_and(|it| scope.cx.now - it.1 > scope.cx.timeout) {
            self.rounds.pop_front();
        }
    }

    /// The ranks that have owed an answer for longer than `time`, which is the timeout at most.
    pub fn unanswered(&self, scope: &Scope, time: Duration) -> RankSet {
        let overdue = self.rounds.iter().rfind(|round| scope.cx.now - round.1 > time);
        self.answers.table.map(|answer| overdue.is_some_and(|round| answer < round.0))
    }

    /// Where all ranks are connected, queries find the silent, so the table stays where it is.
    pub fn tick(&mut self, scope: &mut Scope) {
        if let Some(answers) = self.answers.take_news().filter(|_| scope.members.is_sparse) {
            scope.send_to_connected(&TeamMessage::RollCall(answers));
        }
    }

    /// What a new channel begins with.
    pub fn message(&self) -> Option<TeamMessage> {
        self.has_begun().then(|| TeamMessage::RollCall(self.answers.table.clone()))
    }
}
