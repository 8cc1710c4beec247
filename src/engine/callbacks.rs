//! Running a user's operators and codecs on threads of their own.
//!
//! Such code may take minutes, or call back into the library. Under the engine's lock, or on the
//! progress thread, it would keep this rank from answering its peers and from enforcing deadlines. So
//! a callback runs in the progress thread's blocking pool, on copies of its data. An operation that
//! fails need not wait for its callback, because the callback can reach no buffer.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures::channel::oneshot;
use parking_lot::{Condvar, Mutex};
use tokio::runtime::Handle;

use super::Doorbell;

/// How long the driving thread blocks for a callback before it goes on with other work. Blocking gives
/// the callback this core, and a short callback then needs no doorbell to report its end.
const SHORT: Duration = Duration::from_millis(1);

pub(crate) struct Callbacks {
    pool: Handle,
    doorbell: Arc<Doorbell>,
    /// Each operation that waits for a long callback holds a clone.
    awaited: Arc<()>,
}

impl Callbacks {
    pub(super) fn new(pool: Handle, doorbell: Arc<Doorbell>) -> Callbacks {
        Callbacks { pool, doorbell, awaited: Arc::default() }
    }

    /// Runs `callback`, for one of the engine's active tasks. Its panic is raised again here.
    pub async fn run<T: Send + 'static>(&self, callback: impl FnOnce() -> T + Send + 'static) -> T {
        let (sender, mut receiver) = oneshot::channel();
        // The callback's thread notifies the condition variable, and rings the doorbell if there is one.
        let signal = Arc::new((Mutex::new(None::<Arc<Doorbell>>), Condvar::new()));
        let to_signal = signal.clone();
        self.pool.spawn_blocking(Box::new(move || {
            // A panic's payload is the user's too, so only its text leaves this thread.
            let outcome = catch_unwind(AssertUnwindSafe(callback));
            let _ = sender.send(outcome.map_err(|panic| panic_text(&*panic).to_owned()));
            to_signal.0.lock().iter().for_each(|doorbell| doorbell.ring());
            to_signal.1.notify_one();
        }) as Box<dyn FnOnce() + Send>);
        let mut outcome = None;
        let mut is_running = || {
            let not_run = |_| Some(Err("it did not run".into()));
            outcome = outcome.take().or_else(|| receiver.try_recv().unwrap_or_else(not_run));
            outcome.is_none()
        };
        {
            let mut doorbell = signal.0.lock();
            if signal.1.wait_while_for(&mut doorbell, |_| is_running(), SHORT).timed_out() {
                *doorbell = Some(self.doorbell.clone());
            }
        }
        let _awaited = self.awaited.clone();
        poll_fn(|cx| {
            if !is_running() {
                return Poll::Ready(());
            }
            // The waker matters inside a combinator that polls only what was woken.
            cx.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
        let outcome = outcome.expect("the callback has ended");
        outcome.unwrap_or_else(|text| resume_unwind(Box::new(text)))
    }

    /// Whether an operation is waiting for a long callback.
    pub fn are_awaited(&self) -> bool {
        Arc::strong_count(&self.awaited) > 1
    }
}

/// The message that was given to `panic!`.
pub(crate) fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<&str>().copied();
    text.or(panic.downcast_ref::<String>().map(String::as_str)).unwrap_or("no message")
}
