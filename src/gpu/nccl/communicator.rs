//! An NCCL communicator that costs what a blocking one does, and can still be aborted at any time.
//!
//! In NCCL's nonblocking mode every call starts a thread, which makes it several times as costly.
//! In the blocking mode, creating a communicator cannot be interrupted, and aborting one frees it
//! under any thread that is inside a call on it. So there are two. The [`Parent`] is nonblocking,
//! and makes no call but one split. The [`Communicator`] is the result of that split: it is
//! blocking, and shares the parent's connections, proxy threads and abort flag.
//!
//! A split runs in the parent's mode, so both steps can be interrupted. Aborting the parent sets the
//! shared flag, which ends the child's kernels and makes a call on the child return, while the child
//! itself stays allocated. It is aborted afterwards, once no thread is inside it.
//!
//! Before version 2.27, NCCL keeps a nonblocking call's state in the calling thread. So both steps
//! run on one thread, which also aborts them if they are interrupted, and each is fully finished
//! before the next call to NCCL.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::time::Duration;

use bytemuck::Zeroable;
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaContext, CudaStream};

use super::library::{Arithmetic, Nccl, UniqueId};
use super::library::{Config, DataType, Handle, IN_PROGRESS, INVALID_USAGE, SUCCESS, Status};
use super::plan::NcclCall;
use crate::buffer::Span;
use crate::error::{Error, Fault, LibraryError};
use crate::gpu::cuda::{Allocation, make_current};

/// How long a thread sleeps between its looks at a nonblocking call. It must not spin, because the
/// thread of NCCL's that does the work may have only the same core.
const POLL_INTERVAL: Duration = Duration::from_micros(200);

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

    /// Creates a communicator with the other ranks in `context`, which must be current. Setting
    /// `is_stopped` interrupts that.
    pub fn connect(
        &'static self,
        context: &Arc<CudaContext>,
        id: UniqueId,
        (rank, size): (usize, usize),
        is_stopped: &AtomicBool,
    ) -> Result<(Parent, Communicator), NcclError> {
        let split = self.ncclCommSplit.ok_or(NcclError::new("it has no ncclCommSplit"))?;
        let own = |raw: Handle| {
            let handle =
                (!raw.is_null()).then(|| Owned { nccl: self, context: context.clone(), raw });
            handle.ok_or(NcclError::new("it made no communicator"))
        };
        let (rank, size) = (rank as c_int, size as c_int);
        let (mut raw, mut configs) = (ptr::null_mut(), [Config::PARENT, Config::CHILD]);
        // SAFETY: NCCL copies the settings, and writes the handle before it returns.
        let status =
            unsafe { (self.ncclCommInitRankConfig)(&mut raw, size, id, rank, &mut configs[0]) };
        // The handle must be aborted even if the call has failed.
        let parent = own(raw);
        self.check(status)?;
        let parent = parent?;
        parent.finish_call(is_stopped)?;

        let child = AtomicPtr::<c_void>::default();
        // SAFETY: NCCL's thread writes `child`, and has ended by the time that this is read below.
        let status = unsafe { split(parent.raw, 0, rank, child.as_ptr(), &mut configs[1]) };
        // After a failure this aborts the parent, which joins that thread.
        let parent =
            self.check(status).and_then(|_| parent.finish_call(is_stopped)).map(|()| parent);
        let handle = own(child.load(Ordering::Acquire)); // pairs with NCCL's store
        Ok((Parent(parent?), Communicator { handle: handle?, registrations: Vec::new() }))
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

/// Dropping this aborts the communicator. That may block, and it makes the context current.
struct Owned {
    nccl: &'static Nccl,
    context: Arc<CudaContext>,
    raw: Handle,
}

// SAFETY: NCCL allows any thread to use a communicator, one at a time.
unsafe impl Send for Owned {}

impl Owned {
    fn status(&self) -> Result<Status, NcclError> {
        let mut status = SUCCESS;
        // SAFETY: the handle is alive, and the call writes one status.
        self.nccl.check(unsafe { (self.nccl.ncclCommGetAsyncError)(self.raw, &mut status) })?;
        self.nccl.check(status)
    }

    /// Waits until the latest nonblocking call has taken effect.
    fn finish_call(&self, is_stopped: &AtomicBool) -> Result<(), NcclError> {
        while self.status()? == IN_PROGRESS {
            // Relaxed, because the flag publishes no data.
            if is_stopped.load(Ordering::Relaxed) {
                return Err(NcclError::new("the team ended"));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        // Versions 2.19 to 2.25 join the call's thread, and reset this thread's state, only in the
        // next call that uses the communicator. Asking for its size is such a call.
        // SAFETY: the handle is alive, and the call writes one integer.
        self.nccl.check(unsafe { (self.nccl.ncclCommCount)(self.raw, &mut 0) }).map(drop)
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // On a thread with no context, NCCL would make one on the first GPU.
        let _ = make_current(&self.context);
        // SAFETY: the handle is alive, and no other thread is using it.
        unsafe { (self.nccl.ncclCommAbort)(self.raw) };
    }
}

/// Dropping this ends the kernels and the calls of its [`Communicator`], and may block.
pub(crate) struct Parent(Owned);

impl Parent {
    /// Fails if the proxy threads have had an error. The kernels then never end by themselves.
    pub fn check(&self) -> Result<(), NcclError> {
        self.0.status().map(drop)
    }
}

/// Drop this after its [`Parent`].
pub(crate) struct Communicator {
    handle: Owned,
    /// These are dropped after the handle, so their memory outlives its kernels.
    registrations: Vec<Registration>,
}

// SAFETY: the handles of the registrations go wherever their communicator goes.
unsafe impl Send for Communicator {}

impl Communicator {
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
        let (Owned { nccl, raw: handle, .. }, stream) = (&self.handle, stream.cu_stream());
        let (handle, bytes) = (*handle, DataType::U8);
        // SAFETY: the caller vouches for the memory, and each count is its span's.
        let status = nccl.check(unsafe {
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
        // `NCCL_COMM_BLOCKING=0` overrides the mode. The wait must then not be interrupted, or a
        // kernel could reach the stream after its buffers had been freed. An abort ends it anyway.
        match status {
            IN_PROGRESS => self.handle.finish_call(&AtomicBool::new(false)),
            _ => Ok(()),
        }
    }

    /// Registers memory, unless it is registered already. From now on peers may write to it, and a
    /// call that passes its address must pass registered memory on all ranks, at the same offsets.
    pub fn register(&mut self, allocation: &Arc<Allocation>) -> Result<(), NcclError> {
        if self.registrations.iter().any(|it| Arc::ptr_eq(&it.allocation, allocation)) {
            return Ok(());
        }
        let Owned { nccl, raw, .. } = self.handle;
        let register = nccl.ncclCommRegister.ok_or(NcclError::new("it registers no memory"))?;
        let (Allocation { address, len, .. }, mut handle) = (&**allocation, ptr::null_mut());
        // SAFETY: the registration keeps the memory, and the call writes one handle.
        nccl.check(unsafe { register(raw, *address, *len, &mut handle) })?;
        self.registrations.push(Registration { allocation: allocation.clone(), handle });
        Ok(())
    }

    pub fn has_registrations(&self) -> bool {
        !self.registrations.is_empty()
    }

    /// Deregisters the memory that the user has dropped. No kernel of this communicator may be
    /// running.
    pub fn deregister_dropped(&mut self) -> Result<(), NcclError> {
        let is_due = |it: &Registration| it.allocation.is_dropped_by_owner.load(Ordering::Relaxed);
        while let Some(index) = self.registrations.iter().position(is_due) {
            // SAFETY: the registration is removed next.
            let outcome = unsafe { self.deregister(&self.registrations[index]) };
            self.registrations.swap_remove(index);
            outcome?;
        }
        Ok(())
    }

    /// # Safety
    /// The registration is of this communicator, and is given up only once.
    unsafe fn deregister(&self, registration: &Registration) -> Result<(), NcclError> {
        let Owned { nccl, raw, .. } = self.handle;
        let Some(deregister) = nccl.ncclCommDeregister else { return Ok(()) };
        // SAFETY: the caller vouches for the registration.
        nccl.check(unsafe { deregister(raw, registration.handle) }).map(drop)
    }
}

/// An abort would deregister memory too, but only after it has freed the state of the proxy that it
/// needs for that. The parent has set the abort flag by now, so this waits for no peer.
impl Drop for Communicator {
    fn drop(&mut self) {
        let _ = make_current(&self.handle.context);
        for registration in &self.registrations {
            // SAFETY: the registrations are dropped next.
            let _ = unsafe { self.deregister(registration) };
        }
    }
}
