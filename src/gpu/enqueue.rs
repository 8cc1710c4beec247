//! The caller's part in enqueuing a collective on its own stream, or in capturing it into a graph.
//!
//! The caller decides under the engine's lock whether it may launch, and launches after releasing
//! that lock, because CUDA can block. It waits neither for the engine nor for other processes. The
//! engine later compares the call with theirs, and follows it through the
//! [timeline](super::timeline).

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cudarc::driver::CudaStream;

use super::call::GpuCall;
use super::cuda::{DeviceLocation, gpu_error};
use super::device::Device;
use super::nccl;
use super::stream_backend::{Launch, launch_to_point};
use super::team::TeamGpu;
use super::thread::{SharedDevice, name_rank};
use super::timeline::{Enqueued, TimelinePoint};
use crate::call::Signature;
use crate::engine::RequestId;
use crate::error::{Error, Fallible, Fault, Result};
use crate::select::Implementation;

/// How often a caller asks again while it waits for something rare and slow, such as connecting.
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_micros(100);
/// The most calls through NCCL that a team has unfinished on streams. When NCCL's own queues are
/// full, it waits for room without looking at its abort flag, so the caller waits here instead.
const MOST_IN_NCCL: u64 = 256;

/// An attempt to enqueue a call, as it was decided under the engine's lock.
pub(crate) struct Enqueuing {
    call: Arc<GpuCall>,
    decision: Decision,
}

enum Decision {
    Launch(Arc<SharedDevice>, Implementation),
    /// The team is connecting, or the engine has yet to launch an earlier call.
    NotYet,
    /// The call cannot be enqueued, so the engine must launch it.
    Never,
    /// The call has been enqueued already, or the engine has taken it.
    TooLate,
}

impl Enqueuing {
    /// Reserves the call of `request`. Returns `None` unless that is an unfinished call of `gpu`.
    pub fn begin(gpu: &TeamGpu, request: RequestId) -> Option<Enqueuing> {
        let Enqueuing { call, decision } = Enqueuing::decide(gpu, request)?;
        let decision = if call.reserve() { decision } else { Decision::TooLate };
        Some(Enqueuing { call, decision })
    }

    /// As `begin`, but only if the call can be launched at once and is no slower for it. Threads wait
    /// for each other to launch, so among them the caller must be one that `may_block`.
    #[cfg(feature = "candle")]
    pub fn begin_if_prompt(
        gpu: &TeamGpu,
        request: RequestId,
        may_block: bool,
    ) -> Option<Enqueuing> {
        use Implementation::{Kernels, Nccl};
        gpu.topology.get().filter(|it| may_block || !it.shares_a_process)?;
        Enqueuing::decide(gpu, request).filter(|it| {
            matches!(it.decision, Decision::Launch(_, Nccl | Kernels)) && it.call.reserve()
        })
    }

    /// Whether one pass of the engine would end the first of `gpu`'s calls, with no word to any rank
    /// or thread. A caller that enqueues then makes that pass. The progress thread would otherwise
    /// find a backlog, and contend with the caller for the engine's lock while it cleared that.
    pub fn can_end_first(gpu: &TeamGpu) -> bool {
        gpu.calls.borrow().front().is_some_and(|call| call.has_run_through(Implementation::Kernels))
    }

    fn decide(gpu: &TeamGpu, request: RequestId) -> Option<Enqueuing> {
        let calls = gpu.calls.borrow();
        let mut latest_first = calls.iter().rev().skip_while(|call| call.request != request);
        let (call, previous) = (latest_first.next()?, latest_first.next());
        let decision = match gpu.topology.get().zip(gpu.thread.get()) {
            _ if call.is_enqueued() => Decision::TooLate,
            _ if !call.locations.iter().all(DeviceLocation::is_reachable) => Decision::Never,
            _ if call.fingerprint.is_none() => Decision::Never,
            Some((topology, thread)) => match gpu.select(topology, call, (true, true)) {
                _ if gpu.lacks_kernels_for(topology, call) => Decision::NotYet,
                // A waiting stream can block the CUDA calls of a peer in the same process.
                chosen if chosen != Implementation::Kernels && topology.shares_a_process => {
                    Decision::Never
                }
                _ if previous.is_some_and(|it| !it.is_enqueued()) => Decision::NotYet,
                chosen => Decision::Launch(thread.shared.clone(), chosen),
            },
            None => Decision::NotYet,
        };
        Some(Enqueuing { call: call.clone(), decision })
    }

    /// Returns true if the call is now on its stream, and false if the engine runs it. If launching
    /// fails, so does the operation. `begin_again` must lock the engine and call [`Self::begin`].
    ///
    /// # Safety
    /// The call's buffers are alive.
    pub unsafe fn finish(mut self, begin_again: impl Fn(RequestId) -> Option<Enqueuing>) -> bool {
        while let Decision::NotYet = self.decision {
            std::thread::sleep(RETRY_INTERVAL);
            self.decision =
                begin_again(self.call.request).map_or(Decision::Never, |it| it.decision);
        }
        let Enqueuing { call, decision } = self;
        match decision {
            Decision::Launch(device, chosen) => {
                // SAFETY: the caller vouches for the buffers, and `begin` has checked the ranks.
                let outcome = unsafe { enqueue(&device, &call, chosen) };
                let outcome = outcome.map_err(|fault| name_rank(fault, call.rank));
                let needs_engine = !matches!(outcome, Ok(Enqueued { wait: None, .. }));
                if call.end_reservation(Some(outcome)) || needs_engine {
                    device.wake_engine();
                }
                true
            }
            Decision::TooLate if call.is_enqueued() => true,
            _ => {
                for location in call.locations.iter().filter(|it| !it.is_owned()) {
                    // An error that is recorded here fails the operation.
                    location.stream.context().record_err(location.stream.synchronize());
                }
                call.end_reservation(None);
                false
            }
        }
    }
}

/// Puts the whole of `call` on the stream of its buffers.
///
/// # Safety
/// The call's buffers are alive. Unless `chosen` is `Kernels`, no other rank is in this process.
unsafe fn enqueue(
    shared: &SharedDevice,
    call: &GpuCall,
    chosen: Implementation,
) -> Fallible<Enqueued> {
    shared.check_running()?;
    let (last, others) = call.locations.split_last().expect("a call has a buffer");
    let stream = &last.stream;
    stream.context().bind_to_thread().map_err(gpu_error)?;
    if chosen == Implementation::Kernels {
        shared.kernels().wait_for_threads(stream, call)?;
    }
    let mut device = shared.lock()?;
    for other in others.iter().filter(|other| other.stream != *stream) {
        stream.join(&other.stream).map_err(gpu_error)?;
    }
    call.locations.iter().try_for_each(DeviceLocation::leave_to_stream).map_err(gpu_error)?;
    device.timeline.continue_on(stream).map_err(gpu_error)?;
    // SAFETY: `order_after` delays the freeing of the buffers until the stream has run whatever
    // part of the call was enqueued, so it runs even after an error.
    unsafe {
        let launched = match chosen {
            Implementation::Kernels => {
                let fingerprint = call.fingerprint.expect("`begin` has checked that it is known");
                launch_to_point(shared.kernels(), &mut device, stream, (call, fingerprint))
                    .map(|end| (None, end))
            }
            Implementation::HostStaging => followed_by_point(&mut device, stream, |it| {
                it.enqueue_staged(stream, call).map(Some)
            }),
            _ => followed_by_point(&mut device, stream, |device| {
                while device.timeline.lags_by(MOST_IN_NCCL - 1) {
                    shared.check_running().and_then(|()| device.check_context())?;
                    std::thread::sleep(RETRY_INTERVAL);
                }
                device.launch(stream, call).map(|()| None)
            }),
        };
        call.locations.iter().try_for_each(|it| it.order_after(stream)).map_err(gpu_error)?;
        // The handle is made last, because dropping it would release earlier calls too.
        let (wait, end) = launched?;
        let wait = wait.map(|(start, staging)| device.timeline.handle_for(start, staging));
        Ok(Enqueued { chosen, wait, end })
    }
}

/// Adds a point behind what `launch` puts on `stream`, even if it fails halfway.
fn followed_by_point<T>(
    device: &mut Device,
    stream: &CudaStream,
    launch: impl FnOnce(&mut Device) -> Fallible<T>,
) -> Fallible<(T, TimelinePoint)> {
    let launched = launch(device);
    let end = device.timeline.add_point(stream);
    Ok((launched?, end.map_err(gpu_error)?))
}

/// A call that is to be added to the graph that its stream is being captured into. It has no place
/// in the team's order, and the host does not compare it with the other ranks' calls.
pub(crate) struct Capture {
    call: Arc<GpuCall>,
    device: Arc<SharedDevice>,
    /// `None` for a call through NCCL.
    launch: Option<Launch>,
}

impl Capture {
    /// Fails with the message for the user, unless the call can be captured.
    pub(super) fn new(
        gpu: &TeamGpu,
        call: Arc<GpuCall>,
        signature: &Signature,
    ) -> Result<Capture, &'static str> {
        const FIRST_CALL: &str =
            "a team's first such call cannot be captured into a graph. Await one call first";
        let stream = &call.locations[0].stream;
        if call.permute.is_some() {
            return Err("a plan cannot be captured into a graph. Run it outside the capture");
        } else if !call.locations.iter().all(|it| it.is_capturable() && it.stream == *stream) {
            return Err("its stream is being captured. Give it RawSlices on that stream");
        }
        let (topology, thread) = gpu.topology.get().zip(gpu.thread.get()).ok_or(FIRST_CALL)?;
        let launch = match gpu.select_for_graph(topology, &call) {
            _ if gpu.lacks_kernels_for(topology, &call) => return Err(FIRST_CALL),
            Implementation::Kernels => Some(Launch { fingerprint: signature.digest(), end: None }),
            Implementation::Nccl => nccl::check_capture().map(|()| None)?,
            _ => {
                return Err(
                    "only NCCL and the library's own kernels can be captured into a graph, \
                            and this call takes neither. Make it outside the capture",
                );
            }
        };
        thread.shared.has_graphs.store(true, Relaxed); // only the engine reads it
        Ok(Capture { call, device: thread.shared.clone(), launch })
    }

    pub fn launch(self) -> Result<()> {
        let Capture { call, device: shared, launch } = self;
        let (mut device, stream) = (shared.lock()?, &call.locations[0].stream);
        // SAFETY: the buffers are `RawSlice`s, whose maker has vouched for every use in a graph.
        let launched = unsafe {
            match launch {
                Some(launch) => shared.kernels().launch(&mut device, stream, &call, launch),
                None => device.launch(stream, &call),
            }
        };
        launched.map_err(|fault| match *fault {
            Fault::Other(error) => error,
            Fault::System(cause) => Error::system("capturing a collective", cause),
            Fault::Lost { .. } | Fault::Length { .. } => unreachable!("capturing involves no peer"),
        })
    }
}
