//! A `CudaSlice` on its way into an operation, and out of one that nobody awaits.

use std::ops::Deref;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaEvent, CudaSlice, DevicePtrMut, DriverError, sys};

use crate::buffer::Keepsake;
use crate::engine::helper;

/// An event that the engine and another thread both watch.
pub(crate) type SharedEvent = Arc<OffHelper<CudaEvent>>;

/// Where a slice is, and from when an operation may use it.
pub struct Claim {
    pub(crate) context: Arc<CudaContext>,
    pub(crate) address: sys::CUdeviceptr,
    pub(crate) len: usize,
    /// Follows all earlier work on the slice.
    pub(crate) ready: Result<SharedEvent, DriverError>,
}

impl Claim {
    /// Must run on the calling thread, which a per-thread stream depends on.
    pub(crate) fn new<T>(slice: &mut CudaSlice<T>) -> Claim {
        let (stream, len) = (slice.stream().clone(), slice.num_bytes());
        // This has the slice's stream wait for the work on others that cudarc has tracked. The end
        // needs no tracking: the slice comes back only once the GPU has finished with it.
        let (address, _) = slice.device_ptr_mut(&stream);
        let ready = stream.record_event(None).map(OffHelper::new).map(Arc::new);
        Claim { context: stream.context().clone(), address, len, ready }
    }
}

/// Keeps a slice for an operation. Any thread may drop the result.
pub(crate) fn keepsake<T: 'static>(slice: CudaSlice<T>) -> Option<Keepsake> {
    struct Kept<T>(CudaSlice<T>);

    impl<T> Drop for Kept<T> {
        fn drop(&mut self) {
            // cudarc frees a slice in whichever context is current, and this thread may have none.
            let context = self.0.context();
            context.record_err(context.bind_to_thread());
        }
    }

    Some(Box::new(OffHelper::new(Kept(slice))))
}

/// A value whose destructor calls CUDA. Such a call can wait for the GPU, and the helper must stay
/// free to notice a dead peer, so there it passes the value on to another thread.
pub(crate) struct OffHelper<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> OffHelper<T> {
    pub fn new(value: T) -> Self {
        OffHelper(Some(value))
    }
}

impl<T: Send + 'static> Deref for OffHelper<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the destructor takes it")
    }
}

impl<T: Send + 'static> Drop for OffHelper<T> {
    fn drop(&mut self) {
        // Without a runtime the helper is ending, and has nothing left to watch.
        if helper::is_current()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let value = self.0.take();
            runtime.spawn_blocking(move || drop(value));
        }
    }
}
