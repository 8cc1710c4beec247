//! Device memory that another framework owns.

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUdeviceptr;

use super::location::{CallOrder, DeviceBuffer, DeviceLocation, raw_buffer};
use crate::buffer::RawBuffer;

/// A buffer on a GPU, given by pointer, length and stream. A call treats it as a borrowed view.
///
/// This is also the only buffer that a call accepts while its stream is being captured into a
/// graph. Dropping it does nothing to the memory.
#[derive(Debug)]
pub struct RawSlice<T> {
    address: CUdeviceptr,
    len: usize,
    stream: Arc<CudaStream>,
    element: PhantomData<T>,
}

impl<T> RawSlice<T> {
    /// `len` elements at `address`. For a bare stream, use `CudaContext::wrap_borrowed_stream`.
    ///
    /// # Safety
    /// The memory is aligned, and in the stream's context. For each call on it, all other uses of
    /// the memory and its freeing are ordered before or after the call by way of `stream`.
    ///
    /// A graph is never launched alongside the team's other calls. The memory outlives the graph,
    /// and the graph is destroyed before its rank leaves the team. NCCL does not check a captured
    /// call, so on its path all ranks must capture the same calls and launch their graphs alike.
    pub unsafe fn new(address: CUdeviceptr, len: usize, stream: &Arc<CudaStream>) -> Self {
        RawSlice { address, len, stream: stream.clone(), element: PhantomData }
    }

    /// The slice as a buffer that a call owns, as a send or a receive needs it. The call follows the
    /// work that is on the stream when it is issued, and drops `guard` when the GPU has stopped using
    /// the memory.
    ///
    /// # Safety
    /// The memory stays valid for as long as `guard` exists or is leaked. No later work uses it until
    /// the call has succeeded or `guard` has been dropped, except to read what the call only reads.
    pub unsafe fn owned_by(self, guard: impl Send + 'static) -> RawBuffer {
        let (address, len, location) = self.locate();
        let buffer = raw_buffer((address, len, location.owned()));
        RawBuffer { guard: Some(Box::new(guard)), ..buffer }
    }

    pub(super) fn locate(&self) -> DeviceBuffer {
        let location = DeviceLocation::new(&self.stream, CallOrder::OnStreamOrInGraph);
        (self.address, self.len * size_of::<T>(), location)
    }
}
