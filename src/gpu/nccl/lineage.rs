//! Communicators that are made from another, and so need no rendezvous of their own.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Communicator;
use super::communicator::Refusal;
use super::library::{SUCCESS, Status};
use crate::os::nvidia::enter;

const NO_COLOR: c_int = -1;

impl Communicator {
    /// All ranks call it. One that gives a color and its new rank gets the communicator of that
    /// color, with the settings of this one.
    pub fn split(&self, place: Option<(usize, usize)>) -> Result<Option<Communicator>, Refusal> {
        let split = self.nccl.ncclCommSplit.ok_or(Refusal::new("it has no ncclCommSplit"))?;
        let (color, key) = place.map_or((NO_COLOR, 0), |it| (it.0 as c_int, it.1 as c_int));
        // SAFETY: the handle is alive, and the child's place lasts until it has been aborted.
        self.await_child(unsafe {
            split(self.handle, color, key, self.child.as_ptr(), ptr::null_mut())
        })
    }

    /// Ends its kernels, as dropping it does, but leaves it fit to be [shrunk](Self::shrink).
    /// If it has failed, or this NCCL cannot do that, it is dropped.
    pub fn revoke(mut self) -> Option<Communicator> {
        let revoke = self.nccl.ncclCommRevoke.filter(|_| self.nccl.ncclCommShrink.is_some())?;
        self.status().ok().filter(|&status| status == SUCCESS)?;
        self.is_stopped = Arc::default();
        enter(&self.context).ok()?;
        // SAFETY: the handle is alive, and no call on it is in progress.
        self.nccl.check(unsafe { revoke(self.handle, 0) }).and_then(|_| self.settle()).ok()?;
        Some(self)
    }

    /// The communicator of all ranks but `lost`, who call it on their revoked ones.
    pub fn shrink(self, rank: usize, lost: &[usize]) -> Result<Communicator, Refusal> {
        let shrink = self.nccl.ncclCommShrink.ok_or(Refusal::new("it has no ncclCommShrink"))?;
        let mut lost = Vec::from_iter(lost.iter().map(|&rank| rank as c_int));
        let (count, child) = (lost.len() as c_int, self.child.as_ptr());
        let child = match count {
            // NCCL refuses an empty list.
            0 => self.split(Some((0, rank))),
            // SAFETY: as in `split`. It copies the list before it returns.
            _ => self.await_child(unsafe {
                shrink(self.handle, lost.as_mut_ptr(), count, child, ptr::null_mut(), 0)
            }),
        };
        child?.ok_or(Refusal::new("it made no communicator for the survivors"))
    }

    /// It is the parent that tells how the making of a child goes.
    fn await_child(&self, started: Status) -> Result<Option<Communicator>, Refusal> {
        self.nccl.check(started)?;
        self.settle()?;
        let child = self.take_child();
        child.as_ref().map_or(Ok(()), Communicator::settle)?;
        Ok(child)
    }

    pub(super) fn take_child(&self) -> Option<Communicator> {
        let handle = self.child.swap(ptr::null_mut(), Ordering::Acquire); // pairs with NCCL's store
        Communicator::adopt(self.nccl, &self.context, handle, &self.is_stopped)
    }
}
