//! An NCCL communicator.
//!
//! Communicators are created in NCCL's nonblocking mode, because only those can be aborted while a
//! call is waiting for a dead peer. In that mode a call returns `ncclInProgress`, and a thread of
//! NCCL's finishes it. No other call may be made before then, and the kernel is not yet on the
//! stream. So each method here polls `ncclCommGetAsyncError` until the call has taken effect, or
//! until the team stops.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaContext, CudaStream};

use super::library::{Arithmetic, Nccl, UniqueId};
use super::library::{Config, DataType, Handle, IN_PROGRESS, INVALID_USAGE, SUCCESS, Status};
use super::plan::NcclCall;
use crate::buffer::Span;
use crate::error::{Error, Fault, LibraryError};
use crate::gpu::cuda::{Allocation, make_current};

/// NCCL's thread enqueues a kernel within this time, unless it first has to connect to a peer.
const SPIN: Duration = Duration::from_micros(500);
const WHILE_CONNECTING: Duration = Duration::from_millis(1);

/// `NCCL_SPLIT_NOCOLOR`.
const NO_COLOR: c_int = -1;

pub(crate) struct NcclError(LibraryError);

impl NcclError {
    /// A failure that NCCL has given no status for.
    fn new(message: &str) -> NcclError {
        NcclError(LibraryError { library: "NCCL", code: -1, message: message.into() })
    }

    /// Whether the status is `ncclInvalidUsage`, which NCCL returns to ranks that share a GPU.
    pub fn is_invalid_usage(&self) -> bool {
        self.0.code == INVALID_USAGE
    }
}

impl From<NcclError> for Error {
    fn from(error: NcclError) -> Self {
        Error::system("using NCCL", error.0)
    }
}

impl From<NcclError> for Box<Fault> {
    fn from(error: NcclError) -> Self {
        Fault::system("use NCCL", error.0)
    }
}

impl Nccl {
    /// Starts listening for the ranks of a new communicator.
    pub fn unique_id(&self) -> Result<UniqueId, NcclError> {
        let mut id = UniqueId::zeroed();
        // SAFETY: the call writes one id.
        self.check(unsafe { (self.ncclGetUniqueId)(&mut id) })?;
        Ok(id)
    }

    /// Allocates `len` bytes in `context`, which must be current. Returns `None` if this version of
    /// NCCL has no allocator.
    pub fn allocate(
        &self,
        context: &Arc<CudaContext>,
        len: usize,
    ) -> Result<Option<Allocation>, NcclError> {
        let Some((allocate, free)) = self.ncclMemAlloc.zip(self.ncclMemFree) else {
            return Ok(None);
        };
        let mut address = 0;
        // SAFETY: the call writes one address, and the allocation frees it exactly once.
        unsafe {
            self.check(allocate(&mut address, len))?;
            Ok(Some(Allocation::new(context, (address, len), move || _ = free(address))))
        }
    }

    fn check(&self, status: Status) -> Result<Status, NcclError> {
        match status {
            SUCCESS | IN_PROGRESS => Ok(status),
            code => {
                Err(NcclError(LibraryError { library: "NCCL", code, message: self.explain(code) }))
            }
        }
    }
}

/// A registration keeps its memory allocated. Otherwise NCCL could mistake a later allocation at
/// the same address for the registered one.
struct Registration {
    allocation: Arc<Allocation>,
    handle: Handle,
}

/// Dropping a communicator aborts its kernels. That may block, and it makes the communicator's
/// context current.
pub(crate) struct Communicator {
    nccl: &'static Nccl,
    context: Arc<CudaContext>,
    handle: Handle,
    /// Setting this interrupts a call that is waiting for other ranks.
    pub is_stopped: Arc<AtomicBool>,
    /// Where NCCL's thread stores a communicator that it has split or shrunk from this one.
    child: Box<AtomicPtr<c_void>>,
    registrations: Vec<Registration>,
}

// SAFETY: NCCL allows any thread to use a communicator, one at a time.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Takes ownership of `handle`, unless it is null.
    fn from_handle(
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

    /// Creates a communicator with the other ranks in `context`, which must be current.
    pub fn connect(
        nccl: &'static Nccl,
        context: &Arc<CudaContext>,
        id: UniqueId,
        (rank, size): (usize, usize),
        is_stopped: &Arc<AtomicBool>,
    ) -> Result<Communicator, NcclError> {
        let (mut handle, mut config) = (ptr::null_mut(), Config::NONBLOCKING);
        let (rank, size) = (rank as c_int, size as c_int);
        // SAFETY: NCCL copies the settings, and writes the handle before it returns.
        let status =
            unsafe { (nccl.ncclCommInitRankConfig)(&mut handle, size, id, rank, &mut config) };
        // The handle must be aborted even if the call has failed.
        let communicator = Communicator::from_handle(nccl, context, handle, is_stopped);
        nccl.check(status)?;
        let communicator = communicator.ok_or(NcclError::new("it made no communicator"))?;
        communicator.wait_until_idle()?;
        Ok(communicator)
    }

    /// Returns once `nccl_call` is on `stream`.
    ///
    /// # Safety
    /// All ranks make matching calls. `address` gives device memory for the whole of each span,
    /// which stays allocated until the stream has finished.
    pub unsafe fn enqueue(
        &self,
        nccl_call: &NcclCall,
        address: impl Fn(Span) -> CUdeviceptr,
        stream: &CudaStream,
    ) -> Result<(), NcclError> {
        let (Communicator { nccl, handle, .. }, stream) = (self, stream.cu_stream());
        let (handle, bytes) = (*handle, DataType::U8);
        // SAFETY: the caller vouches for the memory, and each count is its span's.
        nccl.check(unsafe {
            match *nccl_call {
                NcclCall::Broadcast { data, root } => {
                    let at = address(data);
                    (nccl.ncclBroadcast)(at, at, data.len, bytes, root as c_int, handle, stream)
                }
                NcclCall::Allgather { from, into } => {
                    let (count, from, into) = (from.len, address(from), address(into));
                    (nccl.ncclAllGather)(from, into, count, bytes, handle, stream)
                }
                NcclCall::Allreduce { from, into, by } => {
                    let (count, from, into) = (from.len / by.width, address(from), address(into));
                    (nccl.ncclAllReduce)(from, into, count, by.data, by.operator, handle, stream)
                }
                NcclCall::Reduce { from, into, by, root } => {
                    let (count, from, into) = (from.len / by.width, address(from), address(into));
                    let root = root as c_int;
                    (nccl.ncclReduce)(from, into, count, by.data, by.operator, root, handle, stream)
                }
                NcclCall::ReduceScatter { from, into, by } => {
                    let (count, from, into) = (into.len / by.width, address(from), address(into));
                    let Arithmetic { data, operator, .. } = by;
                    (nccl.ncclReduceScatter)(from, into, count, data, operator, handle, stream)
                }
                NcclCall::Exchange { ref sends, ref receives } => {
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
        self.wait_until_idle()
    }

    /// Registers memory, unless it is registered already. From now on peers may write to it, and a
    /// call that passes its address must pass registered memory on all ranks, at the same offsets.
    pub fn register(&mut self, allocation: &Arc<Allocation>) -> Result<(), NcclError> {
        if self.registrations.iter().any(|it| Arc::ptr_eq(&it.allocation, allocation)) {
            return Ok(());
        }
        let register =
            self.nccl.ncclCommRegister.ok_or(NcclError::new("it registers no memory"))?;
        let (Allocation { address, len, .. }, mut handle) = (&**allocation, ptr::null_mut());
        // SAFETY: the registration keeps the memory, and the call writes one handle.
        self.nccl.check(unsafe { register(self.handle, *address, *len, &mut handle) })?;
        self.registrations.push(Registration { allocation: allocation.clone(), handle });
        Ok(())
    }

    pub fn has_registrations(&self) -> bool {
        !self.registrations.is_empty()
    }

    /// Deregisters the memory that the user has dropped. No kernel of this communicator may be
    /// running.
    pub fn deregister_dropped(&mut self) -> Result<(), NcclError> {
        let Some(deregister) = self.nccl.ncclCommDeregister else { return Ok(()) };
        let is_due = |it: &Registration| it.allocation.is_dropped_by_owner.load(Ordering::Relaxed);
        while let Some(index) = self.registrations.iter().position(is_due) {
            let handle = self.registrations[index].handle;
            // SAFETY: the handle is of this communicator, and is given up once.
            self.nccl.check(unsafe { deregister(self.handle, handle) })?;
            self.registrations.swap_remove(index);
        }
        Ok(())
    }

    /// `ncclCommSplit`, which all ranks must call. A rank that passes a color and its new rank gets
    /// the communicator of that color.
    pub fn split(&self, place: Option<(usize, usize)>) -> Result<Option<Communicator>, NcclError> {
        let split = self.nccl.ncclCommSplit.ok_or(NcclError::new("it has no ncclCommSplit"))?;
        let (color, key) = place.map_or((NO_COLOR, 0), |it| (it.0 as c_int, it.1 as c_int));
        // SAFETY: the handle is alive, and `child` stays allocated until the handle has been
        // aborted.
        self.await_child(unsafe {
            split(self.handle, color, key, self.child.as_ptr(), ptr::null_mut())
        })
    }

    /// Ends the communicator's kernels as dropping does, but leaves it fit to be
    /// [shrunk](Self::shrink). If it has failed, or this version of NCCL cannot revoke, it is
    /// dropped.
    pub fn revoke(mut self) -> Option<Communicator> {
        let revoke = self.nccl.ncclCommRevoke.filter(|_| self.nccl.ncclCommShrink.is_some())?;
        self.status().ok().filter(|&status| status == SUCCESS)?;
        self.is_stopped = Arc::default();
        make_current(&self.context).ok()?;
        // SAFETY: the handle is alive, and no call on it is in progress.
        let status = unsafe { revoke(self.handle, 0) };
        self.nccl.check(status).and_then(|_| self.wait_until_idle()).ok()?;
        Some(self)
    }

    /// The communicator of all ranks but `lost`. Each survivor calls this on its revoked
    /// communicator.
    pub fn shrink(self, rank: usize, lost: &[usize]) -> Result<Communicator, NcclError> {
        let shrink = self.nccl.ncclCommShrink.ok_or(NcclError::new("it has no ncclCommShrink"))?;
        let mut lost = Vec::from_iter(lost.iter().map(|&rank| rank as c_int));
        let (count, child) = (lost.len() as c_int, self.child.as_ptr());
        let child = match count {
            // NCCL refuses an empty list.
            0 => self.split(Some((0, rank))),
            // SAFETY: as in `split`. NCCL copies the list before it returns.
            _ => self.await_child(unsafe {
                shrink(self.handle, lost.as_mut_ptr(), count, child, ptr::null_mut(), 0)
            }),
        };
        child?.ok_or(NcclError::new("it made no communicator for the survivors"))
    }

    /// NCCL reports the progress of a split or a shrink through the parent's status.
    fn await_child(&self, started: Status) -> Result<Option<Communicator>, NcclError> {
        self.nccl.check(started)?;
        self.wait_until_idle()?;
        let child = self.take_child();
        child.as_ref().map_or(Ok(()), Communicator::wait_until_idle)?;
        Ok(child)
    }

    fn take_child(&self) -> Option<Communicator> {
        let handle = self.child.swap(ptr::null_mut(), Ordering::Acquire); // pairs with NCCL's store
        Communicator::from_handle(self.nccl, &self.context, handle, &self.is_stopped)
    }

    /// Fails if NCCL has had an asynchronous error. Its kernels then never end by themselves.
    pub fn check(&self) -> Result<(), NcclError> {
        self.status().map(drop)
    }

    /// Waits until the latest call has taken effect.
    fn wait_until_idle(&self) -> Result<(), NcclError> {
        let start = Instant::now();
        while self.status()? == IN_PROGRESS {
            // Relaxed, because the flag publishes no data.
            if self.is_stopped.load(Ordering::Relaxed) {
                return Err(NcclError::new("the team ended"));
            }
            match start.elapsed() < SPIN {
                true => std::hint::spin_loop(),
                false => std::thread::sleep(WHILE_CONNECTING),
            }
        }
        Ok(())
    }

    fn status(&self) -> Result<Status, NcclError> {
        let mut status = SUCCESS;
        // SAFETY: the handle is alive, and the call writes one status.
        self.nccl.check(unsafe { (self.nccl.ncclCommGetAsyncError)(self.handle, &mut status) })?;
        self.nccl.check(status)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // On a thread with no context, NCCL would make one on the first GPU.
        let _ = make_current(&self.context);
        // SAFETY: the handle is alive, and no other thread is using it.
        unsafe { (self.nccl.ncclCommAbort)(self.handle) };
        // The abort has joined NCCL's thread, which may have left a half-made child behind.
        drop(self.take_child());
    }
}
