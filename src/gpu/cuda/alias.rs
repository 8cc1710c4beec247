//! A second address for device memory.

use std::ffi::c_int;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdeviceptr};
use cudarc::driver::{CudaContext, DriverError, result};

use crate::os::nvidia::enter;

/// Dropping it waits for the GPU, as freeing does.
pub(crate) struct Alias {
    context: Arc<CudaContext>,
    pub address: CUdeviceptr,
    len: usize,
}

impl Alias {
    /// Maps the allocation at `original` again, in `context`, which is current. `None` unless it
    /// was made with the driver's calls for virtual memory.
    pub fn new(
        context: &Arc<CudaContext>,
        original: CUdeviceptr,
    ) -> Result<Option<Alias>, DriverError> {
        let (mut handle, mut address, mut len) = (0, 0, 0);
        // `CUmemAccessDesc`, whose fields cudarc names differently for each CUDA.
        let access = [
            sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int,
            context.ordinal() as c_int,
            sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as c_int,
        ];
        // SAFETY: each call writes what it is given room for. The new range is as long as the
        // allocation, which the mapping keeps once the handle is released.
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
        let _ = enter(&self.context).and_then(|()| result::ctx::synchronize());
        // SAFETY: the range is this value's, and no work uses it any more.
        unsafe {
            sys::cuMemUnmap(self.address, self.len);
            sys::cuMemAddressFree(self.address, self.len);
        }
    }
}
