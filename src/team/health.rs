use std::fmt::Display;

use super::Team;
use super::control::News;
use crate::bootstrap::blame;
use crate::error::{Error, Fault};
pub(super) use crate::fault::Cause;
use crate::fault::Layer;
use crate::group::TeamHooks;

impl TeamHooks for Team {
    fn fail(&self, error: Error) {
        self.fail(error);
    }
    fn abort_locally(&self, operation: &dyn Display) -> Error {
        self.abort_locally(operation)
    }
    fn record_fault(&self, fault: Fault, operation: &dyn Display) {
        self.record_fault(fault, operation);
    }
    fn has_left(&self, rank: usize) -> bool {
        self.members[rank].has_left.get()
    }
    fn has_left_in_order(&self, rank: usize) -> bool {
        self.members[rank].has_left_in_order.get()
    }
    fn send(&self, rank: usize, layer: Layer, bytes: Vec<u8>) {
        self.tell(rank, News::Upper(layer, bytes));
    }
}

impl Team {
    pub(super) fn health_news(&self) -> Option<News> {
        Some(News::Doomed {
            limit: self.health.limit(),
            cause: self.health.cause.borrow().clone()?,
        })
    }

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
            self.backends.abort();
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
