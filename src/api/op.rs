//! [`Op`]: the handle on a running operation.

use std::any::Any;
use std::fmt;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use crate::buffer::KeepAlive;
use crate::engine::{AnyOutput, Cooperation, Engine, RequestId, Turn, yield_to_runtime};
use crate::error::{Error, Result};
use crate::team::RankContext;

/// An operation that is already running. Await it, on any executor, or [`wait`](Op::wait) for it.
///
/// It gives back the buffers that went into the call.
///
/// # Dropping
/// Dropping an `Op` detaches it, as dropping a `JoinHandle` does: the peers still get this rank's
/// part, and the `Comm` stays usable. Owned buffers are freed when it ends, and a borrowed one holds
/// unspecified values. So `select!` and `timeout` cancel nothing; to go on waiting after them, give
/// them `&mut op`.
#[must_use = "the operation runs anyway, but its result and its errors are lost"]
pub struct Op<T> {
    progress: Progress,
    goods: Goods<T>,
    cooperation: Cooperation,
}

pub(super) enum Progress {
    Running(Arc<Engine<RankContext>>, RequestId),
    Ended(Result<AnyOutput, Box<Error>>),
    Redeemed,
}

impl Progress {
    #[inline]
    fn end_if_inherited(&mut self) {
        if matches!(self, Progress::Running(engine, _) if engine.generation.is_inherited()) {
            *self = Progress::Ended(Err(Error::forked().into()));
        }
    }
}

/// What an `Op` has to give.
pub(super) enum Goods<T> {
    /// The engine has raw pointers into these. `MaybeUninit` keeps moves from invalidating them.
    Buffers(MaybeUninit<T>, fn(T) -> Vec<KeepAlive>),
    /// Something that the operation makes, and how to turn that into a `T`.
    Made(fn(Box<dyn Any + Send>) -> Result<T>),
    /// The buffers of a call that was over when it returned.
    Done(T),
    Given,
}

/// An error, and the buffers of the call that had it. See [`Op::outcome`].
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Failure<T> {
    /// What went wrong.
    pub error: Error,
    /// `None` if UCX may still be using them; they are then freed when it has finished. That never
    /// happens after a bad argument, nor in shared memory. Likewise if a GPU may be using them.
    pub buffers: Option<T>,
}

impl<T> Op<T> {
    #[inline]
    pub(super) fn new(progress: Progress, goods: Goods<T>) -> Op<T> {
        Op { progress, goods, cooperation: Cooperation::default() }
    }

    #[inline(always)]
    pub(super) fn done(buffers: T) -> Op<T> {
        Op::new(Progress::Redeemed, Goods::Done(buffers))
    }

    #[inline(always)]
    fn take_done(&mut self) -> Option<T> {
        if !matches!(self.goods, Goods::Done(_)) {
            return None;
        }
        let Goods::Done(buffers) = std::mem::replace(&mut self.goods, Goods::Given) else {
            return None;
        };
        Some(buffers)
    }

    /// Blocks this thread until the operation has ended. For synchronous code.
    ///
    /// # Errors
    /// As awaiting it.
    #[inline]
    pub fn wait(mut self) -> Result<T> {
        if let Some(buffers) = self.take_done() {
            return Ok(buffers);
        }
        Ok(self.outcome().wait()?)
    }

    /// A future that hands the buffers back beside an error too.
    ///
    /// ```
    /// # let mut comm = unisono::Comm::local(1)?.remove(0);
    /// let failure = comm.broadcast(vec![1, 2, 3], 7).outcome().wait().unwrap_err();
    /// assert_eq!(failure.buffers, Some(vec![1, 2, 3]));
    /// # unisono::Result::<()>::Ok(())
    /// ```
    #[inline]
    pub fn outcome(self) -> Outcome<T> {
        Outcome { op: self }
    }

    /// Replaces the team's deadline for this operation, counting from its call. When it runs out
    /// the team fails on every rank with [`Error::Timeout`], which names the ranks that are late.
    pub fn deadline(mut self, deadline: Duration) -> Op<T> {
        self.progress.end_if_inherited();
        if let Progress::Running(engine, request) = &self.progress {
            engine.lock().executor.requests.set_deadline(*request, deadline);
        }
        self
    }

    /// Where the operation is, unless it is known to have ended.
    #[cfg(feature = "cuda")]
    pub(super) fn running(&mut self) -> Option<(&Engine<RankContext>, RequestId)> {
        self.progress.end_if_inherited();
        let Progress::Running(engine, request) = &self.progress else { return None };
        Some((engine, *request))
    }

    /// Takes the buffers out, and leaves a handle on the operation without them.
    ///
    /// # Safety
    /// It is a running call on buffers that the engine will not touch.
    #[cfg(feature = "cuda")]
    pub(super) unsafe fn unload(mut self) -> (T, Op<()>) {
        let Goods::Buffers(buffers, _) = std::mem::replace(&mut self.goods, Goods::Given) else {
            unreachable!("the call has buffers");
        };
        let progress = std::mem::replace(&mut self.progress, Progress::Redeemed);
        let nothing = Goods::Buffers(MaybeUninit::new(()), |()| Vec::new());
        // SAFETY: that variant holds a value, and has just been taken.
        (unsafe { buffers.assume_init() }, Op::new(progress, nothing))
    }

    #[cold]
    fn detach(&mut self) {
        let buffers = self.goods.give_up();
        self.progress.end_if_inherited();
        if let Progress::Running(engine, request) = &self.progress {
            engine.lock().detach(*request, buffers);
        }
    }

    /// Takes a turn at driving the engine.
    #[inline(never)]
    fn advance(&mut self, waker: &Waker) -> Turn {
        self.progress.end_if_inherited();
        let Progress::Running(engine, request) = &self.progress else { return Turn::Complete };
        let mut core = engine.lock();
        let turn = core.poll(*request, waker);
        if let Turn::Complete = turn {
            let outcome = core.executor.requests.redeem(*request, |outcome, memory, is_in_use| {
                match outcome {
                    // SAFETY: `self` holds the borrows.
                    Ok(_) => unsafe { memory.copy_back() },
                    Err(_) if is_in_use => memory.keep(self.goods.give_up()),
                    Err(_) => {}
                }
                outcome
            });
            drop(core);
            self.progress = Progress::Ended(outcome);
        }
        turn
    }

    #[inline(never)]
    fn redeem(&mut self) -> Result<T, Failure<T>> {
        if let Some(buffers) = self.take_done() {
            return Ok(buffers);
        }
        let Progress::Ended(outcome) = std::mem::replace(&mut self.progress, Progress::Redeemed)
        else {
            panic!("an Op was polled after it had finished");
        };
        let failure = |error, buffers| Failure { error, buffers };
        match (outcome, std::mem::replace(&mut self.goods, Goods::Given)) {
            (outcome, Goods::Buffers(buffers, _)) => {
                // SAFETY: that variant holds a value, and has just been taken.
                let buffers = unsafe { buffers.assume_init() };
                match outcome {
                    Ok(_) => Ok(buffers),
                    Err(error) => Err(failure(*error, Some(buffers))),
                }
            }
            (Ok(Some(made)), Goods::Made(finish)) => {
                finish(made).map_err(|error| failure(error, None))
            }
            (Err(error), _) => Err(failure(*error, None)),
            (Ok(_), _) => unreachable!("an operation that succeeds has something to give"),
        }
    }

    #[inline(always)]
    fn poll_outcome<E: From<Failure<T>>>(&mut self, cx: &mut Context<'_>) -> Poll<Result<T, E>> {
        // A loop of calls that finish at once must still let the runtime's other tasks run.
        let mut cooperation = std::mem::take(&mut self.cooperation);
        let polled = cooperation.poll(
            cx,
            #[inline(always)]
            |cx| match self.take_done() {
                Some(buffers) => Poll::Ready(Ok(buffers)),
                None => self.poll_running(cx),
            },
        );
        self.cooperation = cooperation;
        polled
    }

    #[inline(never)]
    fn poll_running<E: From<Failure<T>>>(&mut self, cx: &mut Context<'_>) -> Poll<Result<T, E>> {
        match self.advance(cx.waker()) {
            Turn::Complete => return Poll::Ready(self.redeem().map_err(E::from)),
            Turn::Yield => yield_to_runtime(cx),
            Turn::Sleep => {}
        }
        Poll::Pending
    }
}

impl<T> Goods<T> {
    /// Gives the buffers up for the engine to keep.
    fn give_up(&mut self) -> Vec<KeepAlive> {
        match std::mem::replace(self, Goods::Given) {
            // SAFETY: that variant holds a value, and has just been taken.
            Goods::Buffers(buffers, keep) => keep(unsafe { buffers.assume_init() }),
            _ => Vec::new(),
        }
    }
}

impl<T> Future for Op<T> {
    type Output = Result<T>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        self.get_mut().poll_outcome(cx)
    }
}

impl<T> futures::future::FusedFuture for Op<T> {
    fn is_terminated(&self) -> bool {
        matches!(self.goods, Goods::Given)
    }
}

impl<T> Unpin for Op<T> {}

impl<T> Drop for Op<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if !matches!(self.progress, Progress::Redeemed) {
            self.detach();
        }
    }
}

impl<T> fmt::Debug for Op<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Op").finish_non_exhaustive()
    }
}

/// The future of [`Op::outcome`]. Dropping it detaches the operation.
#[derive(Debug)]
#[must_use = "the operation runs anyway, but its result and its errors are lost"]
pub struct Outcome<T> {
    op: Op<T>,
}

impl<T> Outcome<T> {
    /// Blocks this thread until the operation has ended. For synchronous code.
    ///
    /// # Errors
    /// As awaiting it.
    #[inline]
    pub fn wait(mut self) -> Result<T, Failure<T>> {
        // Not an executor's `block_on`: this must also work inside one, and outside tokio's budget.
        struct Unpark(Thread);
        impl Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }
        let mut waker = None;
        loop {
            match self.op.advance(waker.as_ref().unwrap_or(Waker::noop())) {
                Turn::Complete => return self.op.redeem(),
                Turn::Yield => {}
                Turn::Sleep if waker.is_some() => thread::park(),
                Turn::Sleep => waker = Some(Arc::new(Unpark(thread::current())).into()),
            }
        }
    }
}

impl<T> Future for Outcome<T> {
    type Output = Result<T, Failure<T>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().op.poll_outcome(cx)
    }
}

impl<T> fmt::Debug for Failure<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failure").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<T> From<Failure<T>> for Error {
    fn from(failure: Failure<T>) -> Error {
        failure.error
    }
}
