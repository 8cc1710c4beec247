//! [`TeamKernels`]: the kernels as a backend of one rank, and the errors that their reports become.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use cudarc::driver::{CudaStream, result};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::board::Board;
use super::launcher::Launcher;
use super::layout::Failure;
use crate::error::{Error, Fallible, Fault, Rank};
use crate::gpu::call::GpuCall;
use crate::gpu::communicator::{spawn, team_has_ended};
use crate::gpu::cuda::make_current;
use crate::gpu::device::Device;
use crate::gpu::stream_backend::{Launch, Outcome, StreamBackend};

pub(super) struct TeamKernels {
    pub board: Arc<Board>,
    /// `None` once it has been closed.
    pub launcher: Mutex<Option<Launcher>>,
    /// The ranks as errors name them.
    pub names: Vec<Rank>,
    /// How long the kernels of a replayed graph wait for a peer.
    pub deadline: Duration,
}

impl TeamKernels {
    pub fn launcher(&self) -> Fallible<MappedMutexGuard<'_, Launcher>> {
        MutexGuard::try_map(self.launcher.lock(), Option::as_mut)
            .map_err(|_| team_has_ended().into())
    }

    pub fn read_report(&self, number: u64) -> Outcome {
        let (report, own) = (self.board.own(), self.names[self.board.rank]);
        let failure = Failure::from_repr(report.failure.load(Acquire) as usize); // pairs with `fail`
        // The number is zero if a replay has failed.
        let failed_number = report.end_number.load(Relaxed);
        let Some(failure) = failure.filter(|_| failed_number <= number) else {
            return Outcome::Succeeded;
        };
        let peer = report.peer.load(Relaxed) as usize;
        let [found, expected] = report.details.each_ref().map(|it| it.load(Relaxed) as usize);
        let overrun = |counts, buffer| {
            let reason = format_args!(
                "{counts} add up to {found} rows in alltoallv_on_device, and {buffer} holds {expected}"
            );
            Error::aborted(own, reason)
        };
        let error = match failure {
            Failure::Disagreed if failed_number == 0 && peer != self.board.rank => {
                let calls = ["a collective in a replayed graph", "another collective"];
                Error::mismatch([own, self.names[peer]], calls.map(Into::into))
            }
            Failure::Aborted | Failure::Disagreed => return Outcome::Disagreed,
            Failure::WrongLength => {
                return Outcome::Failed(Fault::Length { peer, sent: found, expected }.into());
            }
            Failure::Late => {
                let operation = format!("a collective in a replayed graph on rank {}", own.in_job);
                Error::timeout([self.names[peer]], operation, (self.deadline, "UNISONO_DEADLINE"))
            }
            Failure::SendOverrun => overrun("its send counts", "send"),
            Failure::RecvOverrun => overrun("the counts that it is sent", "recv"),
        };
        Outcome::Failed(error.into())
    }
}

impl StreamBackend for TeamKernels {
    unsafe fn launch(
        &self,
        device: &mut Device,
        stream: &CudaStream,
        call: &GpuCall,
        launch: Launch,
    ) -> Fallible {
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.launcher()?.launch(device, stream, call, launch) }
    }

    fn have_all_arrived(&self, stream: &CudaStream, call: &GpuCall) -> Fallible<bool> {
        Ok(self.board.have_all_reached(self.launcher()?.arrive(stream, call)?))
    }

    fn wait_for_threads(&self, stream: &CudaStream, call: &GpuCall) -> Fallible {
        let mut launcher = self.launcher()?;
        match launcher.sharing.shares_a_process {
            true => self.board.wait_for_all(launcher.arrive(stream, call)?),
            false => Ok(()),
        }
    }

    fn outcome(&self, number: u64) -> Outcome {
        self.board.own().ended.fetch_add(1, Relaxed);
        self.read_report(number)
    }

    fn check_alive(&self) -> Fallible {
        self.board.check_alive()
    }

    fn abort(&self) {
        self.board.abort();
    }

    fn close(&self) {
        self.board.presence().unlock();
        // A graph may be launched even after the team has failed, and must then find the workspaces.
        self.launcher.lock().take_if(|it| !it.has_captured);
    }
}

/// The team is being dropped, perhaps under the engine's lock, so another thread waits for the GPU.
impl Drop for TeamKernels {
    fn drop(&mut self) {
        let Some(launcher) = self.launcher.get_mut().take() else { return };
        let _ = spawn(move || {
            // An error means that the context has stopped all of its work.
            let _ = make_current(launcher.resources.context())
                .and_then(|()| result::ctx::synchronize());
            drop(launcher);
        });
    }
}
