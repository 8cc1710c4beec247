//! Writing warnings, log events and traces without depending on whoever reads them.
//!
//! A write blocks for as long as a pipe is full or a file system hangs, and a `tracing` subscriber
//! may do anything. The engine must go on meanwhile, so writes are queued for a blocking thread.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::runtime::Handle;
use tracing::level_filters::LevelFilter;

/// How long a writer waits for its own write. As a rule the text is therefore out when the call
/// returns, even if the process exits next. While a slower write is under way, no writer waits.
const WAIT: Duration = Duration::from_millis(100);
/// Further writes are dropped while so many are queued.
const LONGEST_QUEUE: usize = 10_000;

type Write = Box<dyn FnOnce() + Send>;

/// A queue of writes that keep their order.
#[derive(Clone)]
pub(crate) struct WriteQueue {
    pool: Handle,
    shared: Arc<(Mutex<Queue>, Condvar)>,
}

#[derive(Default)]
struct Queue {
    writes: VecDeque<Write>,
    has_thread: bool,
}

impl WriteQueue {
    pub fn new(pool: Handle) -> WriteQueue {
        WriteQueue { pool, shared: Arc::default() }
    }

    /// Returns false if the write was dropped, as too many are waiting.
    pub fn write(&self, write: impl FnOnce() + Send + 'static) -> bool {
        let (mut queue, is_idle) = (self.shared.0.lock(), &self.shared.1);
        if queue.writes.len() >= LONGEST_QUEUE {
            return false;
        }
        queue.writes.push_back(Box::new(write));
        if !queue.has_thread {
            let output = self.clone();
            let drain: Write = Box::new(move || output.drain());
            // Tokio panics if it can start no thread. The write then waits for the next one.
            let start = AssertUnwindSafe(|| self.pool.spawn_blocking(drain));
            queue.has_thread = catch_unwind(start).is_ok();
            is_idle.wait_while_for(&mut queue, |queue| queue.has_thread, WAIT);
        }
        true
    }

    fn drain(&self) {
        let mut queue = self.shared.0.lock();
        while let Some(write) = queue.writes.pop_front() {
            let _ = MutexGuard::unlocked(&mut queue, || catch_unwind(AssertUnwindSafe(write)));
        }
        queue.has_thread = false;
        self.shared.1.notify_all();
    }

    /// A warning that must be seen, even in a program that has not set up `tracing`.
    pub fn warn(&self, message: String) {
        self.log(move || crate::os::warn_user(message));
    }

    pub fn debug(&self, message: impl FnOnce() -> String) {
        if LevelFilter::current() >= LevelFilter::DEBUG {
            let message = message();
            self.log(move || tracing::debug!("{message}"));
        }
    }

    /// The event goes to the subscriber of the calling thread, which may have one of its own.
    fn log(&self, event: impl FnOnce() + Send + 'static) {
        let subscriber = tracing::dispatcher::get_default(Clone::clone);
        self.write(move || tracing::dispatcher::with_default(&subscriber, event));
    }
}
