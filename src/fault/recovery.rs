//! Going on from a team that has ended: `shrink` and `grow`.
//!
//! Both calls end the team and run the same [agreement](super::agreement), so ranks that are in
//! different calls still reach one decision. This module connects the agreement to the control
//! channels and to the clock. It gives up on a rank that is silent for the timeout or late beyond the
//! deadline, and after the decision it expels the ranks that were left out and may still be running.
//!
//! A rank finds out by queries whether a connected member is silent, and by the
//! [roll call](super::roll_call) whether any other is. A rank that another has found silent already
//! gets only a quarter of the timeout more. So that frozen ranks cannot cut a living one off from the
//! rest, a rank whose successor in the ring is slow to answer dials more and more of those behind it.
//!
//! `grow` begins with a collective in which all ranks learn of the joiners. A collective can succeed on
//! one rank and fail on another, which would leave two different teams. So the joiners are admitted
//! only if the decision shows that every survivor has finished that collective. Otherwise `grow` gives
//! the same team as `shrink`.

use std::time::Duration;

use super::agreement::{Agreement, Decision, Knowledge};
use super::context::Age;
use super::interface::{Link, PeerAction, Successor, TeamEvent};
use super::members::Scope;
use super::message::TeamMessage;
use super::roll_call::{MOST_PROBES, RollCall};
use super::spreading::Spreading;
use super::table::RankSet;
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
    spreading: Spreading,
    /// The call of `shrink` or `grow`, until it has its result.
    call: Option<RecoveryCall>,
}

struct RecoveryCall {
    operation: String,
    joiners: Vec<PeerId>,
    started_at: Duration,
}

impl Recovery {
    pub fn new(rank: usize, size: usize) -> Recovery {
        let agreement = Agreement::new(rank, size);
        Recovery { agreement, spreading: Spreading::default(), call: None }
    }

    /// The rank in the job of the first member that is known to be shrinking the team.
    pub fn shrinker(&self) -> Option<usize> {
        self.spreading.shrinker
    }

    /// Whether any rank is known to have begun the agreement.
    pub fn is_awake(&self) -> bool {
        self.spreading.is_awake
    }

    pub fn begin(&mut self, scope: &mut Scope, operation: String, joiners: Vec<PeerId>) {
        let shrinker = joiners.is_empty().then(|| scope.own_name().in_job);
        self.call = Some(RecoveryCall { operation, joiners, started_at: scope.cx.now });
        self.agreement.begin(scope.completed(), broken_with(scope));
        self.spreading.wake(&mut self.agreement, shrinker);
        self.spreading.flood(scope, &mut self.agreement);
    }

    pub fn hear(&mut self, knowledge: Knowledge, shrinker: Option<usize>) {
        self.agreement.hear(knowledge);
        self.spreading.wake(&mut self.agreement, shrinker);
    }

    /// What this rank has to tell a member that connects now. `is_full` adds the others' stances.
    pub fn message(&self, scope: &Scope, is_full: bool) -> Option<TeamMessage> {
        self.spreading.message(scope, &self.agreement, is_full)
    }

    pub fn lose(&mut self, scope: &Scope, rank: usize, loss: Loss) {
        if loss == Loss::Silent {
            self.agreement.suspect(rank);
            return self.agreement.give_up(&RankSet::only(rank..rank + 1, true));
        }
        // A channel that ends before it is ready may lack its first messages.
        let is_heard_out = loss == Loss::Ended && scope.view.link(rank) == Link::Ready;
        self.agreement.see_dead(rank, true, is_heard_out);
    }

    /// The ranks that are known not to have begun. Before a roll call, those are all connected.
    pub fn awaited(&self, scope: &Scope, roll_call: &RollCall) -> Vec<usize> {
        let awaited = self.agreement.awaited();
        match roll_call.has_begun() {
            true => awaited.find(0..scope.size(), true).collect(),
            false => scope.view.linked().into_iter().filter(|&it| awaited.get(it)).collect(),
        }
    }

    /// `deadline` is that of this rank's call, if it is in one.
    pub fn tick(&mut self, scope: &mut Scope, roll_call: &mut RollCall, deadline: Duration) {
        if !self.spreading.is_awake || self.agreement.known.decision.is_some() {
            return;
        }
        let age = scope.cx.age(self.call.as_ref().map_or(Duration::ZERO, |call| call.started_at));
        if self.call.is_some() || roll_call.is_within(scope, scope.cx.timeout) {
            scope.cx.keep_ticking();
            let present = scope.present();
            for &rank in present.iter().filter(|&&rank| scope.is_silent(rank)) {
                self.agreement.suspect(rank);
                if self.call.is_some() {
                    self.lose(scope, rank, Loss::Silent);
                }
            }
            scope.query_some(age, &present);
            if roll_call.has_begun() && age.has_lasted_another(scope.cx.timeout / 16) {
                self.query_past_the_quiet(scope);
            }
        }
        self.enforce_limits(scope, roll_call, age, deadline);
        self.spreading.tick(scope, &self.agreement, roll_call.has_begun());
    }

    /// Gives up on unconnected ranks that are silent, and after the deadline on those that are late.
    fn enforce_limits(
        &mut self,
        scope: &mut Scope,
        roll_call: &mut RollCall,
        age: Age,
        deadline: Duration,
    ) {
        let Some(call) = &self.call else { return };
        let (timeout, suspects) = (scope.cx.timeout, &self.agreement.known.losses.suspects);
        if age.before >= (timeout / 8).min(deadline / 4) || !suspects.is_empty() {
            roll_call.call(scope);
        }
        let mut silent = roll_call.unanswered(scope, timeout / 4).zip(suspects, bool::min);
        silent.merge(&roll_call.unanswered(scope, timeout));
        self.agreement.give_up(&silent.zip(&ready(scope), |it, is_ready| it && !is_ready));
        if age.has_doubled(timeout)
            && let late = self.awaited(scope, roll_call)
            && !late.is_empty()
        {
            warn(scope, &call.operation, age, &late);
        }
        if age.before > deadline {
            self.agreement.give_up(&self.agreement.awaited());
        }
    }

    /// Queries the next rank in the ring, and twice as many more as have been slow to answer.
    fn query_past_the_quiet(&self, scope: &mut Scope) {
        let dead = &self.agreement.known.losses.dead;
        let next = scope.ring().filter(|&it| scope.members.is_present(it) && !dead.get(it));
        let next = Vec::from_iter(next.take(MOST_PROBES));
        let is_quiet = |&&it: &&usize| scope.cx.silence_of(scope.id(it)) >= scope.cx.timeout / 32;
        let quiet = next.iter().take_while(is_quiet).count();
        let is_bridged = next.get(quiet).is_some_and(|&rank| scope.is_connected(rank));
        scope.query(next.into_iter().take(if is_bridged { quiet + 1 } else { 2 * quiet + 1 }));
    }

    /// Takes the agreement as far as it can go on what has been heard. Returns the peers to expel.
    pub fn advance(&mut self, scope: &mut Scope) -> Vec<PeerId> {
        if scope.members.has_left() {
            return Vec::new();
        }
        self.agreement.advance(|| ready(scope));
        self.spreading.flood(scope, &mut self.agreement);
        let Knowledge { decision, losses, .. } = &self.agreement.known;
        if decision.is_none() && scope.members.is_sparse {
            scope.close_ring(&losses.dead, self.spreading.is_awake);
        }
        let is_over = decision.is_some() || self.agreement.doubtful.is_some();
        let Some(call) = self.call.take_if(|_| is_over) else {
            if self.call.is_some() {
                self.spreading.report(scope, &self.agreement);
            }
            return Vec::new();
        };
        let reason = match decision {
            Some(decision) if decision.survivors.get(scope.rank()) => {
                return succeed(scope, decision, call.joiners);
            }
            Some(Decision { survivors, .. }) => {
                let survivors =
                    scope.job_ranks(&Vec::from_iter(survivors.find(0..scope.size(), true)));
                format!(
                    "ranks {survivors:?} went on while it was silent or late, or cut off from one of them"
                )
            }
            None => {
                let missing = scope.job_ranks(self.agreement.doubtful.as_deref().unwrap_or(&[]));
                format!("ranks {missing:?} may be going on elsewhere, and it has no majority")
            }
        };
        let (rank, job_rank) = (scope.rank(), scope.own_name().in_job);
        scope.emit(TeamEvent::Decided(Err(Error::Expelled { rank, job_rank, reason })));
        Vec::new()
    }
}

/// A member that may be running, but that this rank has expelled, been expelled by, or lost its data
/// connection with. The other members may know nothing of that.
fn broken_with(scope: &Scope) -> Option<usize> {
    let is_cut_off =
        |&rank: &usize| matches!(scope.cx.losses.get(&scope.id(rank)), Some((Loss::Silent, _)));
    let is_broken = |&rank: &usize| scope.view.data_network(rank).is_some_and(|it| it.is_broken);
    let cut_off = scope.members.gone.keys().copied().filter(is_cut_off);
    cut_off.chain(scope.present().into_iter().filter(is_broken)).max()
}

/// The members to which this rank's channel is ready, or was when it ended.
fn ready(scope: &Scope) -> RankSet {
    let mut ready = RankSet::default();
    for rank in scope.view.linked() {
        ready.raise(rank, scope.view.link(rank) == Link::Ready);
    }
    ready
}

/// Acts on a decision that includes this rank. Returns the peers to expel.
fn succeed(scope: &mut Scope, decision: &Decision, joiners: Vec<PeerId>) -> Vec<PeerId> {
    let (all, completed) = (0..scope.size(), decision.completed);
    for rank in decision.ended.find(all.clone(), true) {
        if scope.cx.can_reach(scope.id(rank)) && scope.view.link(rank) == Link::Unused {
            scope.cx.act(scope.id(rank), PeerAction::NoteEnded);
        }
    }
    let admits_joiners = !joiners.is_empty() && completed >= scope.completed();
    let mut old_ranks = decision.survivors.clone();
    if admits_joiners {
        // The joiners already have the member list, so ranks lost just now stay on it.
        old_ranks = RankSet::only(all.clone(), true);
        joiners.into_iter().for_each(|peer| scope.cx.act(peer, PeerAction::Admit));
    }
    scope.emit(TeamEvent::Decided(Ok(Successor { old_ranks, admits_joiners, completed })));
    decision.expelled.find(all, true).map(|rank| scope.id(rank)).collect()
}
