//! A buffer on its way into an operation, and out of one that nobody awaits.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaSlice, CudaStream, DevicePtr, DevicePtrMut};
use cudarc::driver::{DriverError, SyncOnDrop, result, sys};

use super::is_idle;
use crate::buffer::Keepsake;
use crate::engine::helper;
use crate::sys::allocation::Allocation;

/// Where a buffer is, and from when an operation may use it.
pub struct Claim {
    /// It has all earlier work on the buffer, or waits for it.
    pub(crate) stream: Arc<CudaStream>,
    pub(crate) address: sys::CUdeviceptr,
    pub(crate) len: usize,
    pub(crate) tenure: Tenure,
    /// The buffer's event by which cudarc orders other streams after this use.
    pub(super) tracker: Option<sys::CUevent>,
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

impl Claim {
    /// Must run on the calling thread, which a per-thread stream depends on.
    pub(crate) fn owning<T>(slice: &mut CudaSlice<T>) -> Claim {
        let claim = Claim::writing(slice);
        let stream = &claim.stream;
        // Even an event takes a turn on a GPU that processes share.
        let ready =
            is_idle(stream).and_then(|it| (!it).then(|| stream.record_event(None)).transpose());
        Claim { tenure: Tenure::Owned(ready), ..claim }
    }

    pub(crate) fn writing<T>(buffer: &mut impl DevicePtrMut<T>) -> Claim {
        let (stream, len) = (buffer.stream().clone(), buffer.num_bytes());
        Claim::new(&stream, len, buffer.device_ptr_mut(&stream))
    }

    pub(crate) fn reading<T>(buffer: &impl DevicePtr<T>) -> Claim {
        Claim::new(buffer.stream(), buffer.num_bytes(), buffer.device_ptr(buffer.stream()))
    }

    /// Asking cudarc for an address has the stream wait for the work on others that it has tracked.
    fn new(stream: &Arc<CudaStream>, len: usize, (address, guard): (u64, SyncOnDrop)) -> Claim {
        let tracker = match &*ManuallyDrop::new(guard) {
            SyncOnDrop::Record(Some((event, _))) => Some(event.cu_event()),
            _ => None,
        };
        let stream = stream.clone();
        Claim { stream, address, len, tenure: Tenure::Borrowed, tracker, allocation: None }
    }

    pub(crate) fn is_owned(&self) -> bool {
        matches!(self.tenure, Tenure::Owned(_))
    }

    /// Whether its earlier work was known to have finished at the call.
    pub(crate) fn was_ready(&self) -> bool {
        !matches!(self.tenure, Tenure::Owned(Ok(Some(_)) | Err(_)))
    }

    /// Whether an owned buffer's earlier work has finished.
    pub(crate) fn is_ready(&self) -> Result<bool, DriverError> {
        let Tenure::Owned(ready) = &self.tenure else { return Ok(true) };
        ready
            .as_ref()
            .map_err(|error| *error)?
            .as_ref()
            .map_or(Ok(true), CudaEvent::try_is_complete)
    }

    pub(crate) fn is_being_captured(&self) -> Result<bool, DriverError> {
        self.stream.context().bind_to_thread()?;
        // SAFETY: the stream is alive.
        let status = unsafe { result::stream::is_capturing(self.stream.cu_stream()) }?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Orders the buffer's later uses, and its freeing, after what is now on `stream`.
    ///
    /// # Safety
    /// The buffer is still alive.
    pub(crate) unsafe fn follow(&self, stream: &CudaStream) -> Result<(), DriverError> {
        if *self.stream != *stream {
            self.stream.join(stream)?;
        }
        match self.tracker.filter(|_| stream.context().is_managing_stream_synchronization()) {
            // SAFETY: the event lives as long as the buffer.
            Some(event) => unsafe { result::event::record(event, stream.cu_stream()) },
            None => Ok(()),
        }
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

    off_helper(Kept(slice))
}

pub(crate) fn off_helper(buffer: impl Send + 'static) -> Option<Keepsake> {
    Some(Box::new(OffHelper::new(buffer)))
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
