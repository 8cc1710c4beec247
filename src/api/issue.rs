//! From a call to a request: the one place where users' buffers enter the engine.
//!
//! Every call that does not finish on the [fast path](super::fast_path) goes through
//! [`Comm::start`], whether it is typed or not, and whether its buffers are on the host or on a GPU.
//! That function is not generic. It locks the engine, makes a request, adds the buffers to the
//! request's memory, and lets the call put its task on the team's work queue. It then drives the
//! engine for a moment, as many operations can finish at once.
//!
//! When `start` returns, the engine has all that it needs to finish the operation, whatever the user
//! does with the [`Op`]. An owned buffer stays in the `Op`, which gives it to the request if it is
//! dropped, and a leaked `Op` leaks the buffer too. A borrowed buffer has been copied to a staging
//! buffer, because a leaked `Op` would end the borrow.

use std::any::Any;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::buffers::Buffers;
use super::device::DeviceCall;
use super::issuing::{Issued, Issuing, SpanFields};
use super::op::{Op, Output};
use super::request::Request;
use super::{Comm, fail, keyed};
use crate::buffer::{KeepAlive, RawBuffer, Span};
use crate::call::{Caller, OperationKind, Signature};
use crate::engine::{Locked, RequestId};
use crate::error::{Error, Fault, Result};
use crate::team::{RankContext, Task};

/// A call on this many bytes takes much longer than waking the progress thread, so that thread is
/// brought in at once to overlap the call with the caller's computation.
const LONG: usize = 8 << 20;

/// An operation that has been issued by a call that has not yet returned.
struct Started {
    request: RequestId,
    issued: Issued,
    is_long: bool,
}

impl Comm {
    /// Issues one of the library's own operations, whose `Op` gives `buffers` back.
    #[track_caller]
    pub(super) fn issue_with<B: Buffers>(
        &mut self,
        buffers: B,
        submit: impl FnOnce(Issuing) -> Issued + Send,
    ) -> Op<B> {
        let caller = self.caller();
        holding(buffers, |buffers| self.start(buffers, caller, submit))
    }

    /// Issues one of the library's own operations, whose output `finish` turns into the result.
    #[track_caller]
    pub(super) fn issue_computing<T>(
        &mut self,
        finish: fn(Box<dyn Any + Send>) -> Result<T>,
        submit: impl FnOnce(Issuing) -> Issued + Send,
    ) -> Op<T> {
        Op::new(self.start([None, None], self.caller(), submit), Output::Computed(finish))
    }

    /// Makes a request for `buffers`, and lets `submit` start the operation. A buffer without a
    /// guard must come from [`holding`].
    pub(super) fn start(
        &self,
        buffers: [Option<RawBuffer>; 2],
        caller: Caller,
        submit: impl FnOnce(Issuing) -> Issued + Send,
    ) -> Request {
        let mut submit = Some(submit);
        self.start_erased(buffers, caller, &mut |issuing| {
            submit.take().expect("a call is submitted once")(issuing)
        })
    }

    fn start_erased(
        &self,
        mut buffers: [Option<RawBuffer>; 2],
        caller: Caller,
        submit: &mut (dyn FnMut(Issuing) -> Issued + Send),
    ) -> Request {
        if self.engine.generation.is_inherited() {
            return Request::failed(Error::forked());
        }
        let mut device = DeviceCall::new(&mut buffers);
        let is_traced = tracing::span_enabled!(tracing::Level::DEBUG);
        let mut made = None;
        let request = catch_unwind(AssertUnwindSafe(|| {
            let mut span_fields = None;
            let issue = |core: &mut Locked<RankContext>| {
                let team = match self.key {
                    None => Some(core.state.teams.get(self.team)),
                    Some(_) => keyed::parent(&core.state, self.id),
                };
                let Some(team) = &team else {
                    return Ok(Request::failed(keyed::parent_has_gone()));
                };
                let (request, memory) = core.executor.requests.issue();
                made = Some(request);
                // SAFETY: a buffer has a guard, or is in an `Op` that keeps it as `add` asks. Borrowed
                // buffers are staged before the call returns or unwinds.
                let mut add = |index: usize| Some(unsafe { memory.add(buffers[index].take()?) });
                let (send, recv) = (add(0).unwrap_or(Span::EMPTY), add(1));
                let issuing = Issuing {
                    team,
                    key: self.key,
                    memory,
                    spans: [send, recv.unwrap_or(send)],
                    is_in_place: recv.is_none(),
                    caller,
                    request,
                    device: device.as_mut(),
                    span_fields: is_traced.then_some(&mut span_fields),
                };
                let is_long = issuing.bytes() >= LONG;
                let started = Started { request, is_long, issued: submit(issuing) };
                // A span is opened outside the lock, and the operation is driven inside the span.
                if is_traced { Err(started) } else { Ok(self.drive_briefly(core, started)) }
            };
            self.engine.drive(issue).unwrap_or_else(|it| self.drive_in_span(it, span_fields))
        }));
        let request = request.unwrap_or_else(|panic| {
            made.into_iter().for_each(|request| self.abandon(request));
            resume_unwind(panic)
        });
        match device {
            Some(device) => device.launch(self, request),
            None => request,
        }
    }

    /// As `drive_briefly`, inside a span that the operation keeps open until it ends.
    #[cold]
    fn drive_in_span(&self, started: Started, fields: Option<SpanFields>) -> Request {
        let span = fields.map_or_else(tracing::Span::none, |it| it.into_span(self.rank, self.size));
        let (kept, _entered) = (Box::new(span.clone()) as KeepAlive, span.enter());
        self.engine.drive(|core| {
            core.executor.requests.memory(started.request).keep([kept]);
            self.drive_briefly(core, started)
        })
    }

    /// Works on a new operation for a moment. If the operation is then unfinished, it is moved off
    /// its borrowed buffers.
    fn drive_briefly(&self, core: &mut Locked<RankContext>, started: Started) -> Request {
        let Started { request, issued, is_long } = started;
        let borrowed = core.executor.requests.memory(request).borrowed_bytes();
        match issued {
            Issued::Refused(error) => {
                core.detach(request, Vec::new());
                core.unpark();
                core.pass();
                return Request::Ended(Err(error));
            }
            Issued::First
                if core.begin(request, borrowed)
                    && core.executor.requests.has_succeeded(request) =>
            {
                // SAFETY: the call that borrowed the buffers has not returned.
                return Request::Ended(unsafe { core.executor.requests.take_outcome(request) }.0);
            }
            // The fast path has looked for the message, and a program may post many receives.
            Issued::Receiving if borrowed == 0 => {
                core.unpark();
                core.pass();
            }
            Issued::Receiving if core.begin(request, borrowed) => {
                return Request::Running(self.engine.clone(), request);
            }
            _ => {}
        }
        if borrowed > 0
            && let Err(fault) = core.executor.requests.memory(request).stage_all()
        {
            self.fail_with(&core.state, *fault, "copying a borrowed buffer");
            // The pass drops the operation before it can touch the buffer again.
            core.pass();
        }
        if is_long {
            core.executor.alarm.hurry();
        }
        Request::Running(self.engine.clone(), request)
    }

    /// Fails the team after a panic inside a call, which a `tracing` subscriber can cause. The
    /// caller's borrows end as the panic unwinds, so the operation must leave those buffers first.
    #[cold]
    fn abandon(&self, request: RequestId) {
        self.engine.drive(|core| {
            if core.executor.requests.memory(request).stage_all().is_err() {
                std::process::abort();
            }
            let error = Error::aborted(self.members[self.rank], "a call panicked");
            core.state.teams.by_id(self.id).inspect(|team| fail(team, self.key, error));
        });
    }

    /// Fails this team for what went wrong inside `operation`.
    #[cold]
    fn fail_with(&self, context: &RankContext, fault: Fault, operation: &str) {
        let Some(team) = context.teams.by_id(self.id) else { return };
        match self.key {
            None => team.group.record_fault(fault, operation),
            Some(_) => fail(&team, self.key, team.group.error_for(fault, operation)),
        }
    }

    /// Enqueues this rank's departure. Also returns whether that has no operation to wait for.
    #[track_caller]
    pub(super) fn leave(&mut self, confirms: bool) -> (Op<()>, bool) {
        let (progress_thread, mut is_settled) = (self.progress_thread.take(), false);
        let leaving = self.issue_with((), |call| {
            is_settled = call.team.is_settled();
            // Whoever sees this operation end stops the progress thread, if nothing else needs it.
            call.memory.keep(progress_thread.map(|thread| Box::new(thread) as KeepAlive));
            let task = Task::Leave { confirms, has_panicked: std::thread::panicking() };
            call.enqueue(Signature::new(OperationKind::Named("close")), task)
        });
        (leaving, is_settled)
    }
}

/// An `Op` that holds `buffers` for the request that `start` makes from their addresses.
#[inline]
pub(super) fn holding<B: Buffers>(
    buffers: B,
    start: impl FnOnce([Option<RawBuffer>; 2]) -> Request,
) -> Op<B> {
    let mut buffers = MaybeUninit::new(buffers);
    // SAFETY: the value was written just now.
    let request = start(unsafe { buffers.assume_init_mut() }.describe());
    Op::new(request, Output::holding(buffers))
}

/// An operation's output as the type that its call expects. Where that type is the call's `Result`,
/// this is all the `finish` that an `Op` needs.
pub(super) fn unbox<T: 'static>(output: Box<dyn Any + Send>) -> T {
    *output.downcast().expect("an operation's output has the type that its call expects")
}
