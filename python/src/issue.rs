//! [`Issuer`]: making a team's calls, from plans to a [`Handle`].

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pyo3::intern;
use pyo3::prelude::*;
use smallvec::SmallVec;
use unisono::cuda::RawSlice;
use unisono::cuda::cudarc::driver::CudaStream;
use unisono::raw::RawBuffer;
use unisono::{AbortHandle, Comm};

use crate::arguments::Options;
use crate::call::{Call, Operation, Progress};
use crate::cuda::{self, Watcher};
use crate::failure::{Failure, Health, invalid};
use crate::handle::Handle;
use crate::pending::{EarlierCalls, Pending};
use crate::plan::{Data, Kind, Place, Plan};
use crate::staging::{Buffer, Staged, stage};
use crate::tensor::Device;
use crate::waiting::{Lock, block_on};

/// A coalesced call has a plan for each of its tensors, and any other has one.
pub type Plans<'py> = SmallVec<[Plan<'py>; 1]>;

pub struct Issuer {
    /// `None` once the team is closed.
    comm: Lock<Option<Comm>>,
    pub place: Place,
    pub abort: AbortHandle,
    pub health: Arc<Health>,
    pending: Arc<Pending>,
    timeout_ms: AtomicU64,
    /// How many collectives this rank has made.
    pub collectives: AtomicU64,
    /// Whether Ctrl-C has ended the wait for a call.
    was_interrupted: AtomicBool,
    /// The stream of asynchronous collectives on a GPU, from the first collective on one.
    side_stream: OnceLock<Py<PyAny>>,
    watcher: Lock<Option<Watcher>>,
}

/// A call whose tensors are ready for the library.
struct Prepared<'py> {
    plans: Plans<'py>,
    staged: SmallVec<[Staged; 1]>,
    /// The stream that orders a call on a GPU.
    stream: Option<Arc<CudaStream>>,
}

impl Issuer {
    pub fn new(comm: Comm, timeout: Duration, health: Health) -> Issuer {
        let issuer = Issuer {
            place: Place { rank: comm.rank(), size: comm.size() },
            abort: comm.abort_handle(),
            comm: Lock::new(Some(comm)),
            health: Arc::new(health),
            pending: Arc::new(Pending::new()),
            timeout_ms: 0.into(),
            collectives: 0.into(),
            was_interrupted: false.into(),
            side_stream: OnceLock::new(),
            watcher: Lock::new(None),
        };
        issuer.set_timeout(timeout);
        issuer
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_ms.load(Relaxed))
    }

    pub fn set_timeout(&self, timeout: Duration) {
        self.timeout_ms.store(timeout.as_millis() as u64, Relaxed);
    }

    /// Runs `work`, which must not wait for a peer while this thread holds the GIL.
    pub fn with_comm<T>(&self, py: Python, work: impl FnOnce(&mut Comm) -> T) -> PyResult<T> {
        let outcome = self.comm.lock(py)?.as_mut().map(work);
        Ok(outcome.ok_or_else(|| Failure::other("this process group has been destroyed"))?)
    }

    /// Makes a collective. Returns `None` if the caller wanted the result, which it then has.
    pub fn collective<'py>(
        &self,
        py: Python<'py>,
        options: &Options<'py>,
        plan: impl FnOnce() -> PyResult<Plans<'py>>,
    ) -> PyResult<Option<Handle>> {
        let (label, is_async) = (crate::caller::label(py)?, options.is_async()?);
        self.pending.retire(py, false)?;
        self.collectives.fetch_add(1, Relaxed);
        let withdraw = |error| self.withdraw(py, label, error);
        let plans = plan().and_then(on_one_device).map_err(withdraw)?;
        let outputs = if is_async { outputs_of(&plans) } else { Vec::new() };
        let timeout = || options.timeout().unwrap_or_else(|| self.timeout());
        let is_barrier = matches!(plans[..], [Plan { data: Data::None, .. }]);
        let earlier = is_barrier.then(|| self.earlier_calls(py)).transpose().map_err(withdraw)?;
        let retire = || match &earlier {
            Some(earlier) => earlier.deliver(py),
            None => self.pending.retire(py, false),
        };
        let (mut progress, scope) = match plans.first().map_or(Device::Cpu, Plan::device) {
            Device::Cpu => {
                (self.issue(py, self.prepare(plans, None).map_err(withdraw)?, label)?, None)
            }
            Device::Cuda(index) => {
                let side_stream = self.side_stream(py, index, label, timeout())?;
                let scope = stream_scope(py, index, is_async.then_some(side_stream));
                let scope = scope.map_err(withdraw)?;
                let progress = self.enqueue(&scope, (index, plans), label, is_async);
                scope.call_method0(intern!(py, "close"))?;
                (progress?, Some(scope.unbind()))
            }
        };
        if !progress.collect(&self.health) {
            progress.set_deadline(timeout());
        } else if !is_async || progress.is_refused() {
            progress.conclude(py, &self.health)?;
            return retire().map(|()| None);
        }
        let call = Call::new(progress, self.health.clone());
        self.pending.push(py, call.clone())?;
        if !is_async && scope.is_none() {
            call.wait(py, None).inspect_err(|_| self.was_interrupted.store(true, Relaxed))?;
            retire()?;
        }
        Ok(is_async.then_some(Handle { call, message_timeout: None, outputs, scope, earlier }))
    }

    fn earlier_calls(&self, py: Python) -> PyResult<EarlierCalls> {
        let side_event = self.side_stream.get().map(|it| it.call_method0(py, "record_event"));
        Ok(EarlierCalls { pending: self.pending.clone(), side_event: side_event.transpose()? })
    }

    /// Makes a send or a receive.
    pub fn message(&self, py: Python, plan: Plan) -> PyResult<Handle> {
        let (label, kind, plans) = (crate::caller::label(py)?, plan.kind, Plans::from([plan]));
        self.pending.retire(py, false)?;
        let outputs = outputs_of(&plans);
        let mut progress = match plans[0].device() {
            Device::Cpu => self.issue(py, self.prepare(plans, None)?, label)?,
            Device::Cuda(index) => {
                let scope = stream_scope(py, index, None)?;
                let prepared =
                    stream_of(&scope, index).and_then(|it| self.prepare(plans, Some(it)));
                let progress = prepared.and_then(|it| self.issue(py, it, label));
                scope.call_method0(intern!(py, "close"))?;
                progress?
            }
        };
        if let Kind::Recv { from, .. } = kind {
            (progress.is_receive, progress.source) = (true, from);
        }
        if !progress.collect(&self.health) {
            progress.set_deadline(Duration::MAX);
        } else if progress.is_refused() {
            progress.conclude(py, &self.health)?;
        }
        let call = Call::new(progress, self.health.clone());
        self.pending.push(py, call.clone())?;
        Ok(Handle {
            call,
            message_timeout: Some(self.timeout()),
            outputs,
            scope: None,
            earlier: None,
        })
    }

    /// Gives up this rank's place in the order, so that the peers' call cannot pair with its next one.
    #[cold]
    fn withdraw(&self, py: Python, label: &'static str, error: PyErr) -> PyErr {
        let withdrawn = self.with_comm(py, |comm| {
            comm.attribute_to(label);
            comm.withdraw();
        });
        withdrawn.err().unwrap_or(error)
    }

    fn prepare<'py>(
        &self,
        plans: Plans<'py>,
        stream: Option<Arc<CudaStream>>,
    ) -> PyResult<Prepared<'py>> {
        let staged = plans.iter().map(|plan| stage(plan, self.place)).collect::<PyResult<_>>()?;
        Ok(Prepared { plans, staged, stream })
    }

    fn issue(&self, py: Python, prepared: Prepared, label: &'static str) -> PyResult<Progress> {
        let (Prepared { plans, staged, stream }, mut progress) = (prepared, Progress::default());
        self.with_comm(py, |comm| {
            for (plan, Staged { buffers, copy_back }) in plans.iter().zip(staged) {
                let (kind, rank) = (plan.kind, self.place.rank);
                let len = buffers.first().map_or(0, |it| it.bytes.len());
                let mut buffers = buffers.into_iter().map(|buffer| match (&stream, kind) {
                    (None, _) => on_host(buffer),
                    (Some(stream), Kind::Collective(_)) => {
                        let slice = on_device(&buffer, stream);
                        // A staging tensor must outlive the enqueuing.
                        progress.held.push(buffer.owner);
                        slice.into()
                    }
                    // SAFETY: the guard keeps the tensor, which the user leaves alone until the wait.
                    (Some(stream), _) => unsafe {
                        on_device(&buffer, stream).owned_by(buffer.owner)
                    },
                });
                let call = match (plan.describe(label), buffers.next(), buffers.next()) {
                    (call, Some(send), Some(recv)) => call.buffers(send, recv),
                    (call, Some(buffer), None) => call.buffer(buffer),
                    (call, ..) => call,
                };
                let issue = || match kind {
                    Kind::Recv { from: None, .. } => {
                        Operation::FromAny(comm.issue_recv(call), rank, len)
                    }
                    _ => Operation::Plain(comm.issue(call)),
                };
                // A call on the host returns within microseconds. One on a GPU may wait for peers.
                let operation = if stream.is_some() { py.detach(issue) } else { issue() };
                progress.operations.push_back(operation);
                progress.copy_backs.extend(copy_back);
            }
        })?;
        Ok(progress)
    }

    /// Puts a collective, with its copies, on the stream of `scope`.
    fn enqueue(
        &self,
        scope: &Bound<PyAny>,
        (device, plans): (usize, Plans),
        label: &'static str,
        is_async: bool,
    ) -> PyResult<Progress> {
        let py = scope.py();
        self.health.check()?;
        let users =
            Vec::from_iter(plans.iter().flat_map(Plan::tensors).map(|it| it.object.clone()));
        let prepared = stream_of(scope, device).and_then(|it| self.prepare(plans, Some(it)));
        let prepared = prepared.map_err(|error| self.withdraw(py, label, error))?;
        let mut progress = self.issue(py, prepared, label)?;
        progress.collect(&self.health);
        progress.deliver(py)?;
        // PyTorch's allocator reuses memory only in the order of the stream that it was allocated on.
        // That protects the staging tensors, and the user's unless the call is on the side stream.
        progress.held = users.into_iter().filter(|_| is_async).map(Bound::unbind).collect();
        Ok(progress)
    }

    /// A team's first collective on a GPU waits for its peers inside the library, where neither Ctrl-C
    /// nor the call's timeout reaches. So the ranks first meet in a barrier, where both do.
    fn side_stream(
        &self,
        py: Python,
        device: usize,
        label: &'static str,
        timeout: Duration,
    ) -> PyResult<&Py<PyAny>> {
        if let Some(stream) = self.side_stream.get() {
            return Ok(stream);
        }
        let barrier = self.with_comm(py, |comm| comm.issue(Plan::barrier().describe(label)))?;
        let outcome = block_on(py, barrier.deadline(timeout));
        let outcome = outcome.inspect_err(|_| self.was_interrupted.store(true, Relaxed))?;
        outcome.map_err(|error| self.health.report(self.health.record(error)))?;
        let stream = py.import("unisono._cuda")?.call_method1("side_stream", (device,))?;
        *self.watcher.lock(py)? = Some(Watcher::start(self.pending.clone(), self.health.clone())?);
        Ok(self.side_stream.get_or_init(|| stream.unbind()))
    }

    /// Finishes this rank's collectives and sends, and leaves the team. If the program `is_failing`, its
    /// peers may never make those calls, so the team is aborted in their place.
    pub fn close(&self, py: Python, is_failing: bool) -> PyResult<()> {
        if self.comm.is_inherited() {
            return Ok(());
        }
        let is_failing = is_failing || self.was_interrupted.load(Relaxed);
        if !self.pending.cancel_receives(py)? && is_failing {
            self.abort.abort("an exception has ended its program, or its wait for a call");
        }
        let Some(mut comm) = self.comm.lock(py)?.take() else { return Ok(()) };
        if let Some(watcher) = self.watcher.lock(py)?.take() {
            watcher.stop();
        }
        comm.attribute_to(crate::caller::label(py)?);
        if is_failing {
            py.detach(|| drop(comm));
        } else {
            let closed = block_on(py, comm.close().deadline(self.timeout()));
            let closed =
                closed.inspect_err(|_| self.abort.abort("it was interrupted as it left"))?;
            drop(closed.map_err(|error| self.health.record(error)));
        }
        self.pending.retire(py, true)?;
        if is_failing { Ok(()) } else { self.health.check_unreported() }
    }
}

fn on_one_device(plans: Plans) -> PyResult<Plans> {
    match plans.iter().map(Plan::device).find(|&it| it != plans[0].device()) {
        Some(other) => {
            Err(invalid(format!("its tensors are on {} and {other}", plans[0].device())))
        }
        None => Ok(plans),
    }
}

fn outputs_of(plans: &[Plan]) -> Vec<Py<PyAny>> {
    plans.iter().flat_map(Plan::outputs).map(|it| it.object.clone().unbind()).collect()
}

fn on_host(Buffer { bytes, owner }: Buffer) -> RawBuffer {
    // SAFETY: the guard keeps the tensor. As with any backend, the user neither touches nor resizes it
    // until the call has ended.
    unsafe { RawBuffer::host(bytes.start as *mut u8, bytes.len(), owner) }
}

fn on_device(Buffer { bytes, .. }: &Buffer, stream: &Arc<CudaStream>) -> RawSlice<u8> {
    // SAFETY: the tensor is on the stream's device, and PyTorch's rules order its other uses by way of
    // the current stream, which `stream` is or follows.
    unsafe { RawSlice::new(bytes.start as u64, bytes.len(), stream) }
}

fn stream_scope<'py>(
    py: Python<'py>,
    device: usize,
    side_stream: Option<&Py<PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    static CLASS: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
    CLASS.import(py, "unisono._cuda", "StreamScope")?.call1((device, side_stream))
}

fn stream_of(scope: &Bound<PyAny>, device: usize) -> PyResult<Arc<CudaStream>> {
    cuda::stream(device, scope.getattr(intern!(scope.py(), "handle"))?.extract()?)
}
