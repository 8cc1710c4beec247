//! Sending to one other worker. This is what UCX calls an endpoint.

use std::cell::{Cell, OnceCell};
use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;

use super::request::{Direction, Owner};
use super::sys;
use super::worker::Worker;
use crate::transport::{Transfer, TransferError};

pub(crate) struct Connection {
    pub(super) worker: Rc<Worker>,
    address: Vec<u8>,
    /// Made by the first send.
    handle: OnceCell<sys::ucp_ep_h>,
    /// Set by UCX's error handler, which has its address.
    has_failed: Rc<Cell<bool>>,
}

impl Connection {
    /// `address` is the other worker's. Nothing happens before the first send.
    pub fn new(worker: Rc<Worker>, address: Vec<u8>) -> Connection {
        Connection { worker, address, handle: OnceCell::new(), has_failed: Rc::default() }
    }

    /// Starts sending `len` bytes under `tag`.
    ///
    /// # Safety
    /// `owner` must keep the `len` bytes at `data` valid.
    #[inline]
    pub unsafe fn send(&self, tag: u64, data: *const u8, len: usize, owner: Owner) -> Transfer {
        let handle = match self.handle.get().map_or_else(|| self.open(), |&handle| Ok(handle)) {
            Ok(handle) => handle,
            Err(error) => return Transfer::ended(Err(error)),
        };
        let Worker { ucp, requests, .. } = &*self.worker;
        requests.start(self.worker.clone(), Direction::Send, len, owner, |parameters| {
            // SAFETY: the endpoint is live, and the caller vouches for the bytes.
            unsafe { ucp.ucp_tag_send_nbx(handle, data.cast(), len, tag, parameters) }
        })
    }

    #[cold]
    fn open(&self) -> Result<sys::ucp_ep_h, TransferError> {
        // Without this error mode UCX ends the process when a peer dies, and cannot force a close.
        let parameters = sys::ucp_ep_params_t {
            field_mask: (sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER)
                .into(),
            address: self.address.as_ptr().cast(),
            err_mode: sys::UCP_ERR_HANDLING_MODE_PEER,
            err_handler: sys::ucp_err_handler_t {
                cb: Some(on_error),
                arg: Rc::as_ptr(&self.has_failed).cast_mut().cast(),
            },
            ..Default::default()
        };
        let (ucp, mut handle) = (self.worker.ucp, ptr::null_mut());
        // SAFETY: the address is one that the peer's worker made.
        let status = unsafe { ucp.ucp_ep_create(self.worker.handle, &parameters, &mut handle) };
        ucp.check(status).map_err(|cause| {
            let network = &self.worker.requests.network;
            TransferError::Lost(format!("UCX cannot reach it over the network {network}: {cause}"))
        })?;
        Ok(*self.handle.get_or_init(|| handle))
    }

    /// Makes dropping the connection close it at once, which ends the sends that a frozen peer would
    /// hold up for ever.
    pub(super) fn give_up(&self) {
        self.has_failed.set(true);
    }

    pub(super) fn has_sent(&self) -> bool {
        self.handle.get().is_some()
    }

    /// Whether UCX has given the connection up. UCX does so too when the peer closes in good order.
    pub(super) fn has_failed(&self) -> bool {
        self.has_failed.get()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(handle) = self.handle.take() {
            // SAFETY: the endpoint is this worker's, and is not used again.
            unsafe { self.worker.close_when_failed(handle, self.has_failed.clone()) };
        }
    }
}

/// UCX fails the endpoint's sends by itself. Receives belong to the worker, and stay pending.
unsafe extern "C" fn on_error(has_failed: *mut c_void, _: sys::ucp_ep_h, _: sys::ucs_status_t) {
    // SAFETY: the connection or the worker holds the flag until the endpoint is closed, and UCX calls
    // no handler after that.
    unsafe { &*has_failed.cast::<Cell<bool>>() }.set(true);
}
