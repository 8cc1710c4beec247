//! A second virtual address for device memory, which [`RegisteredSlice`](super::RegisteredSlice)
//! needs.

use std::ffi::c_int;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdeviceptr};
use cudarc::driver::{CudaContext, DriverError, result};

use super::driver::make_current;

/// A mapping of an allocation at another address. Dropping it waits for the GPU, as freeing does.
pub(crate) struct Alias {
    context: Arc<CudaContext>,
    pub address: CUdeviceptr,
    len: usize,
}

impl Alias {
    /// Maps the allocation at `original` a second time in `context`, which must be current. Returns
    /// `None` unless the allocation was made with the driver's virtual memory API.
    pub fn new(
        context: &Arc<CudaContext>,
        original: CUdeviceptr,
    ) -> Result<Option<Alias>, DriverError> {
        let (mut handle, mut address, mut len) = (0, 0, 0);
        // This is a `CUmemAccessDesc`, whose fields cudarc names differently for each CUDA version.
        let access = [
            sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int,
            context.ordinal() as c_int,
            sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as c_int,
        ];
        // SAFETY: each call writes only its output parameters. The new range is as long as the
        // allocation, and the mapping keeps the allocation alive once the handle is released.
        unsafe {
            sys::cuMemGetAddressRange_v2(&mut address, &mut len, original).result()?;
            if sys::cuMemRetainAllocationHandle(&mut handle, original as _).result().is_err() {
                return Ok(None);
            }
            let mapped =
                sys::cuMemAddressReserve(&mut address, len, 0, 0, 0).result().and_then(|()| {
                    let alias = Alias { context: context.clone(), address, len };
                    sys::cuMemMap(address, len, 0, handle, 0).result()?;
                    sys::cuMemSetAccess(address, len, access.as_ptr().cast(), 1).result()?;
                    Ok(Some(alias))
                });
            sys::cuMemRelease(handle).result().and(mapped)
        }
    }
}

impl Drop for Alias {
    fn drop(&mut self) {
        // An error means that the context has stopped all of its work.
        let _ = make_current(&self.context).and_then(|()| result::ctx::synchronize());
        // SAFETY: this value reserved the range, and the GPU has finished all work that uses it.
        unsafe {
            sys::cuMemUnmap(self.address, self.len);
            sys::cuMemAddressFree(self.address, self.len);
        }
    }
}
