//! The machine's state for one team, and the routing of that team's inputs to the protocols.

use std::collections::BTreeSet;
use std::time::Duration;

use super::cycles::{self, OWN_WAITS};
use super::health::Health;
use super::interface::{Activity, Presence, TeamEvent, TeamInput};
use super::members::Scope;
use super::message::{Cause, TeamMessage, Wait};
use super::recovery::Recovery;
use super::roll_call::RollCall;
use super::stragglers::Stragglers;
use super::watchdog::{Watchdog, message_peers};
use crate::bootstrap::PeerId;
use crate::error::{Error, Loss};

/// `unisono status` lists a rank as awaited once it has not answered for this long.
const QUIET: Duration = Duration::from_millis(200);

pub(super) struct TeamState {
    pub health: Health,
    pub recovery: Recovery,
    stragglers: Stragglers,
    pub roll_call: RollCall,
    /// Set from when this rank asks to leave until it has left.
    leaving: Option<Leaving>,
}

#[derive(Clone, Copy)]
struct Leaving {
    confirms: bool,
    has_panicked: bool,
}

impl TeamState {
    pub fn new(rank: usize, size: usize) -> TeamState {
        let (health, recovery) = (Health::new(), Recovery::new(rank, size));
        let (stragglers, roll_call, leaving) = Default::default();
        TeamState { health, recovery, stragglers, roll_call, leaving }
    }

    pub fn handle(&mut self, scope: &mut Scope, input: TeamInput) {
        match input {
            TeamInput::Fail(error) => self.health.fail(scope, error),
            TeamInput::Fault(fault, operation) => self.health.record_fault(scope, fault, operation),
            TeamInput::Abort(operation) => drop(self.health.abort(scope, operation)),
            TeamInput::Send(rank, layer, bytes) => {
                scope.send(rank, TeamMessage::Upper(layer, bytes))
            }
            TeamInput::Recover { operation, .. } if self.recovery.agreement.has_begun() => {
                let problem =
                    "this Comm has been replaced already. Use the one that was returned then";
                let error = Error::invalid(scope.rank(), operation, problem);
                scope.emit(TeamEvent::Decided(Err(error)));
            }
            TeamInput::Recover { operation, joiners } => {
                let reason = format!("it has replaced this Comm, by {operation}");
                self.health.fail(scope, Error::aborted(scope.own_name(), reason));
                self.join_agreement().begin(scope, operation, joiners);
            }
            TeamInput::Leave { confirms, has_panicked } => {
                self.leaving = Some(Leaving { confirms, has_panicked });
                if confirms {
                    scope.query(unconfirmed(scope));
                }
            }
        }
    }

    pub fn receive(&mut self, scope: &mut Scope, from: usize, message: TeamMessage) {
        match message {
            TeamMessage::Position { history, .. } => {
                scope.members.histories.insert(from, history);
                self.health.compare_with(scope, from);
            }
            TeamMessage::Positions(positions) => self.stragglers.hear(scope, &positions),
            TeamMessage::RollCall(answers) => self.roll_call.hear(scope, &answers),
            TeamMessage::Failed { limit, cause } => self.health.mark_failed(scope, limit, cause),
            TeamMessage::Left { completed, history, has_panicked } => {
                self.recovery.agreement.see_dead(from, false, true);
                self.stragglers.refresh(scope);
                scope.remove(from, Presence::Left);
                scope.members.histories.insert(from, history);
                self.health.compare_with(scope, from);
                self.health.mark_failed(scope, completed, Cause::Left { rank: from, has_panicked });
            }
            TeamMessage::Agreement { knowledge, shrinker } => {
                self.join_agreement().hear(*knowledge, shrinker)
            }
            TeamMessage::Upper(layer, bytes) => scope.emit(TeamEvent::Received(from, layer, bytes)),
        }
        self.health.gossip(scope);
    }

    /// Only an agreement closes every gap in the ring, so a round from before may have missed ranks.
    fn join_agreement(&mut self) -> &mut Recovery {
        if !self.recovery.is_awake() {
            self.roll_call.forget_rounds();
        }
        &mut self.recovery
    }

    /// Begins a new channel to a member with all that it would have been sent by now.
    pub fn greet(&self, scope: &mut Scope, rank: usize) {
        let news =
            [self.health.message(), self.recovery.message(scope, true), self.roll_call.message()];
        news.into_iter().flatten().for_each(|message| scope.send(rank, message));
    }

    /// No more will be heard from a member.
    pub fn lose(&mut self, scope: &mut Scope, rank: usize, loss: Loss, reason: &str) {
        self.recovery.lose(scope, rank, loss);
        if !scope.members.is_present(rank) {
            return;
        }
        scope.remove(rank, Presence::Lost);
        if (scope.rank() + 1) % scope.size() == rank || !scope.has_ended_unseen(rank) {
            // Over a network, the member's part of the running collective may have arrived or not.
            // The limit allows that collective, and the watchdog aborts it if it stalls.
            let limit = scope.view.completed_in_shared_memory(rank);
            let limit = limit.unwrap_or_else(|| scope.view.recorder().started);
            self.health.mark_failed(scope, limit, Cause::Lost { rank, reason: reason.into() });
            self.health.gossip(scope);
        }
    }

    pub fn tick(&mut self, scope: &mut Scope) {
        let view = scope.view;
        let mut limit = scope.cx.deadline;
        let mut watchdog = Watchdog { scope, health: &mut self.health };
        if let Some(running) = view.running() {
            let deadline = running.deadline;
            match running.awaits_messages {
                true => deadline.into_iter().for_each(|deadline| watchdog.watch_closing(deadline)),
                false => watchdog.watch_collective(running, &mut self.stragglers),
            }
            limit = deadline.map_or(limit, |it| it.limit);
        }
        view.for_each_message(&mut |message| watchdog.watch_message(message, &mut self.roll_call));
        self.recovery.tick(scope, &mut self.roll_call, limit);
        self.roll_call.tick(scope);
        if !self.health.has_fault() {
            self.stragglers.tick(scope);
        }
    }

    /// Leaves the team if this rank has asked to, and need not wait any longer. Returns the messages
    /// for the members that connect only later.
    pub fn try_to_leave(&mut self, scope: &mut Scope) -> Option<Vec<TeamMessage>> {
        let Leaving { confirms, has_panicked } = self.leaving?;
        let completed = scope.completed();
        let has_failed = confirms && (completed > self.health.limit || self.health.has_aborted);
        let is_unconfirmed = confirms && !unconfirmed(scope).is_empty();
        let result = match has_failed || is_unconfirmed && self.health.has_fault() {
            true => Err(self.health.abort(scope, &"close")),
            false if is_unconfirmed => return None,
            false => Ok(()),
        };
        self.leaving = None;
        let history = scope.view.recorder().history();
        let left = |history| TeamMessage::Left { completed, history, has_panicked };
        scope.send_to_connected(&left(history.clone()));
        scope.remove(scope.rank(), Presence::Left);
        scope.emit(TeamEvent::Left(result));
        Some(
            self.recovery
                .message(scope, false)
                .into_iter()
                .chain([left(history.into_last())])
                .collect(),
        )
    }

    /// Fails this team because the rank `shrinker` of the job is shrinking an ancestor, whose own
    /// error is `failure`. The running collective may still finish, but no later one.
    pub fn stop_for_ancestor(
        &mut self,
        scope: &mut Scope,
        shrinker: usize,
        failure: Option<Error>,
        is_owner: bool,
    ) {
        let member = |job_rank| (0..scope.size()).find(|&it| scope.name(it).in_job == job_rank);
        let aborted = |detail: &str| {
            let reason =
                format!("rank {shrinker} is shrinking a team that this one derives from{detail}");
            Cause::Error(Error::aborted(
                scope.name(member(shrinker).unwrap_or(scope.rank())),
                reason,
            ))
        };
        let cause = match failure {
            Some(error) if is_owner => Cause::Error(error),
            Some(Error::PeerLost { job_rank, reason, .. }) => match member(job_rank) {
                Some(rank) => Cause::Lost { rank, reason },
                None => aborted(&format!(", which lost rank {job_rank} ({reason})")),
            },
            _ => aborted(""),
        };
        let started = scope.view.recorder().started;
        self.health.mark_failed(scope, started, cause);
        self.health.message().inspect(|message| scope.send_to_connected(message));
    }

    pub fn is_recovering(&self) -> bool {
        self.recovery.agreement.has_begun()
    }

    /// Adds what this rank is waiting for in this team to `waits`, as far as there is room.
    pub fn add_waits(&self, scope: &Scope, asker: PeerId, waits: &mut Vec<Wait>) {
        if let Some(running) = scope.view.running() {
            let (age, recorder) = (scope.cx.now - running.started_at, scope.view.recorder());
            if self.recovery.agreement.has_begun() {
                let awaited = self.recovery.awaited(scope, &self.roll_call);
                let wait = cycles::wait(scope, &"shrink", &awaited, asker);
                waits.insert(0, Wait { is_stuck_shrink: age > scope.cx.timeout, ..wait });
            // Until the others have been queried, all of them look late.
            } else if let Some(call) =
                recorder.get(recorder.completed + 1).filter(|_| !age.is_zero())
            {
                waits.insert(
                    0,
                    cycles::wait(scope, call, &self.stragglers.all(scope, call.number), asker),
                );
            }
            waits.truncate(OWN_WAITS);
        }
        scope.view.for_each_message(&mut |message| {
            if waits.len() < OWN_WAITS {
                waits.push(cycles::wait(scope, message.call, message.peers, asker));
            }
        });
    }

    pub fn activity(&self, scope: &Scope) -> Activity {
        let (recorder, running) = (scope.view.recorder(), scope.view.running());
        let holding_up = |number| {
            let is_quiet = |&rank: &usize| scope.cx.silence_of(scope.id(rank)) > QUIET;
            let late = self.stragglers.all(scope, number).into_iter();
            let late = late.filter(|&rank| scope.members.is_present(rank));
            Vec::from_iter(BTreeSet::from_iter(
                late.chain(scope.present().into_iter().filter(is_quiet)),
            ))
        };
        let (call, awaited) = match recorder.get(recorder.completed + 1) {
            Some(call) if !self.health.has_aborted => (call.to_string(), holding_up(call.number)),
            _ if self.is_recovering() => {
                ("shrink or grow".into(), self.recovery.awaited(scope, &self.roll_call))
            }
            _ if running.as_ref().is_some_and(|it| it.awaits_messages) => {
                ("close".into(), message_peers(scope))
            }
            _ => ("close".into(), holding_up(recorder.completed)),
        };
        let mut messages = Vec::new();
        scope.view.for_each_message(&mut |message| messages.push(message.call.to_string()));
        Activity {
            messages,
            current: running.map(|running| (call, scope.cx.now - running.started_at)),
            awaited: scope.job_ranks(&awaited),
            failure: self.health.describe(scope),
        }
    }
}

/// The ranks that have yet to show that they made this rank's last collective too.
fn unconfirmed(scope: &Scope) -> Vec<usize> {
    let recorder = scope.view.recorder();
    match recorder.completed == recorder.confirmed {
        true => Vec::new(),
        false => scope.stragglers(recorder.completed),
    }
}
