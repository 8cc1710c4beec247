//! Going on from a team that has ended: running the [agreement](super::agreement) over the links.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use futures::future::LocalBoxFuture;

use super::agreement::{Ending, Loss, Verdict};
use super::control::News;
use super::watch::Age;
use super::{Job, Peer, Task, Team};
use crate::digest;
use crate::engine::AnyOutput;
use crate::error::{Error, Result};

/// The work of `shrink` or `grow`.
pub(crate) trait Regrouping:
    for<'a> FnOnce(&'a Team, &'a mut Job) -> LocalBoxFuture<'a, Result<AnyOutput>> + 'static
{
}

impl<F> Regrouping for F where
    F: for<'a> FnOnce(&'a Team, &'a mut Job) -> LocalBoxFuture<'a, Result<AnyOutput>> + 'static
{
}

impl Team {
    /// The task that runs `work`. It must be enqueued.
    pub fn regrouping(&self, work: impl Regrouping) -> Task {
        self.regroupings.update(|count| count + 1);
        Task::Regroup(Some(Box::new(work)))
    }

    pub(super) async fn regroup(&self, job: &mut Job) -> Result<AnyOutput, Box<Error>> {
        let Task::Regroup(work) = &mut job.task else { unreachable!("the lane has looked") };
        let _forming = self.context.begin_forming();
        let outcome = work.take().expect("a job runs once")(self, job).await;
        self.regroupings.update(|count| count - 1);
        Ok(outcome?)
    }

    /// Ends the team, and agrees with whoever else does on who goes on. This rank is among those.
    pub async fn agree_on_survivors(&self, job: &Job, is_shrink: bool) -> Result<Verdict> {
        let operation = format!("{} at {}", job.signature, job.caller);
        if self.agreement.borrow().stand().is_some() {
            let problem = "this Comm has been replaced already. Use the one that was returned then";
            return Err(Error::InvalidArgument {
                rank: self.rank,
                operation,
                problem: problem.into(),
            });
        }
        let reason = format!("it has replaced this Comm, by {operation}");
        self.fail(self.aborted(reason));
        if is_shrink {
            self.tell_all(&News::Shrinking);
            self.note_shrinking(self.rank);
        }

        let (started_at, mut age) = (self.context.now(), Age::default());
        let ending = poll_fn(|_| {
            if self.context.now() != started_at + age.now {
                age = Age { before: age.now, now: self.context.now() - started_at };
                self.watch_agreement(job, &operation, age);
            }
            self.take_stands().map_or(Poll::Pending, Poll::Ready)
        });
        let reason = match ending.await {
            Ending::Decided(verdict) if verdict.survivors.contains(&self.rank) => {
                verdict.expelled.iter().for_each(|&rank| self.expel(rank));
                return Ok(verdict);
            }
            Ending::Decided(Verdict { survivors, .. }) => {
                format!(
                    "ranks {:?} went on while it was silent or late",
                    self.job_ranks(&survivors)
                )
            }
            Ending::Resigned(missing) => {
                let missing = self.job_ranks(&missing);
                format!("ranks {missing:?} may be going on elsewhere, and it has no majority")
            }
        };
        Err(Error::Expelled { rank: self.rank, job_rank: self.job_rank(self.rank), reason })
    }

    /// Goes as far as it can on what has been heard.
    fn take_stands(&self) -> Option<Ending> {
        self.vouch_for_the_absent();
        let completed = self.recorder.borrow().completed;
        let mut agreement = self.agreement.borrow_mut();
        while let Some(stand) = agreement.advance(completed) {
            self.tell_all(&News::Stand(stand));
        }
        agreement.stand()?.ending.clone()
    }

    /// Gives up on ranks that are silent, and after the deadline on those that are late.
    fn watch_agreement(&self, job: &Job, operation: &str, age: Age) {
        let config = &self.context.config;
        let deadline = self.executor().requests.deadline(job.request).unwrap_or(config.deadline);
        let mut agreement = self.agreement.borrow_mut();
        let mut late: Vec<_> = agreement.awaited().collect();
        if age.has_doubled(config.timeout) && !late.is_empty() {
            self.warn(age, &late, operation);
        }
        late.retain(|_| age.before > deadline);
        for rank in self.present().filter(|&rank| self.is_silent(rank)).chain(late) {
            agreement.lose(rank, Loss::Silent);
        }
        self.ask_around(age, self.present());
    }

    fn expel(&self, rank: usize) {
        self.peer(rank).inspect(|peer| self.context.local.peers.expel(peer));
    }

    /// The name of the team that replaces this one.
    pub fn successor(&self) -> u64 {
        digest::chain(self.id, "successor")
    }

    /// The peers of `ranks`, with `None` for this one.
    pub fn peers_of(&self, ranks: impl IntoIterator<Item = usize>) -> Vec<Option<Rc<Peer>>> {
        ranks.into_iter().map(|rank| self.peer(rank).cloned()).collect()
    }
}
