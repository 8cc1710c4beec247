//! UCX's requests as transfers.
//!
//! UCX cannot cancel a send, nor a receive that has matched. So a transfer that is dropped early
//! becomes an *orphan*: the worker keeps its request, and with that the operation's memory, until the
//! request ends.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use super::sys::{self, Ucp, ucs_status_ptr_t, ucs_status_t};
use crate::buffer::Memory;
use crate::transport::transfer::{Outcome, Transfer, TransferError, TransferTable};

/// Who keeps the bytes of a transfer valid.
#[derive(Clone, Copy)]
pub(crate) enum Owner<'a> {
    /// They are host memory of an operation, which the request holds until it has ended.
    Operation(&'a Rc<Memory>),
    /// The caller does, until the transfer has ended or the worker is dropped. UCX finds out which
    /// kind of memory they are in.
    Caller,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Direction {
    #[default]
    Send,
    Receive,
}

/// The state of one request. UCX's callback has its address.
#[derive(Default)]
struct Record {
    handle: Cell<ucs_status_ptr_t>,
    direction: Cell<Direction>,
    /// The length of the buffer.
    len: Cell<usize>,
    /// Once the request has ended: its status, and the length of a received message.
    end: Cell<Option<(ucs_status_t, usize)>>,
    waker: Cell<Option<Waker>>,
    memory: Cell<Option<Rc<Memory>>>,
}

/// A worker's requests. A transfer's id is the index of its record, and records are reused.
pub(super) struct Requests {
    ucp: &'static Ucp,
    /// The devices that the worker uses, as the user has named them.
    pub network: String,
    records: RefCell<Vec<Rc<Record>>>,
    spare: RefCell<Vec<usize>>,
    orphans: RefCell<Vec<usize>>,
}

impl Requests {
    pub fn new(ucp: &'static Ucp, network: String) -> Requests {
        let (records, spare, orphans) = Default::default();
        Requests { ucp, network, records, spare, orphans }
    }

    /// `call` makes one non-blocking UCX call with the given parameters, on a buffer of `len` bytes.
    /// `worker` is the owner of these requests.
    #[inline]
    pub fn start(
        &self,
        worker: Rc<dyn TransferTable>,
        direction: Direction,
        len: usize,
        owner: Owner,
        call: impl FnOnce(&sys::ucp_request_param_t) -> ucs_status_ptr_t,
    ) -> Transfer {
        let records = &mut *self.records.borrow_mut();
        let index = self.spare.borrow_mut().pop().unwrap_or_else(|| {
            records.push(Rc::default());
            records.len() - 1
        });
        let record = &records[index];
        record.direction.set(direction);
        record.len.set(len);
        let mut parameters = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_CALLBACK | sys::UCP_OP_ATTR_FIELD_USER_DATA,
            user_data: Rc::as_ptr(record).cast_mut().cast(),
            memory_type: sys::UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        // For no bytes, as for an operation's, UCX need not look the kind of memory up.
        if len == 0 || matches!(owner, Owner::Operation(_)) {
            parameters.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE;
        }
        if direction == Direction::Send {
            parameters.cb.send = Some(on_sent);
        } else {
            // Only the callback gives the message's length in every version of UCX.
            parameters.op_attr_mask |= sys::UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
            parameters.cb.recv = Some(on_received);
        }
        let handle = call(&parameters);
        if let Some(status) = immediate_status(handle) {
            self.spare.borrow_mut().push(index);
            return Transfer::ended(self.outcome(record, status, 0));
        }
        record.handle.set(handle);
        if let Owner::Operation(memory) = owner {
            record.memory.set(Some(memory.clone()));
        }
        Transfer::running(worker, index as u64)
    }

    #[inline]
    pub fn poll(&self, index: usize, cx: &mut Context<'_>) -> Poll<Outcome> {
        let record = &self.records.borrow()[index];
        let Some((status, received)) = record.end.get() else {
            record.waker.set(Some(cx.waker().clone()));
            return Poll::Pending;
        };
        Poll::Ready(self.outcome(record, status, received))
    }

    #[inline]
    fn outcome(&self, record: &Record, status: ucs_status_t, received: usize) -> Outcome {
        match (record.direction.get(), status) {
            (Direction::Send, sys::UCS_OK) => Ok(record.len.get()),
            (Direction::Receive, sys::UCS_OK) => Ok(received),
            (Direction::Receive, sys::UCS_ERR_MESSAGE_TRUNCATED) => {
                Err(TransferError::TooLong { sent: received, capacity: record.len.get() })
            }
            _ => Err(self.failure(status)),
        }
    }

    #[cold]
    fn failure(&self, status: ucs_status_t) -> TransferError {
        let (cause, network) = (self.ucp.explain(status), &self.network);
        TransferError::Lost(format!("UCX says \"{cause}\" on the network {network}"))
    }

    /// Cancels the request if UCX can, and frees it now or, as an orphan, when it has ended.
    #[inline]
    pub fn release(&self, index: usize, worker: sys::ucp_worker_h) {
        let record = &self.records.borrow()[index];
        if record.end.get().is_none() && record.direction.get() == Direction::Receive {
            // SAFETY: the request is live. If it has not matched, its callback runs in this call.
            unsafe { self.ucp.ucp_request_cancel(worker, record.handle.get()) };
        }
        if !self.free_if_ended(index) {
            self.orphans.borrow_mut().push(index);
        }
    }

    #[inline]
    fn free_if_ended(&self, index: usize) -> bool {
        let record = &self.records.borrow()[index];
        let has_ended = record.end.take().is_some();
        if has_ended {
            // SAFETY: the request has ended, and this record was its only owner.
            unsafe { self.ucp.free_request(record.handle.get()) };
            record.memory.take();
            self.spare.borrow_mut().push(index);
        }
        has_ended
    }

    /// Frees the orphans that have ended. Returns whether any are left.
    #[inline]
    pub fn reap_orphans(&self) -> bool {
        let orphans = &mut *self.orphans.borrow_mut();
        orphans.retain(|&index| !self.free_if_ended(index));
        !orphans.is_empty()
    }

    /// Frees the orphans' requests, but keeps their memory, which UCX may use while its worker lives.
    ///
    /// # Safety
    /// The worker must be destroyed next, and before `self` is dropped.
    pub unsafe fn abandon_orphans(&self) {
        for index in self.orphans.take() {
            // SAFETY: the request is live and has no other owner. UCX calls no callback of a freed one.
            unsafe { self.ucp.free_request(self.records.borrow()[index].handle.get()) };
        }
    }
}

/// The status that the result of a non-blocking call stands for, unless the result is a request.
pub(super) fn immediate_status(pointer: ucs_status_ptr_t) -> Option<ucs_status_t> {
    let value = pointer as isize;
    (isize::from(sys::UCS_ERR_LAST)..=0).contains(&value).then_some(value as ucs_status_t)
}

impl Ucp {
    /// Lets go of the result of a non-blocking call. A request that has not ended goes on, but its
    /// callback is not called.
    ///
    /// # Safety
    /// Call it at most once for each result.
    #[inline]
    pub(super) unsafe fn free_request(&self, result: ucs_status_ptr_t) {
        if immediate_status(result).is_none() {
            // SAFETY: the result is a request, and the caller's to free.
            unsafe { self.ucp_request_free(result) };
        }
    }
}

unsafe extern "C" fn on_sent(_: *mut c_void, status: ucs_status_t, record: *mut c_void) {
    // SAFETY: records live as long as the worker.
    unsafe { &*record.cast::<Record>() }.finish(status, 0);
}

unsafe extern "C" fn on_received(
    _: *mut c_void,
    status: ucs_status_t,
    info: *const sys::ucp_tag_recv_info_t,
    record: *mut c_void,
) {
    let has_matched = matches!(status, sys::UCS_OK | sys::UCS_ERR_MESSAGE_TRUNCATED);
    // SAFETY: as in `on_sent`. UCX fills in `info` when the receive matches.
    unsafe {
        (*record.cast::<Record>()).finish(status, if has_matched { (*info).length } else { 0 })
    };
}

impl Record {
    /// The waker is one of the engine's own, which only marks a future for the next pass.
    fn finish(&self, status: ucs_status_t, received: usize) {
        self.end.set(Some((status, received)));
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}
