//! A team's NCCL communicator: aborting it from any thread, and passing it on to a new team.
//!
//! NCCL's kernels wait for a dead peer until the communicator is aborted. Meanwhile a CUDA call
//! that loads a kernel, or that launches on a full stream, waits for those kernels, and the CUDA
//! calls of other threads wait behind it. So the thread that aborts must need neither the device's
//! lock, nor the launch thread, nor any CUDA call beforehand. That is why the communicator has a
//! lock of its own.
//!
//! A team that is split or shrunk from another is offered a [`ParentCommunicator`], which saves it
//! a rendezvous. The team uses the offer in its first call on a GPU, but only if every rank has
//! one, for the GPU that the call's buffers are on. Otherwise it creates a new communicator.

use std::thread::JoinHandle;

use cudarc::driver::sys::CUcontext;
use futures::channel::oneshot;
use parking_lot::Mutex;

use super::nccl::{Communicator, NcclError};
use crate::error::{Error, Fallible};

/// The communicator of the team, or of this rank's pod. A call that holds the lock while it waits
/// for other ranks returns when the team stops.
pub(super) struct SharedCommunicator(Mutex<Slot>);

struct Slot {
    communicator: Option<Communicator>,
    /// Receives the revoked communicator at the end, for a team that may be shrunk from this one.
    successor: Option<oneshot::Sender<Communicator>>,
}

impl SharedCommunicator {
    /// An empty slot, and the place where its communicator arrives once it has ended.
    pub fn new() -> (SharedCommunicator, PendingCommunicator) {
        let (successor, pending) = PendingCommunicator::new();
        let slot = Slot { communicator: None, successor: Some(successor) };
        (SharedCommunicator(Mutex::new(slot)), pending)
    }

    pub fn set(&self, communicator: Communicator) {
        self.0.lock().communicator = Some(communicator);
    }

    /// For a team that has connected through NCCL. Fails if the communicator has ended.
    pub fn call<T>(
        &self,
        call: impl FnOnce(&mut Communicator) -> Result<T, NcclError>,
    ) -> Fallible<T> {
        Ok(self.if_present(call).ok_or_else(team_has_ended)??)
    }

    pub fn if_present<T>(&self, call: impl FnOnce(&mut Communicator) -> T) -> Option<T> {
        self.0.lock().communicator.as_mut().map(call)
    }

    /// Fails if NCCL has had an error.
    pub fn check(&self) -> Fallible {
        Ok(self.if_present(|it| it.check()).unwrap_or(Ok(()))?)
    }

    /// Ends NCCL's kernels. Returns when that is done, even if another thread began it.
    ///
    /// A team that closes normally ends in this way too: after the barrier that follows each call,
    /// no peer needs anything from this rank's communicator.
    pub fn end(&self) {
        let mut slot = self.0.lock();
        let successor = slot.successor.take().filter(|it| !it.is_canceled());
        match (slot.communicator.take(), successor) {
            (Some(ended), Some(successor)) => drop(ended.revoke().map(|it| successor.send(it))),
            (aborted, _) => drop(aborted),
        }
    }
}

/// A communicator on its way from one team's launch thread to another's. Aborting a communicator
/// blocks, so dropping this starts a thread for that.
pub(super) struct PendingCommunicator(pub oneshot::Receiver<Communicator>);

impl PendingCommunicator {
    pub fn new() -> (oneshot::Sender<Communicator>, PendingCommunicator) {
        let (sender, receiver) = oneshot::channel();
        (sender, PendingCommunicator(receiver))
    }

    /// Returns the thread that aborts the communicator, if that had already arrived.
    pub fn discard(&mut self) -> Option<JoinHandle<()>> {
        self.0.close();
        let communicator = self.0.try_recv().ok()??;
        spawn(|| drop(communicator)).ok()
    }
}

impl Drop for PendingCommunicator {
    fn drop(&mut self) {
        self.discard();
    }
}

/// What a new team is offered by the team that it was made from.
pub(crate) struct ParentCommunicator {
    pub(super) pending: PendingCommunicator,
    /// The CUDA context in which the parent used the communicator.
    pub(super) context: CUcontext,
    /// `None` after a split, where the communicator is ready for the new team.
    pub(super) shrink: Option<Shrink>,
}

/// How to shrink a parent's revoked communicator. Both fields count in the parent's ranks.
pub(super) struct Shrink {
    pub rank: usize,
    pub lost: Vec<usize>,
}

/// Starts a thread for calls to CUDA or NCCL that may block.
pub(super) fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name("unisono-gpu".into()).spawn(work)
}

pub(super) fn team_has_ended() -> Error {
    Error::system("using the GPU", "the team has ended")
}
