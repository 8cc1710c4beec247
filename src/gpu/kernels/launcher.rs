//! Launching a call so that the ranks' kernels can wait for each other without a deadlock.
//!
//! A kernel that *spins* runs the whole call in one launch. That needs the peers' kernels to run at
//! the same time. Otherwise the ranks *wait in the stream*: the kernel returns at each meeting, and
//! the stream waits at the rank's gate, on the board, before it runs the next launch.
//!
//! | The ranks are | They |
//! |---|---|
//! | on distinct GPUs | spin |
//! | in contexts that share a GPU, and so take turns on it | wait in the stream |
//! | threads in one context | spin if each has a stream of its own and the GPU a queue for each stream |
//!
//! Threads of one process can also block each other on the host. Loading a kernel, freeing memory and
//! copying pageable memory may wait for the GPU, and hold a lock of the driver meanwhile. If the GPU
//! waits for a launch that another thread has yet to make, neither gets on. Nothing shows in advance
//! that a thread's next CUDA call is harmless, and once the user has put work behind a collective, no
//! kernel can make way any more. So among threads **a call returns only when all that it waits for
//! has been launched**. That takes three steps:
//!
//! 1. The ranks *arrive*, with their kernels loaded, and wait for each other on the host.
//! 2. Each launches its spinning kernel, which does nothing until the launch is *committed*. That
//!    happens once all ranks have launched.
//! 3. A thread that is no rank of the team may block a launch just then. A rank that has waited for
//!    too long therefore *withdraws* the launch, which takes no CUDA call, and the kernels return.
//!
//! After a withdrawal, and wherever they cannot spin, threads wait in the stream in *lockstep*: each
//! enqueues a wait only once all have launched what it waits for, which is safe even on one stream.

use std::ffi::c_void;
use std::hash::BuildHasher;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytemuck::Zeroable;
use cudarc::driver::{CudaStream, result, sys};
use rustc_hash::FxBuildHasher;

use super::board::{Board, Progress};
use super::layout::{Arguments, Entry, Range};
use super::plan::{Geometry, Kernel, Plan};
use super::resources::Resources;
use crate::error::{Error, Fallible};
use crate::gpu::call::GpuCall;
use crate::gpu::cuda::{CollectiveKernels, CollectiveVariant};
use crate::gpu::cuda::{failure, gpu_error, thread_of};
use crate::gpu::device::Device;
use crate::gpu::stream_backend::Launch;
use crate::os;

/// Stands for CUDA's legacy stream, which all threads share and which waits for other streams.
const LEGACY_STREAM: u64 = 0;
/// How long a rank waits for the launches of the others before it withdraws the launch. A thread
/// that has only lost its core is back sooner.
const PATIENCE: Duration = Duration::from_millis(20);

/// Where a team's ranks are, beyond what the [`Geometry`] says.
#[derive(Clone, Copy)]
pub(super) struct Sharing {
    pub take_turns: bool,
    pub shares_a_process: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Waiting {
    Spinning,
    SpinningIfCommitted,
    InStream,
    InLockstep,
}

pub(super) struct Launcher {
    pub resources: Resources,
    pub has_captured: bool,
    board: Arc<Board>,
    team: Geometry,
    pub sharing: Sharing,
    /// How many streams the GPU runs side by side.
    queues: usize,
    /// The arguments of the next launch. They are kept, as most of them never change.
    pub arguments: Arguments,
}

impl Launcher {
    pub fn new(resources: Resources, board: Arc<Board>, team: Geometry, sharing: Sharing) -> Self {
        let (rank, slot_len) = (team.rank, team.slot_len);
        let mut arguments =
            Arguments { board: resources.board_address, rank, slot_len, ..Arguments::zeroed() };
        for (into, workspace) in arguments.ranks.iter_mut().zip(&resources.workspaces) {
            into.workspace = workspace.address;
        }
        let number = |name| os::variable(name).and_then(|value| value.parse::<usize>().ok());
        let queues = match number("CUDA_LAUNCH_BLOCKING") {
            Some(1..) => 1,
            _ => number("CUDA_DEVICE_MAX_CONNECTIONS").unwrap_or(8).min(32),
        };
        Launcher { resources, has_captured: false, board, team, sharing, queues, arguments }
    }

    /// Shows on the board that this rank is at its next call. Doing so again changes nothing.
    pub fn arrive(&mut self, stream: &CudaStream, call: &GpuCall) -> Fallible<Progress> {
        let arrived = self.board.progress().after_launches(0);
        if self.board.progress() < arrived {
            self.kernels_for(call)?;
            let streams = [stream, &call.locations[0].stream].map(stream_id);
            self.resources.use_streams(streams);
            self.board.own().stream.store(streams[0], Relaxed); // `advance` publishes it
            self.board.advance(arrived);
        }
        Ok(arrived)
    }

    fn kernels_for(&mut self, call: &GpuCall) -> Fallible<CollectiveKernels> {
        let operator = call.operator.filter(|_| !call.is_empty);
        Ok(self.resources.kernels(CollectiveVariant { ranks: self.team.size, operator })?)
    }

    /// # Safety
    /// The call's buffers stay allocated until the stream has run it.
    pub unsafe fn launch(
        &mut self,
        device: &Device,
        stream: &CudaStream,
        call: &GpuCall,
        launch: Launch,
    ) -> Fallible {
        let Sharing { take_turns, shares_a_process } = self.sharing;
        // The engine enforces the deadline of a call that it knows of, since the user may change that.
        let limit = if launch.end.is_none() { device.config.deadline } else { Duration::MAX };
        self.arguments.limit_ns = limit.as_nanos().try_into().unwrap_or(u64::MAX);
        let launch_as = |launcher: &mut Launcher, waiting| {
            // SAFETY: the caller vouches for the buffers.
            unsafe { launcher.launch_as(waiting, (device, stream), call, launch) }
        };
        let plainly = if take_turns { Waiting::InStream } else { Waiting::Spinning };
        if launch.end.is_none() {
            self.prepare_capture()?;
            return launch_as(self, plainly);
        }
        self.arrive(stream, call)?;
        if shares_a_process {
            let board = self.board.clone();
            let spins = !take_turns
                && board.choose_spinning(|| self.can_spin())?
                && board.launch_and_commit(PATIENCE, || {
                    launch_as(self, Waiting::SpinningIfCommitted)
                })?;
            if !spins {
                launch_as(self, Waiting::InLockstep)?;
            }
        } else {
            launch_as(self, plainly)?;
        }
        self.board.advance(self.board.progress().after_call());
        Ok(())
    }

    /// # Safety
    /// As for [`launch`](Self::launch).
    unsafe fn launch_as(
        &mut self,
        waiting: Waiting,
        (device, stream): (&Device, &CudaStream),
        call: &GpuCall,
        launch: Launch,
    ) -> Fallible {
        let waits_in_stream = matches!(waiting, Waiting::InStream | Waiting::InLockstep);
        let (kernels, plan) =
            (self.kernels_for(call)?, Plan::new(&call.call, self.team, waits_in_stream));
        let arguments = &mut self.arguments;
        (arguments.send_counts, arguments.recv_counts) = (0, 0);
        let locate = |span| Range { at: device.address(call.extents, span), len: span.len };
        plan.describe((call, self.team), locate, arguments);
        (arguments.fingerprint, arguments.waits_in_stream) =
            (launch.fingerprint, waits_in_stream.into());
        (arguments.end, arguments.end_number) = (0, launch.end.map_or(0, |end| end.number));
        (arguments.verdict, arguments.committed) = match waiting {
            Waiting::SpinningIfCommitted => {
                (arguments.board + Board::VERDICT_AT as u64, 2 * self.board.call_number())
            }
            _ => (0, 0),
        };
        let mut pauses = if waits_in_stream { plan.meetings(&call.call, self.team) } else { 0 };
        // SAFETY: the caller vouches for the buffers, and the timeline for the end signal.
        unsafe {
            let mut step = 0;
            while step < pauses {
                self.launch_steps(stream, (kernels, &plan), [step, step])?;
                step += 1;
                if waiting == Waiting::InLockstep {
                    pauses = self.keep_in_step(step, pauses)?;
                }
                self.wait_at_gate(stream)?;
            }
            self.arguments.end = launch.end.map_or(0, |end| end.address);
            self.launch_steps(stream, (kernels, &plan), [step, u64::MAX])
        }
    }

    /// Whether the kernels of threads can all run at once. All ranks must have arrived.
    fn can_spin(&self) -> bool {
        match self.team.is_one_context {
            true => self.have_queues_of_their_own() && self.resources.reserve_room(),
            // Under `CUDA_LAUNCH_BLOCKING` a launch would wait for its own commit.
            false => self.queues > 1,
        }
    }

    fn have_queues_of_their_own(&self) -> bool {
        let (entries, stream) = (self.board.entries(), |it: &Entry| it.stream.load(Relaxed));
        let is_own = |(rank, entry)| {
            stream(entry) != LEGACY_STREAM
                && !entries[..rank].iter().any(|it| stream(it) == stream(entry))
        };
        self.resources.streams_in_context() <= self.queues && entries.iter().enumerate().all(is_own)
    }

    /// The ranks launch their graphs as they please, so threads cannot go in lockstep there.
    fn prepare_capture(&mut self) -> Fallible {
        let (size, queues) = (self.team.size, self.queues);
        if self.team.is_one_context && size > queues {
            let problem = format!(
                "{size} threads share a GPU that runs only {queues} streams side by side. \
                 Raise CUDA_DEVICE_MAX_CONNECTIONS, or make the call outside the capture"
            );
            return Err(Error::unavailable("capturing a collective", problem).into());
        }
        self.has_captured = true;
        Ok(())
    }

    /// Waits until all ranks have launched as many `steps` as this one. Returns the most `pauses` that
    /// any of them needs. A peer that has gone on may show too many, but spare launches do nothing.
    fn keep_in_step(&self, steps: u64, pauses: u64) -> Fallible<u64> {
        // The first launch of a call is the one that may have been withdrawn.
        let launched = self.board.progress().after_launches(1 + steps);
        self.board.own().pauses.store(pauses, Relaxed); // `advance` publishes it
        self.board.advance(launched);
        self.board.wait_for_all(launched)?;
        Ok(self.board.entries().iter().map(|it| it.pauses.load(Relaxed)).fold(pauses, u64::max))
    }

    /// Launches the steps from the first to the last of `steps`, with the current arguments.
    ///
    /// # Safety
    /// The memory that the arguments name stays allocated until `stream` has run the kernel.
    pub unsafe fn launch_steps(
        &mut self,
        stream: &CudaStream,
        (kernels, plan): (CollectiveKernels, &Plan),
        steps: [u64; 2],
    ) -> Fallible {
        [self.arguments.first_step, self.arguments.last_step] = steps;
        let function = match plan.kernel {
            Kernel::Packets => kernels.packets,
            Kernel::Staged => kernels.staged,
            Kernel::Direct => kernels.direct,
        };
        let (grid, block) = ((plan.blocks as u32, 1, 1), (plan.threads as u32, 1, 1));
        let parameters = &mut [(&raw mut self.arguments).cast::<c_void>()];
        // SAFETY: this is the kernel's parameter, and the caller vouches for the memory.
        let launched = unsafe {
            result::launch_kernel(function, grid, block, 0, stream.cu_stream(), parameters)
        };
        Ok(launched.map_err(failure("launching a kernel"))?)
    }

    fn wait_at_gate(&self, stream: &CudaStream) -> Fallible {
        let offset = self.team.rank * size_of::<Entry>() + offset_of!(Entry, is_gate_open);
        let gate = self.resources.board_address + offset as u64;
        let at_least = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        // SAFETY: the resources are kept until the stream has passed the wait.
        let status = unsafe { sys::cuStreamWaitValue64_v2(stream.cu_stream(), gate, 1, at_least) };
        Ok(status.result().map_err(gpu_error)?)
    }
}

/// A number that two threads have in common only if they mean the same stream.
fn stream_id(stream: &CudaStream) -> u64 {
    match (stream.cu_stream().addr(), thread_of(stream)) {
        (_, Some(thread)) => FxBuildHasher.hash_one(thread) | 1,
        // The null stream, and `CU_STREAM_LEGACY`.
        (0 | 1, _) => LEGACY_STREAM,
        (handle, _) => handle as u64,
    }
}
