//! A UCX worker for messages from and into device memory.
//!
//! UCX calls CUDA while it progresses such a message, and that call can wait for the GPU. So these
//! messages cannot use the rank's worker, which the engine progresses. The launch thread has its
//! own.

use std::rc::Rc;

use futures::FutureExt;
use rustc_hash::FxHashMap;

use crate::config::Config;
use crate::engine::{Alarm, Source};
use crate::error::{Error, Fallible, Result};
use crate::transport::ucx::{Connection, Owner, Worker};
use crate::transport::{Transfer, expect_length};

/// The device's context must be current when this is used. Dropping it ends all of its transfers.
pub(super) struct DeviceWorker {
    /// By tag, which no two transfers share. Each has the length that its message must have.
    transfers: FxHashMap<u64, (Transfer, usize)>,
    connections: FxHashMap<usize, Connection>,
    worker: Rc<Worker>,
}

// SAFETY: all clones of its `Rc`s are inside it, and UCX lets any thread use a serialized worker.
unsafe impl Send for DeviceWorker {}

impl DeviceWorker {
    pub fn new(config: &Config) -> Result<DeviceWorker> {
        // Nobody listens to the alarm, because this worker is polled.
        let alarm = Alarm::new().map_err(|error| Error::system("starting UCX", error))?;
        let worker = Worker::new(config, alarm.into())?;
        Ok(DeviceWorker { transfers: Default::default(), connections: Default::default(), worker })
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        self.worker.address()
    }

    /// Notes the address of a rank that this one is to send to.
    pub fn add_peer(&mut self, rank: usize, address: Vec<u8>) {
        let connection = || Connection::new(self.worker.clone(), address);
        self.connections.entry(rank).or_insert_with(connection);
    }

    /// # Safety
    /// The `len` bytes at the device address `from` are kept until the transfer has ended, or the
    /// worker is dropped.
    pub unsafe fn send(&mut self, rank: usize, tag: u64, from: u64, len: usize) {
        // SAFETY: the caller vouches for the bytes.
        let transfer = unsafe { self.connections[&rank].send(tag, from as _, len, Owner::Caller) };
        self.transfers.insert(tag, (transfer, len));
    }

    /// # Safety
    /// As for `send`.
    pub unsafe fn recv(&mut self, tag: u64, into: u64, len: usize) {
        // SAFETY: the caller vouches for the bytes.
        let transfer = unsafe { self.worker.recv(tag, into as _, len, Owner::Caller) };
        self.transfers.insert(tag, (transfer, len));
    }

    /// Returns whether anything happened.
    pub fn progress(&self) -> bool {
        self.worker.progress()
    }

    /// How the transfer with rank `peer` has ended, if it has. The transfer is then forgotten.
    pub fn take_outcome(&mut self, tag: u64, peer: usize) -> Option<Fallible> {
        let (transfer, len) = self.transfers.get_mut(&tag)?;
        let outcome = expect_length(transfer.now_or_never()?, *len, peer);
        self.transfers.remove(&tag);
        Some(outcome)
    }
}
