//! UCX requests as futures.
//!
//! UCX cannot cancel a send, nor a receive that has matched. So a transfer that is dropped early
//! becomes an *orphan*: the worker keeps it, and with it the operation's memory, until it ends.

use std::cell::Cell;
use std::ffi::c_void;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use super::Worker;
use super::sys::{self, ucs_status_ptr_t, ucs_status_t};
use crate::buffer::Memory;
use crate::transport::TransferError;

/// A request's state. Records are reused, and stay put so that callbacks can find them.
#[derive(Default)]
struct Record {
    handle: Cell<ucs_status_ptr_t>,
    /// For a receive, the length that the message must have.
    expected: Cell<Option<usize>>,
    /// The status, and the length of a received message.
    end: Cell<Option<(ucs_status_t, usize)>>,
    waker: Cell<Option<Waker>>,
    memory: Cell<Option<Rc<Memory>>>,
}

#[derive(Default)]
pub(super) struct Requests {
    spare: Vec<Rc<Record>>,
    orphans: Vec<Rc<Record>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Send,
    Receive { expected: usize },
}

/// A send or receive through UCX. Algorithms hold many and move them about, so it is two words.
pub(crate) struct Transfer(State);

enum State {
    Ended(Option<Box<TransferError>>),
    Running(Rc<Worker>, Rc<Record>),
}

/// What the pointer that UCX returns from a non-blocking call stands for.
fn immediate_status(pointer: ucs_status_ptr_t) -> Option<ucs_status_t> {
    let value = pointer as isize;
    (isize::from(sys::UCS_ERR_LAST)..=0).contains(&value).then_some(value as ucs_status_t)
}

impl Transfer {
    pub(super) fn failed(broken: TransferError) -> Transfer {
        Transfer(State::Ended(Some(broken.into())))
    }

    /// `call` makes one non-blocking UCX call with the given parameters, on bytes of `memory`.
    #[inline]
    pub(super) fn start(
        worker: &Rc<Worker>,
        memory: Option<&Rc<Memory>>,
        direction: Direction,
        call: impl FnOnce(&sys::ucp_request_param_t) -> ucs_status_ptr_t,
    ) -> Transfer {
        let record = worker.requests.borrow_mut().spare.pop().unwrap_or_default();
        let mut parameters = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_CALLBACK
                | sys::UCP_OP_ATTR_FIELD_USER_DATA
                | sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE,
            user_data: Rc::as_ptr(&record).cast_mut().cast(),
            memory_type: sys::UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        if direction == Direction::Send {
            parameters.cb.send = Some(on_sent);
        } else {
            // Only the callback tells the message's length in every version.
            parameters.op_attr_mask |= sys::UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
            parameters.cb.recv = Some(on_received);
        }
        let handle = call(&parameters);
        let expected =
            if let Direction::Receive { expected } = direction { Some(expected) } else { None };
        if let Some(status) = immediate_status(handle) {
            worker.requests.borrow_mut().spare.push(record);
            return Transfer(State::Ended(worker.outcome(expected, status, 0).err().map(Box::new)));
        }
        record.handle.set(handle);
        record.expected.set(expected);
        record.memory.set(memory.cloned());
        Transfer(State::Running(worker.clone(), record))
    }

    pub fn has_ended(&self) -> bool {
        !matches!(&self.0, State::Running(_, record) if record.end.get().is_none())
    }
}

impl Future for Transfer {
    type Output = Result<(), TransferError>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match &mut self.0 {
            State::Ended(broken) => {
                Poll::Ready(broken.take().map_or(Ok(()), |broken| Err(*broken)))
            }
            State::Running(worker, record) => match record.end.get() {
                Some((status, len)) => {
                    Poll::Ready(worker.outcome(record.expected.get(), status, len))
                }
                None => {
                    record.waker.set(Some(cx.waker().clone()));
                    Poll::Pending
                }
            },
        }
    }
}

impl Drop for Transfer {
    #[inline]
    fn drop(&mut self) {
        let State::Running(worker, record) = &self.0 else { return };
        if record.end.get().is_none() && record.expected.get().is_some() {
            // SAFETY: the request is live. If it has not matched, its callback runs in this call.
            unsafe { worker.ucp.ucp_request_cancel(worker.handle, record.handle.get()) };
        }
        let requests = &mut *worker.requests.borrow_mut();
        if record.end.take().is_some() {
            // SAFETY: the request has ended, and this was its only owner.
            unsafe { worker.release(record.handle.get()) };
            record.memory.take();
            requests.spare.push(record.clone());
        } else {
            requests.orphans.push(record.clone());
        }
    }
}

impl Worker {
    #[inline]
    fn outcome(
        &self,
        expected: Option<usize>,
        status: ucs_status_t,
        sent: usize,
    ) -> Result<(), TransferError> {
        match (expected, status) {
            (Some(expected), sys::UCS_OK | sys::UCS_ERR_MESSAGE_TRUNCATED) if sent != expected => {
                Err(TransferError::Length { sent, expected })
            }
            (_, sys::UCS_OK) => Ok(()),
            _ => Err(self.broken(status)),
        }
    }

    #[cold]
    fn broken(&self, status: ucs_status_t) -> TransferError {
        TransferError::Lost(format!(
            "UCX says \"{}\" on the network {}",
            self.ucp.explain(status),
            self.network
        ))
    }

    /// Lets go of the result of a non-blocking call. A request that has not ended goes on, but its
    /// callback is not called.
    ///
    /// # Safety
    /// Once for each result.
    #[inline]
    pub(super) unsafe fn release(&self, handle: ucs_status_ptr_t) {
        if immediate_status(handle).is_none() {
            // SAFETY: it is a request, and the caller's to free.
            unsafe { self.ucp.ucp_request_free(handle) };
        }
    }

    #[inline]
    pub(super) fn has_orphans(&self) -> bool {
        !self.requests.borrow().orphans.is_empty()
    }

    /// Frees the requests that nobody waits for and that have ended.
    ///
    /// # Safety
    /// With `is_last` it frees the others too, and the worker must be destroyed next.
    pub(super) unsafe fn reap_orphans(&self, is_last: bool) {
        let orphans = &mut self.requests.borrow_mut().orphans;
        // SAFETY: each request is live, and only this list has it. UCX calls no callback of a
        // freed one, but may use its memory until it is destroyed, so that is kept.
        unsafe {
            orphans
                .extract_if(.., |it| it.end.get().is_some())
                .for_each(|it| self.release(it.handle.get()));
            orphans.iter().filter(|_| is_last).for_each(|it| self.release(it.handle.get()));
        }
    }
}

unsafe extern "C" fn on_sent(_: *mut c_void, status: ucs_status_t, record: *mut c_void) {
    // SAFETY: the transfer or its orphan keeps the record until the request has ended.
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
    fn finish(&self, status: ucs_status_t, len: usize) {
        self.end.set(Some((status, len)));
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}
