//! A team's NCCL communicator, apart from the rest of its [device](super::device).
//!
//! NCCL's kernels wait for a lost peer until they are aborted. Loading a kernel waits for them, as
//! does a launch on a full stream, and other calls to CUDA wait behind those. So the thread that
//! aborts must need neither the device's lock, nor the issuer, nor a call to CUDA beforehand.

use futures::channel::oneshot;
use parking_lot::Mutex;

use super::issuer::closed;
use crate::error::Fallible;
use crate::gpu::nccl::{Communicator, Refusal};

/// Of the team, or of this rank's pod. A call that holds it ends when the team stops.
pub(super) struct TeamCommunicator(Mutex<Held>);

struct Held {
    communicator: Option<Communicator>,
    /// Takes the communicator at the end, for as long as the team may have a successor.
    estate: Option<oneshot::Sender<Communicator>>,
}

impl TeamCommunicator {
    pub fn absent(estate: oneshot::Sender<Communicator>) -> TeamCommunicator {
        TeamCommunicator(Mutex::new(Held { communicator: None, estate: Some(estate) }))
    }

    pub fn set(&self, communicator: Communicator) {
        self.0.lock().communicator = Some(communicator);
    }

    /// For a team that has connected through NCCL. It fails once that has ended.
    pub fn call<T>(
        &self,
        call: impl FnOnce(&mut Communicator) -> Result<T, Refusal>,
    ) -> Fallible<T> {
        Ok(self.if_present(call).ok_or_else(closed)??)
    }

    pub fn if_present<T>(&self, call: impl FnOnce(&mut Communicator) -> T) -> Option<T> {
        self.0.lock().communicator.as_mut().map(call)
    }

    /// Fails if NCCL has.
    pub fn check(&self) -> Fallible {
        Ok(self.if_present(|it| it.check()).unwrap_or(Ok(()))?)
    }

    /// Ends its kernels. It returns when that is done, whichever thread began it.
    ///
    /// After a call's last meeting no peer needs this rank, so a clean end can abort too.
    pub fn end(&self) {
        let mut held = self.0.lock();
        let estate = held.estate.take().filter(|estate| !estate.is_canceled());
        match (held.communicator.take(), estate) {
            (Some(ended), Some(estate)) => drop(ended.revoke().map(|it| estate.send(it))),
            (aborted, _) => drop(aborted),
        }
    }
}
