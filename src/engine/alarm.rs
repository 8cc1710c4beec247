//! What wakes the progress thread for one engine: a timer, a doorbell and the sources' descriptors.

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

use crate::os::{self, Poller, Word};

/// How long unfinished work may lie unattended, in microseconds. The delay is the shortest while the
/// progress thread keeps finding work, and doubles each time that it finds none. An expiry costs the
/// rank some 10 µs, and in a collective all ranks wait that long.
const DELAYS: RangeInclusive<u32> = 500..=4000;
/// Long enough for a caller that awaits at once to have begun driving the engine.
const SOON: Duration = Duration::from_micros(50);

pub(crate) struct Alarm {
    poller: Poller,
    timer: TimerFlag<AtomicU64>,
    delay: AtomicU32,
    /// The CPU of the last thread that left work behind, which the progress thread tries to avoid.
    pub(super) callers_cpu: AtomicUsize,
    pub doorbell: Arc<Doorbell>,
}

/// An eventfd by which another thread or process wakes an engine.
pub(crate) struct Doorbell(pub OwnedFd);

impl Doorbell {
    pub fn ring(&self) {
        os::signal_event(&self.0);
    }
}

impl Alarm {
    pub fn new() -> io::Result<Alarm> {
        let poller = Poller::new()?;
        Ok(Alarm {
            doorbell: Doorbell(poller.new_event()?).into(),
            poller,
            timer: TimerFlag::default(),
            delay: (*DELAYS.start()).into(),
            callers_cpu: usize::MAX.into(),
        })
    }

    /// Makes sure that the progress thread looks at the engine soon. The engine must be unlocked.
    pub(super) fn set(&self) {
        if self.timer.start() {
            self.poller.set_timer(Duration::from_micros(self.delay.load(Relaxed).into()));
        }
    }

    /// Brings the progress thread sooner than [`set`](Self::set) would, for a long operation.
    pub fn hurry(&self) {
        self.timer.start();
        self.poller.set_timer(SOON);
    }

    /// Adjusts the delay to whether the progress thread has found work lying unattended.
    pub(super) fn adapt(&self, was_needed: bool) {
        let doubled = (2 * self.delay.load(Relaxed)).min(*DELAYS.end());
        self.delay.store(if was_needed { *DELAYS.start() } else { doubled }, Relaxed);
    }

    /// Registers a source's descriptor, which wakes nobody until [`listen_once`](Self::listen_once).
    pub fn add(&self, source: BorrowedFd) -> io::Result<()> {
        self.poller.add(source)
    }

    /// Has the source's next event wake the progress thread. Later events do not, because a thread
    /// that is driving the engine handles those anyway.
    pub fn listen_once(&self, source: BorrowedFd) -> io::Result<()> {
        self.poller.listen_once(source)
    }

    /// Consumes the wake-up. Returns whether a doorbell or a source caused it, and not just the timer.
    pub(super) fn acknowledge(&self) -> bool {
        let wakeup = self.poller.take_wakeup();
        if wakeup.by_timer {
            self.timer.expire();
        }
        wakeup.by_event
    }
}

impl AsRawFd for Alarm {
    fn as_raw_fd(&self) -> RawFd {
        self.poller.as_raw_fd()
    }
}

/// Whether the timer is running. With this flag, the timer costs a system call once a period and not
/// once a call.
///
/// When the timer expires, the progress thread only *tries* the engine's lock. The fences make sure
/// that either the progress thread gets the lock, or the thread that held the lock finds the timer
/// stopped and sets it again.
#[derive(Default)]
struct TimerFlag<W>(W);

impl<W: Word> TimerFlag<W> {
    /// Returns whether the caller must set the timer. Two callers may both be told to.
    fn start(&self) -> bool {
        W::fence(SeqCst); // pairs with `expire`
        let stopped = self.0.load(Relaxed) == 0;
        if stopped {
            self.0.store(1, Relaxed);
        }
        stopped
    }

    fn expire(&self) {
        self.0.store(0, Relaxed);
        W::fence(SeqCst); // pairs with `start`
    }
}

#[cfg(test)]
mod tests {
    use loom::sync::Arc;
    use loom::sync::atomic::{AtomicBool, AtomicU64, Ordering};

    use super::TimerFlag;

    #[test]
    fn work_is_never_left_with_neither_progress_thread_nor_timer() {
        loom::model(|| {
            let shared = Arc::new((TimerFlag(AtomicU64::new(1)), AtomicBool::new(true)));
            let progress_thread = loom::thread::spawn({
                let shared = shared.clone();
                move || {
                    let (running, is_locked) = &*shared;
                    running.expire();
                    !is_locked.load(Ordering::Relaxed)
                }
            });
            let (running, is_locked) = &*shared;
            is_locked.store(false, Ordering::Release);
            let timer_set_again = running.start();
            let progress_thread_got_in = progress_thread.join().unwrap();
            assert!(timer_set_again || progress_thread_got_in);
        });
    }
}
