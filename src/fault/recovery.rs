//! Going on from a team that has ended: `shrink` and `grow`.
//!
//! Both calls end the team and run the same [agreement](super::agreement), so ranks that are in
//! different calls still reach one decision. This module connects the agreement to the control
//! channels and to the clock. It gives up on a rank that is silent for the timeout or late beyond the
//! deadline, and after the decision it expels the ranks that were left out and may still be running.
//!
//! `grow` begins with a collective in which all ranks learn of the joiners and connect with them. A
//! collective can succeed on one rank and fail on another, which would leave two different teams. So
//! the joiners are admitted only if the decision shows that every survivor has finished that
//! collective. Otherwise `grow` gives the same team as `shrink`.

use std::time::Duration;

use super::agreement::{Agreement, Decision, Outcome};
use super::interface::{Link, PeerAction, Successor, TeamEvent};
use super::members::Scope;
use super::message::TeamMessage;
use super::watchdog::warn;
use crate::bootstrap::PeerId;
use crate::digest;
use crate::error::{Error, Loss};

/// The id of the team that replaces `team`.
pub(crate) fn successor_id(team: u64) -> u64 {
    digest::chain(team, "successor")
}

pub(super) struct Recovery {
    pub agreement: Agreement,
    /// The call of `shrink` or `grow`, until it has its result.
    call: Option<RecoveryCall>,
    /// In a sparse team, the ranks whose orderly end of channel this rank has seen and not reported.
    seen_to_end: Vec<usize>,
}

struct RecoveryCall {
    operation: String,
    joiners: Vec<PeerId>,
    started_at: Duration,
}

impl Recovery {
    pub fn new(rank: usize, size: usize) -> Recovery {
        Recovery { agreement: Agreement::new(rank, size), call: None, seen_to_end: Vec::new() }
    }

    pub fn begin(&mut self, scope: &Scope, operation: String, joiners: Vec<PeerId>) {
        self.call = Some(RecoveryCall { operation, joiners, started_at: scope.cx.now });
    }

    pub fn lose(&mut self, scope: &Scope, rank: usize, loss: Loss) {
        self.agreement.lose(rank, loss);
        if loss == Loss::Ended && scope.members.is_sparse && scope.members.is_present(rank) {
            self.seen_to_end.push(rank);
        }
    }

    /// Takes another rank's word that `ranks` have ended without taking part. That is needed only
    /// without a channel to them. Over a channel this rank hears the same, in the right order.
    pub fn note_absent(&mut self, scope: &Scope, ranks: &[usize]) {
        let unseen =
            scope.others().filter(|it| ranks.contains(it) && scope.view.link(*it) != Link::Ready);
        unseen.for_each(|rank| self.agreement.lose(rank, Loss::Ended));
    }

    /// Gives up on ranks that are silent, and after the deadline on those that are late.
    pub fn tick(&mut self, scope: &mut Scope, deadline: Duration) {
        let Some(call) = &self.call else { return };
        let (age, present) = (scope.cx.age(call.started_at), scope.present());
        let mut late = self.agreement.awaited();
        if age.has_doubled(scope.cx.timeout) && !late.is_empty() {
            warn(scope, &call.operation, age, &late);
        }
        if age.before <= deadline {
            late.clear();
        }
        for &rank in present.iter().filter(|&&rank| scope.is_silent(rank)).chain(&late) {
            self.agreement.lose(rank, Loss::Silent);
        }
        scope.query_some(age, &present);
    }

    /// Takes the agreement as far as it can go on what has been heard. Returns the peers to expel.
    pub fn advance(&mut self, scope: &mut Scope) -> Vec<PeerId> {
        if self.call.is_none() {
            return Vec::new();
        }
        // Ranks that ended without taking part do not count against a majority, but a rank that was
        // not connected with them cannot know that they did.
        self.seen_to_end.retain(|&rank| !self.agreement.has_heard(rank));
        if !self.seen_to_end.is_empty() {
            scope.send_to_all(&TeamMessage::Absent(std::mem::take(&mut self.seen_to_end)));
        }
        while let Some(state) = self.agreement.advance(scope.completed()) {
            scope.send_to_all(&TeamMessage::Paxos(state));
        }
        let Some(outcome) = self.agreement.outcome() else { return Vec::new() };
        let joiners = self.call.take().map(|call| call.joiners).unwrap_or_default();
        let reason = match outcome {
            Outcome::Decided(decision) if decision.survivors.contains(&scope.rank()) => {
                let Decision { survivors, completed, .. } = decision.clone();
                let admits_joiners = !joiners.is_empty() && completed >= scope.completed();
                let mut old_ranks = survivors;
                if admits_joiners {
                    // The joiners already have the member list, so ranks lost just now stay on it.
                    old_ranks = (0..scope.size()).collect();
                    joiners.into_iter().for_each(|peer| scope.cx.act(peer, PeerAction::Admit));
                }
                scope.emit(TeamEvent::Decided(Ok(Successor {
                    old_ranks,
                    admits_joiners,
                    completed,
                })));
                return decision.expelled.iter().map(|&rank| scope.id(rank)).collect();
            }
            Outcome::Decided(Decision { survivors, .. }) => {
                format!(
                    "ranks {:?} went on while it was silent or late",
                    scope.job_ranks(survivors)
                )
            }
            Outcome::NoQuorum(missing) => {
                let missing = scope.job_ranks(missing);
                format!("ranks {missing:?} may be going on elsewhere, and it has no majority")
            }
        };
        let (rank, job_rank) = (scope.rank(), scope.own_name().in_job);
        scope.emit(TeamEvent::Decided(Err(Error::Expelled { rank, job_rank, reason })));
        Vec::new()
    }
}
