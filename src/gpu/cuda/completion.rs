//! Streams and events as futures.
//!
//! Asking an event takes a microsecond, and being woken by a callback over a hundred. So a future
//! asks until that is a small part of the wait, and only then sleeps.

use std::ffi::c_void;
use std::future::poll_fn;
use std::pin::pin;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaEvent, CudaStream, DriverError, sys};
use futures::channel::oneshot;

use super::{SideStream, failure};
use crate::engine::{Cooperation, yield_now};
use crate::error::Result;

const SPIN: Duration = Duration::from_millis(1);
/// How long one poll may keep its thread from other tasks.
const SLICE: Duration = Duration::from_micros(50);

/// Resolves when the work that is on `stream` at this call has finished. Later work is not waited
/// for, and is not held up.
///
/// Dropping or forgetting the future does nothing to the work.
///
/// # Errors
/// [`Error::System`](crate::Error::System) with CUDA's own words, if that work fails.
pub fn finished(stream: &CudaStream) -> impl Future<Output = Result<()>> + Send + use<> {
    let event = stream.record_event(None);
    async move { reached(&event.map_err(failure("recording a CUDA event"))?).await }
}

/// Resolves when the work before the latest recording of `event` has finished.
///
/// Dropping or forgetting the future does nothing to the work.
///
/// # Errors
/// [`Error::System`](crate::Error::System) with CUDA's own words, if that work fails.
pub async fn reached(event: &CudaEvent) -> Result<()> {
    let (mut cooperation, mut reaching) = (Cooperation::default(), pin!(reach(event)));
    let reached = poll_fn(|context| cooperation.poll(context, |it| reaching.as_mut().poll(it)));
    reached.await.map_err(failure("waiting for the GPU"))
}

async fn reach(event: &CudaEvent) -> Result<(), DriverError> {
    let (start, mut turn_ends) = (Instant::now(), SLICE);
    while !event.try_is_complete()? {
        if start.elapsed() > SPIN {
            return call_back_after(event)?.await.expect("a callback always answers").result();
        } else if start.elapsed() > turn_ends {
            yield_now().await;
            turn_ends = start.elapsed() + SLICE;
        }
    }
    Ok(())
}

/// The callback holds up its stream, so it gets one to itself.
///
/// It is not a `cuLaunchHostFunc`, which CUDA skips after an error: nothing would wake the task.
fn call_back_after(event: &CudaEvent) -> Result<oneshot::Receiver<sys::CUresult>, DriverError> {
    type Answer = oneshot::Sender<sys::CUresult>;

    unsafe extern "C" fn answer(_: sys::CUstream, status: sys::CUresult, sender: *mut c_void) {
        // SAFETY: it is the box from below, and CUDA calls a callback exactly once.
        let _ = unsafe { Box::from_raw(sender.cast::<Answer>()) }.send(status);
    }

    let side = SideStream::new(event.context())?;
    side.wait(event)?;
    let (sender, receiver) = oneshot::channel();
    let sender = Box::into_raw(Box::<Answer>::new(sender));
    // SAFETY: the callback owns all that it uses. A refusal leaks it, in a context that is broken.
    unsafe { sys::cuStreamAddCallback(side.cu_stream(), Some(answer), sender.cast(), 0) }
        .result()?;
    Ok(receiver)
}
