//! [`Job`], and the untyped messages on which [`service`](crate::service) builds channels and calls.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;

use super::issue::{holding, unbox};
use super::op::Output;
use super::request::Request;
use super::{Comm, Op};
use crate::bootstrap::PeerId;
use crate::buffer::sealed::Sealed;
use crate::buffer::{Heap, RawBuffer, Region, SharedBuf, Span};
use crate::call::{Caller, ElementType};
use crate::element::Element;
use crate::engine::progress_thread::ProgressThread;
use crate::engine::{Engine, RequestId, Timer};
use crate::error::{Error, Result};
use crate::observe::Stats;
use crate::p2p::{ANY_SOURCE, Changes, Delivery, JobMessages, P2pCall, RecvTarget, TypeRefusal};
use crate::team::RankContext;

/// One rank's handle on its whole job, for [channels](Job::channel), [remote calls](Job::rpc) and
/// [changes of membership](Job::membership). Get it from [`Comm::job`].
///
/// It is `Clone + Send + Sync`, so any task can hold one. It addresses ranks by the numbers that the
/// launcher gave them, which stay the same through `shrink`, `grow` and `split`. A replacement has the
/// number of the rank that it replaces.
///
/// # Errors
/// The loss of a rank fails only the calls that name that rank, with [`Error::PeerLost`]. The failure
/// of a team fails none.
///
/// # Dropping
/// A `Job` does not keep its rank in the job, so keep a `Comm` too. [`Comm::close`] does not wait for
/// it. Once the rank's last `Comm` has gone, calls fail with [`Error::Unavailable`].
#[derive(Clone)]
pub struct Job(Arc<Shared>);

struct Shared {
    engine: Arc<Engine<RankContext>>,
    progress_thread: Weak<ProgressThread>,
    heap: Arc<Heap>,
    rank: usize,
    identity: PeerId,
    deadline: Duration,
}

/// The data of a message.
pub(crate) enum Payload<'a> {
    /// It is copied if the send has to wait.
    Borrowed(&'a [u8]),
    Bytes(Bytes),
    /// A [`SharedBuf`], which ranks on this host read where it lies.
    Shared(RawBuffer),
}

impl Payload<'_> {
    pub fn shared<T: Element>(buffer: SharedBuf<T>) -> Payload<'static> {
        Payload::Shared(buffer.into_raw())
    }
}

/// What a message belongs to, and who sends or receives it.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub tag: u64,
    /// What errors call the operation.
    pub label: &'static str,
    pub caller: Caller,
}

impl Comm {
    /// This rank's handle on the whole job. Not collective. All teams of a rank give the same job.
    pub fn job(&self) -> Job {
        let engine = self.engine.clone();
        let (identity, deadline, progress_thread) = match engine.generation.is_inherited() {
            true => Default::default(),
            false => engine.with(|it| {
                (
                    it.local.info.borrow().identity,
                    it.local.config.deadline,
                    it.progress_thread.clone(),
                )
            }),
        };
        let (heap, rank) = (self.heap.clone(), self.members()[self.rank].in_job);
        Job(Arc::new(Shared { engine, progress_thread, heap, rank, identity, deadline }))
    }
}

impl Job {
    /// The number that the launcher gave this rank.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks that the job has had, including those that have gone.
    pub fn size(&self) -> usize {
        self.with(|job| job.size()).unwrap_or(0)
    }

    /// The ranks that are not known to have gone, this one included.
    pub fn present_ranks(&self) -> Vec<usize> {
        let ranks = self.with(|job| (0..job.size()).filter(|&it| job.is_present(it)).collect());
        ranks.unwrap_or_default()
    }

    /// This rank's figures for the messages of channels and remote calls.
    pub fn stats(&self) -> Stats {
        self.with(|job| job.stats()).unwrap_or_default()
    }

    /// Tells this rank from all others, also from one that replaces it.
    pub(crate) fn identity(&self) -> PeerId {
        self.0.identity
    }

    /// The identity of the process that has `rank` now, unless that has gone.
    pub(crate) fn holder_of(&self, rank: usize) -> Option<PeerId> {
        self.with(|job| job.holder_of(rank)).ok()?
    }

    /// This rank's figures for all the teams that it has had, added up, with [`waited`](Stats::waited) by
    /// rank in the job. Unlike [`Comm::stats`], they go on through `shrink`, `grow` and `recover`.
    pub fn team_stats(&self) -> Stats {
        let engine = self.0.engine.unless_forked();
        engine.map(|it| it.with(|context| context.team_stats())).unwrap_or_default()
    }

    fn with<T: Send>(&self, work: impl FnOnce(&JobMessages) -> T + Send) -> Result<T> {
        Ok(self.0.engine.unless_forked()?.with(|context| work(&context.job)))
    }

    /// Makes a request for a call that passes `check`, and gives it to `start`.
    fn issue(
        &self,
        check: impl FnOnce(&JobMessages) -> Result<()> + Send,
        start: impl FnOnce(&RankContext, RequestId) + Send,
    ) -> Request {
        if self.0.engine.generation.is_inherited() {
            return Request::failed(Error::forked());
        }
        // What `start` has captured may run the user's code when it is dropped, so that must not
        // happen under the lock.
        let mut start = Some(start);
        let issued = self.0.engine.drive(|core| {
            check(&core.state.job)?;
            let (request, _) = core.executor.requests.issue();
            core.executor.requests.share_thread(request);
            start.take().expect("a call starts once")(&core.state, request);
            core.unpark();
            core.pass();
            Ok(request)
        });
        issued.map_or_else(Request::failed, |it| Request::Running(self.0.engine.clone(), it))
    }

    /// Sends a message of `element`s, whose type has that name for [`Self::refuse_type`].
    pub(crate) fn send(
        &self,
        (address, to): (Address, usize),
        (element, type_name): (ElementType, &str),
        payload: Payload,
    ) -> Op<()> {
        let (data, len) = match &payload {
            Payload::Borrowed(data) => (Some(*data), data.len()),
            Payload::Bytes(bytes) => (Some(&bytes[..]), bytes.len()),
            Payload::Shared(buffer) => (None, buffer.len),
        };
        let span = Span { region: Region(0), offset: 0, len };
        let call = P2pCall { send: Some((to, span)), ..describe(address, element) };
        let is_sent = self.with(|job| {
            job.check(&call, type_name)?;
            Ok(data.is_some_and(|data| job.messages.try_send(&call, to, data)))
        });
        match is_sent.flatten() {
            Ok(false) => {}
            Ok(true) => return Op::done(()),
            Err(error) => return Op::failed(error),
        }
        let buffer = match payload {
            Payload::Borrowed(data) => Bytes::copy_from_slice(data).into_raw(),
            Payload::Bytes(bytes) => bytes.into_raw(),
            Payload::Shared(buffer) => buffer,
        };
        let start = move |context: &RankContext, request| {
            // SAFETY: the buffer has a guard.
            let span = unsafe { context.local.executor.requests.memory(request).add(buffer) };
            context.job.start(request, P2pCall { send: Some((to, span)), ..call });
        };
        holding((), |_| self.issue(|job| job.check(&call, type_name), start))
    }

    /// Receives a message of any type and length, from one rank or from any.
    pub(crate) fn recv(&self, address: Address, from: Option<usize>) -> Op<Delivery> {
        let recv =
            Some((from.map_or(ANY_SOURCE, |it| it.min(ANY_SOURCE - 1)), RecvTarget::Anything));
        let call = P2pCall { recv, ..describe(address, ElementType::of::<u8>()) };
        let check = |job: &JobMessages| job.check(&call, "");
        let request = self.issue(check, |context, request| context.job.start(request, call));
        Op::new(request, Output::Computed(|output| Ok(unbox(output))))
    }

    /// Drops a send. Returns true if none of its message had gone out, which then never will.
    pub(crate) fn withdraw(&self, mut send: Op<()>) -> bool {
        let request = send.request.running().map(|(_, request)| request);
        request.is_some_and(|it| self.with(|job| job.messages.withdraw(it)).unwrap_or(false))
    }

    pub(crate) fn open_tag(&self, tag: u64) {
        _ = self.with(|job| job.open_tag(tag));
    }

    pub(crate) fn close_tag(&self, from: usize, tag: u64) {
        _ = self.with(|job| job.close_tag(from, tag));
    }

    pub(crate) fn refuse_type(&self, from: usize, refusal: TypeRefusal) {
        _ = self.with(|job| job.refuse_type(from, refusal));
    }

    pub(crate) fn current_departures(&self) -> Changes {
        let none = |_| Changes { changes: Default::default(), next: 0 };
        self.with(|job| job.current_departures()).unwrap_or_else(none)
    }

    /// Waits for the changes of membership from number `first` on.
    pub(crate) fn changes(&self, first: u64, probes: bool) -> Op<Changes> {
        let start = |context: &RankContext, request| context.job.watch(request, first, probes);
        Op::new(self.issue(|_| Ok(()), start), Output::Computed(|output| Ok(unbox(output))))
    }

    /// The deadline of a call that has none of its own.
    pub(crate) fn default_deadline(&self) -> Duration {
        self.0.deadline
    }

    /// A timer for any executor. `None` if the rank has shut down, which fails its calls anyway.
    pub(crate) fn timer(&self, delay: Duration) -> Option<Timer> {
        let progress_thread = self.0.progress_thread.upgrade()?;
        (!self.0.engine.generation.is_inherited()).then(|| Timer::new(progress_thread, delay))
    }

    /// A copy of `bytes` that ranks on this host can read where it lies.
    pub(crate) fn shared_copy<T: Element>(&self, bytes: &[u8]) -> Result<SharedBuf<T>> {
        let len = bytes.len() / size_of::<T>().max(1);
        let mut buffer = SharedBuf::zeroed(&self.0.heap, len).map_err(|error| {
            Error::system(
                format_args!("receiving {} bytes on rank {}", bytes.len(), self.rank()),
                error,
            )
        })?;
        bytemuck::cast_slice_mut(&mut buffer).copy_from_slice(bytes);
        Ok(buffer)
    }
}

fn describe(Address { tag, label, caller }: Address, element: ElementType) -> P2pCall {
    P2pCall { label: Some(label), is_unsized: true, ..P2pCall::new(element, tag, caller) }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("rank", &self.rank()).finish_non_exhaustive()
    }
}
