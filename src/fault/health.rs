//! How a team fails. Every kind of failure lowers a limit and gives a cause.
//!
//! The limit is the number of the last collective that may still finish. A rank that stops after `n`
//! collectives has done its part in those, so the others may finish them, and only later ones fail.
//! That way a call that has succeeded on one rank is not failed on another by what the first did next.
//!
//! When a call runs into the limit, its rank *aborts locally* (ULFM's revoke): it fixes the error that
//! all its calls in the team return from then on, withdraws its buffers, and tells the others how
//! many collectives it has finished.
//!
//! So in shared memory the others can still finish every collective that a dead rank had finished.
//! Through UCX that holds only if the rank left by closing or dropping its `Comm`.

use std::fmt::Display;

use super::interface::TeamEvent;
use super::members::Scope;
use super::message::{Cause, TeamMessage};
use crate::error::{Error, Fault};

pub(super) struct Health {
    pub limit: u64,
    cause: Option<Cause>,
    pub has_aborted: bool,
    /// Whether a rank has been lost, even if that is not the cause.
    pub has_loss: bool,
    /// The limit that was last gossiped, and whether that was for a fault.
    gossiped: Option<(u64, bool)>,
}

/// An orderly exit is no fault until a call needs the rank that has left.
fn is_fault(cause: &Cause) -> bool {
    !matches!(cause, Cause::Left { has_panicked: false, .. })
}

impl Health {
    pub fn new() -> Health {
        Health { limit: u64::MAX, cause: None, has_aborted: false, has_loss: false, gossiped: None }
    }

    pub fn has_fault(&self) -> bool {
        self.cause.as_ref().is_some_and(is_fault)
    }

    /// The first fault stays the cause.
    pub fn mark_failed(&mut self, scope: &mut Scope, limit: u64, cause: Cause) {
        self.has_loss |= matches!(cause, Cause::Lost { .. });
        if !self.has_fault() && (is_fault(&cause) || limit < self.limit) {
            self.cause = Some(cause);
        }
        self.lower(scope, limit);
    }

    /// Lowers the limit for a cause that has been given already.
    pub fn lower(&mut self, scope: &mut Scope, limit: u64) {
        self.limit = self.limit.min(limit);
        let (limit, has_fault) = (self.limit, self.has_fault());
        let is_departure = matches!(self.cause, Some(Cause::Left { .. }));
        scope.emit(TeamEvent::Limited { limit, has_fault, is_departure });
    }

    pub fn fail(&mut self, scope: &mut Scope, error: Error) {
        self.mark_failed(scope, scope.completed(), Cause::Error(error));
        self.abort(scope, &"the team");
    }

    /// Aborts at once, because `operation` needs a rank that will not do its part.
    pub fn give_up_on(
        &mut self,
        scope: &mut Scope,
        rank: usize,
        reason: String,
        operation: &dyn Display,
    ) {
        self.mark_failed(scope, 0, Cause::Lost { rank, reason });
        self.abort(scope, operation);
    }

    pub fn record_fault(&mut self, scope: &mut Scope, fault: Fault, operation: &dyn Display) {
        let cause = match fault {
            Fault::Lost { peer, reason } => Cause::Lost { rank: peer, reason },
            fault => Cause::Error(fault.into_error(operation, scope.rank(), |it| scope.name(it))),
        };
        self.mark_failed(scope, scope.completed(), cause);
    }

    /// Fails the team if a member's last known calls differ from this rank's.
    pub fn compare_with(&mut self, scope: &mut Scope, rank: usize) {
        let history = scope.members.histories.get(&rank);
        let difference = history.and_then(|it| scope.view.recorder().first_difference(it));
        if let Some(calls) = difference {
            self.fail(scope, Error::mismatch([scope.own_name(), scope.name(rank)], calls));
        }
    }

    /// Aborts locally. Returns the error for `operation`, which from now on is the error for all.
    pub fn abort(&mut self, scope: &mut Scope, operation: &dyn Display) -> Error {
        let error = self.error(scope, operation).expect("only a team that has failed is aborted");
        let (limit, cause) = (scope.completed(), Cause::Error(error.clone()));
        self.cause = Some(cause.clone());
        self.lower(scope, limit);
        if !std::mem::replace(&mut self.has_aborted, true) {
            scope.emit(TeamEvent::Aborted(error.clone()));
            scope.send_to_connected(&TeamMessage::Failed { limit, cause });
        }
        error
    }

    /// The error with which `operation` would fail, if there is a cause.
    pub fn error(&self, scope: &Scope, operation: &dyn Display) -> Option<Error> {
        let lost = |rank: &usize, reason: &str| Error::lost(scope.name(*rank), operation, reason);
        Some(match self.cause.as_ref()? {
            Cause::Left { rank, has_panicked: true } => lost(rank, "it panicked"),
            Cause::Left { rank, .. } => lost(rank, "it left the team without making this call"),
            Cause::Lost { rank, reason } => lost(rank, reason),
            Cause::Error(error) => error.clone(),
        })
    }

    /// The fault in words that name no call.
    pub fn describe(&self, scope: &Scope) -> Option<String> {
        Some(match self.cause.as_ref().filter(|cause| is_fault(cause))? {
            Cause::Left { rank, .. } => format!("rank {} panicked", scope.name(*rank).in_job),
            Cause::Lost { rank, reason } => {
                format!("lost rank {}: {reason}", scope.name(*rank).in_job)
            }
            Cause::Error(error) => error.to_string(),
        })
    }

    /// The message that gives another rank the same limit and cause.
    pub fn message(&self) -> Option<TeamMessage> {
        Some(TeamMessage::Failed { limit: self.limit, cause: self.cause.clone()? })
    }

    /// In a sparse team, passes on what has changed.
    pub fn gossip(&mut self, scope: &mut Scope) {
        let state = Some((self.limit, self.has_fault()));
        if scope.members.is_sparse
            && !scope.members.has_left()
            && std::mem::replace(&mut self.gossiped, state) != state
            && let Some(message) = self.message()
        {
            scope.send_to_connected(&message);
        }
    }
}
