//! The interface of a backend whose calls are compared on the GPU.
//!
//! Such a backend only launches a call on a stream, and later says what became of it. The engines
//! run no collective on the host for it, whether the call is awaited, enqueued or captured. So the
//! backend itself must see to what those collectives otherwise give: a call succeeds only if all ranks
//! have passed the same fingerprint, and none of them has given up halfway. Once a call has failed,
//! all later ones must fail too, because a replayed graph is checked only through a later call.

use cudarc::driver::CudaStream;

use super::call::GpuCall;
use super::device::Device;
use super::timeline::{EndSignal, TimelinePoint};
use crate::error::{Fallible, Fault};

pub(super) trait StreamBackend: Send + Sync {
    /// Puts `call` on `stream`, which is already ordered after the team's previous call and after
    /// the earlier work on the buffers. The device's context is current.
    ///
    /// # Safety
    /// The call's buffers stay allocated until the stream has run it.
    unsafe fn launch(
        &self,
        device: &mut Device,
        stream: &CudaStream,
        call: &GpuCall,
        launch: Launch,
    ) -> Fallible;

    /// What became of the launch whose end signal has this `number`, and has been given. The engine
    /// asks, once, so this must neither call CUDA nor lock the device.
    fn outcome(&self, number: u64) -> Outcome;

    /// Makes all launches end soon, earlier and later ones alike. The same limits apply.
    fn abort(&self);

    /// Whether all ranks have come to `call`, which this rank is to launch on `stream`. An awaited
    /// call is launched only then, so that it holds up nothing else while a peer is late.
    fn have_all_arrived(&self, stream: &CudaStream, call: &GpuCall) -> Fallible<bool>;

    /// If ranks share a process, blocks until all have come to `call`. A caller does this before it
    /// locks the device, as a peer may come only after the launch thread has sent it a message.
    fn wait_for_threads(&self, stream: &CudaStream, call: &GpuCall) -> Fallible;

    /// Fails if a peer is known to have died. This may be known here sooner than anywhere else, and
    /// the engine may ask.
    fn check_alive(&self) -> Fallible;

    /// Frees what the backend holds on the GPU, once all of its launches have ended.
    fn close(&self);
}

#[derive(Clone, Copy)]
pub(super) struct Launch {
    /// The call's fingerprint. A captured call has no place in the team's order, so its fingerprint
    /// is the digest of its signature.
    pub fingerprint: u64,
    /// If the launch succeeds, the GPU must give this signal after its last access to the buffers,
    /// even if the call fails. A captured call has none.
    pub end: Option<EndSignal>,
}

pub(super) enum Outcome {
    Succeeded,
    Failed(Box<Fault>),
    /// A peer has made another call or none, or has given up. The team's watchdog finds out which.
    Disagreed,
}

/// Launches `call` with `backend`, and adds the point at which it ends to the device's timeline.
///
/// # Safety
/// As for [`StreamBackend::launch`].
pub(super) unsafe fn launch_to_point(
    backend: &dyn StreamBackend,
    device: &mut Device,
    stream: &CudaStream,
    (call, fingerprint): (&GpuCall, u64),
) -> Fallible<TimelinePoint> {
    let launch = Launch { fingerprint, end: Some(device.timeline.next_signal()) };
    // SAFETY: the caller vouches for the buffers.
    let launched = unsafe { backend.launch(device, stream, call, launch) };
    if launched.is_err() {
        // A part of the call may be on the stream, and the device must outlive that part.
        let _ = device.timeline.add_point(stream);
    }
    launched.map(|()| device.timeline.add_signalled_point())
}
