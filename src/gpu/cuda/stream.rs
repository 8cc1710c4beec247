//! Streams that the library creates for itself, and queries on any stream.

use std::ops::Deref;
use std::sync::Arc;
use std::thread::ThreadId;

use cudarc::driver::result::stream::{self, StreamKind};
use cudarc::driver::{CudaContext, CudaStream, DriverError, sys};

use super::driver::make_current;

/// A non-blocking stream that cudarc's event tracking does not know of. `CudaContext::new_stream`
/// would wait for the whole GPU, and would switch the user's context to tracking events.
pub(crate) struct SideStream(Arc<CudaStream>);

impl SideStream {
    pub fn new(context: &Arc<CudaContext>) -> Result<SideStream, DriverError> {
        make_current(context)?;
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
        // SAFETY: this value created the stream. The call returns at once, and enqueued work still
        // runs.
        let _ = unsafe { stream::destroy(self.cu_stream()) };
    }
}

/// Whether all work on `stream` has finished. It fails if any kernel has broken the context.
pub(crate) fn is_idle(stream: &CudaStream) -> Result<bool, DriverError> {
    make_current(stream.context())?;
    // SAFETY: the stream is alive.
    match unsafe { sys::cuStreamQuery(stream.cu_stream()) } {
        sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        status => status.result().map(|()| true),
    }
}

/// Whether `stream` is `CU_STREAM_PER_THREAD`, which names a different stream on each thread.
pub(crate) fn is_per_thread(stream: &CudaStream) -> bool {
    const CU_STREAM_PER_THREAD: usize = 2;
    stream.cu_stream().addr() == CU_STREAM_PER_THREAD
}

/// This thread, if which stream `stream` names depends on the thread.
pub(crate) fn thread_of(stream: &CudaStream) -> Option<ThreadId> {
    is_per_thread(stream).then(|| std::thread::current().id())
}
