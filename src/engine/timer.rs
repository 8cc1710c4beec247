//! A timer that works on any executor, because the progress thread's runtime keeps its time.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use pin_project::pin_project;
use tokio::time::Sleep;

use super::progress_thread::ProgressThread;

#[pin_project]
pub(crate) struct Timer {
    #[pin]
    sleep: Sleep,
    /// Polling a `Sleep` panics once its runtime has gone.
    _progress_thread: Arc<ProgressThread>,
}

impl Timer {
    pub fn new(progress_thread: Arc<ProgressThread>, delay: Duration) -> Timer {
        let sleep = {
            let _inside = progress_thread.runtime.enter();
            tokio::time::sleep(delay)
        };
        Timer { sleep, _progress_thread: progress_thread }
    }
}

impl Future for Timer {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.project().sleep.poll(cx)
    }
}
