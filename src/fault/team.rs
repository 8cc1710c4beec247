//! The machine's state for one team, and the routing of that team's inputs to the protocols.

use std::time::Duration;

use super::cycles::{self, OWN_WAITS};
use super::health::Health;
use super::interface::{Activity, Link, Presence, TeamEvent, TeamInput};
use super::members::Scope;
use super::message::{Cause, TeamMessage, Wait};
use super::recovery::Recovery;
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
    /// The rank in the job of the first member that is known to be shrinking the team.
    pub shrinker: Option<usize>,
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
        TeamState {
            health,
            recovery,
            stragglers: Stragglers::default(),
            shrinker: None,
            leaving: None,
        }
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
                let error = Error::InvalidArgument {
                    rank: scope.rank(),
                    operation,
                    problem: problem.into(),
                };
                scope.emit(TeamEvent::Decided(Err(error)));
            }
            TeamInput::Recover { operation, joiners } => {
                let reason = format!("it has replaced this Comm, by {operation}");
                self.health.fail(scope, Error::aborted(scope.own_name(), reason));
                if joiners.is_empty() {
                    scope.send_to_all(&TeamMessage::Shrinking);
                    self.shrinker.get_or_insert(scope.own_name().in_job);
                }
                self.recovery.begin(scope, operation, joiners);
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
            TeamMessage::Position { history, completed, is_query } => {
                if is_query && from < scope.rank() && history.position() > completed {
                    self.stragglers.lower_waiter = (history.position(), scope.cx.now);
                }
                scope.members.all[from].history = history;
                self.health.compare_with(scope, from);
            }
            TeamMessage::Stragglers { number, ranks } => self.stragglers.reported = (number, ranks),
            TeamMessage::Failed { limit, cause } => self.health.mark_failed(scope, limit, cause),
            TeamMessage::Left { completed, history, has_panicked } => {
                self.recovery.lose(scope, from, Loss::Ended);
                scope.remove(from, Presence::Left);
                scope.members.all[from].history = history;
                self.health.compare_with(scope, from);
                self.health.mark_failed(scope, completed, Cause::Left { rank: from, has_panicked });
            }
            TeamMessage::Shrinking => _ = self.shrinker.get_or_insert(scope.name(from).in_job),
            TeamMessage::Paxos(state) => self.recovery.agreement.hear(from, state),
            TeamMessage::Absent(ranks) => self.recovery.note_absent(scope, &ranks),
            TeamMessage::Upper(layer, bytes) => scope.emit(TeamEvent::Received(from, layer, bytes)),
        }
        self.health.gossip(scope);
    }

    /// No more will be heard from a member.
    pub fn lose(&mut self, scope: &mut Scope, rank: usize, loss: Loss, reason: &str) {
        // A channel that ends before it is ready may lack its first messages.
        let is_incomplete = loss == Loss::Ended && scope.view.link(rank) != Link::Ready;
        self.recovery.lose(scope, rank, if is_incomplete { Loss::Reset } else { loss });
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
        let mut watchdog = Watchdog { scope, health: &mut self.health };
        if let Some(running) = view.running() {
            let deadline = running.deadline;
            match running.awaits_messages {
                true => deadline.into_iter().for_each(|deadline| watchdog.watch_closing(deadline)),
                false => watchdog.watch_collective(running, &mut self.stragglers),
            }
            let limit = deadline.map_or(watchdog.scope.cx.deadline, |it| it.limit);
            self.recovery.tick(watchdog.scope, limit);
        }
        view.for_each_message(&mut |message| watchdog.watch_message(message));
    }

    /// Leaves the team if this rank has asked to, and need not wait any longer. Returns the message
    /// for the members that connect only later.
    pub fn try_to_leave(&mut self, scope: &mut Scope) -> Option<TeamMessage> {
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
        Some(left(history.into_last()))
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
                let wait =
                    cycles::wait(scope, &"shrink", &self.recovery.agreement.awaited(), asker);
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
            let is_behind = |rank: usize| scope.members.all[rank].history.position() < number;
            let is_awaited =
                |&rank: &usize| is_behind(rank) || scope.cx.silence_of(scope.id(rank)) > QUIET;
            scope
                .present()
                .into_iter()
                .filter(|&it| scope.is_in_range(it))
                .filter(is_awaited)
                .collect()
        };
        let agreement = &self.recovery.agreement;
        let (call, awaited) = match recorder.get(recorder.completed + 1) {
            Some(call) if !self.health.has_aborted => (call.to_string(), holding_up(call.number)),
            _ if agreement.has_begun() => ("shrink or grow".into(), agreement.awaited()),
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
