//! How the thread that sets UCC up has the engine run allgathers for it.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use tokio::sync::mpsc::UnboundedSender;

use super::Session;
use super::sys::{self, Handle, Oob, Status};
use crate::engine::Doorbell;
use crate::error::Reason;

/// How long a test waits for the engine. UCC may have other work between tests.
const PAUSE: Duration = Duration::from_micros(200);

/// What the thread has for the engine.
pub(crate) enum Event {
    /// This rank's bytes, and where all ranks' go.
    Allgather(Vec<u8>, Sender<Vec<u8>>),
    Opened(Result<Session, Reason>),
}

pub(crate) struct OutOfBand {
    pub rank: usize,
    pub size: usize,
    /// Closed once the team has failed.
    pub events: UnboundedSender<Event>,
    pub doorbell: Arc<Doorbell>,
}

struct Pending {
    answer: Receiver<Vec<u8>>,
    into: *mut u8,
    len: usize,
    status: Status,
}

impl OutOfBand {
    /// Hands an event over and wakes the engine. Returns whether anybody still listens.
    pub fn send(&self, event: Event) -> bool {
        self.events.send(event).inspect(|()| self.doorbell.ring()).is_ok()
    }

    /// The result must not be used once `self` has gone.
    pub(super) fn oob(&self) -> Oob {
        Oob {
            allgather,
            req_test: test,
            req_free: free,
            coll_info: std::ptr::from_ref(self).cast_mut().cast(),
            n_oob_eps: self.size as u32,
            oob_ep: self.rank as u32,
        }
    }
}

unsafe extern "C" fn allgather(
    mine: Handle,
    all: Handle,
    len: usize,
    out_of_band: Handle,
    request: *mut Handle,
) -> Status {
    // SAFETY: UCC passes back what `oob` gave it, and `len` bytes of its own.
    let (out_of_band, mine) = unsafe {
        (&*out_of_band.cast::<OutOfBand>(), std::slice::from_raw_parts(mine.cast(), len))
    };
    let (reply, answer) = mpsc::channel();
    if !out_of_band.send(Event::Allgather(mine.to_vec(), reply)) {
        return sys::ERR_NO_MESSAGE;
    }
    let (into, len, status) = (all.cast(), len * out_of_band.size, sys::INPROGRESS);
    // SAFETY: this is where UCC wants its handle.
    unsafe { request.write(Box::into_raw(Box::new(Pending { answer, into, len, status })).cast()) };
    sys::OK
}

unsafe extern "C" fn test(request: Handle) -> Status {
    // SAFETY: it is from `allgather`, and has not been freed.
    let pending = unsafe { &mut *request.cast::<Pending>() };
    if pending.status == sys::INPROGRESS {
        pending.status = match pending.answer.recv_timeout(PAUSE) {
            Ok(all) if all.len() == pending.len => {
                // SAFETY: UCC keeps room for a block of each rank until the request has ended.
                unsafe { pending.into.copy_from(all.as_ptr(), all.len()) };
                sys::OK
            }
            Err(RecvTimeoutError::Timeout) => sys::INPROGRESS,
            _ => sys::ERR_NO_MESSAGE,
        };
    }
    pending.status
}

unsafe extern "C" fn free(request: Handle) -> Status {
    // SAFETY: it is from `allgather`, and UCC frees it once.
    drop(unsafe { Box::from_raw(request.cast::<Pending>()) });
    sys::OK
}
