//! [`Op`]: the handle on a running operation.

use std::any::Any;
use std::fmt;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::buffers::Buffers;
use super::request::Request;
use crate::buffer::KeepAlive;
use crate::engine::{Cooperation, Turn, yield_to_runtime};
use crate::error::{Error, Result};
use crate::p2p::Receipt;

/// An operation that is already running. Await it, on any executor, or [`wait`](Op::wait) for it.
///
/// It gives back the buffers that went into the call.
///
/// # Cancel safety
/// Dropping an `Op` detaches it, as dropping a `JoinHandle` does: the peers still get this rank's
/// part, and the `Comm` stays usable. Owned buffers are freed when it ends, and a borrowed one holds
/// unspecified values. So `select!` and `timeout` cancel no collective and no send; to go on waiting
/// after them, give them `&mut op`. A receive is the exception: a dropped one takes no message.
#[must_use = "the operation runs anyway, but its result and its errors are lost"]
pub struct Op<T> {
    pub(super) request: Request,
    output: Output<T>,
    cooperation: Cooperation,
}

/// Where the result of an `Op` comes from.
pub(super) enum Output<T> {
    /// The call's buffers, with [`Buffers::into_guards`] and [`Buffers::note_receipt`]. The engine has
    /// raw pointers into the buffers, and `MaybeUninit` keeps a move of the `Op` from invalidating those.
    Buffers(MaybeUninit<T>, fn(T) -> Vec<KeepAlive>, fn(&mut T, Receipt)),
    /// The operation computes a value, which this function turns into a `T`.
    Computed(fn(Box<dyn Any + Send>) -> Result<T>),
    /// The buffers of a call that finished on the fast path.
    Done(T),
    Taken,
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

impl Op<()> {
    /// The handle on a request that has no buffers to give back.
    pub(super) fn without_buffers(request: Request) -> Op<()> {
        Op::new(request, Output::holding(MaybeUninit::new(())))
    }
}

impl<T> Op<T> {
    #[inline]
    pub(super) fn new(request: Request, output: Output<T>) -> Op<T> {
        Op { request, output, cooperation: Cooperation::default() }
    }

    /// The handle on a call that was refused before it had a request.
    pub(crate) fn failed(error: Error) -> Op<T> {
        Op::new(Request::failed(error), Output::Computed(|_| unreachable!("the call has failed")))
    }

    #[inline(always)]
    pub(super) fn done(buffers: T) -> Op<T> {
        Op::new(Request::Finished, Output::Done(buffers))
    }

    #[inline(always)]
    fn take_done(&mut self) -> Option<T> {
        if let Request::Received(_, message) = &self.request {
            return self.take_received(message.receipt);
        }
        if !matches!(self.output, Output::Done(_)) {
            return None;
        }
        let Output::Done(buffers) = std::mem::replace(&mut self.output, Output::Taken) else {
            return None;
        };
        Some(buffers)
    }

    /// Takes the buffers of a receive that has succeeded.
    fn take_received(&mut self, receipt: Receipt) -> Option<T> {
        let Output::Buffers(_, _, note_receipt) = self.output else { return None };
        let mut buffers = self.output.take_buffers()?;
        note_receipt(&mut buffers, receipt);
        self.request = Request::Finished;
        Some(buffers)
    }

    /// Blocks this thread until the operation has ended. For synchronous code.
    ///
    /// # Errors
    /// As awaiting it.
    #[inline]
    pub fn wait(mut self) -> Result<T> {
        if let Some(buffers) = self.take_done() {
            // Nothing is left in it, so the fast path need not call its destructor.
            std::mem::forget(self);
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
        self.request.set_deadline(deadline);
        self
    }

    /// Whether the operation has ended, so that awaiting it would give its result at once. Unlike a
    /// poll, this does not work on the operation, which advances in the background anyway.
    ///
    /// ```
    /// let mut comms = unisono::Comm::local(2)?;
    /// let barrier = comms[0].barrier();
    /// assert!(!barrier.is_finished());
    /// comms[1].barrier().wait()?;
    /// while !barrier.is_finished() {}
    /// # unisono::Result::<()>::Ok(())
    /// ```
    pub fn is_finished(&self) -> bool {
        self.request.is_finished()
    }

    /// Takes the buffers out, and leaves a handle on the operation without them.
    ///
    /// # Safety
    /// The call is running, has buffers, and the engine will not touch those.
    pub(super) unsafe fn unload(mut self) -> (T, Op<()>) {
        let buffers = self.output.take_buffers().expect("the call has buffers");
        (buffers, Op::without_buffers(std::mem::replace(&mut self.request, Request::Finished)))
    }

    #[cold]
    fn detach(&mut self) {
        self.request.return_message();
        self.request.detach(self.output.take_guards());
    }

    /// The result of an operation that has ended.
    #[inline(never)]
    fn take_result(&mut self) -> Result<T, Failure<T>> {
        if let Some(buffers) = self.take_done() {
            return Ok(buffers);
        }
        if let Some(buffers) = self.request.receipt().and_then(|it| self.take_received(it)) {
            return Ok(buffers);
        }
        let outcome = self.request.take_outcome(&mut || self.output.take_guards());
        let finish = if let Output::Computed(finish) = self.output { Some(finish) } else { None };
        match (outcome, self.output.take_buffers(), finish) {
            (Ok(_), Some(buffers), _) => Ok(buffers),
            (Ok(Some(output)), _, Some(finish)) => {
                finish(output).map_err(|error| Failure { error, buffers: None })
            }
            (Err(error), buffers, _) => Err(Failure { error: *error, buffers }),
            (Ok(_), ..) => unreachable!("an operation that succeeds has a result"),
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
        match self.request.advance(cx.waker()) {
            Turn::Complete => return Poll::Ready(self.take_result().map_err(E::from)),
            Turn::Yield => yield_to_runtime(cx),
            Turn::Sleep => {}
        }
        Poll::Pending
    }
}

impl<T: Buffers> Output<T> {
    /// `buffers` must hold a value.
    #[inline]
    pub(super) fn holding(buffers: MaybeUninit<T>) -> Output<T> {
        Output::Buffers(buffers, T::into_guards, T::note_receipt)
    }
}

impl<T> Output<T> {
    fn take_buffers(&mut self) -> Option<T> {
        let Output::Buffers(buffers, ..) = std::mem::replace(self, Output::Taken) else {
            return None;
        };
        // SAFETY: that variant holds a value, and has just been replaced.
        Some(unsafe { buffers.assume_init() })
    }

    /// Gives the buffers up for the engine to keep.
    fn take_guards(&mut self) -> Vec<KeepAlive> {
        let Output::Buffers(_, into_guards, _) = *self else { return Vec::new() };
        self.take_buffers().map_or_else(Vec::new, into_guards)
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
        matches!(self.output, Output::Taken)
    }
}

impl<T> Unpin for Op<T> {}

impl<T> Drop for Op<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if !matches!(self.request, Request::Finished) {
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
        self.op.request.wait();
        self.op.take_result()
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
