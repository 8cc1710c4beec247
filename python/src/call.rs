//! A call that has been issued: what stands behind one `Work`.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::{Duration, Instant};

use futures::FutureExt;
use pyo3::prelude::*;
use unisono::{Op, Received};

use crate::failure::{Failure, Health};
use crate::staging::CopyBack;
use crate::waiting::{Lock, block_on};

/// One of the library's operations. A coalesced call has several.
pub enum Operation {
    Plain(Op<()>),
    /// A receive from any rank, with this rank's number and the bytes that it expects.
    FromAny(Op<Received<()>>, usize, usize),
}

impl Operation {
    fn is_finished(&self) -> bool {
        match self {
            Operation::Plain(op) => op.is_finished(),
            Operation::FromAny(op, ..) => op.is_finished(),
        }
    }

    fn deadline(self, limit: Duration) -> Operation {
        match self {
            Operation::Plain(op) => Operation::Plain(op.deadline(limit)),
            Operation::FromAny(op, rank, len) => Operation::FromAny(op.deadline(limit), rank, len),
        }
    }
}

#[derive(Default)]
pub struct Progress {
    /// The operations whose outcome has not been taken.
    pub operations: VecDeque<Operation>,
    pub copy_backs: Vec<CopyBack>,
    /// The tensors of a call on a side stream, which PyTorch's allocator must not reuse until the
    /// user's stream has waited for that call.
    pub held: Vec<Py<PyAny>>,
    pub is_receive: bool,
    /// The rank that a receive has its message from.
    pub source: Option<usize>,
    failure: Option<Failure>,
    /// The CUDA event behind a receive's copy back, which another call may make on any stream.
    copied: Option<Py<PyAny>>,
}

impl Progress {
    pub fn set_deadline(&mut self, limit: Duration) {
        self.operations = self.operations.drain(..).map(|it| it.deadline(limit)).collect();
    }

    fn poll_first(&mut self, health: &Health, cx: &mut Context) -> Poll<()> {
        let outcome = match &mut self.operations[0] {
            Operation::Plain(op) => ready!(op.poll_unpin(cx)).map_err(|it| health.record(it)),
            Operation::FromAny(op, rank, expected) => match ready!(op.poll_unpin(cx)) {
                Ok(Received { from, len, .. }) if len == *expected => {
                    self.source = Some(from);
                    Ok(())
                }
                Ok(Received { from, len, .. }) => Err(Failure::mismatch(
                    [from, *rank],
                    format!(
                        "the group's rank {from} sent {len} bytes, but its rank {rank} expects {expected}"
                    ),
                )),
                Err(error) => Err(health.record(error)),
            },
        };
        self.operations.pop_front();
        self.failure = self.failure.take().or(outcome.err());
        Poll::Ready(())
    }

    /// Takes the outcomes that are there, without working on the rest. Returns whether all were.
    pub fn collect(&mut self, health: &Health) -> bool {
        let mut cx = Context::from_waker(Waker::noop());
        while self.operations.front().is_some_and(Operation::is_finished)
            && self.poll_first(health, &mut cx).is_ready()
        {}
        self.operations.is_empty()
    }

    pub fn is_refused(&self) -> bool {
        self.failure.as_ref().is_some_and(Failure::is_refusal)
    }

    /// Gives the user's tensors the results of a call that has ended. After an error it can run again.
    pub fn deliver(&mut self, py: Python) -> PyResult<()> {
        if self.failure.is_none() {
            self.copy_backs.iter().try_for_each(|it| it.run(py))?;
            if let Some(copy) = self.copy_backs.last().filter(|_| self.is_receive) {
                self.copied = copy.record_event(py)?;
            }
        }
        self.copy_backs.clear();
        Ok(())
    }

    /// Makes the current stream wait for a receive's copy back.
    fn follow_copies(&self, py: Python) -> PyResult<()> {
        let Some(event) = &self.copied else { return Ok(()) };
        py.import("unisono._cuda")?.call_method1("follow", (event,)).map(drop)
    }

    /// Delivers the results of a call that has ended, or raises its failure.
    pub fn conclude(&mut self, py: Python, health: &Health) -> PyResult<()> {
        self.deliver(py)?;
        self.follow_copies(py)?;
        self.failure.clone().map_or(Ok(()), |failure| Err(health.report(failure)))
    }
}

/// The threads that wait for one call. An operation keeps only one waker, and this is it.
#[derive(Default)]
struct Waiters(Mutex<Vec<Waker>>);

impl Waiters {
    fn add(&self, waker: &Waker) {
        let mut wakers = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !wakers.iter().any(|it| it.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).drain(..).for_each(Waker::wake);
    }
}

pub struct Call {
    progress: Lock<Progress>,
    waiters: Arc<Waiters>,
    health: Arc<Health>,
    issued_at: Instant,
}

impl Call {
    pub fn new(progress: Progress, health: Arc<Health>) -> Arc<Call> {
        let (progress, issued_at) = (Lock::new(progress), Instant::now());
        Arc::new(Call { progress, waiters: Arc::default(), health, issued_at })
    }

    /// Works on the call for a moment. This thread must not hold the GIL.
    fn poll(&self, cx: &mut Context) -> Poll<()> {
        let (mut progress, waker) = (self.progress.lock_detached(), self.waiters.clone().into());
        self.waiters.add(cx.waker());
        while !progress.operations.is_empty() {
            ready!(progress.poll_first(&self.health, &mut Context::from_waker(&waker)));
        }
        waker.wake();
        Poll::Ready(())
    }

    /// Whether the call has ended. It never blocks, so it says no while another thread works on it.
    pub fn has_ended(&self) -> bool {
        let has_ended = self.progress.try_lock().is_some_and(|mut it| it.collect(&self.health));
        if has_ended {
            self.waiters.wake_by_ref();
        }
        has_ended
    }

    /// Whether the call has ended. It waits for a thread that is delivering the results.
    pub fn check_ended(&self, py: Python) -> PyResult<bool> {
        let has_ended = self.progress.lock(py)?.collect(&self.health);
        if has_ended {
            self.waiters.wake_by_ref();
        }
        Ok(has_ended)
    }

    /// Blocks until the call has ended, for at most `timeout` from now if there is one.
    pub fn wait(&self, py: Python, timeout: Option<Duration>) -> PyResult<()> {
        let mut progress = self.progress.lock(py)?;
        if !progress.operations.is_empty() {
            if let Some(timeout) = timeout {
                // A message shows the deadline, which reads better in whole milliseconds.
                let age = Duration::from_millis(self.issued_at.elapsed().as_millis() as u64);
                progress.set_deadline(age.saturating_add(timeout));
            }
            drop(progress);
            block_on(py, poll_fn(|cx| self.poll(cx)))?;
            progress = self.progress.lock(py)?;
        }
        progress.conclude(py, &self.health)
    }

    /// Does what is left of a call that has ended, and that perhaps nobody will wait for.
    pub fn retire(&self, py: Python) -> PyResult<()> {
        let mut progress = self.progress.lock(py)?;
        progress.held.clear();
        progress.deliver(py)
    }

    /// Works on the call for a moment, and retires it if it has ended. Returns whether it has.
    pub fn advance(&self, py: Python) -> PyResult<bool> {
        let has_ended = self.check_ended(py)?
            || py.detach(|| self.poll(&mut Context::from_waker(Waker::noop())).is_ready());
        if has_ended {
            self.retire(py)?;
            self.progress.lock(py)?.follow_copies(py)?;
        }
        Ok(has_ended)
    }

    /// Lets the tensors of a call on a side stream go, and raises what is known of a failure.
    pub fn release(&self, py: Python) -> PyResult<()> {
        let mut progress = self.progress.lock(py)?;
        progress.held.clear();
        progress.collect(&self.health);
        self.waiters.wake_by_ref();
        progress.conclude(py, &self.health)
    }

    /// Whether a call that has ended has no failure.
    pub fn has_succeeded(&self, py: Python) -> PyResult<bool> {
        Ok(self.progress.lock(py)?.failure.is_none())
    }

    pub fn source(&self, py: Python) -> PyResult<Option<usize>> {
        Ok(self.progress.lock(py)?.source)
    }

    /// Gives up if the call is an unfinished receive. Returns whether the call has now ended.
    pub fn cancel_receive(&self, py: Python) -> PyResult<bool> {
        let mut progress = self.progress.lock(py)?;
        if !progress.collect(&self.health) && progress.is_receive {
            progress.operations.clear();
            let problem = "the process group was destroyed before the message came";
            progress.failure = Some(Failure::other(problem));
        }
        self.waiters.wake_by_ref();
        Ok(progress.operations.is_empty())
    }
}
