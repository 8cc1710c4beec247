//! [`Issuing`]: what a call does with its request while the engine is locked.

use std::any::Any;
use std::fmt::Display;
use std::rc::Rc;

use futures::future::LocalBoxFuture;

use super::DeviceTask;
use super::device::DeviceCall;
use super::keyed::{Key, UNSUPPORTED};
use crate::buffer::{KeepAlive, Memory, Span};
use crate::call::{Call, Caller, Collective, Descriptor, OperationKind, Signature};
use crate::coll::Operation;
use crate::engine::RequestId;
use crate::error::{Error, Fallible, Result};
use crate::p2p::P2pCall;
use crate::reduce::AnyOperator;
use crate::team::{Job, Task, Team};

/// A call that has its request and is about to get its task. The engine is locked.
pub(super) struct Issuing<'a> {
    /// The parent, if the call is on a keyed team and so has a `key`.
    pub team: &'a Rc<Team>,
    pub key: Option<Key>,
    pub memory: Rc<Memory>,
    /// The send buffer and the receive buffer. A single buffer stands in both places.
    pub spans: [Span; 2],
    pub is_in_place: bool,
    pub caller: Caller,
    pub request: RequestId,
    /// Present if a buffer is on a GPU.
    pub device: Option<&'a mut DeviceCall>,
    /// Where to describe the call, if a `tracing` subscriber wants a span for it.
    pub span_fields: Option<&'a mut Option<SpanFields>>,
}

/// What became of a call.
pub(super) enum Issued {
    /// Nothing is ahead of the operation, so driving the engine may finish it.
    First,
    Queued,
    /// A receive, which keeps its request until the `Op` gives its result, so that it can be undone.
    Receiving,
    /// The request is complete, or will be without any communication.
    Refused(Box<Error>),
}

impl Issuing<'_> {
    /// Puts a collective on the team's work queue. This is where a call on a GPU parts from the others.
    pub fn enqueue(mut self, signature: Signature, task: Task) -> Issued {
        if self.key.is_some() && !suits_keyed_team(&signature, &task) {
            return self.dismiss(signature.kind.name(), UNSUPPORTED.into());
        }
        if self.key.is_some() && self.device.take().is_some() {
            return self.refuse(signature.kind.name(), UNSUPPORTED.into());
        }
        let Some(device) = self.device.take() else { return self.push(signature, task) };
        let signature = Signature { is_on_device: true, ..signature };
        match device.convert(self.team, self.request, &signature, task) {
            DeviceTask::Refused(problem) => return self.refuse(signature.kind.name(), problem),
            DeviceTask::Captured(Err(problem)) => {
                return self.dismiss(signature.kind.name(), problem);
            }
            DeviceTask::Captured(Ok(())) => self.complete(),
            DeviceTask::Queued(task) => drop(self.push(signature, task)),
        }
        // Driving the engine now would only compete with a call of `enqueued`.
        Issued::Queued
    }

    fn push(mut self, signature: Signature, task: Task) -> Issued {
        if let Some(Key { key, opening: None }) = self.key {
            let problem = format!(
                "key {key} was open on this rank already. Drop its team first, or use another key"
            );
            return self.dismiss(signature.kind.name(), problem);
        }
        self.team.group.counters.count_call(signature.kind, self.bytes());
        self.describe(false, signature.kind.name(), &signature);
        let Issuing { team, key, memory, caller, request, .. } = self;
        let job = Job { request, memory, signature, caller, issued_at: team.group.local.now() };
        if let Some(Key { opening: Some(opening), .. }) = key {
            team.keyed.push(opening, job, task);
            return Issued::First;
        }
        if team.queue.push(job, task) { Issued::First } else { Issued::Queued }
    }

    /// Enqueues an operation that is made of several collectives. Its output is a `T`, or an error
    /// that all ranks get and that leaves the team usable.
    pub fn script<T: Send + 'static>(
        self,
        signature: Signature,
        script: impl for<'a> FnOnce(Operation<'a>) -> LocalBoxFuture<'a, Fallible<Result<T>>> + 'static,
    ) -> Issued {
        let boxed = |output| Some(Box::new(output) as Box<dyn Any + Send>);
        let task = Task::Script(Box::new(move |operation| {
            Box::pin(async move { script(operation).await.map(boxed) })
        }));
        self.enqueue(signature, task)
    }

    /// Refuses a collective, which still takes its place in the order.
    #[cold]
    pub fn refuse(self, name: &str, problem: String) -> Issued {
        let error = self.invalid(name, problem);
        self.push(Signature::new(OperationKind::Refused), Task::Refused);
        Issued::Refused(error.into())
    }

    /// Starts a send, a receive, or both.
    pub fn dispatch(mut self, mut call: P2pCall) -> Issued {
        if self.key.is_some() {
            return self.dismiss(call.name(), UNSUPPORTED.into());
        }
        let transfer = self.device.take().map(|it| it.transfer(self.team, &self.memory, &call));
        let transfer = match transfer.transpose() {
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
        self.complete();
        Issued::Refused(error.into())
    }

    fn complete(self) {
        // The request can be reused only if nothing else holds its memory when it completes.
        let Issuing { team, request, .. } = { self };
        team.group.executor().requests.complete(request, Ok(None));
    }

    /// Checks the collective of a descriptor and enqueues it. This takes the descriptor's operator.
    pub fn collective(self, collective: Collective, descriptor: &mut Descriptor) -> Issued {
        let group = &self.team.group;
        let checked = descriptor.reducer().and_then(|reducer| {
            let place = (group.rank, group.size());
            let (input, output, agreed) =
                descriptor.check(collective, place, self.spans, self.is_in_place)?;
            let is_reproducible = group.local.config.reproducible;
            let folds_once = reducer.as_ref().is_some_and(|it| is_reproducible || it.folds_once());
            let call = Call { folds_once, ..descriptor.call(collective, input, output) };
            Ok((descriptor.signature(collective, agreed), Task::Call(call, reducer)))
        });
        // A user's function may own anything, even a `Comm`, so its last handle must be a guard, which
        // is dropped outside the engine's lock.
        if let Some(operator @ AnyOperator::User(..)) = descriptor.operator.take() {
            self.memory.keep([Box::new(operator) as KeepAlive]);
        }
        match checked {
            Ok((signature, task)) => self.enqueue(signature, task),
            Err(problem) => self.refuse(collective.into(), problem),
        }
    }

    pub fn bytes(&self) -> usize {
        self.spans[0].len.max(self.spans[1].len)
    }

    fn describe(&mut self, is_message: bool, name: &'static str, call: &dyn Display) {
        if let Some(fields) = &mut self.span_fields {
            **fields = Some(SpanFields { is_message, name, call: call.to_string() });
        }
    }

    fn invalid(&self, name: &str, problem: String) -> Error {
        Error::invalid(self.team.group.rank, format_args!("{name} at {}", self.caller), problem)
    }
}

/// Whether a task needs nothing of its team but the ranks.
fn suits_keyed_team(signature: &Signature, task: &Task) -> bool {
    const SCRIPTS: [&str; 4] =
        ["broadcast_bytes", "broadcast_value", "allgather_bytes", "allgather_value"];
    match task {
        Task::Call(..) | Task::Refused | Task::Leave { .. } => true,
        Task::Script(_) => SCRIPTS.contains(&signature.kind.name()),
        Task::Permute(..) | Task::Recover(_) => false,
    }
}

/// The fields of an operation's `tracing` span. A subscriber is the user's code, so the span itself
/// is made, entered and closed only while the engine is unlocked.
pub(super) struct SpanFields {
    is_message: bool,
    name: &'static str,
    call: String,
}

impl SpanFields {
    pub fn into_span(self, rank: usize, size: usize) -> tracing::Span {
        let SpanFields { is_message, name, call } = self;
        match is_message {
            true => tracing::debug_span!("message", name, rank, size, %call),
            false => tracing::debug_span!("collective", name, rank, size, %call),
        }
    }
}
