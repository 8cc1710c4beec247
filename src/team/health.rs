//! How a team ends. There is one path: lower the limit, and say why.
//!
//! A rank that stops after `n` collectives has done its part in those, so the others may still
//! finish them. Only later ones fail. That way a call that was fine on one rank is not failed on
//! another by what the first did next.

use std::cell::{Cell, RefCell};
use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::Team;
use super::control::News;
use crate::bootstrap::blame;
use crate::error::{Error, Fault};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Cause {
    /// Without a panic this is no fault, until a call needs that rank.
    Left {
        rank: usize,
        has_panicked: bool,
    },
    Lost {
        rank: usize,
        reason: String,
    },
    Error(#[serde(with = "crate::error::wire")] Error),
}

impl Cause {
    fn is_fault(&self) -> bool {
        !matches!(self, Cause::Left { has_panicked: false, .. })
    }
}

pub(super) struct Health {
    /// The number of the last collective that may finish.
    limit: Cell<u64>,
    cause: RefCell<Option<Cause>>,
    has_told: Cell<bool>,
    /// Whether a rank has been lost, even if that is not the first cause.
    has_loss: Cell<bool>,
}

impl Health {
    pub fn new() -> Health {
        let (cause, has_told, has_loss) = Default::default();
        Health { limit: Cell::new(u64::MAX), cause, has_told, has_loss }
    }

    /// The first fault stays the cause.
    pub fn mark_failed(&self, limit: u64, cause: Cause) {
        self.has_loss.update(|it| it || matches!(cause, Cause::Lost { .. }));
        if !self.has_fault() && (cause.is_fault() || limit < self.limit.get()) {
            self.cause.replace(Some(cause));
        }
        self.lower(limit);
    }

    /// For a cause that has been given already.
    pub fn lower(&self, limit: u64) {
        self.limit.set(self.limit.get().min(limit));
    }

    #[inline]
    pub fn forbids(&self, collective: u64) -> bool {
        collective > self.limit.get()
    }

    pub fn limit(&self) -> u64 {
        self.limit.get()
    }

    /// What a rank needs in order to be doomed alike.
    pub fn news(&self) -> Option<News> {
        Some(News::Doomed { limit: self.limit(), cause: self.cause.borrow().clone()? })
    }

    pub fn has_fault(&self) -> bool {
        self.cause.borrow().as_ref().is_some_and(Cause::is_fault)
    }

    pub fn has_aborted_locally(&self) -> bool {
        self.has_told.get()
    }

    pub fn is_due_to_leaving(&self) -> bool {
        matches!(*self.cause.borrow(), Some(Cause::Left { .. }))
    }

    pub fn has_loss(&self) -> bool {
        self.has_loss.get()
    }
}

impl Team {
    /// Ends the team on every rank, with `error` unless it has had a fault already.
    pub fn fail(&self, error: Error) {
        self.health.mark_failed(self.recorder.borrow().completed, Cause::Error(error));
        self.abort_locally("the team");
    }

    /// What `operation` would fail with, if the team is doomed.
    pub(super) fn failure(&self, operation: impl Display) -> Option<Error> {
        let lost = |rank: &usize, reason: &str| Error::lost(self.named(*rank), &operation, reason);
        Some(match self.health.cause.borrow().as_ref()? {
            Cause::Left { rank, has_panicked: true } => lost(rank, "it panicked"),
            Cause::Left { rank, .. } => lost(rank, "it left the team without making this call"),
            Cause::Lost { rank, reason } => lost(rank, reason),
            Cause::Error(error) => error.clone(),
        })
    }

    /// What has gone wrong, if anything has.
    pub(super) fn describe_failure(&self) -> Option<String> {
        match self.health.cause.borrow().as_ref()? {
            &Cause::Left { rank, has_panicked } => {
                has_panicked.then(|| format!("rank {} panicked", self.job_rank(rank)))
            }
            Cause::Lost { rank, reason } => {
                Some(format!("lost rank {}: {reason}", self.job_rank(*rank)))
            }
            Cause::Error(error) => Some(error.to_string()),
        }
    }

    /// Stops this rank's part in a doomed team. Returns the error for `operation`, which from now
    /// on is the error for all.
    pub(super) fn abort_locally(&self, operation: impl Display) -> Error {
        let error = self.failure(operation).expect("the team is doomed");
        let completed = self.recorder.borrow().completed;
        self.health.mark_failed(completed, Cause::Error(error.clone()));
        self.health.cause.replace(Some(Cause::Error(error.clone())));
        if !self.health.has_told.replace(true) {
            let own = self.job_rank(self.rank);
            self.executor().log.debug(|| format!("a team has failed on rank {own}: {error}"));
            self.context.note_failure();
            self.control_blocks().for_each(|(_, control_block)| control_block.give_up());
            if let Error::PeerLost { job_rank, .. } | Error::Aborted { job_rank, .. } = error
                && job_rank != own
            {
                blame(&self.context.info.borrow(), job_rank);
            }
            self.tell_linked(&News::Failed { completed, cause: error.clone() });
            self.share_failure(&error);
        }
        self.executor().note_progress();
        error
    }

    /// Dooms the team for what went wrong inside `operation` on this rank.
    pub fn record_fault(&self, fault: Fault, operation: impl Display) {
        let rank = self.job_rank(self.rank);
        let cause = match fault {
            Fault::Lost { peer, reason } => Cause::Lost { rank: peer, reason },
            Fault::Length { peer, sent, expected } => Cause::Error(self.mismatch(
                peer,
                [
                    format!(
                        "{operation}, expecting {expected} bytes from rank {}",
                        self.job_rank(peer)
                    ),
                    format!("that collective, sending {sent} bytes to rank {rank}"),
                ],
            )),
            Fault::System(cause) => {
                Cause::Error(Error::system(format_args!("{operation} on rank {rank}"), cause))
            }
            Fault::Other(error) => Cause::Error(error),
        };
        self.health.mark_failed(self.recorder.borrow().completed, cause);
    }
}
