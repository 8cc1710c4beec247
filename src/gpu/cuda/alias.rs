//! A second virtual address for device memory, which [`RegisteredSlice`](super::RegisteredSlice)
//! needs.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUdeviceptr};
use cudarc::driver::{CudaContext, DriverError, result};

use super::driver::make_current;
use super::virtual_memory::DeviceMapping;

/// A mapping of an allocation at another address. Dropping it waits for the GPU, as freeing does.
pub(crate) struct Alias(pub DeviceMapping);

impl Alias {
    /// Maps the allocation at `original` a second time in `context`, which must be current. Returns
    /// `None` unless the allocation was made with the driver's virtual memory API.
    pub fn new(
        context: &Arc<CudaContext>,
        original: CUdeviceptr,
    ) -> Result<Option<Alias>, DriverError> {
        let (mut handle, mut address, mut len) = (0, 0, 0);
        // SAFETY: each call writes only its output parameters, and the handle is used once.
        unsafe {
            sys::cuMemGetAddressRange_v2(&mut address, &mut len, original).result()?;
            if sys::cuMemRetainAllocationHandle(&mut handle, original as _).result().is_err() {
                return Ok(None);
            }
            Ok(Some(Alias(DeviceMapping::new(context, handle, len)?)))
        }
    }
}

impl Drop for Alias {
    fn drop(&mut self) {
        // An error means that the context has stopped all of its work.
        let _ = make_current(&self.0.context).and_then(|()| result::ctx::synchronize());
    }
}
