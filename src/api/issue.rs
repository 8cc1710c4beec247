//! From a call to a running operation: the one place where users' buffers enter the engine.

use std::any::Any;
use std::cell::Cell;
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::rc::Rc;

use futures::future::LocalBoxFuture;
use tracing::span::EnteredSpan;

use super::Comm;
use super::op::{Goods, Op, Progress};
use crate::buffer::sealed::Sealed;
use crate::buffer::{KeepAlive, Memory, Span, View};
use crate::call::OperationKind;
use crate::call::Signature;
use crate::engine::{Locked, RequestId};
use crate::error::{Error, Fallible, Result};
use crate::team::{DeviceTransfer, Job, Operation, P2pCall, RankContext, Task, Team};

/// A call on this many bytes is worth hiding behind computation, and long beside waking the progress thread.
const LONG: usize = 8 << 20;

/// The buffers of one call: none, one, or a pair.
pub(super) trait Buffers {
    fn views(&mut self) -> [Option<View>; 2];
    fn guards(self) -> Vec<KeepAlive>;

    #[cfg(feature = "cuda")]
    fn claims(&mut self) -> [Option<crate::buffer::Claim>; 2] {
        [None, None]
    }
}

impl Buffers for () {
    fn views(&mut self) -> [Option<View>; 2] {
        [None, None]
    }

    fn guards(self) -> Vec<KeepAlive> {
        Vec::new()
    }
}

impl<B: Sealed> Buffers for B {
    #[inline]
    fn views(&mut self) -> [Option<View>; 2] {
        [Some(self.view()), None]
    }

    fn guards(self) -> Vec<KeepAlive> {
        Vec::from_iter(self.keep())
    }

    #[cfg(feature = "cuda")]
    fn claims(&mut self) -> [Option<crate::buffer::Claim>; 2] {
        [self.claim(), None]
    }
}

impl<A: Sealed, B: Sealed> Buffers for (A, B) {
    #[inline]
    fn views(&mut self) -> [Option<View>; 2] {
        [Some(self.0.view()), Some(self.1.view())]
    }

    fn guards(self) -> Vec<KeepAlive> {
        self.0.keep().into_iter().chain(self.1.keep()).collect()
    }

    #[cfg(feature = "cuda")]
    fn claims(&mut self) -> [Option<crate::buffer::Claim>; 2] {
        [self.0.claim(), self.1.claim()]
    }
}

/// A call on its way into the engine.
pub(super) struct Issuing<'a> {
    pub team: &'a Rc<Team>,
    pub memory: Rc<Memory>,
    /// The call's buffers, in the order of its arguments. One buffer stands in both places.
    pub spans: [Span; 2],
    pub is_in_place: bool,
    pub caller: &'static Location<'static>,
    pub request: RequestId,
    /// Where to describe the call, if a `tracing` subscriber may want a span for it.
    label: Option<&'a Cell<Option<Label>>>,
}

/// The fields of an operation's span. A subscriber is a user's code, so the span itself is made,
/// entered and closed only while the engine is unlocked.
struct Label {
    is_message: bool,
    name: &'static str,
    call: String,
}

impl Label {
    /// One handle for the operation to keep, and one that is entered for the rest of the call.
    fn open(self, rank: usize, size: usize) -> (tracing::Span, EnteredSpan) {
        let Label { is_message, name, call } = self;
        let span = match is_message {
            true => tracing::debug_span!("message", name, rank, size, %call),
            false => tracing::debug_span!("collective", name, rank, size, %call),
        };
        (span.clone(), span.entered())
    }
}

/// What became of a call.
pub(super) enum Issued {
    First,
    Queued,
    /// The request is complete, or will be.
    Refused(Error),
}

impl Issuing<'_> {
    /// Puts a collective in line.
    pub fn enqueue(self, signature: Signature, task: Task) -> Issued {
        self.count(signature.kind);
        self.describe(false, signature.kind.name(), signature);
        let Issuing { team, memory, caller, request, .. } = self;
        let job = Job { request, memory, signature, caller, issued_at: team.context.now(), task };
        if team.enqueue(job) { Issued::First } else { Issued::Queued }
    }

    /// Puts an operation made of several collectives in line. It may make a `T`, or an error that
    /// all ranks get and that leaves the team usable.
    pub fn script<T: Send + 'static>(
        self,
        signature: Signature,
        script: impl for<'a> FnOnce(Operation<'a>) -> LocalBoxFuture<'a, Fallible<Result<T>>> + 'static,
    ) -> Issued {
        let boxed = |made| Some(Box::new(made) as Box<dyn Any + Send>);
        let task = Task::Script(Some(Box::new(move |operation| {
            Box::pin(async move { script(operation).await.map(boxed) })
        })));
        self.enqueue(signature, task)
    }

    /// Refuses a collective, which still takes its place in the order.
    #[cold]
    pub fn refuse(self, name: &str, problem: String) -> Issued {
        let error = self.invalid(name, problem);
        self.enqueue(Signature::new(OperationKind::Refused), Task::Refused);
        Issued::Refused(error)
    }

    /// Starts a message.
    pub fn dispatch(
        self,
        p2p_call: P2pCall,
        device_transfer: Option<Rc<dyn DeviceTransfer>>,
    ) -> Issued {
        self.describe(true, p2p_call.name(), p2p_call);
        self.team
            .counters
            .count_call(OperationKind::Named(p2p_call.name()), p2p_call.known_bytes());
        self.team.dispatch(p2p_call, device_transfer, self.request);
        Issued::First
    }

    /// Refuses a call that has no place in the order.
    pub fn dismiss(self, name: &str, problem: String) -> Issued {
        let error = self.invalid(name, problem);
        let Issuing { team, request, .. } = { self };
        team.executor().requests.complete(request, Ok(None));
        Issued::Refused(error)
    }

    fn describe(&self, is_message: bool, name: &'static str, call: impl Display) {
        if let Some(label) = self.label {
            label.set(Some(Label { is_message, name, call: call.to_string() }));
        }
    }

    fn count(&self, kind: OperationKind) {
        self.team.counters.count_call(kind, self.spans[0].len.max(self.spans[1].len));
    }

    fn invalid(&self, name: &str, problem: String) -> Error {
        Error::InvalidArgument {
            rank: self.team.rank,
            operation: format!("{name} at {}", self.caller),
            problem,
        }
    }
}

impl Comm {
    /// Whether a short call may try to finish without being issued, and so without a span.
    #[inline(always)]
    pub(super) fn may_attempt(&self) -> bool {
        !self.engine.generation.is_inherited() && !tracing::span_enabled!(tracing::Level::DEBUG)
    }

    /// Issues a call that gives its buffers back.
    #[inline]
    #[track_caller]
    pub(super) fn issue<B: Buffers>(
        &mut self,
        buffers: B,
        submit: impl FnOnce(Issuing) -> Issued,
    ) -> Op<B> {
        let mut buffers = MaybeUninit::new(buffers);
        // SAFETY: it was initialised just now.
        let views = unsafe { buffers.assume_init_mut() }.views();
        // SAFETY: the `Op` holds the buffers until the operation ends, or gives them to the engine.
        let progress = unsafe { self.start(views, self.caller(), submit) };
        Op::new(progress, Goods::Buffers(buffers, B::guards))
    }

    /// Issues a call whose operation makes a `Result<M>`, which `finish` turns into its result.
    #[track_caller]
    pub(super) fn issue_making<T>(
        &mut self,
        finish: fn(Box<dyn Any + Send>) -> Result<T>,
        submit: impl FnOnce(Issuing) -> Issued,
    ) -> Op<T> {
        // SAFETY: there are no buffers.
        Op::new(unsafe { self.start([None, None], self.caller(), submit) }, Goods::Made(finish))
    }

    /// # Safety
    /// Owned buffers behind `views` must be kept as [`Memory::add`] asks, and lent ones be alive.
    #[inline]
    unsafe fn start(
        &self,
        [first, second]: [Option<View>; 2],
        caller: &'static Location,
        submit: impl FnOnce(Issuing) -> Issued,
    ) -> Progress {
        if self.engine.generation.is_inherited() {
            return Progress::Ended(Err(Error::forked().into()));
        }
        let label = tracing::span_enabled!(tracing::Level::DEBUG).then(Cell::default);
        // It is declared before the lock's guard, and so is dropped after it.
        let mut _entered = None;
        let mut core = self.engine.lock();
        let team = core.state.team(self.team);
        let (request, memory) = core.executor.requests.issue();
        // SAFETY: the caller vouches for owned buffers, and `carry_on` stages lent ones.
        let add = |view| unsafe { memory.add(view) };
        let (is_in_place, first) = (second.is_none(), first.map_or(Span::EMPTY, add));
        let spans = [first, second.map_or(first, add)];
        let issuing = Issuing {
            team: &team,
            memory,
            spans,
            is_in_place,
            caller,
            request,
            label: label.as_ref(),
        };
        let started = catch_unwind(AssertUnwindSafe(|| {
            let issued = submit(issuing);
            if let Some(label) = label.as_ref().and_then(Cell::take) {
                let (span, entered) = core.unlocked(|| label.open(self.rank, self.size));
                core.executor.requests.memory(request).keep([Box::new(span) as KeepAlive]);
                _entered = Some(entered);
            }
            self.carry_on(
                &mut core,
                &team,
                request,
                issued,
                spans.iter().any(|span| span.len >= LONG),
            )
        }));
        // A tracing subscriber can panic in there. The borrows end as that unwinds.
        started.unwrap_or_else(|panic| {
            if core.executor.requests.memory(request).stage_all().is_err() {
                std::process::abort();
            }
            team.fail(team.aborted("a call panicked"));
            resume_unwind(panic)
        })
    }

    /// Works on an operation for a moment. If it is then unfinished, it must need nothing borrowed.
    fn carry_on(
        &self,
        core: &mut Locked<RankContext>,
        team: &Team,
        request: RequestId,
        issued: Issued,
        is_long: bool,
    ) -> Progress {
        let lent = core.executor.requests.memory(request).lent();
        match issued {
            Issued::Refused(error) => {
                core.detach(request, Vec::new());
                core.unpark();
                core.pass();
                return Progress::Ended(Err(error.into()));
            }
            Issued::First
                if core.begin(request, lent) && core.executor.requests.has_succeeded(request) =>
            {
                return Progress::Ended(core.executor.requests.redeem(
                    request,
                    |outcome, memory, _| {
                        // SAFETY: the call that lent the buffers has not returned.
                        unsafe { memory.copy_back() };
                        outcome
                    },
                ));
            }
            _ => {}
        }
        if lent > 0
            && let Err(fault) = core.executor.requests.memory(request).stage_all()
        {
            team.record_fault(*fault, "copying a borrowed buffer");
            // The operation is dropped before it can touch the buffer again.
            core.pass();
        }
        if is_long {
            core.executor.alarm.hurry();
        }
        Progress::Running(self.engine.clone(), request)
    }

    /// Puts leaving in line. Also returns whether it has no operation to wait for.
    #[track_caller]
    pub(super) fn leave(&mut self, confirms: bool) -> (Op<()>, bool) {
        let (progress_thread, mut is_settled) = (self.progress_thread.take(), false);
        let leaving = self.issue((), |call| {
            is_settled = call.team.is_settled();
            // Whoever sees the end of this operation stops the progress thread, if nothing else needs it.
            call.memory.keep(
                progress_thread.map(|progress_thread| Box::new(progress_thread) as KeepAlive),
            );
            let task = Task::Leave { confirms, has_panicked: std::thread::panicking() };
            call.enqueue(Signature::new(OperationKind::Named("close")), task)
        });
        (leaving, is_settled)
    }
}

/// The `finish` of an operation that makes its result as it is.
pub(super) fn as_made<T: 'static>(made: Box<dyn Any + Send>) -> Result<T> {
    *made.downcast().expect("an operation makes what its call expects")
}
