//! What a call knows of a buffer on a GPU.

use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream, DriverError, sys};

use crate::os::allocation::Allocation;

/// Where a buffer is, and from when an operation may use it.
pub struct Claim {
    /// It has all earlier work on the buffer, or waits for it.
    pub(crate) stream: Arc<CudaStream>,
    pub(crate) address: sys::CUdeviceptr,
    pub(crate) len: usize,
    pub(crate) tenure: Tenure,
    /// The buffer's event by which cudarc orders other streams after this use.
    pub(crate) tracker: Option<sys::CUevent>,
    /// The same memory as NCCL's allocator gave it.
    pub(crate) allocation: Option<Arc<Allocation>>,
}

// SAFETY: any thread may use the driver's handles.
unsafe impl Send for Claim {}
// SAFETY: as above.
unsafe impl Sync for Claim {}

pub(crate) enum Tenure {
    /// The operation may use the buffer on any stream, after this event if there is one.
    Owned(Result<Option<CudaEvent>, DriverError>),
    /// Once the call returns, only the order of its stream protects the buffer.
    Borrowed,
    /// Borrowed, and its owner has vouched for any use in a graph.
    Raw,
}
