//! Messages from and into device memory.
//!
//! UCX calls CUDA for those while it progresses, and such a call can wait for the GPU. So they have
//! a worker of their own, away from the engine.

use std::rc::Rc;

use cudarc::driver::sys::CUdeviceptr;
use futures::FutureExt;
use rustc_hash::FxHashMap;

use super::request::{Direction, Transfer};
use super::{Endpoint, Worker, sys};
use crate::config::Config;
use crate::engine::{Alarm, Source};
use crate::error::{Error, Result};
use crate::transport::TransferError;

impl Worker {
    /// Whether this UCX was built for CUDA, and its transports for that are in use.
    pub fn reaches_gpus(&self) -> bool {
        let field_mask = sys::UCP_ATTR_FIELD_MEMORY_TYPES.into();
        let mut attributes = sys::ucp_context_attr_t { field_mask, ..Default::default() };
        // SAFETY: the context is live, and it writes the field that it is asked for.
        let status = unsafe { self.ucp.ucp_context_query(self.context, &mut attributes) };
        status == sys::UCS_OK && attributes.memory_types >> sys::UCS_MEMORY_TYPE_CUDA & 1 == 1
    }
}

/// Use it with its CUDA context current. Dropping it ends all of its transfers.
pub(crate) struct DeviceWorker {
    /// By tag, which no two share.
    transfers: FxHashMap<u64, Transfer>,
    endpoints: FxHashMap<usize, Endpoint>,
    worker: Rc<Worker>,
}

// SAFETY: all clones of its `Rc`s are inside it, and UCX lets any thread use a serialized worker.
unsafe impl Send for DeviceWorker {}

impl DeviceWorker {
    pub fn new(config: &Config) -> Result<DeviceWorker> {
        // Nobody listens to it, as this worker is polled.
        let alarm = Alarm::new().map_err(|error| Error::system("starting UCX", error))?;
        let worker = Worker::new(config, 0, alarm.into())?;
        Ok(DeviceWorker { transfers: Default::default(), endpoints: Default::default(), worker })
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        self.worker.address()
    }

    /// Notes the address of a rank that this one is to send to.
    pub fn introduce(&mut self, rank: usize, address: Vec<u8>) {
        let endpoint = || Endpoint::new(self.worker.clone(), rank as u64, address);
        self.endpoints.entry(rank).or_insert_with(endpoint);
    }

    /// # Safety
    /// The `len` bytes at `from` are kept until the transfer has ended, or this is dropped.
    pub unsafe fn send(&mut self, rank: usize, tag: u64, from: CUdeviceptr, len: usize) {
        let ucp = self.worker.ucp;
        let transfer = self.endpoints[&rank].handle().map_or_else(Transfer::failed, |handle| {
            Transfer::start(&self.worker, None, Direction::Send, |parameters| {
                // SAFETY: the endpoint is live, and the caller vouches for the bytes.
                unsafe { ucp.ucp_tag_send_nbx(handle, from as _, len, tag, &untyped(parameters)) }
            })
        });
        self.transfers.insert(tag, transfer);
    }

    /// # Safety
    /// As for `send`.
    pub unsafe fn recv(&mut self, tag: u64, into: CUdeviceptr, len: usize) {
        let (Worker { ucp, handle, .. }, direction) =
            (&*self.worker, Direction::Receive { expected: len });
        let transfer = Transfer::start(&self.worker, None, direction, |parameters| {
            // SAFETY: the worker is live, and the caller vouches for the bytes.
            unsafe { ucp.ucp_tag_recv_nbx(*handle, into as _, len, tag, !0, &untyped(parameters)) }
        });
        self.transfers.insert(tag, transfer);
    }

    /// Returns whether anything happened.
    pub fn progress(&self) -> bool {
        self.worker.progress()
    }

    /// How a transfer has ended, if it has. It is then forgotten.
    pub fn outcome(&mut self, tag: u64) -> Option<Result<(), TransferError>> {
        let outcome = self.transfers.get_mut(&tag)?.now_or_never()?;
        self.transfers.remove(&tag);
        Some(outcome)
    }
}

/// Leaves the kind of memory for UCX to find, as it must treat that of a CUDA pool apart.
fn untyped(parameters: &sys::ucp_request_param_t) -> sys::ucp_request_param_t {
    let op_attr_mask = parameters.op_attr_mask & !sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    sys::ucp_request_param_t { op_attr_mask, ..*parameters }
}
