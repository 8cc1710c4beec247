//! The out-of-band allgather that UCC needs in order to create a context and a team. UCC calls it
//! on the thread that opens the session, and that thread asks the engine to run the allgather.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use tokio::sync::mpsc::UnboundedSender;

use super::sys::{self, Handle, Oob, Status};
use crate::engine::Doorbell;

/// How long UCC's test of a request waits for the engine. UCC may have other work between tests.
const PAUSE: Duration = Duration::from_micros(200);

pub(crate) struct OutOfBand {
    pub rank: usize,
    pub size: usize,
    /// Takes this rank's bytes to the engine, with a sender for the bytes of all ranks. It is
    /// closed once the team has failed.
    pub requests: UnboundedSender<(Vec<u8>, Sender<Vec<u8>>)>,
    pub doorbell: Arc<Doorbell>,
}

struct Pending {
    answer: Receiver<Vec<u8>>,
    into: *mut u8,
    len: usize,
    status: Status,
}

impl OutOfBand {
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
    if out_of_band.requests.send((mine.to_vec(), reply)).is_err() {
        return sys::ERR_NO_MESSAGE;
    }
    out_of_band.doorbell.ring();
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
