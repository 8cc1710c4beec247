//! Ordering an operation with the other work on its buffers, as cudarc tracks it.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaSlice, CudaStream, DevicePtr, DevicePtrMut};
use cudarc::driver::{DriverError, SyncOnDrop, result, sys};

use super::is_idle;
use crate::buffer::{Claim, Tenure};
use super::driver::make_current;

impl Claim {
    /// Must run on the calling thread, which a per-thread stream depends on.
    pub(crate) fn owning<T>(slice: &mut CudaSlice<T>) -> Claim {
        let claim = Claim::writing(slice);
        Claim { tenure: Tenure::Owned(claim.mark_earlier_work()), ..claim }
    }

    fn mark_earlier_work(&self) -> Result<Option<CudaEvent>, DriverError> {
        // If cudarc could not have the stream wait for the others, it has left the error here.
        self.stream.context().check_err()?;
        // Such a call will be refused, and asking the stream would break its capture.
        if self.is_being_captured() {
            return Err(DriverError(sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED));
        }
        // Even an event takes a turn on a GPU that processes share.
        (!is_idle(&self.stream)?).then(|| self.stream.record_event(None)).transpose()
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

    /// An error counts as no, and the operation will find it too.
    pub(crate) fn is_being_captured(&self) -> bool {
        // SAFETY: the stream is alive.
        let ask = |()| unsafe { result::stream::is_capturing(self.stream.cu_stream()) };
        let status = make_current(self.stream.context()).and_then(ask);
        status.is_ok_and(|it| it != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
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
