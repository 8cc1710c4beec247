//! A team's NCCL communicator, which any thread can abort.
//!
//! NCCL's kernels wait for a dead peer until the communicator is aborted. Meanwhile a CUDA call
//! that loads a kernel, or that launches on a full stream, waits for those kernels, and the CUDA
//! calls of other threads wait behind it. A call to NCCL may also be waiting for that peer itself,
//! to connect or to deregister memory. So the thread that aborts must need neither the device's
//! lock, nor the communicator's, nor the launch thread. It aborts the communicator's [`Parent`],
//! which has a lock of its own, and only then waits for the communicator.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use parking_lot::Mutex;

use super::nccl::{Communicator, NcclError, Parent};
use crate::error::{Error, Fallible};

/// The communicator of the team, or of this rank's pod.
#[derive(Default)]
pub(super) struct SharedCommunicator {
    /// This is locked first, and for long only by [`end`](Self::end).
    parent: Mutex<Option<Parent>>,
    communicator: Mutex<Option<Communicator>>,
    /// An aborted communicator still takes calls, but no longer empties its queues. This flag keeps
    /// further calls out. It publishes no data.
    is_ending: AtomicBool,
}

impl SharedCommunicator {
    pub fn set(&self, (parent, communicator): (Parent, Communicator)) {
        let mut slot = self.parent.lock();
        (*slot, *self.communicator.lock()) = (Some(parent), Some(communicator));
    }

    /// For a team that has connected through NCCL. Fails if the communicator has ended.
    pub fn call<T>(
        &self,
        call: impl FnOnce(&mut Communicator) -> Result<T, NcclError>,
    ) -> Fallible<T> {
        Ok(self.if_present(call).ok_or_else(team_has_ended)??)
    }

    pub fn if_present<T>(&self, call: impl FnOnce(&mut Communicator) -> T) -> Option<T> {
        self.communicator.lock().as_mut().filter(|_| !self.is_ending.load(Relaxed)).map(call)
    }

    /// Fails if NCCL has had an error. This waits for no call that is inside NCCL.
    pub fn check(&self) -> Fallible {
        Ok(self
            .parent
            .try_lock()
            .and_then(|it| it.as_ref().map(Parent::check))
            .unwrap_or(Ok(()))?)
    }

    /// Ends NCCL's kernels. Returns when that is done, even if another thread began it.
    ///
    /// A team that closes normally ends in this way too: after the barrier that follows each call,
    /// no peer needs anything from this rank's communicator.
    pub fn end(&self) {
        self.is_ending.store(true, Relaxed);
        let mut parent = self.parent.lock();
        *parent = None;
        // The drop waits until the user has destroyed all graphs, so it must not hold the lock.
        let communicator = self.communicator.lock().take();
        drop(communicator);
    }
}

/// Starts a thread for calls to CUDA or NCCL that may block.
pub(super) fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name("unisono-gpu".into()).spawn(work)
}

pub(super) fn team_has_ended() -> Error {
    Error::system("using the GPU", "the team has ended")
}
