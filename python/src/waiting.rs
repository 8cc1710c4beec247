//! Blocking in a way that suits Python: without the GIL, open to Ctrl-C, and never in a forked child.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::pin::pin;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use crate::failure::Failure;

/// How often a waiting thread takes the GIL to run Python's signal handlers.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Python calls this in a child that has just been forked.
#[pyfunction]
pub fn note_fork() {
    FORKS.fetch_add(1, Relaxed);
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Waits for `future` without the GIL. The error is that of a signal handler, such as
/// `KeyboardInterrupt`, and the future is then dropped.
pub fn block_on<F: Future<Output: Send> + Send>(py: Python, future: F) -> PyResult<F::Output> {
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        let polled = py.detach(|| {
            let start = Instant::now();
            loop {
                let polled = future.as_mut().poll(&mut Context::from_waker(&waker));
                match SIGNAL_INTERVAL.checked_sub(start.elapsed()) {
                    Some(left) if polled.is_pending() => thread::park_timeout(left),
                    _ => return polled,
                }
            }
        });
        match polled {
            Poll::Ready(output) => return Ok(output),
            Poll::Pending => py.check_signals()?,
        }
    }
}

/// A mutex that may be held while the GIL is released.
///
/// A thread that waits for it gives up the GIL, which the holder may need. A forked child cannot lock
/// it, because the holder at the time of the fork does not exist there. Nor can its holder, as it might
/// try to in a signal handler.
pub struct Lock<T> {
    value: Mutex<T>,
    forks: u32,
}

thread_local! {
    /// The addresses of the locks under which this thread may be running Python's code.
    static HELD: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

pub struct Guard<'a, T>(MutexGuard<'a, T>, usize);

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        HELD.with_borrow_mut(|held| held.retain(|&it| it != self.1));
    }
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Lock<T> {
        Lock { value: Mutex::new(value), forks: FORKS.load(Relaxed) }
    }

    pub fn is_inherited(&self) -> bool {
        self.forks != FORKS.load(Relaxed)
    }

    pub fn lock(&self, py: Python) -> Result<Guard<'_, T>, Failure> {
        if self.is_inherited() {
            return Err(Failure::other(
                "this process was forked from a rank, and cannot use that rank's process groups",
            ));
        }
        let address = std::ptr::from_ref(self).addr();
        if HELD.with_borrow(|held| held.contains(&address)) {
            return Err(Failure::other(
                "a signal handler cannot use a call that it has interrupted",
            ));
        }
        let guard = self.value.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
        HELD.with_borrow_mut(|held| held.push(address));
        Ok(Guard(guard, address))
    }

    /// For a thread that does not hold the GIL, in the process that made the lock.
    pub fn lock_detached(&self) -> MutexGuard<'_, T> {
        self.value.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.value.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}
