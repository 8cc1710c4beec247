//! A stream and memory that cudarc's event tracking does not know of.

use std::ops::Deref;
use std::sync::Arc;

use cudarc::driver::result::stream::{self, StreamKind};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};

/// A stream of the crate's own. `CudaContext::new_stream` would wait for the whole GPU, and switch
/// the user's context to tracking events.
pub(crate) struct SideStream(Arc<CudaStream>);

impl SideStream {
    pub fn new(context: &Arc<CudaContext>) -> Result<SideStream, DriverError> {
        context.bind_to_thread()?;
        let stream = stream::create(StreamKind::NonBlocking)?;
        // SAFETY: the stream is of this context, and the wrapper is never cloned.
        Ok(SideStream(unsafe { context.wrap_borrowed_stream(stream) }))
    }
}

impl Deref for SideStream {
    type Target = CudaStream;

    fn deref(&self) -> &CudaStream {
        &self.0
    }
}

impl Drop for SideStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours. This returns at once, and work that is on it still runs.
        let _ = unsafe { stream::destroy(self.cu_stream()) };
    }
}

/// An allocation in the current context. Drop it on the thread that made it, once no work uses it.
pub(crate) struct DeviceMemory(sys::CUdeviceptr);

impl DeviceMemory {
    pub fn new(len: usize) -> Result<DeviceMemory, DriverError> {
        // SAFETY: only its address is given out.
        unsafe { result::malloc_sync(len) }.map(DeviceMemory)
    }

    pub fn address(&self) -> sys::CUdeviceptr {
        self.0
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: it came from `malloc_sync`, and is freed once.
        let _ = unsafe { result::free_sync(self.0) };
    }
}
