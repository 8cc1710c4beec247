//! Memory that the library allocates itself, on the device or pinned on the host. With unified
//! addressing, either kind has one address that is valid on both sides.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use cudarc::driver::sys::{self, CUdeviceptr};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DriverError, result};

use super::deferred_drop::DeferredDrop;
use super::driver::{failure, make_current};

/// The driver maps device memory in pages of this size, and shares only whole pages.
const DEVICE_PAGE: usize = 2 << 20;
const HOST_PAGE: usize = 4 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MemoryKind {
    Device,
    Pinned,
}

/// Memory from the driver's or NCCL's allocator. It must not be dropped while the GPU uses it.
pub(crate) struct Allocation {
    pub address: CUdeviceptr,
    pub len: usize,
    /// The user has dropped the slice, so communicators that registered it should deregister it.
    pub is_dropped_by_owner: AtomicBool,
    context: Arc<CudaContext>,
    free: Box<dyn Fn() + Send + Sync>,
}

impl Allocation {
    /// `free` is called once, with `context` current, when the allocation is dropped.
    pub fn new(
        context: &Arc<CudaContext>,
        (address, len): (CUdeviceptr, usize),
        free: impl Fn() + Send + Sync + 'static,
    ) -> Allocation {
        let (context, free) = (context.clone(), Box::new(free));
        Allocation { address, len, is_dropped_by_owner: false.into(), context, free }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if make_current(&self.context).is_ok() {
            (self.free)();
        }
    }
}

/// A buffer from a [`BufferPool`]. It is free for reuse when only the pool refers to it.
pub(crate) type PoolBuffer = Arc<DeferredDrop<Allocation>>;

/// A team's scratch and staging buffers. They are kept, because freeing waits for the whole GPU.
pub(crate) struct BufferPool {
    context: Arc<CudaContext>,
    buffers: Vec<(MemoryKind, PoolBuffer)>,
}

impl BufferPool {
    pub fn new(context: &Arc<CudaContext>) -> BufferPool {
        BufferPool { context: context.clone(), buffers: Vec::new() }
    }

    /// At least `len` bytes, with unspecified contents. The pool's context must be current.
    pub fn take(&mut self, kind: MemoryKind, len: usize) -> Result<PoolBuffer, DriverError> {
        let page = if kind == MemoryKind::Device { DEVICE_PAGE } else { HOST_PAGE };
        let len = len.max(page).next_power_of_two();
        for (its_kind, buffer) in &mut self.buffers {
            // Unlike reading the count, `get_mut` is ordered after the last holder's accesses.
            if (*its_kind, buffer.len) == (kind, len) && Arc::get_mut(buffer).is_some() {
                return Ok(buffer.clone());
            }
        }
        // SAFETY: only the address is given out.
        let address = unsafe {
            match kind {
                MemoryKind::Device => result::malloc_sync(len)?,
                MemoryKind::Pinned => {
                    result::malloc_host(len, sys::CU_MEMHOSTALLOC_DEVICEMAP)? as _
                }
            }
        };
        // SAFETY: the memory is freed once, by the counterpart of the function that allocated it.
        let free = move || unsafe {
            let _ = match kind {
                MemoryKind::Device => result::free_sync(address),
                MemoryKind::Pinned => result::free_host(address as _),
            };
        };
        let allocation = Allocation::new(&self.context, (address, len), free);
        Ok(self.buffers.push_mut((kind, Arc::new(DeferredDrop::new(allocation)))).1.clone())
    }
}

/// A zeroed slice that is not from the stream-ordered pool, where cudarc allocates.
pub(crate) fn unpooled_zeros<T>(
    stream: &Arc<CudaStream>,
    len: usize,
) -> crate::Result<CudaSlice<T>> {
    let failed = failure("allocating on the GPU");
    let padded = stream.context().bind_to_thread().and(padded_len::<T>(len)).map_err(failed)?;
    // SAFETY: the slice owns the allocation, which `cuMemFreeAsync` accepts like one from a pool.
    let (slice, zeroed) = unsafe {
        // An earlier such slice that was dropped is freed only when its stream is next
        // synchronised, so a failed allocation is tried again after that.
        let after_waiting = |_| stream.synchronize().and_then(|()| result::malloc_sync(padded));
        zeros_at(stream, result::malloc_sync(padded).or_else(after_waiting).map_err(failed)?, len)
    };
    zeroed.map(|()| slice).map_err(failed)
}

/// The size of `len` elements, rounded up to whole device pages.
pub(crate) fn padded_len<T>(len: usize) -> Result<usize, DriverError> {
    let bytes = len.checked_mul(size_of::<T>());
    let padded = bytes.and_then(|bytes| bytes.max(1).checked_next_multiple_of(DEVICE_PAGE));
    padded.ok_or(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY))
}

/// Wraps memory in a slice and enqueues its zeroing, which cudarc orders before any other use. The
/// slice is returned even if that fails, so that the caller decides how the memory is freed.
///
/// # Safety
/// There is room for `len` elements at `address`. If the slice is dropped, cudarc may free that.
pub(super) unsafe fn zeros_at<T>(
    stream: &Arc<CudaStream>,
    address: CUdeviceptr,
    len: usize,
) -> (CudaSlice<T>, Result<(), DriverError>) {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        let mut slice = stream.upgrade_device_ptr(address, len);
        let (_, tracked) = cudarc::driver::DevicePtrMut::device_ptr_mut(&mut slice, stream);
        let zeroed = result::memset_d8_async(address, 0, len * size_of::<T>(), stream.cu_stream());
        drop(tracked);
        (slice, zeroed)
    }
}

/// A counter in pinned memory through which the host and a stream signal each other. The host reads
/// and writes it without calling CUDA, so a thread that is stuck in the driver cannot delay the
/// host.
#[derive(Clone)]
pub(crate) struct StreamCounter(PoolBuffer);

impl StreamCounter {
    pub fn new(pool: &mut BufferPool) -> Result<StreamCounter, DriverError> {
        let counter = StreamCounter(pool.take(MemoryKind::Pinned, size_of::<u64>())?);
        counter.word().store(0, Ordering::Relaxed); // nothing else knows of it yet
        Ok(counter)
    }

    fn word(&self) -> &AtomicU64 {
        // SAFETY: the buffer is an aligned page of pinned memory that only this counter uses.
        unsafe { AtomicU64::from_ptr(self.0.address as _) }
    }

    pub fn has_reached(&self, value: u64) -> bool {
        self.word().load(Ordering::Acquire) >= value // pairs with the GPU's fence
    }

    pub fn raise(&self, value: u64) {
        self.word().fetch_max(value, Ordering::Release); // pairs with `wait_on`
    }

    /// Where a stream or a kernel raises the counter.
    pub fn address(&self) -> CUdeviceptr {
        self.0.address
    }

    /// Blocks the later work on `stream` until the counter has reached `value`.
    ///
    /// # Safety
    /// The counter stays alive until the stream has passed the wait.
    pub unsafe fn wait_on(&self, stream: &CudaStream, value: u64) -> Result<(), DriverError> {
        let at_least = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        // SAFETY: the caller vouches for the word.
        unsafe { sys::cuStreamWaitValue64_v2(stream.cu_stream(), self.0.address, value, at_least) }
            .result()
    }
}
