//! The caller's part in enqueuing a collective on its own stream, or in capturing it into a graph.
//!
//! The caller decides under the engine's lock whether it may launch, and launches after releasing
//! that lock, because CUDA can block. It does not wait for the engine or for the other ranks. The
//! engine later compares the call with theirs, and follows it through the
//! [timeline](super::timeline).

use std::sync::Arc;
use std::time::Duration;

use super::call::GpuCall;
use super::cuda::is_per_thread;
use super::team::TeamGpu;
use super::thread::{SharedDevice, name_rank};
use super::timeline::Enqueued;
use crate::engine::RequestId;
use crate::error::{Error, Fault, Result};
use crate::select::Implementation;

/// How often a caller asks again while it waits for something rare and slow, such as connecting.
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_micros(100);

/// An attempt to enqueue a call, as it was decided under the engine's lock.
pub(crate) struct Enqueuing {
    call: Arc<GpuCall>,
    decision: Decision,
}

enum Decision {
    Launch {
        device: Arc<SharedDevice>,
        is_staged: bool,
    },
    /// The team is connecting or splitting, or the engine has yet to launch an earlier call.
    NotYet,
    /// The call cannot be enqueued, so the engine must launch it.
    Never,
    /// The call has been enqueued already, or the engine has taken it.
    TooLate,
}

impl Enqueuing {
    /// Reserves the call of `request`. Returns `None` unless that is an unfinished call of `gpu`.
    pub fn begin(gpu: &TeamGpu, request: RequestId) -> Option<Enqueuing> {
        let calls = gpu.calls.borrow();
        let mut latest_first = calls.iter().rev().skip_while(|call| call.request != request);
        let (call, previous) = (latest_first.next()?, latest_first.next());
        let decision = match gpu.topology.get().zip(gpu.thread.get()) {
            _ if !call.reserve() => Decision::TooLate,
            // NCCL's thread would take a per-thread stream for its own.
            _ if call.locations.iter().any(|it| is_per_thread(&it.stream)) => Decision::Never,
            // Such ranks' streams share hardware queues, where a waiting one can block its peer.
            Some((topology, _)) if topology.shares_a_process => Decision::Never,
            Some((topology, _))
                if topology.can_split && gpu.splits_ended.get() < call.earlier_splits =>
            {
                Decision::NotYet
            }
            Some((topology, thread)) if previous.is_none_or(|it| it.is_enqueued()) => {
                let is_staged =
                    gpu.select(topology, call, (true, true)) == Implementation::HostStaging;
                Decision::Launch { device: thread.shared.clone(), is_staged }
            }
            _ => Decision::NotYet,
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
            Decision::Launch { device, is_staged } => {
                // SAFETY: the caller vouches for the buffers, and `begin` has checked the ranks.
                let enqueue = || unsafe { device.lock()?.enqueue(&call, is_staged) };
                let outcome = enqueue().map_err(|fault| name_rank(fault, call.rank));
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

/// A call that is to be added to the graph that its stream is being captured into. It has no place
/// in the team's order, and nothing compares it with the other ranks' calls.
pub(crate) struct Capture {
    call: Arc<GpuCall>,
    device: Arc<SharedDevice>,
}

impl Capture {
    /// Fails with the message for the user, unless the call can be captured.
    pub(super) fn new(gpu: &TeamGpu, call: Arc<GpuCall>) -> Result<Capture, &'static str> {
        let stream = &call.locations[0].stream;
        if call.permute.is_some() {
            return Err("a plan cannot be captured into a graph. Run it outside the capture");
        } else if !call.locations.iter().all(|it| it.is_capturable() && it.stream == *stream) {
            return Err("its stream is being captured. Give it RawSlices on that stream");
        }
        match gpu.topology.get().zip(gpu.thread.get()) {
            Some((topology, thread))
                if gpu.select(topology, &call, (true, true)) == Implementation::Nccl =>
            {
                Ok(Capture { call, device: thread.shared.clone() })
            }
            _ => {
                Err("only NCCL can be captured into a graph, and only once the team has used it. \
                      Await one such call first")
            }
        }
    }

    pub fn launch(self) -> Result<()> {
        let Capture { call, device } = self;
        // SAFETY: the buffers are `RawSlice`s, whose maker has vouched for every use in a graph.
        let launched = unsafe { device.lock()?.launch(&call.locations[0].stream, &call) };
        launched.map_err(|fault| match *fault {
            Fault::Other(error) => error,
            Fault::System(cause) => Error::system("capturing a collective", cause),
            Fault::Lost { .. } | Fault::Length { .. } => unreachable!("capturing involves no peer"),
        })
    }
}
