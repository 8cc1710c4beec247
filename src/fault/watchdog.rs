//! The watchdog, which looks at each unfinished operation at each tick.
//!
//! A rank that waits sends *queries* to the ranks that it needs. Their progress threads answer with
//! their latest calls, whatever their programs are doing. The answers tell four cases apart:
//!
//! - The calls differ from this rank's. That is a mismatch, and fails the team at once.
//! - No answer comes within the timeout. The peer is *silent*, so it is frozen or cut off, and is lost.
//! - The peer has not begun the call. It is a *straggler*, which gives warnings from the timeout on,
//!   and an error at the deadline.
//! - The peer answers, but a probe that it sends over the data network does not arrive. It is lost.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::Duration;

use super::context::Age;
use super::cycles;
use super::health::Health;
use super::interface::{Deadline, Link, Output, PeerAction, PendingMessage, Running};
use super::members::{QUERY_PERIOD, Scope};
use super::roll_call::{MOST_PROBES, RollCall};
use super::stragglers::Stragglers;
use crate::error::Error;

/// The watchdog of one team, for the length of one tick.
pub(super) struct Watchdog<'a, 'b> {
    pub scope: &'a mut Scope<'b>,
    pub health: &'a mut Health,
}

impl Watchdog<'_, '_> {
    pub fn watch_message(&mut self, message: PendingMessage, roll_call: &mut RollCall) {
        let PendingMessage { call, peers, issued_at, deadline, abandoned_by } = message;
        let age = self.scope.cx.age(issued_at);
        if age.before.is_zero() || self.health.has_fault() {
            return;
        }
        if let Some(rank) = abandoned_by {
            let reason = "it left the team without its half of this message".into();
            return self.health.give_up_on(self.scope, rank, reason, call);
        }
        let needed = match peers.len() > 2 && self.scope.members.is_sparse {
            true => self.worth_querying(peers, age, roll_call),
            false => peers.to_vec(),
        };
        if self.check_liveness(call, age, &needed) {
            self.check_lateness(call, age, peers, deadline.is_some());
        }
        self.enforce(deadline.map(|limit| Deadline { issued_at, limit }), call, peers);
    }

    /// For a call that waits for any of many `peers`, the linked ones and those that have not answered
    /// the roll call. If the linked have all gone, the first others take their place.
    fn worth_querying(&self, peers: &[usize], age: Age, roll_call: &mut RollCall) -> Vec<usize> {
        let (scope, patience) = (&*self.scope, self.scope.cx.timeout / 8);
        if age.now >= patience {
            roll_call.call(scope);
        }
        let unanswered = roll_call.unanswered(scope, patience);
        let (mut needed, others): (Vec<_>, Vec<_>) =
            peers.iter().partition(|&&rank| scope.view.link(rank) != Link::Unused);
        let dialing = needed.iter().filter(|&&rank| !scope.is_connected(rank)).count();
        let is_alone = needed.is_empty();
        let doubtful = others.into_iter().filter(|&rank| is_alone || unanswered.get(rank));
        needed.extend(doubtful.take(MOST_PROBES.saturating_sub(dialing)));
        needed
    }

    /// Watches a `close` that waits for the rank's messages. Those are watched themselves, so only
    /// the deadline of the `close` is left to enforce.
    pub fn watch_closing(&mut self, deadline: Deadline) {
        let mut operation = None;
        self.scope.view.for_each_message(&mut |message| {
            operation.get_or_insert_with(|| format!("close, with {} pending,", message.call));
        });
        let late = message_peers(self.scope);
        self.enforce([deadline], &operation.as_deref().unwrap_or("close"), &late);
    }

    pub fn watch_collective(&mut self, running: Running, stragglers: &mut Stragglers) {
        let (scope, health) = (&mut *self.scope, &mut *self.health);
        let (age, timeout) = (scope.cx.age(running.started_at), scope.cx.timeout);
        let number = scope.view.recorder().started;
        let Some(call) = scope.view.recorder().get(number).copied() else { return };
        if age.before.is_zero() || health.has_aborted {
            return;
        }
        for rank in Vec::from_iter(scope.members.gone.keys().copied()) {
            // A rank that has left cannot answer, but it may have been ahead of this one.
            health.compare_with(scope, rank);
            // A rank may have been lost before its count in shared memory could be read.
            if let Some(limit) =
                scope.view.completed_in_shared_memory(rank).filter(|_| health.has_loss)
            {
                health.lower(scope, limit);
            }
        }
        // The limit may allow this collective, and yet the data of a failed rank may be lost with it.
        let is_overdue = health.has_fault() && age.now > timeout;
        if health.has_loss && !scope.view.is_advancing_in_shared_memory() || is_overdue {
            return drop(health.abort(scope, &call));
        }
        let idle = scope.cx.now - scope.cx.callback_ran_at.unwrap_or_default();
        let is_stalled = age.now.min(idle) > timeout && number > scope.completed();
        // All others have done their part and gone, so what has not arrived by now never will.
        if is_stalled
            && scope.size() > 1
            && !scope.ring().any(|rank| scope.cx.can_reach(scope.id(rank)))
        {
            let error = Error::system(call, "data that the other ranks sent has not arrived");
            return health.fail(scope, error);
        }

        let limit = running.deadline.map_or(scope.cx.deadline, |it| it.limit);
        stragglers.ask(scope, number, age, limit.min(timeout));
        let (mut late, mut needed) = (stragglers.all(scope, number), scope.present());
        // This rank may not have heard of the stragglers. The ranks that can name them should then report first.
        let defers = late.is_empty()
            && age.now <= scope.cx.deadline.saturating_add(QUERY_PERIOD)
            && needed.len() < scope.members.others_present();
        // Ranks that are all in `grow` or `recover` wait for joiners, for as long as the caller has said.
        let awaits_joiners = late.is_empty() && running.is_recovery;
        // If no rank is late, the missing data may be that of a rank which has left and been cut off.
        if is_stalled && late.is_empty() {
            needed.extend(scope.members.gone.keys().filter(|&&it| scope.is_connected(it)));
        }
        if late.is_empty() {
            let awaits_callback = scope.cx.callback_ran_at == Some(scope.cx.now);
            late = if awaits_callback { vec![scope.rank()] } else { scope.present() };
        }
        if self.check_liveness(&call, age, &needed) && !defers && !awaits_joiners {
            self.check_lateness(&call, age, &late, running.deadline.is_some());
        }
        self.enforce(running.queued.into_iter().chain(running.deadline), &call, &late);
    }

    /// Queries and probes the `needed` ranks. Returns false if one is lost, which ends the team.
    fn check_liveness(&mut self, call: &dyn Display, age: Age, needed: &[usize]) -> bool {
        let scope = &mut *self.scope;
        let timeout = scope.cx.timeout;
        let verdict = |&rank: &usize| {
            Some((rank, scope.cx.unresponsive(scope.id(rank), || scope.view.data_network(rank))?))
        };
        if let Some((rank, reason)) = needed.iter().find_map(verdict) {
            self.health.give_up_on(scope, rank, reason, call);
            return false;
        }
        if age.has_lasted_another(timeout / 4) {
            needed.iter().for_each(|&rank| scope.cx.act(scope.id(rank), PeerAction::Probe));
        }
        scope.query_some(age, needed);
        true
    }

    /// Warns about the `late` ranks and enforces the team's deadline, unless the call has its own.
    fn check_lateness(&mut self, call: &dyn Display, age: Age, late: &[usize], has_deadline: bool) {
        let (timeout, deadline) = (self.scope.cx.timeout, self.scope.cx.deadline);
        // The shrinker makes no other call until this rank joins it, which this rank may do only
        // after the present call.
        if age.now > timeout
            && let Some(rank) = cycles::stuck_shrinker(self.scope, late)
        {
            let reason =
                "it is in `shrink` on another team, and waits there for a rank of this one";
            self.health.fail(self.scope, Error::aborted(self.scope.name(rank), reason));
        } else if !has_deadline && age.before > deadline {
            self.time_out(call, late, deadline, "UNISONO_DEADLINE");
        } else if !has_deadline && age.has_doubled(timeout) {
            warn(self.scope, call, age, late);
        }
    }

    /// Enforces deadlines that the user has given to single calls.
    fn enforce(
        &mut self,
        deadlines: impl IntoIterator<Item = Deadline>,
        call: &dyn Display,
        late: &[usize],
    ) {
        for Deadline { issued_at, limit } in deadlines {
            if self.scope.cx.now - issued_at > limit.saturating_add(self.scope.cx.tick) {
                self.time_out(call, late, limit, "the call's deadline");
            }
        }
    }

    fn time_out(&mut self, call: &dyn Display, late: &[usize], waited: Duration, setting: &str) {
        let scope = &mut *self.scope;
        let operation = format!("{call} on rank {}", scope.own_name().in_job);
        let error =
            Error::timeout(late.iter().map(|&it| scope.name(it)), operation, (waited, setting));
        self.health.fail(scope, error.with_finding(cycles::describe(scope, late)));
    }
}

/// One late rank can hold up thousands of calls, so a warning silences those that would soon follow it.
pub(super) fn warn(scope: &mut Scope, call: &dyn Display, age: Age, late: &[usize]) {
    if scope.cx.warned_at.is_some_and(|at| scope.cx.now - at < scope.cx.timeout / 2) {
        return;
    }
    scope.cx.warned_at = Some(scope.cx.now);
    let (rank, waited, ranks) =
        (scope.own_name().in_job, age.now.as_secs_f32(), scope.job_ranks(late));
    let cycle = cycles::describe(scope, late).map(|it| format!(". {it}")).unwrap_or_default();
    let text = format!("rank {rank} has waited {waited:.0} s for ranks {ranks:?} in {call}{cycle}");
    scope.cx.emit(Output::Warn(text));
}

/// The ranks at the other ends of the pending sends and receives.
pub(super) fn message_peers(scope: &Scope) -> Vec<usize> {
    let mut peers = BTreeSet::new();
    scope.view.for_each_message(&mut |message| peers.extend(message.peers));
    peers.into_iter().collect()
}
