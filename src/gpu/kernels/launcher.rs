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
//! Threads of one process can also block each other on the host. A thread that loads a kernel, frees
//! memory or copies pageable memory may wait for its stream while it holds a lock of the driver. If
//! that stream waits for a launch that another thread has yet to make, neither gets on. So threads
//! that wait in the stream go in *lockstep*: each enqueues a wait only once all have launched what it
//! waits for, which is safe even on one stream. A thread that spins waits briefly for the rest, before
//! and after its launch. That makes all threads contend for the driver's lock at the same moment, but
//! nothing shows in advance that a thread's next CUDA call is a harmless one.

use std::ffi::c_void;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytemuck::Zeroable;
use cudarc::driver::{CudaStream, result, sys};

use super::board::{Board, Progress};
use super::layout::{Arguments, Entry, Range};
use super::plan::{Geometry, Kernel, Plan};
use super::resources::Resources;
use crate::digest;
use crate::error::{Error, Fallible};
use crate::gpu::call::GpuCall;
use crate::gpu::cuda::{CollectiveKernels, CollectiveVariant, Exclusive};
use crate::gpu::cuda::{failure, gpu_error, thread_of};
use crate::gpu::device::Device;
use crate::gpu::stream_backend::Launch;
use crate::os;

/// Stands for CUDA's legacy stream, which all threads share and which waits for other streams.
const LEGACY_STREAM: u64 = 0;

/// Where a team's ranks are, beyond what the [`Geometry`] says.
#[derive(Clone, Copy)]
pub(super) struct Sharing {
    pub shares_a_gpu: bool,
    pub shares_a_process: bool,
}

pub(super) struct Launcher {
    pub resources: Resources,
    pub has_captured: bool,
    board: Arc<Board>,
    team: Geometry,
    sharing: Sharing,
    /// How many streams the GPU runs side by side.
    queues: usize,
    /// The arguments of the next launch. They are kept, as most of them never change.
    pub arguments: Arguments,
    /// Where this rank last gave up waiting. It does not wait again until all have got there.
    gave_up_at: Progress,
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
        let (has_captured, gave_up_at) = (false, Progress(0));
        Launcher { resources, has_captured, board, team, sharing, queues, arguments, gave_up_at }
    }

    /// Shows on the board that this rank is at its next call. Doing so again changes nothing.
    pub fn arrive(&mut self, stream: &CudaStream, call: &GpuCall) -> Progress {
        let (entry, arrived) = (self.board.own(), self.board.progress().after_launches(0));
        if self.board.progress() < arrived {
            let streams = [stream, &call.locations[0].stream].map(stream_id);
            self.resources.use_streams(streams);
            entry.stream.store(streams[0], Relaxed); // `advance` publishes both
            entry.thread.store(call.caller.0 as u64, Relaxed);
            self.board.advance(arrived);
        }
        arrived
    }

    /// Makes threads in one context wait in the stream in this call, unless one has launched it.
    pub fn forbid_spinning(&self) {
        self.team.is_one_context.then(|| self.board.agree_on_waiting(|| false));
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
        let arrived = launch.end.map(|_| self.arrive(stream, call));
        let operator = call.operator.filter(|_| !call.is_empty);
        let kernels =
            self.resources.kernels(CollectiveVariant { ranks: self.team.size, operator })?;
        let (waits_in_stream, is_careful) = match arrived {
            Some(arrived) => self.choose_waiting(arrived)?,
            None => (self.choose_waiting_in_graph()?, false),
        };

        let plan = Plan::new(&call.call, self.team, waits_in_stream);
        let arguments = &mut self.arguments;
        (arguments.send_counts, arguments.recv_counts) = (0, 0);
        let locate = |span| Range { at: device.address(call.extents, span), len: span.len };
        plan.describe((call, self.team), locate, arguments);
        (arguments.fingerprint, arguments.waits_in_stream) =
            (launch.fingerprint, waits_in_stream.into());
        (arguments.end, arguments.end_number) = (0, launch.end.map_or(0, |end| end.number));
        // The engine enforces the deadline of a call that it knows of, since the user may change that.
        let (limit, progress) = match arrived {
            None => (device.config.deadline, 0),
            Some(arrived) if self.team.is_one_context => (device.config.timeout, arrived.0),
            Some(_) => (Duration::MAX, 0),
        };
        (arguments.limit_ns, arguments.progress) =
            (limit.as_nanos().try_into().unwrap_or(u64::MAX), progress);

        let lockstep = arrived.filter(|_| waits_in_stream && self.sharing.shares_a_process);
        let mut pauses = if waits_in_stream { plan.meetings(&call.call, self.team) } else { 0 };
        // SAFETY: the caller vouches for the buffers, and the timeline for the end signal.
        unsafe {
            let mut step = 0;
            while step < pauses {
                self.launch_steps(stream, (kernels, &plan), [step, step])?;
                step += 1;
                if let Some(arrived) = lockstep {
                    pauses = self.keep_in_step(arrived, step, pauses)?;
                }
                self.wait_at_gate(stream)?;
            }
            self.arguments.end = launch.end.map_or(0, |end| end.address);
            self.launch_steps(stream, (kernels, &plan), [step, u64::MAX])?;
        }
        if let Some(launched) = arrived.map(Progress::after_call) {
            self.board.advance(launched);
            if is_careful && !self.board.wait_briefly(launched).unwrap_or(false) {
                self.gave_up_at = launched;
            }
        }
        Ok(())
    }

    /// Returns whether the call waits in the stream, and whether this rank should see to it that the
    /// others have launched it too.
    fn choose_waiting(&mut self, arrived: Progress) -> Fallible<(bool, bool)> {
        let Sharing { shares_a_gpu, shares_a_process } = self.sharing;
        if !shares_a_process || shares_a_gpu && !self.team.is_one_context {
            return Ok((shares_a_gpu, false));
        }
        let mut is_careful = self.board.have_all_reached(self.gave_up_at);
        if is_careful && !self.board.wait_briefly(arrived)? {
            (is_careful, self.gave_up_at) = (false, arrived);
        }
        let can_spin = || self.have_queues_of_their_own();
        if self.team.is_one_context && self.board.agree_on_waiting(can_spin) {
            return Ok((true, false));
        }
        self.board.wait(|_| !(self.team.is_one_context && Exclusive::is_held()))?;
        Ok((false, is_careful))
    }

    /// A rank that has yet to arrive is taken to keep to the stream of its previous call.
    fn have_queues_of_their_own(&self) -> bool {
        let (entries, stream) = (self.board.entries(), |it: &Entry| it.stream.load(Relaxed));
        let is_own = |(rank, entry)| {
            stream(entry) != LEGACY_STREAM
                && !entries[..rank].iter().any(|it| stream(it) == stream(entry))
        };
        self.resources.streams_in_context() <= self.queues && entries.iter().enumerate().all(is_own)
    }

    /// The ranks launch their graphs as they please, so threads cannot go in lockstep there.
    fn choose_waiting_in_graph(&mut self) -> Fallible<bool> {
        let (size, queues) = (self.team.size, self.queues);
        if self.team.is_one_context && size > queues {
            let problem = format!(
                "{size} threads share a GPU that runs only {queues} streams side by side. \
                 Raise CUDA_DEVICE_MAX_CONNECTIONS, or make the call outside the capture"
            );
            return Err(Error::unavailable("capturing a collective", problem).into());
        }
        self.has_captured = true;
        Ok(self.sharing.shares_a_gpu && !self.team.is_one_context)
    }

    /// Waits until all ranks have made as many `launches` as this one. Returns the most `pauses` that
    /// any of them needs. A peer that has gone on may show too many, but spare launches do nothing.
    fn keep_in_step(&self, arrived: Progress, launches: u64, pauses: u64) -> Fallible<u64> {
        self.board.own().pauses.store(pauses, Relaxed); // `advance` publishes it
        self.board.advance(arrived.after_launches(launches));
        self.board.wait_for_all(arrived.after_launches(launches))?;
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
        (_, Some(_)) => digest::chain(1, os::ThreadClock::of_this_thread().0),
        // The null stream, and `CU_STREAM_LEGACY`.
        (0 | 1, _) => LEGACY_STREAM,
        (handle, _) => handle as u64,
    }
}
