//! Memory of the crate's own, on the GPU or pinned on the host. Both have one address, which is
//! good on both sides.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys::{self, CUdeviceptr};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DriverError, result};

use super::OffProgressThread;
use crate::os::nvidia::enter;

/// The driver maps device memory in pieces of this size, and shares only whole ones.
const DEVICE_PAGE: usize = 2 << 20;
const HOST_PAGE: usize = 4 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Device,
    Host,
}

/// Drop the last one only when no work on the GPU uses it.
pub(crate) type Block = Arc<OffProgressThread<Allocation>>;

pub(crate) struct Allocation {
    context: Arc<CudaContext>,
    side: Side,
    pub address: CUdeviceptr,
    pub len: usize,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: each is freed once, in the way in which it was made.
        let _ = enter(&self.context).and_then(|()| unsafe {
            match self.side {
                Side::Device => result::free_sync(self.address),
                Side::Host => result::free_host(self.address as _),
            }
        });
    }
}

/// Freeing waits for the whole GPU, so blocks are kept. One that only the pool holds is vacant.
pub(crate) struct BlockPool {
    context: Arc<CudaContext>,
    blocks: Vec<Block>,
}

impl BlockPool {
    pub fn new(context: &Arc<CudaContext>) -> BlockPool {
        BlockPool { context: context.clone(), blocks: Vec::new() }
    }

    /// At least `len` bytes, with unspecified contents. The pool's context must be current.
    pub fn take(&mut self, side: Side, len: usize) -> Result<Block, DriverError> {
        let page = if side == Side::Device { DEVICE_PAGE } else { HOST_PAGE };
        let len = len.max(page).next_power_of_two();
        // Unlike reading the count, `get_mut` comes after the last holder's use of the memory.
        let fits = |it: &mut Block| (it.side, it.len) == (side, len) && Arc::get_mut(it).is_some();
        if let Some(index) = self.blocks.iter_mut().position(fits) {
            return Ok(self.blocks[index].clone());
        }
        // SAFETY: only its address is given out.
        let address = unsafe {
            match side {
                Side::Device => result::malloc_sync(len)?,
                Side::Host => result::malloc_host(len, sys::CU_MEMHOSTALLOC_DEVICEMAP)? as _,
            }
        };
        let allocation = Allocation { context: self.context.clone(), side, address, len };
        Ok(self.blocks.push_mut(Arc::new(OffProgressThread::new(allocation))).clone())
    }
}

/// A slice that other processes can map, which they cannot with those of cudarc's pool.
pub(crate) fn exportable_zeros<T>(
    stream: &Arc<CudaStream>,
    len: usize,
) -> Result<CudaSlice<T>, DriverError> {
    let padded = padded_len::<T>(len)?;
    stream.context().bind_to_thread()?;
    // SAFETY: the slice owns the allocation, which `cuMemFreeAsync` accepts like one from a pool.
    let (slice, zeroed) = unsafe {
        // Such a slice that was dropped is freed only when its stream is next waited for.
        let after_waiting = |_| stream.synchronize().and_then(|()| result::malloc_sync(padded));
        zeros_at(stream, result::malloc_sync(padded).or_else(after_waiting)?, len)
    };
    zeroed.map(|()| slice)
}

/// The bytes in the pages that `len` elements take.
pub(crate) fn padded_len<T>(len: usize) -> Result<usize, DriverError> {
    let bytes = len.checked_mul(size_of::<T>());
    let padded = bytes.and_then(|bytes| bytes.max(1).checked_next_multiple_of(DEVICE_PAGE));
    padded.ok_or(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY))
}

/// A slice that nothing can use before `stream` has zeroed it, and whether it will.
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

/// A number by which the host and a stream signal each other. The host needs no call to CUDA for
/// it, so nothing that holds the driver's locks can be in the way.
#[derive(Clone)]
pub(crate) struct Counter(Block);

impl Counter {
    pub fn new(pool: &mut BlockPool) -> Result<Counter, DriverError> {
        let counter = Counter(pool.take(Side::Host, size_of::<u64>())?);
        counter.word().store(0, Ordering::Relaxed); // nothing else knows of it yet
        Ok(counter)
    }

    fn word(&self) -> &AtomicU64 {
        // SAFETY: the block is an aligned page on the host, which nothing else uses.
        unsafe { AtomicU64::from_ptr(self.0.address as _) }
    }

    pub fn has_reached(&self, value: u64) -> bool {
        self.word().load(Ordering::Acquire) >= value // pairs with the fence of `raise_on`
    }

    pub fn raise(&self, value: u64) {
        self.word().fetch_max(value, Ordering::Release); // pairs with `wait_on`
    }

    /// Has `stream` set it, after a fence, once its work so far has finished.
    ///
    /// # Safety
    /// The counter is kept until then.
    pub unsafe fn raise_on(&self, stream: &CudaStream, value: u64) -> Result<(), DriverError> {
        // SAFETY: the caller vouches for the word.
        unsafe { sys::cuStreamWriteValue64_v2(stream.cu_stream(), self.0.address, value, 0) }
            .result()
    }

    /// Holds the later work on `stream` until it has reached `value`.
    ///
    /// # Safety
    /// The counter is kept until then.
    pub unsafe fn wait_on(&self, stream: &CudaStream, value: u64) -> Result<(), DriverError> {
        let at_least = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        // SAFETY: the caller vouches for the word.
        unsafe { sys::cuStreamWaitValue64_v2(stream.cu_stream(), self.0.address, value, at_least) }
            .result()
    }
}
