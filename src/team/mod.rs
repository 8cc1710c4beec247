//! What stands behind a [`Comm`](crate::Comm). All of it lives under the engine's lock.
//!
//! A rank has one [`RankContext`], which holds its teams and its fault machine. A [`Team`] is put
//! together from parts that know nothing of each other and share only a [`Group`]: the backends for
//! host memory, the GPU state, the matcher of messages, and the [`WorkQueue`]. The team's own job is to
//! run the queue's collectives in [order], and to end all of its parts when the rank leaves.

mod context;
mod joining;
mod keyed;
mod order;
mod preload;
mod queue;
mod report;
mod startup;
mod stats;
mod verdict;

use std::cell::{Cell, OnceCell};
use std::hint::cold_path;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;

pub(crate) use context::RankContext;
use futures::FutureExt;
use futures::future::{Either, select};
pub(crate) use joining::Admission;
pub use preload::preload;
pub(crate) use queue::{Job, Task};
pub(crate) use report::{Report, TeamReport};
pub(crate) use startup::StartingRank;

use self::keyed::KeyedTeams;
use self::order::Place;
use self::queue::WorkQueue;
use crate::buffer::CallerBuffers;
use crate::call::{Call, Caller, Collective, Resume, Signature};
use crate::coll::shm::{RankBlock, ShmCollective};
use crate::coll::{Backends, Operation, try_two_ranks};
use crate::engine::{AnyOutput, outlined, until};
use crate::error::{Error, Fallible};
use crate::fault::Series;
use crate::gpu::TeamGpu;
use crate::group::Group;
use crate::p2p::Messages;
use crate::reduce::Reducer;

pub(crate) struct Team {
    pub group: Rc<Group>,
    pub context: Rc<RankContext>,
    pub queue: WorkQueue,
    pub backends: Backends,
    pub gpu: Rc<TeamGpu>,
    pub messages: Rc<Messages>,
    pub keyed: Rc<KeyedTeams>,
    /// The fault machine gives this as the team forms.
    pub series: OnceCell<Arc<Series>>,
    /// Whether the team's figures have passed to its owner or to the rank, as it is leaving.
    has_handed_over_stats: Cell<bool>,
}

impl Team {
    /// `rank_block` is this rank's part of the control block, if all members share memory.
    fn start(
        context: Rc<RankContext>,
        group: Group,
        rank_block: Option<Rc<RankBlock>>,
    ) -> Rc<Team> {
        let group = Rc::new(group);
        let team = Rc::new(Team {
            queue: WorkQueue::new(group.clone()),
            backends: Backends::new(&group, rank_block),
            gpu: TeamGpu::new(group.clone()),
            messages: Messages::new(group.clone()),
            keyed: KeyedTeams::new(group.clone()),
            series: OnceCell::new(),
            has_handed_over_stats: Cell::new(false),
            group,
            context,
        });
        team.queue.spawn(team.clone().serve());
        team
    }

    /// Notes where a member's rank block is. The control block is set up once all are known.
    pub fn set_rank_block(&self, rank: usize, offset: usize) {
        if let Err(error) = self.backends.shared_memory.set_offset(&self.group, rank, offset) {
            self.group.fail(error);
        }
    }

    /// The fast path: tries to finish a short collective with no job and no task, in shared memory or
    /// between two ranks `OVER_TCP`. If that fails, the call must be enqueued next, with the value returned.
    #[inline(always)]
    pub fn try_fast<const OVER_TCP: bool>(
        &self,
        collective: Collective,
        (call, signature): (&Call, &Signature),
        (reducer, memory): (Option<&Reducer>, &CallerBuffers),
        caller: Caller,
    ) -> Result<(), Resume> {
        let group = &*self.group;
        let place = Place::next(group, signature);
        if !OVER_TCP
            && let Some(control_block) = self.backends.shared_memory.control_block()
            && self.may_skip_queue(place)
        {
            ShmCollective::new(control_block, memory, reducer, place.fingerprint)
                .try_fast(collective, call)?;
            group.counters.count_fast(collective);
        } else if !(OVER_TCP
            && self.may_skip_queue(place)
            && try_two_ranks((group, &self.backends), call, (reducer, memory), place.fingerprint))
        {
            cold_path();
            return Err(Resume::default());
        }
        place.begin(caller);
        place.complete(&self.backends);
        group.counters.count_call(signature.kind, call.input.whole.len.max(call.output.whole.len));
        Ok(())
    }

    #[inline(always)]
    fn may_skip_queue(&self, place: Place) -> bool {
        self.queue.is_idle()
            && !place.is_forbidden()
            && !place.needs_barrier
            && !self.group.timeline.is_recorded()
    }

    /// The task that runs the work queue, until this rank has left the team.
    async fn serve(self: Rc<Self>) {
        loop {
            let (job, task) = self.queue.next().await;
            let outcome = match task {
                Task::Leave { confirms, has_panicked } => {
                    let outcome = Box::pin(self.leave(confirms, has_panicked)).await;
                    return self.queue.finish(job, outcome.map(|()| None).map_err(Box::new));
                }
                Task::Recover(recovery) => {
                    let _forming = self.context.begin_forming();
                    recovery(&self, &job).await.map_err(Box::new)
                }
                task => self.run(&job, task).await,
            };
            self.queue.finish(job, outcome);
            if self.queue.waiting() > 0 {
                self.group.executor().yield_now().await;
            }
        }
    }

    /// Runs a task in the next place of the order, unless the team fails first. An error ends the
    /// team on this rank.
    #[inline]
    pub fn run(
        &self,
        job: &Job,
        task: Task,
    ) -> impl Future<Output = Result<AnyOutput, Box<Error>>> {
        outlined(async move {
            let (group, place) = (&self.group, Place::next(&self.group, &job.signature));
            let fault = {
                let work = pin!(self.execute(job, place, task));
                // To cancel the work, it is enough to drop it.
                match select(until(|| place.is_forbidden()), AssertUnwindSafe(work).catch_unwind())
                    .await
                {
                    Either::Left(_) => None,
                    Either::Right((Ok(Ok(output)), _)) => return Ok(output),
                    Either::Right((Ok(Err(fault)), _)) => Some(fault),
                    Either::Right((Err(panic), _)) => Some(group.panicked(&*panic).into()),
                }
            };
            let error = Box::pin(group.give_up(job.describe(), place.number, fault)).await;
            Box::pin(self.gpu.reclaim_buffers()).await;
            Err(error.into())
        })
    }

    #[inline]
    async fn execute(&self, job: &Job, place: Place<'_>, task: Task) -> Fallible<AnyOutput> {
        place.begin(job.caller);
        let width = job.signature.element.map_or(1, |element| element.width);
        let operation =
            Operation::new(&self.group, &self.backends, &job.memory, place.fingerprint, width);
        until(|| self.backends.is_ready()).await;
        if place.needs_barrier {
            Box::pin(operation.agree()).await?;
        }
        let mut output = None;
        match task {
            Task::Call(ref call, ref reducer) if !place.is_empty => {
                operation.with_reducer(reducer.as_ref()).run(call).await?
            }
            Task::Permute(ref schedule, arrays) => operation.permute(schedule, arrays).await?,
            Task::Script(script) => output = script(operation).await?,
            _ => {}
        }
        place.complete(&self.backends);
        Ok(output)
    }

    /// Whether leaving now would wait for no operation.
    pub fn is_settled(&self) -> bool {
        let is_stopped = self.group.forbids(self.group.recorder.borrow().completed + 1);
        (self.queue.is_idle() || is_stopped && !self.queue.has_recovery())
            && (self.group.has_fault() || !self.messages.has_calls())
    }

    pub fn has_left(&self) -> bool {
        self.group.is_gone(self.group.rank)
    }

    async fn leave(&self, confirms: bool, has_panicked: bool) -> Result<(), Error> {
        let group = &self.group;
        self.keyed.close().await;
        self.messages.close().await;
        self.hand_over_stats();
        let outcome = group.leave(confirms, has_panicked).await;
        self.queue.stop_watching();
        self.gpu.leave().await;
        self.backends.leave(group).await;
        self.context.depart(self).await;
        outcome
    }

    /// Has the transports drop what the members sent in vain, now that all of them have left.
    /// `unmatched` has the fingerprints of collectives that only some member has begun, with its rank.
    fn discard_leftovers(&self, unmatched: &[(usize, u64)]) {
        // Until a message has been received, its sender cannot let go of the buffer.
        for &(rank, fingerprint) in unmatched.iter().filter(|_| self.group.has_fault()) {
            let Some(peer) = self.group.peer(rank) else { continue };
            crate::coll::message_keys(fingerprint).for_each(|key| peer.discard(key));
        }
        self.messages.discard_leftovers();
        self.keyed.discard_leftovers();
    }
}
