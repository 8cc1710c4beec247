//! What a team has on its GPU. All of it calls CUDA, so the engine reaches it only by way of the
//! [issuer](super::issuer).

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bytemuck::Zeroable;
use cudarc::driver::sys::{self, CUdeviceptr};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, result};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Work;
use super::ahead::Track;
use super::communicator::TeamCommunicator;
use super::copies::copy;
use super::issuer::Station;
use super::permuting::Workshop;
use crate::buffer::{Claim, Span};
use crate::config::Config;
use crate::error::{Error, Fallible, Fault, Result};
use crate::gpu::cuda::{
    Block, BlockPool, Fold, FoldKernel, Location, Permuter, Reached, Sharing, Side, SideStream,
    failure, is_idle,
};
use crate::gpu::nccl::{Communicator, Plan, SCRATCH, SCRATCH_LEN, Step};
use crate::os::nvidia::enter;
use crate::transport::ucx::DeviceWorker;

/// The address and length of each of a call's buffers. Scratch takes the regions after them.
#[derive(Clone, Copy)]
pub(super) struct Extents([(CUdeviceptr, usize); SCRATCH.0]);

impl Extents {
    pub fn of(claims: &[Claim]) -> Extents {
        Extents([0, 1].map(|index| claims.get(index).map_or((0, 0), |it| (it.address, it.len))))
    }

    /// The same buffers by the addresses that NCCL's allocator gave them.
    pub fn registered(mut self, claims: &[Claim]) -> Extents {
        for (extent, claim) in self.0.iter_mut().zip(claims) {
            extent.0 = claim.allocation.as_ref().map_or(extent.0, |it| it.address);
        }
        self
    }
}

/// A point in the work on the device's stream.
pub(super) struct Mark(u64, Option<CudaEvent>);

pub(super) struct Device {
    pub config: Config,
    pub is_stopped: Arc<AtomicBool>,
    pub communicator: Arc<TeamCommunicator>,
    /// What the team was left, until it has connected.
    pub heirloom: Option<Communicator>,
    pub ucx: Option<DeviceWorker>,
    /// Of work that nobody waited for. None is done after it.
    pub fault: Option<Box<Fault>>,
    pub sharing: Sharing,
    pub track: Track,
    pub pool: BlockPool,
    pub workshop: Workshop,
    /// Parts of a fold that are still in a peer's memory: their addresses there, by those here.
    pub remote_parts: FxHashMap<CUdeviceptr, CUdeviceptr>,
    kernels: FxHashMap<Fold, FoldKernel>,
    /// By region. A team runs one collective at a time.
    scratch: FxHashMap<usize, Block>,
    /// How often the stream has been given work, and how much of that is known to have run.
    given: u64,
    finished: u64,
    stream: Arc<SideStream>,
    /// For NCCL in a pod, which works while the other stream carries data between pods.
    pub pod_stream: Arc<SideStream>,
}

pub(super) fn failed(error: DriverError) -> Error {
    failure("an operation on the GPU")(error)
}

impl Device {
    /// Makes `context` this thread's, which is how NCCL learns of the GPU.
    pub fn open(context: &Arc<CudaContext>, config: Config, station: &Station) -> Result<Device> {
        let new_stream = || SideStream::new(context).map_err(failure("making a CUDA stream"));
        let (stream, pod_stream) = (new_stream()?.into(), new_stream()?.into());
        // Or else a call from this thread could break a capture that the user's thread is making.
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps one value.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result().map_err(failed)?;
        let mut pool = BlockPool::new(context);
        Ok(Device {
            workshop: Workshop::new(Permuter::new(context, config.nvrtc_library.clone())),
            config,
            is_stopped: station.is_stopped.clone(),
            communicator: station.communicator.clone(),
            heirloom: None,
            ucx: None,
            fault: None,
            sharing: Sharing::new(context),
            track: Track::new(&mut pool).map_err(failure("pinning memory for the GPU"))?,
            pool,
            remote_parts: FxHashMap::default(),
            kernels: FxHashMap::default(),
            scratch: FxHashMap::default(),
            given: 0,
            finished: 0,
            stream,
            pod_stream,
        })
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        self.stream.context()
    }

    /// The device's own stream, to put work on.
    pub fn stream(&mut self) -> Arc<SideStream> {
        self.given += 1;
        self.stream.clone()
    }

    pub fn mark(&mut self) -> Fallible<Mark> {
        // Even an event takes a turn on a GPU that processes share.
        let event = (self.given > self.finished).then(|| self.stream.record_event(None));
        Ok(Mark(self.given, event.transpose().map_err(failed)?))
    }

    pub fn has_passed(&mut self, Mark(given, event): &Mark) -> Fallible<bool> {
        self.check()?;
        if event.as_ref().map_or(Ok(true), CudaEvent::try_is_complete).map_err(failed)? {
            self.finished = self.finished.max(*given);
        }
        if self.finished == self.given && self.remote_parts.is_empty() {
            self.sharing.release();
        }
        Ok(self.finished >= *given)
    }

    /// Fails if NCCL or earlier work has.
    pub fn check(&self) -> Fallible {
        self.fault.clone().map_or(Ok(()), Err)?;
        self.communicator.check()
    }

    /// Fails if a kernel has broken the context, whichever stream it was on.
    pub fn check_context(&self) -> Fallible {
        Ok(is_idle(&self.stream).map(drop).map_err(failed)?)
    }

    /// Whether it holds on to memory that its owner, here or in a peer, may come to free.
    pub fn holds_others_memory(&self) -> bool {
        self.sharing.has_mappings()
            || self.communicator.if_present(|it| it.has_registrations()) == Some(true)
    }

    /// Lets go of such memory. That can wait for the GPU, so only while none of the team's work,
    /// which a lost peer could hold up, is on it.
    pub fn tidy(&mut self) {
        let is_quiet = self.holds_others_memory()
            && self.fault.is_none()
            && self.remote_parts.is_empty()
            && self.track.is_idle()
            && [&self.stream, &self.pod_stream].iter().all(|it| is_idle(it) == Ok(true));
        if is_quiet {
            self.sharing.unmap_stale();
            let deregistered = self.communicator.if_present(Communicator::deregister_abandoned);
            self.fault = deregistered.and_then(Result::err).map(Into::into);
        }
    }

    pub fn allocate(&mut self, side: Side, len: usize) -> Result<Block> {
        self.pool.take(side, len).map_err(failure("allocating memory for the GPU"))
    }

    /// Makes a region of scratch at least `len` bytes long.
    pub fn provide(&mut self, region: usize, len: usize) -> Fallible {
        if self.scratch.get(&region).is_none_or(|block| block.len < len) {
            let block = self.allocate(Side::Device, len)?;
            self.scratch.insert(region, block);
        }
        Ok(())
    }

    pub fn address(&self, extents: Extents, span: Span) -> CUdeviceptr {
        let scratch = || self.scratch.get(&span.region.0).map(|it| (it.address, it.len));
        let (base, len) = extents.0.get(span.region.0).copied().or_else(scratch).unwrap_or((0, 0));
        assert!(span.offset + span.len <= len, "a span reaches past its region");
        base + span.offset as u64
    }

    pub fn locate(&self, address: CUdeviceptr) -> Result<Location> {
        self.sharing.locate(address).map_err(failure("sharing memory"))
    }

    /// Memory that a peer may try to map, to find out whether it can.
    pub fn sample(&mut self) -> Result<Location> {
        // The pool keeps it, and nobody reads it.
        let address = self.allocate(Side::Device, 1)?.address;
        Ok(self.locate(address).unwrap_or(Location::zeroed()))
    }

    /// Where the next work on the device's stream finds the memory of the rank `peer`.
    pub fn reach(&mut self, location: &Location, peer: usize) -> Fallible<Reached> {
        let reached = self
            .sharing
            .reach(location)
            .map_err(|it| Fault::system(format_args!("map rank {peer}'s memory"), failed(it)))?;
        Ok(reached.ok_or(Fault::Lost { peer, reason: "it has given up".into() })?)
    }

    fn load(&mut self, fold: Fold) -> Fallible<&FoldKernel> {
        // Loading would wait for NCCL's kernels too, and so miss the error for which they never end.
        while !self.kernels.contains_key(&fold) && !is_idle(&self.pod_stream).map_err(failed)? {
            self.check()?;
            std::thread::yield_now();
        }
        let (context, library) = (self.stream.context(), self.config.nvrtc_library.as_deref());
        Ok(match self.kernels.entry(fold) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(FoldKernel::load(context, fold, library)?),
        })
    }

    /// # Safety
    /// The buffers of `work` are kept until `stream` has run this. The spans hold whole elements.
    pub unsafe fn fold(
        &mut self,
        stream: &CudaStream,
        work: &Work,
        parts: impl Iterator<Item = Span>,
        into: Span,
    ) -> Fallible {
        let address = |span| self.address(work.extents(), span);
        let (mut inputs, output) =
            (SmallVec::<[_; 16]>::from_iter(parts.map(address)), address(into));
        inputs.iter_mut().for_each(|it| *it = self.remote_parts.remove(it).unwrap_or(*it));
        let kernel = self.load(work.fold_of(inputs.len()))?;
        // SAFETY: the kernel is for that many inputs, and the caller vouches for the rest.
        Ok(unsafe { kernel.launch(stream, &inputs, output, into.len) }.map_err(failed)?)
    }

    /// Returns once all of `plan` is on `stream`.
    ///
    /// # Safety
    /// The buffers of `work` are kept until it has run. If the ranks may have different plans, they
    /// are all in different processes: NCCL then touches a buffer only from its own rank's kernel.
    pub unsafe fn run(&mut self, stream: &CudaStream, work: &Work, plan: &Plan) -> Fallible {
        if let Some(permuting) = &work.permuting {
            // SAFETY: the caller vouches for the same.
            return unsafe { self.permute(stream, work, permuting) };
        }
        // SAFETY: the caller vouches for all of it.
        unsafe { self.run_at(work.extents(), stream, work, plan) }
    }

    /// As `run`, with NCCL using the buffers in place where it can.
    ///
    /// # Safety
    /// As for `run`. All ranks call this, with [registrable](Work::is_registrable) work.
    pub unsafe fn run_registered(&mut self, stream: &CudaStream, work: &Work) -> Fallible {
        for allocation in work.claims.iter().flat_map(|claim| &claim.allocation) {
            self.communicator.call(|it| it.register(allocation))?;
        }
        // SAFETY: the caller vouches for all of it.
        unsafe { self.run_at(work.extents().registered(&work.claims), stream, work, &work.plan()) }
    }

    /// # Safety
    /// As for `run`, and `extents` are of the buffers of `work`.
    unsafe fn run_at(
        &mut self,
        extents: Extents,
        stream: &CudaStream,
        work: &Work,
        plan: &Plan,
    ) -> Fallible {
        // Loading and allocating can wait for the whole GPU, so they come before NCCL's kernels.
        if plan.needs_scratch {
            self.provide(SCRATCH.0, SCRATCH_LEN)?;
        }
        for step in &plan.steps {
            if let Step::Fold { inputs, .. } = *step {
                self.load(work.fold_of(inputs))?;
            }
        }
        for step in &plan.steps {
            let address = |span| self.address(extents, span);
            // SAFETY: `address` checks each span against memory that is kept for long enough, and a
            // plan cuts what it folds only between elements.
            unsafe {
                match *step {
                    Step::Nccl(ref traffic) => {
                        self.communicator.call(|it| it.enqueue(traffic, address, stream))?
                    }
                    Step::Copy { from, into } => {
                        copy(stream, address(from), address(into), into.len)?
                    }
                    Step::Fold { inputs, stride, into } => {
                        let part = |at| Span { region: SCRATCH, offset: at * stride, ..into };
                        self.fold(stream, work, (0..inputs).map(part), into)?
                    }
                }
            }
        }
        Ok(())
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // An abort frees memory, and so waits for any stream that is held.
        self.track.open_gates();
        self.communicator.end();
        self.heirloom = None;
        // That may have been of another GPU.
        let _ = enter(self.context());
        self.ucx = None;
        for stream in [&self.stream, &self.pod_stream] {
            // SAFETY: the stream is alive. An error means that the context has stopped all its work.
            let _ = unsafe { result::stream::synchronize(stream.cu_stream()) };
        }
        self.outwait_callers_streams();
    }
}
