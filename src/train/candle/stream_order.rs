//! Keeping a task's work on a GPU in order when the task changes threads.
//!
//! candle's `Device::new_cuda` gives each thread a stream of its own. A task that wakes on another
//! thread would read tensors there that the stream of the first has yet to write.

use candle_core::{Device, Result};

/// Wraps `future`. Whenever it is pending, an event is recorded on this thread's stream, and the
/// stream of the thread that polls it next waits for that event.
#[cfg(feature = "candle-cuda")]
pub fn in_stream_order<T, F: Future<Output = Result<T>>>(
    device: &Device,
    future: F,
) -> impl Future<Output = Result<T>> + use<T, F> {
    use candle_core::cuda::WrapErr;

    let stream = if let Device::Cuda(device) = device { Some(device.cuda_stream()) } else { None };
    async move {
        let Some(stream) = stream.filter(|it| crate::gpu::cuda::is_per_thread(it)) else {
            return future.await;
        };
        let (mut future, mut earlier) = (std::pin::pin!(future), None);
        let poll = std::future::poll_fn(|cx| {
            earlier.take().map_or(Ok(()), |event| stream.wait(&event)).w()?;
            let poll = future.as_mut().poll(cx);
            earlier = poll.is_pending().then(|| stream.record_event(None)).transpose().w()?;
            poll
        });
        poll.await
    }
}

#[cfg(not(feature = "candle-cuda"))]
pub fn in_stream_order<T, F: Future<Output = Result<T>>>(_: &Device, future: F) -> F {
    future
}
