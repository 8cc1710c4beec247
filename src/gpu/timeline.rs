//! Following the calls that were enqueued on the user's streams, without calling CUDA.
//!
//! After an enqueued call returns, the user may launch a kernel that CUDA has yet to load. Loading
//! waits for the GPU, and meanwhile it blocks the CUDA calls of every other thread. If the engine
//! needed a CUDA call to finish the collective, that would be a deadlock. So all of a call's GPU
//! work is on the stream when the call returns, and from then on the stream and the engine signal
//! each other only through two [counters](StreamCounter) in pinned memory:
//!
//! - The stream raises `reached` when it passes a [`TimelinePoint`].
//! - The host raises `released` to end a [`StreamWait`].

use std::sync::Arc;
use std::thread::ThreadId;

use cudarc::driver::sys::{self, CUdeviceptr};
use cudarc::driver::{CudaStream, DriverError};

use super::cuda::{BufferPool, PoolBuffer, StreamCounter, thread_of};
use crate::select::Implementation;

/// The sequence of points that a team has put on the user's streams. It must stay alive until it
/// [is idle](Self::is_idle), because the streams write to its counters.
pub(super) struct StreamTimeline {
    reached: StreamCounter,
    released: StreamCounter,
    last_point: u64,
    last_stream: Option<(Arc<CudaStream>, Option<ThreadId>)>,
}

/// A position in a stream.
#[derive(Clone)]
pub(super) struct TimelinePoint {
    reached: StreamCounter,
    pub number: u64,
}

/// How a kernel passes a point by itself: it stores `number` at `address`, in pinned memory.
#[derive(Clone, Copy)]
pub(super) struct EndSignal {
    pub address: CUdeviceptr,
    pub number: u64,
}

/// A call that its caller has put on a stream.
pub(super) struct Enqueued {
    pub chosen: Implementation,
    /// Present if the engine must run the collective on the host while the stream waits.
    pub wait: Option<StreamWait>,
    pub end: TimelinePoint,
}

/// A stream that waits for the host, between its copies to and from the staging buffers.
/// Dropping this releases the stream.
pub(super) struct StreamWait {
    /// At this point the stream has filled the staging buffers, and begins to wait.
    pub start: TimelinePoint,
    pub staging: Vec<PoolBuffer>,
    released: StreamCounter,
}

impl StreamTimeline {
    pub fn new(pool: &mut BufferPool) -> Result<StreamTimeline, DriverError> {
        let (reached, released) = (StreamCounter::new(pool)?, StreamCounter::new(pool)?);
        Ok(StreamTimeline { reached, released, last_point: 0, last_stream: None })
    }

    pub fn is_idle(&self) -> bool {
        self.reached.has_reached(self.last_point)
    }

    /// Whether the streams have yet to pass more than `count` of the points.
    pub fn lags_by(&self, count: u64) -> bool {
        !self.reached.has_reached(self.last_point.saturating_sub(count))
    }

    pub fn release_all(&self) {
        self.released.raise(self.last_point);
    }

    /// Orders the next work on `stream` after all earlier points, so that a team's calls run one
    /// after another even if they are on different streams.
    pub fn continue_on(&mut self, stream: &Arc<CudaStream>) -> Result<(), DriverError> {
        let thread = thread_of(stream);
        if self.last_stream.as_ref().is_some_and(|last| (&last.0, last.1) == (stream, thread)) {
            return Ok(());
        }
        self.last_stream = Some((stream.clone(), thread));
        if self.is_idle() {
            return Ok(());
        }
        // SAFETY: the timeline stays alive until the streams have passed its last point.
        unsafe { self.reached.wait_on(stream, self.last_point) }
    }

    pub fn add_point(&mut self, stream: &CudaStream) -> Result<TimelinePoint, DriverError> {
        // SAFETY: as in `continue_on`.
        unsafe { self.next_signal().raise_on(stream) }?;
        Ok(self.add_signalled_point())
    }

    pub fn next_signal(&self) -> EndSignal {
        EndSignal { address: self.reached.address(), number: self.last_point + 1 }
    }

    /// Adds the point of [`next_signal`](Self::next_signal), which is now on a stream.
    pub fn add_signalled_point(&mut self) -> TimelinePoint {
        self.last_point += 1;
        TimelinePoint { reached: self.reached.clone(), number: self.last_point }
    }

    /// Adds a point, and makes `stream` wait there. Another point must follow.
    pub fn add_wait(&mut self, stream: &CudaStream) -> Result<TimelinePoint, DriverError> {
        let start = self.add_point(stream)?;
        // SAFETY: as in `continue_on`.
        unsafe { self.released.wait_on(stream, start.number) }.map(|()| start)
    }

    /// The handle that ends the wait at `start`, and with it all earlier waits.
    pub fn handle_for(&self, start: TimelinePoint, staging: Vec<PoolBuffer>) -> StreamWait {
        StreamWait { start, staging, released: self.released.clone() }
    }
}

impl EndSignal {
    /// Enqueues the store, which happens behind a fence once the earlier work on `stream` has
    /// finished. That takes the caller about as long as launching a kernel does.
    ///
    /// # Safety
    /// The timeline is alive, and is about to add this signal's point.
    pub unsafe fn raise_on(self, stream: &CudaStream) -> Result<(), DriverError> {
        // SAFETY: the timeline keeps the counter until the streams have passed its last point.
        unsafe { sys::cuStreamWriteValue64_v2(stream.cu_stream(), self.address, self.number, 0) }
            .result()
    }
}

impl TimelinePoint {
    pub fn is_reached(&self) -> bool {
        self.reached.has_reached(self.number)
    }
}

impl StreamWait {
    pub fn release(&self) {
        self.released.raise(self.start.number);
    }
}

impl Drop for StreamWait {
    fn drop(&mut self) {
        self.release();
    }
}
