//! The way to one peer through UCX.

use std::cell::{Cell, OnceCell};
use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;

use super::request::{Direction, Transfer};
use super::{Worker, sys};
use crate::buffer::{Memory, Span};
use crate::transport::{TransferError, Wire};

/// The key of the last message between two ranks.
const FAREWELL: u64 = 0;
/// The key of a message that only makes a connection. It is never received.
const GREETING: u64 = 1;
/// The key of a message that only shows that the network works.
pub(crate) const PROBE: u64 = 2;

pub(crate) struct Endpoint {
    worker: Rc<Worker>,
    identity: u64,
    address: Vec<u8>,
    /// Connected on the first send.
    handle: OnceCell<sys::ucp_ep_h>,
    /// Whether anything has been sent or awaited.
    pub is_used: Cell<bool>,
    their_farewell: Transfer,
    /// Set by UCX's error handler, which has its address.
    has_failed: Rc<Cell<bool>>,
}

impl Endpoint {
    pub fn new(worker: Rc<Worker>, identity: u64, address: Vec<u8>) -> Endpoint {
        let their_farewell = receive(&worker, FAREWELL ^ identity, None, ptr::null_mut(), 0);
        Endpoint {
            worker,
            identity,
            address,
            handle: OnceCell::new(),
            is_used: Cell::new(false),
            their_farewell,
            has_failed: Rc::default(),
        }
    }

    #[inline]
    pub(super) fn handle(&self) -> Result<sys::ucp_ep_h, TransferError> {
        self.is_used.set(true);
        if let Some(&handle) = self.handle.get() {
            return Ok(handle);
        }
        // Without this mode UCX ends the process when a peer dies, and cannot force a close.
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
            TransferError::Lost(format!(
                "UCX cannot reach it over the network {}: {cause}",
                self.network()
            ))
        })?;
        Ok(*self.handle.get_or_init(|| handle))
    }

    /// Sends a last message, if there were any before it. Once the peer [has](Self::has_left) that
    /// one it has them all, and closing cannot fail a receive whose data is still on its way.
    ///
    /// It asks for no answer through UCX. That would begin a handshake, and UCX 1.13 trips an
    /// assertion if it is closed in the middle of one.
    pub fn farewell(&self) -> Option<Transfer> {
        self.handle.get().map(|_| self.signal(FAREWELL))
    }

    /// Ends once this side is connected. Like the farewell, it begins no handshake.
    pub fn greet(&self) -> Transfer {
        self.signal(GREETING)
    }

    fn signal(&self, key: u64) -> Transfer {
        let Worker { ucp, identity, .. } = *self.worker;
        self.handle().map_or_else(Transfer::failed, |handle| {
            Transfer::start(&self.worker, None, Direction::Send, |parameters| {
                // SAFETY: the endpoint is live and there is no data.
                unsafe { ucp.ucp_tag_send_nbx(handle, ptr::null(), 0, key ^ identity, parameters) }
            })
        })
    }

    /// Ends the peer's sends under `key` that have arrived and that nobody will receive.
    pub fn discard(&self, key: u64) {
        self.worker.discard_unmatched(key ^ self.identity, !0);
    }

    /// Whether UCX has given the connection up. It does so too when the peer closes in good order.
    pub fn has_failed(&self) -> bool {
        self.has_failed.get()
    }

    /// The devices that carry its data.
    pub fn network(&self) -> &str {
        &self.worker.network
    }

    /// Whether the peer's farewell has come.
    pub fn has_left(&self) -> bool {
        self.their_farewell.has_ended()
    }
}

impl Wire for Endpoint {
    type Transfer = Transfer;

    #[inline]
    fn send(&self, key: u64, memory: &Rc<Memory>, data: Span) -> Transfer {
        let Worker { ucp, identity, .. } = *self.worker;
        let start = || {
            let (handle, address) = (self.handle()?, memory.fixed_address(data)?);
            Ok(Transfer::start(&self.worker, Some(memory), Direction::Send, |parameters| {
                // SAFETY: the transfer keeps `memory`, and so the bytes, until the request ends.
                unsafe {
                    ucp.ucp_tag_send_nbx(
                        handle,
                        address.cast(),
                        data.len,
                        key ^ identity,
                        parameters,
                    )
                }
            }))
        };
        start().unwrap_or_else(Transfer::failed)
    }

    #[inline]
    fn recv(&self, key: u64, memory: &Rc<Memory>, into: Span) -> Transfer {
        self.is_used.set(true);
        match memory.fixed_address(into) {
            Ok(address) => {
                receive(&self.worker, key ^ self.identity, Some(memory), address, into.len)
            }
            Err(fault) => Transfer::failed(fault.into()),
        }
    }
}

/// `address` must be of `len` bytes of `memory`.
#[inline]
fn receive(
    worker: &Rc<Worker>,
    tag: u64,
    memory: Option<&Rc<Memory>>,
    address: *mut u8,
    len: usize,
) -> Transfer {
    Transfer::start(worker, memory, Direction::Receive { expected: len }, |parameters| {
        // SAFETY: the transfer keeps `memory` until the request ends. A full mask matches fastest.
        unsafe {
            worker.ucp.ucp_tag_recv_nbx(worker.handle, address.cast(), len, tag, !0, parameters)
        }
    })
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let Some(&handle) = self.handle.get() else { return };
        let parameters = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS,
            flags: sys::UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        // SAFETY: the endpoint is live and not used again. Forcing ends its orphaned sends.
        unsafe { self.worker.release(self.worker.ucp.ucp_ep_close_nbx(handle, &parameters)) };
    }
}

/// The endpoint's own requests fail by themselves, but receives belong to the worker and do not.
unsafe extern "C" fn on_error(has_failed: *mut c_void, _: sys::ucp_ep_h, _: sys::ucs_status_t) {
    // SAFETY: the endpoint holds the flag, and UCX calls no handler once that has been closed.
    unsafe { &*has_failed.cast::<Cell<bool>>() }.set(true);
}
