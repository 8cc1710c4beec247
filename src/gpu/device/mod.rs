//! Everything that a team holds on its GPU, and the work that it puts on streams there.
//!
//! Every method of [`Device`] may call CUDA and so may block. The engine therefore never calls one
//! itself, but sends a closure to the [launch thread](super::thread). The only other user is a
//! caller that enqueues a collective on its own stream.

mod launch;
mod permute;
mod staging;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use cudarc::driver::sys::{self, CUdeviceptr};
use cudarc::driver::{CudaContext, CudaEvent, result};
use rustc_hash::FxHashMap;

use super::call::Extents;
use super::communicator::SharedCommunicator;
use super::cuda::{BufferPool, ExportedAddress, Kernels, MemoryKind, PeerAddress, PeerMemory};
use super::cuda::{PoolBuffer, SideStream, failure, gpu_error, is_idle};
use super::nccl::{Communicator, SCRATCH};
use super::timeline::StreamTimeline;
use super::ucx::DeviceWorker;
use crate::buffer::{Region, Span};
use crate::config::Config;
use crate::error::{Fallible, Fault, Result};

/// The scratch of permutes through NCCL.
const PERMUTE_SCRATCH: Region = Region(SCRATCH.0 + 1);
/// The native path numbers its scratch from here. It must not replace the regions below, because a
/// captured graph or an enqueued call may hold their addresses.
pub(super) const FIRST_NATIVE_SCRATCH: usize = PERMUTE_SCRATCH.0 + 1;

/// The end of the work that was on the device's stream at some moment.
pub(super) struct StreamMark {
    submissions: u64,
    /// `None` if the stream was known to be idle.
    event: Option<CudaEvent>,
}

pub(super) struct Device {
    pub config: Config,
    pub is_stopped: Arc<AtomicBool>,
    pub communicator: Arc<SharedCommunicator>,
    /// The first error of a command whose result nobody awaits. No command runs after it.
    pub fault: Option<Box<Fault>>,
    /// Receives that have not been copied yet, because the fold that needs them can read the peer's
    /// memory directly. Maps the address of the receive buffer to the peer's address.
    pub deferred_receives: FxHashMap<CUdeviceptr, CUdeviceptr>,
    ucx: Option<DeviceWorker>,
    pub peer_memory: PeerMemory,
    pub timeline: StreamTimeline,
    pool: BufferPool,
    kernels: Kernels,
    /// By region. All calls share it, because a team runs one collective at a time.
    scratch: FxHashMap<usize, PoolBuffer>,
    /// The pinned copies of a call's buffers by region, followed by those that were outgrown.
    staging: Vec<PoolBuffer>,
    /// Scratch that a longer buffer has replaced, but that an enqueued call may still be using.
    outgrown: Vec<PoolBuffer>,
    /// How often the stream has been handed out, and how many of those uses are known to be over.
    submissions: u64,
    finished_submissions: u64,
    stream: Arc<SideStream>,
    /// Runs NCCL inside a pod while `stream` moves data between pods.
    pub pod_stream: Arc<SideStream>,
    /// Runs NCCL's exchanges in a permute while another stream packs and unpacks.
    exchange_stream: Option<SideStream>,
}

impl Device {
    /// Also makes `context` current on this thread, which is how NCCL learns of the GPU.
    pub fn open(
        context: &Arc<CudaContext>,
        config: Config,
        communicator: Arc<SharedCommunicator>,
        is_stopped: Arc<AtomicBool>,
    ) -> Result<Device> {
        let new_stream = || SideStream::new(context).map_err(failure("making a CUDA stream"));
        let (stream, pod_stream) = (new_stream()?.into(), new_stream()?.into());
        // In the default mode, a call from this thread could invalidate the user's graph capture.
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the call swaps one value.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result().map_err(gpu_error)?;
        let mut pool = BufferPool::new(context);
        let timeline = StreamTimeline::new(&mut pool);
        Ok(Device {
            kernels: Kernels::new(context, config.nvrtc_library.clone()),
            config,
            is_stopped,
            communicator,
            fault: None,
            deferred_receives: FxHashMap::default(),
            ucx: None,
            peer_memory: PeerMemory::new(context),
            timeline: timeline.map_err(failure("pinning memory for the GPU"))?,
            pool,
            scratch: FxHashMap::default(),
            staging: Vec::new(),
            outgrown: Vec::new(),
            submissions: 0,
            finished_submissions: 0,
            stream,
            pod_stream,
            exchange_stream: None,
        })
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        self.stream.context()
    }

    /// The team's own stream. Ask for it each time that work is put on it.
    pub fn stream(&mut self) -> Arc<SideStream> {
        self.submissions += 1;
        self.stream.clone()
    }

    pub fn mark(&mut self) -> Fallible<StreamMark> {
        // If processes share the GPU, even recording an event costs a time slice, so it is avoided.
        let is_busy = self.submissions > self.finished_submissions;
        let event = is_busy.then(|| self.stream.record_event(None)).transpose();
        Ok(StreamMark { submissions: self.submissions, event: event.map_err(gpu_error)? })
    }

    pub fn has_passed(&mut self, mark: &StreamMark) -> Fallible<bool> {
        self.check()?;
        if mark.event.as_ref().map_or(Ok(true), CudaEvent::try_is_complete).map_err(gpu_error)? {
            self.finished_submissions = self.finished_submissions.max(mark.submissions);
        }
        if self.finished_submissions == self.submissions && self.deferred_receives.is_empty() {
            self.peer_memory.release();
        }
        Ok(self.finished_submissions >= mark.submissions)
    }

    /// Fails if an earlier command or NCCL has failed.
    pub fn check(&self) -> Fallible {
        self.fault.clone().map_or(Ok(()), Err)?;
        self.communicator.check()
    }

    /// Fails if a kernel on any stream has broken the context.
    pub fn check_context(&self) -> Fallible {
        Ok(is_idle(&self.stream).map(drop).map_err(gpu_error)?)
    }

    /// Whether NCCL registrations keep memory alive that its owner may free.
    pub fn holds_users_memory(&self) -> bool {
        self.communicator.if_present(|it| it.has_registrations()) == Some(true)
    }

    /// Deregisters dropped buffers. That can wait for the GPU, so this
    /// does nothing while the GPU has work of this team, which a dead peer could block for ever.
    pub fn release_users_memory(&mut self) {
        let is_quiet = self.holds_users_memory()
            && self.fault.is_none()
            && self.timeline.is_idle()
            && [&self.stream, &self.pod_stream].iter().all(|it| is_idle(it) == Ok(true));
        if is_quiet {
            let deregistered = self.communicator.if_present(Communicator::deregister_dropped);
            self.fault = deregistered.and_then(Result::err).map(Into::into);
        }
    }

    pub fn allocate(&mut self, kind: MemoryKind, len: usize) -> Result<PoolBuffer> {
        self.pool.take(kind, len).map_err(failure("allocating memory for the GPU"))
    }

    /// Makes a region of scratch at least `len` bytes long. Returns the buffer that it replaced.
    pub fn reserve_scratch(&mut self, region: Region, len: usize) -> Fallible<Option<PoolBuffer>> {
        if len <= self.scratch.get(&region.0).map_or(0, |buffer| buffer.len) {
            return Ok(None);
        }
        let buffer = self.allocate(MemoryKind::Device, len)?;
        Ok(self.scratch.insert(region.0, buffer))
    }

    /// The device address of `span`. Panics unless the span lies within its buffer or scratch.
    pub fn address(&self, extents: Extents, span: Span) -> CUdeviceptr {
        let scratch = || self.scratch.get(&span.region.0).map(|it| (it.address, it.len));
        let (base, len) = extents.0.get(span.region.0).copied().or_else(scratch).unwrap_or((0, 0));
        assert!(span.offset + span.len <= len, "a span reaches past its region");
        base + span.offset as u64
    }

    /// The address at which the next work on the team's stream can read memory of the rank `peer`.
    pub fn import(&mut self, exported: &ExportedAddress, peer: usize) -> Fallible<PeerAddress> {
        let imported = self.peer_memory.import(exported);
        Ok(imported.ok_or(Fault::Lost { peer, reason: "it has given up".into() })?)
    }

    /// The UCX worker for device memory, which the first use starts.
    pub fn ucx(&mut self) -> Fallible<&mut DeviceWorker> {
        let worker = self.ucx.take().map_or_else(|| DeviceWorker::new(&self.config), Ok)?;
        Ok(self.ucx.insert(worker))
    }

    /// Returns only when the GPU has stopped using the buffers of all of the team's calls. The device
    /// must not be dropped before.
    pub fn finish(&mut self) {
        // This comes first, because NCCL's abort frees memory and so waits for every stream.
        self.timeline.release_all();
        self.communicator.end();
        self.ucx = None;
        for stream in [&self.stream, &self.pod_stream] {
            // SAFETY: the stream is alive. An error means that the context has stopped all its
            // work.
            let _ = unsafe { result::stream::synchronize(stream.cu_stream()) };
        }
        // The user's streams may still use the timeline's counters and the staging buffers.
        while !self.timeline.is_idle() && self.check_context().is_ok() {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.peer_memory.close();
    }
}
