//! The task that runs a team's collectives, one after another in the order of their calls.

use std::any::Any;
use std::hint::cold_path;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{Either, LocalBoxFuture, select};

use super::Team;
use crate::buffer::{CallerBuffers, Memory, Span};
use crate::call::Call;
use crate::call::Caller;
use crate::call::OperationKind;
use crate::call::{Resume, Signature};
use crate::coll::Operation;
use crate::coll::shm::ShmCollective;
use crate::engine::{AnyOutput, RequestId, panic_text, until};
use crate::error::{Error, Fallible, Fault};
use crate::observe::Track;
use crate::permute::Schedule;
use crate::reduce::Reducer;

/// An operation made of several collectives.
pub(crate) type Script =
    Box<dyn for<'a> FnOnce(Operation<'a>) -> LocalBoxFuture<'a, Fallible<AnyOutput>>>;

/// The work of `shrink` or `grow`.
pub(crate) trait Regrouping:
    for<'a> FnOnce(&'a Team, &'a mut Job) -> LocalBoxFuture<'a, Result<AnyOutput, Error>> + 'static
{
}

impl<F> Regrouping for F where
    F: for<'a> FnOnce(&'a Team, &'a mut Job) -> LocalBoxFuture<'a, Result<AnyOutput, Error>>
        + 'static
{
}

pub(crate) enum Task {
    Call(Call, Option<Reducer>),
    Script(Option<Script>),
    /// With the input and the output.
    Permute(Arc<Schedule>, [Span; 2]),
    /// Runs even if the team has failed.
    Regroup(Option<Box<dyn Regrouping>>),
    /// Takes its place in the order, and does nothing.
    Refused,
    /// The last. `confirms` that the others agree with the calls that this rank only sent in.
    Leave {
        confirms: bool,
        has_panicked: bool,
    },
}

pub(crate) struct Job {
    pub request: RequestId,
    pub memory: Rc<Memory>,
    pub signature: Signature,
    pub caller: Caller,
    /// By the rank context's clock.
    pub issued_at: Duration,
    pub task: Task,
}

/// The job under way, as the watch sees it.
#[derive(Clone, Copy)]
pub(super) struct Running {
    pub request: RequestId,
    pub issued_at: Duration,
    pub started_at: Duration,
}

impl Team {
    /// Returns whether the job is first in line.
    #[inline]
    pub fn enqueue(&self, job: Job) -> bool {
        self.queue.borrow_mut().push_back(job);
        self.executor().resume(self.lane)
    }

    /// Tries a small call in shared memory with no job and no task, looking for the peers' posts
    /// `spins` times. If that is not enough, the call must be enqueued next.
    #[inline(always)]
    pub fn attempt(
        &self,
        (signature, caller): (&Signature, Caller),
        call: &Call,
        reducer: Option<&Reducer>,
        memory: &CallerBuffers,
        spins: u32,
    ) -> Result<(), Resume> {
        // The compiler knows the signature's collective for a constant, but loses track of the call's.
        let (Some(control_block), OperationKind::Collective(collective)) =
            (self.backends.shared_memory.control_block(), signature.kind)
        else {
            cold_path();
            return Err(Resume::default());
        };
        let (fingerprint, must_agree) = self.recorder.borrow().next(signature);
        let coll = ShmCollective::new(control_block, memory, reducer, fingerprint);
        if self.running.get().is_none()
            && self.queue.borrow().is_empty()
            && !self.group.forbids(self.recorder.borrow().completed + 1)
            && !must_agree
            && !self.timeline.is_recorded()
            && signature.count != Some(0)
        {
            coll.try_fast(collective, call, spins)?;
            self.recorder.borrow_mut().begin(fingerprint, signature, caller);
            self.complete(signature.synchronises());
            self.counters.count_fast(collective);
            self.counters
                .count_call(signature.kind, call.input.whole.len.max(call.output.whole.len));
            return Ok(());
        }
        cold_path();
        Err(Resume::default())
    }

    /// Whether leaving now would wait for no operation.
    pub fn is_settled(&self) -> bool {
        let has_collectives = self.running.get().is_some() || !self.queue.borrow().is_empty();
        let is_stopped = self.group.forbids(self.recorder.borrow().completed + 1);
        (is_stopped && self.regroupings.get() == 0 || !has_collectives)
            && (self.group.has_fault() || !self.messages.has_calls())
    }

    pub(super) async fn serve(self: Rc<Self>) {
        loop {
            let next = self.queue.borrow_mut().pop_front();
            let Some(mut job) = next else {
                self.executor().rest().await;
                continue;
            };
            let Job { request, issued_at, .. } = job;
            let started_at = self.context.now();
            self.running.set(Some(Running { request, issued_at, started_at }));
            let name = job.signature.kind.name();
            let call = format_args!("{} at {}", job.signature, job.caller);
            self.timeline.start(Track::Collectives, name, call);
            if let Task::Leave { confirms, has_panicked } = job.task {
                drop(job);
                let outcome = Box::pin(self.leave(confirms, has_panicked)).await;
                self.timeline.end(
                    Track::Collectives,
                    name,
                    outcome.as_ref().err().map(Box::as_ref),
                );
                return self.executor().requests.complete(request, outcome.map(|()| None));
            }
            let outcome = match job.task {
                Task::Regroup(_) => Box::pin(self.regroup(&mut job)).await,
                _ => self.perform(&mut job).await,
            };
            self.running.set(None);
            self.timeline.end(Track::Collectives, name, outcome.as_ref().err().map(Box::as_ref));
            drop(job);
            self.executor().requests.complete(request, outcome);
            if !self.queue.borrow().is_empty() {
                self.executor().yield_now().await;
            }
        }
    }

    #[inline]
    pub async fn perform(&self, job: &mut Job) -> Result<AnyOutput, Box<Error>> {
        let number = self.recorder.borrow().completed + 1;
        let ended = if self.group.forbids(number) {
            None
        } else {
            let work = pin!(self.execute(job));
            let work = AssertUnwindSafe(work).catch_unwind();
            // Dropping the work is all it takes to cancel it.
            match select(until(|| self.group.forbids(number)), work).await {
                Either::Left(_) => None,
                Either::Right((Ok(Ok(made)), _)) => return Ok(made),
                Either::Right((Ok(Err(fault)), _)) => Some(fault),
                Either::Right((Err(panic), _)) => Some(self.panicked(panic)),
            }
        };
        Err(Box::pin(self.give_up(job, number, ended)).await.into())
    }

    #[inline]
    async fn execute(&self, job: &mut Job) -> Fallible<AnyOutput> {
        let Job { memory, signature, task, caller, .. } = job;
        let (fingerprint, must_agree) = self.recorder.borrow().next(signature);
        self.recorder.borrow_mut().begin(fingerprint, signature, *caller);
        let width = signature.element.map_or(1, |element| element.width);
        let operation = Operation::new(&self.group, &self.backends, memory, fingerprint, width);
        until(|| self.backends.is_ready()).await;
        // A call without data is a barrier, so that a count of 0 against 8 is noticed on both sides.
        let is_empty = signature.count == Some(0) && matches!(task, Task::Call(..));
        if must_agree || is_empty {
            Box::pin(operation.agree()).await?;
        }
        let made = match task {
            Task::Call(call, reducer) if !is_empty => {
                operation.with_reducer(reducer.as_ref()).run(call).await?;
                None
            }
            Task::Permute(schedule, arrays) => {
                operation.permute(schedule, *arrays).await?;
                None
            }
            Task::Script(script) => script.take().expect("a job runs once")(operation).await?,
            _ => None,
        };
        self.complete(must_agree || is_empty || signature.synchronises());
        Ok(made)
    }

    #[inline(always)]
    fn complete(&self, heard_from_all: bool) {
        let mut recorder = self.recorder.borrow_mut();
        recorder.complete(heard_from_all);
        if let Some(control_block) = self.backends.shared_memory.control_block() {
            control_block.record_completed(recorder.completed);
        }
    }

    async fn give_up(&self, job: &Job, number: u64, fault: Option<Box<Fault>>) -> Error {
        let operation = format!("{} at {}", job.signature, job.caller);
        let error = self.group.give_up(operation, number, fault).await;
        self.gpu.reclaim_buffers().await;
        error
    }

    /// The task that runs `work`. It must be enqueued.
    pub fn regrouping(&self, work: impl Regrouping) -> Task {
        self.regroupings.update(|count| count + 1);
        Task::Regroup(Some(Box::new(work)))
    }

    async fn regroup(&self, job: &mut Job) -> Result<AnyOutput, Box<Error>> {
        let Task::Regroup(work) = &mut job.task else { unreachable!("the caller has looked") };
        let _forming = self.context.begin_forming();
        let outcome = work.take().expect("a job runs once")(self, job).await;
        self.regroupings.update(|count| count - 1);
        Ok(outcome?)
    }

    fn panicked(&self, panic: Box<dyn Any + Send>) -> Box<Fault> {
        self.aborted(format_args!("its operator panicked ({})", panic_text(&*panic))).into()
    }

    async fn leave(self: &Rc<Self>, confirms: bool, has_panicked: bool) -> Result<(), Box<Error>> {
        self.messages.close().await;
        let outcome = self.group.leave(confirms, has_panicked).await.map_err(Box::new);
        self.running.set(None);
        self.retire_stats();
        self.gpu.leave().await;
        self.backends.leave(&self.group).await;
        self.context.depart(self).await;
        outcome
    }
}
