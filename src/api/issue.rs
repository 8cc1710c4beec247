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
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;

use futures::future::LocalBoxFuture;

use super::buffers::Buffers;
use super::device::DeviceCall;
use super::op::{Op, Output};
use super::request::Request;
use super::{Comm, messages};
use crate::buffer::{KeepAlive, Memory, RawBuffer, Span};
use crate::call::{Call, CallKind, Caller, Checked, Collective, Descriptor};
use crate::call::{OperationKind, Signature};
use crate::coll::Operation;
use crate::engine::{Locked, RequestId};
use crate::error::{Error, Fallible, Result};
use crate::p2p::P2pCall;
use crate::reduce::AnyOperator;
use crate::team::{Job, RankContext, Task, Team};

/// A call on this many bytes takes much longer than waking the progress thread, so that thread is
/// brought in at once to overlap the call with the caller's computation.
const LONG: usize = 8 << 20;

/// A call that has its request and is about to get its task. The engine is locked.
pub(super) struct Issuing<'a> {
    pub team: &'a Rc<Team>,
    pub memory: Rc<Memory>,
    /// The send buffer and the receive buffer. A single buffer stands in both places.
    pub spans: [Span; 2],
    pub is_in_place: bool,
    pub caller: Caller,
    pub request: RequestId,
    /// Present if a buffer is on a GPU.
    pub device: Option<&'a mut DeviceCall>,
    /// Where to describe the call, if a `tracing` subscriber wants a span for it.
    span_fields: Option<&'a mut Option<SpanFields>>,
}

/// What became of a call.
pub(super) enum Issued {
    /// Nothing is ahead of the operation, so driving the engine may finish it.
    First,
    Queued,
    /// A receive, which keeps its request until the `Op` gives its result, so that it can be undone.
    Receiving,
    /// The request is complete, or will be without any communication.
    Refused(Error),
}

impl Issuing<'_> {
    /// Puts a collective on the team's work queue. This is where a call on a GPU parts from the others.
    pub fn enqueue(mut self, signature: Signature, task: Task) -> Issued {
        if let Some(device) = self.device.take() {
            return device.enqueue(self, signature, task);
        }
        self.team.group.counters.count_call(signature.kind, self.bytes());
        self.describe(false, signature.kind.name(), &signature);
        let Issuing { team, memory, caller, request, .. } = self;
        let issued_at = team.group.local.now();
        let job = Job { request, memory, signature, caller, issued_at, task };
        if team.enqueue(job) { Issued::First } else { Issued::Queued }
    }

    /// Enqueues an operation that is made of several collectives. Its output is a `T`, or an error
    /// that all ranks get and that leaves the team usable.
    pub fn script<T: Send + 'static>(
        self,
        signature: Signature,
        script: impl for<'a> FnOnce(Operation<'a>) -> LocalBoxFuture<'a, Fallible<Result<T>>> + 'static,
    ) -> Issued {
        let boxed = |output| Some(Box::new(output) as Box<dyn Any + Send>);
        let task = Task::Script(Some(Box::new(move |operation| {
            Box::pin(async move { script(operation).await.map(boxed) })
        })));
        self.enqueue(signature, task)
    }

    /// Refuses a collective, which still takes its place in the order.
    #[cold]
    pub fn refuse(mut self, name: &str, problem: String) -> Issued {
        let error = self.invalid(name, problem);
        self.device = None;
        self.enqueue(Signature::new(OperationKind::Refused), Task::Refused);
        Issued::Refused(error)
    }

    /// Starts a send, a receive, or both.
    pub fn dispatch(mut self, mut call: P2pCall) -> Issued {
        let transfer = match self.device.take().map(|it| it.transfer(&self, &call)).transpose() {
            Ok(transfer) => transfer,
            Err(problem) => return self.dismiss(call.name(), problem),
        };
        call.is_on_device = transfer.is_some();
        self.describe(true, call.name(), &call);
        // The request can be reused only if nothing else holds its memory when it completes.
        let Issuing { team, request, .. } = { self };
        team.messages.start(request, call, transfer);
        if call.recv.is_some() { Issued::Receiving } else { Issued::First }
    }

    /// Refuses a call that has no place in the order.
    pub fn dismiss(self, name: &str, problem: String) -> Issued {
        let error = self.invalid(name, problem);
        // The request can be reused only if nothing else holds its memory when it completes.
        let Issuing { team, request, .. } = { self };
        team.group.executor().requests.complete(request, Ok(None));
        Issued::Refused(error)
    }

    fn collective(self, collective: Collective, descriptor: &mut Descriptor) -> Issued {
        let group = &self.team.group;
        let checked = descriptor.reducer().and_then(|reducer| {
            let place = (group.rank, group.size());
            Ok((descriptor.check(collective, place, self.spans, self.is_in_place)?, reducer))
        });
        // A user's function may own anything, even a `Comm`, so its last handle must be a guard, which
        // is dropped outside the engine's lock.
        if let Some(operator @ AnyOperator::User(..)) = descriptor.operator.take() {
            self.memory.keep([Box::new(operator) as KeepAlive]);
        }
        match checked {
            Ok((Checked { call, signature }, reducer)) => {
                let is_reproducible = group.local.config.reproducible;
                let folds_once =
                    reducer.as_ref().is_some_and(|it| is_reproducible || it.folds_once());
                self.enqueue(
                    signature,
                    Task::Call(Call { folds_once, resume: descriptor.resume, ..call }, reducer),
                )
            }
            Err(problem) => self.refuse(collective.into(), problem),
        }
    }

    fn bytes(&self) -> usize {
        self.spans[0].len.max(self.spans[1].len)
    }

    fn describe(&mut self, is_message: bool, name: &'static str, call: &dyn Display) {
        if let Some(fields) = &mut self.span_fields {
            **fields = Some(SpanFields { is_message, name, call: call.to_string() });
        }
    }

    fn invalid(&self, name: &str, problem: String) -> Error {
        let (rank, operation) = (self.team.group.rank, format!("{name} at {}", self.caller));
        Error::InvalidArgument { rank, operation, problem }
    }
}

/// The fields of an operation's `tracing` span. A subscriber is the user's code, so the span itself
/// is made, entered and closed only while the engine is unlocked.
struct SpanFields {
    is_message: bool,
    name: &'static str,
    call: String,
}

impl SpanFields {
    fn into_span(self, rank: usize, size: usize) -> tracing::Span {
        let SpanFields { is_message, name, call } = self;
        match is_message {
            true => tracing::debug_span!("message", name, rank, size, %call),
            false => tracing::debug_span!("collective", name, rank, size, %call),
        }
    }
}

/// An operation that has been issued by a call that has not yet returned.
struct Started {
    request: RequestId,
    issued: Issued,
    is_long: bool,
}

impl Comm {
    /// Submits a typed call that the fast path did not finish.
    #[inline(never)]
    pub(super) fn submit_with<B: Buffers>(&mut self, call: Descriptor, buffers: B) -> Op<B> {
        self.submit_rest_with(call, buffers, false)
    }

    /// `is_sent` says that the fast path has done the sending half of a `sendrecv`.
    #[inline]
    pub(super) fn submit_rest_with<B: Buffers>(
        &mut self,
        mut call: Descriptor,
        buffers: B,
        is_sent: bool,
    ) -> Op<B> {
        holding(buffers, |buffers| {
            call.buffers = buffers;
            self.submit(&mut call, is_sent)
        })
    }

    /// Issues the call that a descriptor describes, and takes its buffers and its operator.
    pub(super) fn submit(&self, call: &mut Descriptor, is_sent: bool) -> Request {
        self.start(std::mem::take(&mut call.buffers), call.caller, move |issuing| match call.kind {
            CallKind::Collective(collective) => issuing.collective(collective, call),
            CallKind::Message(route) => messages::submit(issuing, route, call, is_sent),
        })
    }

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
    pub(super) fn issue_making<T>(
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
        let (mut made, mut span_fields) = (None, None);
        let issue = |core: &mut Locked<RankContext>| {
            let (request, memory) = core.executor.requests.issue();
            made = Some(request);
            // SAFETY: a buffer has a guard, or is in an `Op` that keeps it as `add` asks. Borrowed
            // buffers are staged before the call returns or unwinds.
            let [send, recv] = buffers.map(|buffer| Some(unsafe { memory.add(buffer?) }));
            let spans = [send, recv.or(send)].map(|span| span.unwrap_or(Span::EMPTY));
            let issuing = Issuing {
                team: &core.state.team(self.team),
                memory,
                spans,
                is_in_place: recv.is_none(),
                caller,
                request,
                device: device.as_mut(),
                span_fields: is_traced.then_some(&mut span_fields),
            };
            Started { request, is_long: issuing.bytes() >= LONG, issued: submit(issuing) }
        };
        let started = catch_unwind(AssertUnwindSafe(|| match is_traced {
            false => Ok(self.engine.drive(move |core| {
                let started = issue(core);
                self.drive_briefly(core, started)
            })),
            true => Err(self.engine.drive(issue)),
        }));
        let request = started.and_then(|started| {
            catch_unwind(AssertUnwindSafe(|| {
                started.unwrap_or_else(|it| self.drive_in_span(it, span_fields))
            }))
        });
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
                return Request::failed(error);
            }
            Issued::First
                if core.begin(request, borrowed)
                    && core.executor.requests.has_succeeded(request) =>
            {
                // SAFETY: the call that borrowed the buffers has not returned.
                return Request::Ended(unsafe { core.executor.requests.take_outcome(request) }.0);
            }
            Issued::Receiving if core.begin(request, borrowed) => {
                return Request::Running(self.engine.clone(), request);
            }
            _ => {}
        }
        if borrowed > 0
            && let Err(fault) = core.executor.requests.memory(request).stage_all()
        {
            core.state.team(self.team).record_fault(*fault, "copying a borrowed buffer");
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
            let team = core.state.team(self.team);
            team.fail(team.group.aborted("a call panicked"));
        });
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

/// The `finish` of an operation whose output is the call's result as it stands.
pub(super) fn as_made<T: 'static>(output: Box<dyn Any + Send>) -> Result<T> {
    *output.downcast().expect("an operation's output has the type that its call expects")
}
