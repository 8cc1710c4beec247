//! Streams and events as futures.
//!
//! Querying an event takes a microsecond, while a wake-up from a stream callback takes over a
//! hundred. So a future first polls the event, and it sleeps only once the wake-up would be a small
//! part of the whole wait.

use std::ffi::c_void;
use std::future::poll_fn;
use std::pin::pin;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaEvent, CudaStream, DriverError, sys};
use futures::channel::oneshot;

use super::driver::failure;
use super::stream::SideStream;
use crate::engine::{Cooperation, yield_now};
use crate::error::Result;

const SPIN: Duration = Duration::from_millis(1);
/// How long one poll may keep its thread from other tasks.
const SLICE: Duration = Duration::from_micros(50);

/// Resolves when the work that is on `stream` at this call has finished. Later work is not waited
/// for, and is not held up.
///
/// # Cancel safety
/// Dropping or forgetting the future does nothing to the work.
///
/// # Errors
/// [`Error::System`](crate::Error::System) with CUDA's message, if that work fails.
pub fn finished(stream: &CudaStream) -> impl Future<Output = Result<()>> + Send + use<> {
    let event = stream.record_event(None);
    async move { reached(&event.map_err(failure("recording a CUDA event"))?).await }
}

/// Resolves when the work before the latest recording of `event` has finished.
///
/// # Cancel safety
/// Dropping or forgetting the future does nothing to the work.
///
/// # Errors
/// [`Error::System`](crate::Error::System) with CUDA's message, if that work fails.
pub async fn reached(event: &CudaEvent) -> Result<()> {
    let (mut cooperation, mut reaching) = (Cooperation::default(), pin!(reach(event)));
    let reached = poll_fn(|context| cooperation.poll(context, |it| reaching.as_mut().poll(it)));
    reached.await.map_err(failure("waiting for the GPU"))
}

async fn reach(event: &CudaEvent) -> Result<(), DriverError> {
    let (start, mut yield_at) = (Instant::now(), SLICE);
    while !event.try_is_complete()? {
        if start.elapsed() > SPIN {
            return call_back_after(event)?.await.expect("a callback always answers").result();
        } else if start.elapsed() > yield_at {
            yield_now().await;
            yield_at = start.elapsed() + SLICE;
        }
    }
    Ok(())
}

/// Arranges a wake-up after `event`. A callback blocks its stream, so each has a stream of its own.
///
/// This does not use `cuLaunchHostFunc`, because CUDA skips such a function after an error, and
/// nothing would wake the task.
fn call_back_after(event: &CudaEvent) -> Result<oneshot::Receiver<sys::CUresult>, DriverError> {
    type Answer = oneshot::Sender<sys::CUresult>;

    unsafe extern "C" fn answer(_: sys::CUstream, status: sys::CUresult, sender: *mut c_void) {
        // SAFETY: `sender` is the box made below, and CUDA calls a callback exactly once.
        let _ = unsafe { Box::from_raw(sender.cast::<Answer>()) }.send(status);
    }

    let side = SideStream::new(event.context())?;
    side.wait(event)?;
    let (sender, receiver) = oneshot::channel();
    let sender = Box::into_raw(Box::<Answer>::new(sender));
    // SAFETY: the callback owns all that it uses. If CUDA refuses it, the context is broken and the
    // box is leaked.
    unsafe { sys::cuStreamAddCallback(side.cu_stream(), Some(answer), sender.cast(), 0) }
        .result()?;
    Ok(receiver)
}
