//! A team's work queue: the collectives that this rank has issued and that have not ended.
//!
//! The queue is first in, first out, and one job runs at a time. That is what fixes the order of a
//! team's collectives at the call, whatever the order in which they are awaited. One task of the
//! engine takes the jobs out, and rests while there are none.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::LocalBoxFuture;

use super::Team;
use crate::buffer::{Memory, Span};
use crate::call::{Call, Caller, Signature};
use crate::coll::Operation;
use crate::engine::{AnyOutput, RequestId, TaskId};
use crate::error::{Error, Fallible, Result};
use crate::fault::{self, Deadline};
use crate::group::Group;
use crate::observe::Track;
use crate::permute::Schedule;
use crate::reduce::Reducer;

/// A composite operation, which is made of several collectives and has one place in the order.
pub(crate) type Script =
    Box<dyn for<'a> FnOnce(Operation<'a>) -> LocalBoxFuture<'a, Fallible<AnyOutput>>>;

/// The work of `shrink`, `grow` or `recover`.
pub(crate) type Recovery =
    Box<dyn for<'a> FnOnce(&'a Team, &'a Job) -> LocalBoxFuture<'a, Result<AnyOutput>>>;

/// What a job does.
pub(crate) enum Task {
    Call(Call, Option<Reducer>),
    Script(Script),
    /// An array transpose, with its input and its output.
    Permute(Arc<Schedule>, [Span; 2]),
    /// A call with bad arguments, which takes its place in the order and does nothing.
    Refused,
    /// This runs even if the team has failed.
    Recover(Recovery),
    /// The last task. A rank that `confirms` first makes sure that the others agree with the calls in
    /// which it only sent.
    Leave {
        confirms: bool,
        has_panicked: bool,
    },
}

/// An issued collective, but for its [`Task`].
pub(crate) struct Job {
    pub request: RequestId,
    pub memory: Rc<Memory>,
    pub signature: Signature,
    pub caller: Caller,
    /// By the rank's clock.
    pub issued_at: Duration,
}

impl Job {
    /// The call as an error names it.
    pub fn describe(&self) -> String {
        format!("{} at {}", self.signature, self.caller)
    }
}

pub(crate) struct WorkQueue {
    group: Rc<Group>,
    /// The engine's task that takes the jobs.
    consumer: OnceCell<TaskId>,
    waiting: RefCell<VecDeque<(Job, Task)>>,
    running: Cell<Option<Running>>,
    /// What [`fingerprint_for`](Self::fingerprint_for) said of the latest job.
    last_fingerprint: Cell<Option<u64>>,
}

#[derive(Clone, Copy)]
struct Running {
    request: RequestId,
    issued_at: Duration,
    started_at: Duration,
    is_recovery: bool,
}

impl WorkQueue {
    pub(super) fn new(group: Rc<Group>) -> WorkQueue {
        let (consumer, waiting, running, last_fingerprint) = Default::default();
        WorkQueue { group, consumer, waiting, running, last_fingerprint }
    }

    /// Spawns the task that calls [`next`](Self::next) and [`finish`](Self::finish) in turn.
    pub(super) fn spawn(&self, consumer: impl Future<Output = ()> + 'static) {
        self.consumer.get_or_init(|| self.group.executor().spawn(consumer));
    }

    /// The fingerprint that the next job will have when it runs, if its call has `signature`. That
    /// is unknown behind a recovery, which may or may not take places in the order.
    #[inline]
    pub fn fingerprint_for(&self, signature: &Signature) -> Option<u64> {
        match self.is_idle() {
            true => Some(self.group.recorder.borrow().next(signature).0),
            false => Some(signature.fingerprint_after(self.last_fingerprint.get()?)),
        }
    }

    /// Returns whether nothing is ahead of the job.
    #[inline]
    pub fn push(&self, job: Job, task: Task) -> bool {
        let fingerprint = self.fingerprint_for(&job.signature);
        self.last_fingerprint.set(fingerprint.filter(|_| !matches!(task, Task::Recover(_))));
        self.waiting.borrow_mut().push_back((job, task));
        self.group.executor().resume(*self.consumer.get().expect("the team has formed"))
    }

    /// Waits for a job, which then counts as running.
    #[inline]
    pub(super) async fn next(&self) -> (Job, Task) {
        while self.waiting.borrow().is_empty() {
            self.group.executor().rest().await;
        }
        let (job, task) = self.waiting.borrow_mut().pop_front().expect("a job is waiting");
        let Job { request, issued_at, signature, caller, .. } = &job;
        let (started_at, is_recovery) = (self.group.local.now(), matches!(task, Task::Recover(_)));
        let (request, issued_at) = (*request, *issued_at);
        self.running.set(Some(Running { request, issued_at, started_at, is_recovery }));
        let call = format_args!("{signature} at {caller}");
        self.group.timeline.start(Track::Collectives, signature.kind.name(), call);
        (job, task)
    }

    /// Shows the watchdog a recovery that another team's queue runs, and that has gone on to this team.
    pub fn host_recovery(&self, &Job { request, issued_at, .. }: &Job) {
        let started_at = self.group.local.now();
        self.running.set(Some(Running { request, issued_at, started_at, is_recovery: true }));
    }

    /// Takes the running job out of the watchdog's sight, once it no longer waits for any peer.
    #[inline]
    pub(super) fn stop_watching(&self) {
        self.running.set(None);
    }

    /// Completes the running job's request.
    #[inline]
    pub(super) fn finish(&self, job: Job, outcome: Result<AnyOutput, Box<Error>>) {
        self.stop_watching();
        let Job { request, signature, memory, .. } = job;
        let error = outcome.as_ref().err().map(Box::as_ref);
        self.group.timeline.end(Track::Collectives, signature.kind.name(), error);
        // The request can be reused only if nothing else holds its memory when it completes.
        drop(memory);
        self.group.executor().requests.complete(request, outcome);
    }

    pub(super) fn unfinished(&self) -> usize {
        self.waiting() + usize::from(self.running.get().is_some())
    }

    /// The number of jobs that have not started.
    #[inline]
    pub(super) fn waiting(&self) -> usize {
        self.waiting.borrow().len()
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.running.get().is_none() && self.waiting() == 0
    }

    /// Whether a call of `shrink`, `grow` or `recover` is unfinished.
    pub(super) fn has_recovery(&self) -> bool {
        self.running.get().is_some_and(|running| running.is_recovery)
            || self.waiting.borrow().iter().any(|(_, task)| matches!(task, Task::Recover(_)))
    }

    /// What the watchdog needs to know of the running job and of those behind it.
    pub(super) fn watch(&self, awaits_messages: bool) -> Option<fault::Running> {
        let deadline = |request, issued_at| {
            Some(Deadline { issued_at, limit: self.group.executor().requests.deadline(request)? })
        };
        let (running, waiting) = (self.running.get()?, self.waiting.borrow());
        let queued = waiting.iter().filter_map(|(job, _)| deadline(job.request, job.issued_at));
        Some(fault::Running {
            started_at: running.started_at,
            deadline: deadline(running.request, running.issued_at),
            queued: queued.collect(),
            awaits_messages,
            is_recovery: running.is_recovery,
        })
    }
}
