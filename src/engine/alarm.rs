//! What wakes the progress thread for one engine: a timer, a doorbell and the sources' descriptors.

use std::io;
use std::mem::MaybeUninit;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use crate::os::Word;

/// How long unfinished work may lie unattended, in microseconds: the shortest while the progress thread is
/// being needed, and doubling while it is not. An expiry costs the rank some 10 µs, and in a
/// collective it costs all ranks that.
const DELAYS: RangeInclusive<u32> = 500..=4000;
const SOON: u32 = 50;
const ZERO: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

const TIMER: u64 = 0;
const EVENT: u64 = 1;

pub(crate) struct Alarm {
    epoll: OwnedFd,
    timer: OwnedFd,
    running: Running<AtomicU64>,
    delay: AtomicU32,
    /// The CPU of the last thread that left work behind. Only a hint.
    pub(super) callers_cpu: AtomicUsize,
    pub doorbell: std::sync::Arc<Doorbell>,
}

/// An eventfd by which another thread or process wakes an engine.
pub(crate) struct Doorbell(pub OwnedFd);

impl Doorbell {
    pub fn ring(&self) {
        // Only a counter that is full can refuse, and that takes 2^64 rings.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl Alarm {
    pub fn new() -> io::Result<Alarm> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let doorbell = Doorbell(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        // Edge-triggered, so neither has to be read.
        epoll::add(&epoll, &timer, EventData::new_u64(TIMER), EventFlags::IN | EventFlags::ET)?;
        epoll::add(
            &epoll,
            &doorbell.0,
            EventData::new_u64(EVENT),
            EventFlags::IN | EventFlags::ET,
        )?;
        Ok(Alarm {
            epoll,
            timer,
            running: Running::default(),
            delay: (*DELAYS.start()).into(),
            callers_cpu: usize::MAX.into(),
            doorbell: doorbell.into(),
        })
    }

    /// Makes sure that the progress thread looks at the engine soon. Call it after unlocking.
    pub(super) fn set(&self) {
        if self.running.start() {
            self.expire_in(self.delay.load(Relaxed));
        }
    }

    /// Brings the progress thread as soon as a caller who awaits at once has had the time to.
    pub fn hurry(&self) {
        self.running.start();
        self.expire_in(SOON);
    }

    fn expire_in(&self, microseconds: u32) {
        let delay = Timespec { tv_sec: 0, tv_nsec: (microseconds * 1000).into() };
        let once = Itimerspec { it_interval: ZERO, it_value: delay };
        rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)
            .expect("the timer and its time are valid");
    }

    /// Learns from whether the progress thread found work lying unattended.
    pub(super) fn adapt(&self, was_needed: bool) {
        let doubled = (2 * self.delay.load(Relaxed)).min(*DELAYS.end());
        self.delay.store(if was_needed { *DELAYS.start() } else { doubled }, Relaxed);
    }

    /// Registers a source's descriptor, which stays silent until [`listen_once`](Self::listen_once).
    pub fn add(&self, source: BorrowedFd) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, source, EventData::new_u64(EVENT), EventFlags::ONESHOT)?)
    }

    /// Only once, as traffic that a driving thread handles anyway must not wake the progress thread.
    pub fn listen_once(&self, source: BorrowedFd) -> io::Result<()> {
        let flags = EventFlags::IN | EventFlags::ONESHOT;
        Ok(epoll::modify(&self.epoll, source, EventData::new_u64(EVENT), flags)?)
    }

    /// Consumes what made the descriptor readable. Returns whether it was more than the timer.
    pub(super) fn acknowledge(&self) -> bool {
        let mut events = [MaybeUninit::uninit(); 8];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&ZERO)) else {
            return true;
        };
        if events.iter().any(|event| event.data.u64() == TIMER) {
            self.running.expire();
        }
        events.iter().any(|event| event.data.u64() == EVENT)
    }
}

impl AsRawFd for Alarm {
    fn as_raw_fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }
}

/// Whether the timer is running, so that it is set once a period and not once a call.
///
/// When it expires the progress thread only *tries* the engine's lock. The fences see to it that either the
/// progress thread gets the lock, or the thread that held it finds the timer stopped and sets it again.
#[derive(Default)]
struct Running<W>(W);

impl<W: Word> Running<W> {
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

    use super::Running;

    #[test]
    fn work_is_never_left_with_neither_progress_thread_nor_timer() {
        loom::model(|| {
            let shared = Arc::new((Running(AtomicU64::new(1)), AtomicBool::new(true)));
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
