//! A nonblocking communicator. Its calls wait for NCCL's own thread, but can be interrupted.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaContext, CudaStream};

use super::library::{Config, DataType, Handle, IN_PROGRESS, INVALID_USAGE, SUCCESS, Status};
use super::library::{Nccl, UniqueId};
use super::memory::Registration;
use super::plan::Traffic;
use crate::buffer::Span;
use crate::error::{Error, Fault};
use crate::os::nvidia::enter;

/// NCCL enqueues on a thread of its own. That takes less than this, unless it has to connect first.
const SPIN: Duration = Duration::from_micros(500);
const WHILE_CONNECTING: Duration = Duration::from_millis(1);

/// An error from NCCL.
pub(crate) struct Refusal {
    /// Which is what ranks that share a GPU get.
    pub is_invalid_usage: bool,
    words: String,
}

impl Refusal {
    pub(super) fn new(words: &str) -> Refusal {
        Refusal { is_invalid_usage: false, words: words.into() }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Error::system("using NCCL", refusal.words)
    }
}

impl From<Refusal> for Box<Fault> {
    fn from(refusal: Refusal) -> Self {
        Fault::system("use NCCL", refusal.words)
    }
}

impl Nccl {
    /// Starts listening for the ranks of a new communicator.
    pub fn unique_id(&self) -> Result<UniqueId, Refusal> {
        let mut id = UniqueId::zeroed();
        // SAFETY: it writes one id.
        self.check(unsafe { (self.ncclGetUniqueId)(&mut id) })?;
        Ok(id)
    }

    pub(super) fn check(&self, status: Status) -> Result<Status, Refusal> {
        match status {
            SUCCESS | IN_PROGRESS => Ok(status),
            _ => Err(Refusal {
                is_invalid_usage: status == INVALID_USAGE,
                words: self.explain(status),
            }),
        }
    }
}

/// Dropping it aborts its kernels, may block, and leaves its context current.
pub(crate) struct Communicator {
    pub(super) nccl: &'static Nccl,
    pub(super) context: Arc<CudaContext>,
    pub(super) handle: Handle,
    /// Ends a call that waits for other ranks.
    pub is_stopped: Arc<AtomicBool>,
    /// Where NCCL's thread puts a communicator that it has made from this one.
    pub(super) child: Box<AtomicPtr<c_void>>,
    pub(super) registrations: Vec<Registration>,
}

// SAFETY: NCCL allows any thread to use a communicator, one at a time.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Takes charge of `handle`, unless it is null.
    pub(super) fn adopt(
        nccl: &'static Nccl,
        context: &Arc<CudaContext>,
        handle: Handle,
        is_stopped: &Arc<AtomicBool>,
    ) -> Option<Communicator> {
        (!handle.is_null()).then(|| Communicator {
            nccl,
            context: context.clone(),
            handle,
            is_stopped: is_stopped.clone(),
            child: Box::default(),
            registrations: Vec::new(),
        })
    }

    /// Joins the other ranks, in `context`, which is current.
    pub fn connect(
        nccl: &'static Nccl,
        context: &Arc<CudaContext>,
        id: UniqueId,
        (rank, size): (usize, usize),
        is_stopped: &Arc<AtomicBool>,
    ) -> Result<Communicator, Refusal> {
        let (mut handle, mut config) = (ptr::null_mut(), Config::NONBLOCKING);
        let (rank, size) = (rank as c_int, size as c_int);
        // SAFETY: it copies the settings, and writes the handle before it returns.
        let status =
            unsafe { (nccl.ncclCommInitRankConfig)(&mut handle, size, id, rank, &mut config) };
        // One whose making has failed already must be aborted too.
        let communicator = Communicator::adopt(nccl, context, handle, is_stopped);
        nccl.check(status)?;
        let communicator = communicator.ok_or(Refusal::new("it made no communicator"))?;
        communicator.settle()?;
        Ok(communicator)
    }

    /// Returns once `traffic` is on `stream`.
    ///
    /// # Safety
    /// All ranks make matching calls. `address` gives device memory for the whole of each span,
    /// which stays allocated until the stream has finished.
    pub unsafe fn enqueue(
        &self,
        traffic: &Traffic,
        address: impl Fn(Span) -> CUdeviceptr,
        stream: &CudaStream,
    ) -> Result<(), Refusal> {
        let (Communicator { nccl, handle, .. }, stream) = (self, stream.cu_stream());
        let (handle, bytes) = (*handle, DataType::U8);
        // SAFETY: the caller vouches for the memory, and each count is its span's.
        nccl.check(unsafe {
            match *traffic {
                Traffic::Broadcast { data, root } => {
                    let at = address(data);
                    (nccl.ncclBroadcast)(at, at, data.len, bytes, root as c_int, handle, stream)
                }
                Traffic::Allgather { from, into } => (nccl.ncclAllGather)(
                    address(from),
                    address(into),
                    from.len,
                    bytes,
                    handle,
                    stream,
                ),
                Traffic::Allreduce { from, into, by } => {
                    let (count, from, into) = (from.len / by.width, address(from), address(into));
                    (nccl.ncclAllReduce)(from, into, count, by.data, by.operator, handle, stream)
                }
                Traffic::Reduce { from, into, by, root } => {
                    let (count, from, into) = (from.len / by.width, address(from), address(into));
                    let root = root as c_int;
                    (nccl.ncclReduce)(from, into, count, by.data, by.operator, root, handle, stream)
                }
                Traffic::ReduceScatter { from, into, by } => {
                    let (count, from, into) = (into.len / by.width, address(from), address(into));
                    (nccl.ncclReduceScatter)(
                        from,
                        into,
                        count,
                        by.data,
                        by.operator,
                        handle,
                        stream,
                    )
                }
                Traffic::Exchange { ref sends, ref receives } => {
                    nccl.check((nccl.ncclGroupStart)())?;
                    for (call, transfers) in [(nccl.ncclSend, sends), (nccl.ncclRecv, receives)] {
                        for &(peer, span) in transfers {
                            // An error in a group is reported again at its end.
                            call(address(span), span.len, bytes, peer as c_int, handle, stream);
                        }
                    }
                    (nccl.ncclGroupEnd)()
                }
            }
        })?;
        self.settle()
    }

    /// Says whether NCCL has failed. Its kernels then never end.
    pub fn check(&self) -> Result<(), Refusal> {
        self.status().map(drop)
    }

    /// Waits for the last call to take effect, before which no other may be made.
    pub(super) fn settle(&self) -> Result<(), Refusal> {
        let start = Instant::now();
        while self.status()? == IN_PROGRESS {
            // The flag brings no data with it.
            if self.is_stopped.load(Ordering::Relaxed) {
                return Err(Refusal::new("the team ended"));
            }
            match start.elapsed() < SPIN {
                true => std::hint::spin_loop(),
                false => std::thread::sleep(WHILE_CONNECTING),
            }
        }
        Ok(())
    }

    pub(super) fn status(&self) -> Result<Status, Refusal> {
        let mut status = SUCCESS;
        // SAFETY: the handle is alive, and it writes one status.
        self.nccl.check(unsafe { (self.nccl.ncclCommGetAsyncError)(self.handle, &mut status) })?;
        self.nccl.check(status)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // On a thread with no context, NCCL would make one on the first GPU.
        let _ = enter(&self.context);
        // SAFETY: the handle is alive, and no other thread is using it.
        unsafe { (self.nccl.ncclCommAbort)(self.handle) };
        // That has joined NCCL's thread, which may have left a child half made.
        drop(self.take_child());
    }
}
