//! Device memory that NCCL can use in place.
//!
//! NCCL recognises registered memory by its address, and its behaviour is undefined unless all
//! ranks of a call pass registered memory at the same offsets. A user cannot be trusted with that,
//! so the slice points at an [alias](Alias), which NCCL takes for ordinary memory. The registered
//! address goes only into calls for which the ranks have checked the condition.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaSlice, CudaStream, CudaViewMut, SyncOnDrop};
use cudarc::driver::{DevicePtr, DevicePtrMut, DeviceSlice, DriverError};

use super::alias::Alias;
use super::driver::make_current;
use super::location::{DeviceBuffer, owning};
use super::memory::{Allocation, zeros_at};

/// A buffer on a GPU from [`Comm::alloc_registered`](crate::Comm::alloc_registered).
///
/// The buffer goes into calls and copies as a `CudaSlice` does, and derefs to one for reading. A
/// kernel reads `&*slice`, and writes `&mut slice.as_view_mut()`.
///
/// # Dropping
/// Dropping it waits for the GPU. Memory that NCCL has registered comes back within a second.
pub struct RegisteredSlice<T> {
    /// Never borrowed mutably by the user: cudarc could not free the slice if it were swapped out.
    slice: ManuallyDrop<CudaSlice<T>>,
    /// NCCL's allocation and the alias that `slice` points at. `None` if `slice` owns its memory.
    backing: Option<(Alias, Arc<Allocation>)>,
}

impl<T> RegisteredSlice<T> {
    /// # Safety
    /// `alias` is of `allocation`, which has room for `len` elements.
    pub(crate) unsafe fn zeros(
        stream: &Arc<CudaStream>,
        (alias, allocation): (Alias, Allocation),
        len: usize,
    ) -> Result<Self, DriverError> {
        // SAFETY: the caller vouches for the room, and cudarc never gets to free the slice.
        let (slice, zeroed) = unsafe { zeros_at(stream, alias.0.address, len) };
        let backing = Some((alias, allocation.into()));
        let registered = RegisteredSlice { slice: ManuallyDrop::new(slice), backing };
        zeroed.map(|()| registered)
    }

    pub(crate) fn plain(slice: CudaSlice<T>) -> Self {
        RegisteredSlice { slice: ManuallyDrop::new(slice), backing: None }
    }

    /// The whole buffer, for writing.
    pub fn as_view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.slice.as_view_mut()
    }

    pub(super) fn locate_owned(&mut self) -> DeviceBuffer {
        let allocation = self.backing.as_ref().map(|(_, allocation)| allocation.clone());
        owning(&mut self.slice, allocation)
    }
}

impl<T> Drop for RegisteredSlice<T> {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let slice = unsafe { ManuallyDrop::take(&mut self.slice) };
        slice.context().record_err(make_current(slice.context()));
        if let Some((alias, allocation)) = self.backing.take() {
            slice.leak();
            drop(alias);
            allocation.is_dropped_by_owner.store(true, Relaxed);
        }
    }
}

impl<T> Deref for RegisteredSlice<T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &CudaSlice<T> {
        &self.slice
    }
}

impl<T> DeviceSlice<T> for RegisteredSlice<T> {
    fn len(&self) -> usize {
        self.slice.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.slice.stream()
    }
}

impl<T> DevicePtr<T> for RegisteredSlice<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.slice.device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for RegisteredSlice<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.slice.device_ptr_mut(stream)
    }
}

impl<T> fmt::Debug for RegisteredSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegisteredSlice").field("len", &self.len()).finish_non_exhaustive()
    }
}
