//! The location of a device buffer: its stream, and how a call is ordered with other work on it.
//!
//! cudarc tracks the uses of a slice across streams with events. Asking it for an address makes the
//! slice's stream wait for the uses on other streams, and returns a guard that records the event
//! for this use. Here that guard is taken apart, because the call's work is enqueued much later.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::thread::ThreadId;

use cudarc::driver::{CudaContext, CudaEvent, CudaSlice, CudaStream, DevicePtr, DevicePtrMut};
use cudarc::driver::{DriverError, SyncOnDrop, result, sys};
use parking_lot::Mutex;

use super::driver::make_current;
use super::memory::Allocation;
use super::stream::{is_idle, thread_of};
use crate::buffer::{BufferLocation, RawBuffer};

thread_local! {
    /// Whether this thread's latest call on owned buffers was enqueued. The next one's stream is then
    /// most likely busy, so asking would only add a call to CUDA.
    static WAS_ENQUEUED: Cell<bool> = const { Cell::new(false) };
}

/// The events that no call needs any more. Making and destroying one costs more than recording it.
static SPARE_EVENTS: Mutex<Vec<CudaEvent>> = Mutex::new(Vec::new());

/// An event keeps its context alive, so each team calls this once it has stopped using its GPU.
pub(crate) fn free_spare_events(context: &CudaContext) {
    let spare = Vec::from_iter(SPARE_EVENTS.lock().extract_if(.., |it| **it.context() == *context));
    drop(spare);
}

/// What [`BufferLocation::Device`] holds.
pub(crate) struct DeviceLocation {
    /// All earlier work on the buffer is on this stream, or the stream waits for it.
    pub stream: Arc<CudaStream>,
    /// The thread that made the call, if `stream` is CUDA's per-thread stream.
    thread: Option<ThreadId>,
    order: CallOrder,
    /// The buffer's event, through which cudarc orders other streams after this use.
    tracking_event: Option<sys::CUevent>,
    /// The same memory at the address that NCCL's allocator gave it.
    pub allocation: Option<Arc<Allocation>>,
}

// SAFETY: any thread may use the driver's handles.
unsafe impl Send for DeviceLocation {}
// SAFETY: as above.
unsafe impl Sync for DeviceLocation {}

pub(super) enum CallOrder {
    /// The call owns the buffer, and may use it on any stream after this event. There is none if the
    /// buffer's stream was idle, if another buffer of the call has that stream's event, and once the
    /// event has been reached or the call has been enqueued.
    AfterEvent(Mutex<Result<Option<CudaEvent>, DriverError>>),
    /// The buffer is borrowed, so once the call has returned only its stream's order protects it.
    OnStream,
    /// As `OnStream`, and the owner has vouched for uses in a captured graph too.
    OnStreamOrInGraph,
}

/// A buffer's address, its length in bytes, and its location.
pub(super) type DeviceBuffer = (sys::CUdeviceptr, usize, DeviceLocation);

pub(super) fn raw_buffer((address, len, location): DeviceBuffer) -> RawBuffer {
    let location = BufferLocation::Device(Box::new(location));
    RawBuffer { address: address as _, len, location, guard: None }
}

pub(super) fn owning<T>(
    slice: &mut CudaSlice<T>,
    allocation: Option<Arc<Allocation>>,
) -> DeviceBuffer {
    let (address, len, location) = writing(slice);
    (address, len, DeviceLocation { allocation, ..location.owned() })
}

pub(super) fn writing<T>(buffer: &mut impl DevicePtrMut<T>) -> DeviceBuffer {
    let (stream, len) = (buffer.stream().clone(), buffer.num_bytes());
    tracked(&stream, len, buffer.device_ptr_mut(&stream))
}

pub(super) fn reading<T>(buffer: &impl DevicePtr<T>) -> DeviceBuffer {
    tracked(buffer.stream(), buffer.num_bytes(), buffer.device_ptr(buffer.stream()))
}

fn tracked(
    stream: &Arc<CudaStream>,
    len: usize,
    (address, guard): (u64, SyncOnDrop),
) -> DeviceBuffer {
    let tracking_event = match &*ManuallyDrop::new(guard) {
        SyncOnDrop::Record(Some((event, _))) => Some(event.cu_event()),
        _ => None,
    };
    (
        address,
        len,
        DeviceLocation { tracking_event, ..DeviceLocation::new(stream, CallOrder::OnStream) },
    )
}

impl DeviceLocation {
    pub(super) fn new(stream: &Arc<CudaStream>, order: CallOrder) -> DeviceLocation {
        let (stream, thread) = (stream.clone(), thread_of(stream));
        DeviceLocation { stream, thread, order, tracking_event: None, allocation: None }
    }

    /// The location of a buffer that the call owns.
    pub(super) fn owned(self) -> DeviceLocation {
        DeviceLocation { order: CallOrder::AfterEvent(Ok(None).into()), ..self }
    }

    /// Makes a call on this owned buffer follow the work that is now on its stream. This must run on
    /// the caller's thread, because the stream may be CUDA's per-thread stream, and not in a capture.
    pub fn follow_earlier_work(&self) {
        if let CallOrder::AfterEvent(event) = &self.order {
            *event.lock() = self.record_earlier_work();
        }
    }

    fn record_earlier_work(&self) -> Result<Option<CudaEvent>, DriverError> {
        // If cudarc failed to make the stream wait for the others, it has left the error here.
        let context = self.stream.context();
        context.check_err()?;
        // If processes share the GPU, even recording an event costs a time slice, so it is avoided.
        if !WAS_ENQUEUED.take() && is_idle(&self.stream)? {
            return Ok(None);
        }
        let spare = SPARE_EVENTS.lock().extract_if(.., |it| it.context() == context).next();
        let event = spare.map_or_else(|| context.new_event(None), Ok)?;
        event.record(&self.stream).map(|()| Some(event))
    }

    /// Whether `stream` names the same stream on this thread as it did at the call.
    pub fn is_reachable(&self) -> bool {
        self.thread == thread_of(&self.stream)
    }

    pub fn is_owned(&self) -> bool {
        matches!(self.order, CallOrder::AfterEvent(_))
    }

    pub fn is_capturable(&self) -> bool {
        matches!(self.order, CallOrder::OnStreamOrInGraph)
    }

    /// Whether there is nothing to wait for, as far as that is known without calling CUDA.
    pub fn was_ready(&self) -> bool {
        let CallOrder::AfterEvent(event) = &self.order else { return true };
        // The lock's holder is calling CUDA, so the engine must not wait for it.
        event.try_lock().is_some_and(|event| matches!(*event, Ok(None)))
    }

    /// Whether the earlier work on an owned buffer has finished.
    pub fn is_ready(&self) -> Result<bool, DriverError> {
        let CallOrder::AfterEvent(event) = &self.order else { return Ok(true) };
        let mut event = event.lock();
        let event = event.as_mut().map_err(|error| *error)?;
        let is_ready = event.as_ref().map_or(Ok(true), CudaEvent::try_is_complete)?;
        if is_ready {
            SPARE_EVENTS.lock().extend(event.take());
        }
        Ok(is_ready)
    }

    /// Says that the call is being enqueued, so that only its stream orders it.
    pub fn leave_to_stream(&self) -> Result<(), DriverError> {
        let CallOrder::AfterEvent(event) = &self.order else { return Ok(()) };
        WAS_ENQUEUED.set(true);
        let event = std::mem::replace(&mut *event.lock(), Ok(None))?;
        SPARE_EVENTS.lock().extend(event);
        Ok(())
    }

    /// A driver error counts as no. The operation will run into that error itself.
    pub fn is_being_captured(&self) -> bool {
        // SAFETY: the stream is alive.
        let ask = |()| unsafe { result::stream::is_capturing(self.stream.cu_stream()) };
        let status = make_current(self.stream.context()).and_then(ask);
        status.is_ok_and(|it| it != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Orders the buffer's later uses, and its freeing, after the work that is now on `stream`.
    ///
    /// # Safety
    /// The buffer is still alive.
    pub unsafe fn order_after(&self, stream: &CudaStream) -> Result<(), DriverError> {
        if *self.stream != *stream {
            self.stream.join(stream)?;
        }
        match self.tracking_event.filter(|_| stream.context().is_managing_stream_synchronization())
        {
            // SAFETY: the event lives as long as the buffer.
            Some(event) => unsafe { result::event::record(event, stream.cu_stream()) },
            None => Ok(()),
        }
    }
}
