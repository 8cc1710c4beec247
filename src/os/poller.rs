//! One descriptor that becomes readable when a timer expires or any of several others is readable.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

const ZERO: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

const TIMER: u64 = 0;
const EVENT: u64 = 1;

/// An epoll instance that contains a timerfd.
pub(crate) struct Poller {
    epoll: OwnedFd,
    timer: OwnedFd,
}

/// Why a [`Poller`] was readable.
pub(crate) struct Wakeup {
    pub by_timer: bool,
    pub by_event: bool,
}

impl Poller {
    pub fn new() -> io::Result<Poller> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        // The timer and the eventfds are edge-triggered, so that nobody has to read them.
        epoll::add(&epoll, &timer, EventData::new_u64(TIMER), EventFlags::IN | EventFlags::ET)?;
        Ok(Poller { epoll, timer })
    }

    /// Makes an eventfd through which [`signal_event`] wakes this poller, from any process.
    pub fn new_event(&self) -> io::Result<OwnedFd> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(
            &self.epoll,
            &event,
            EventData::new_u64(EVENT),
            EventFlags::IN | EventFlags::ET,
        )?;
        Ok(event)
    }

    /// Starts the timer, which expires once. A timer that is running starts again.
    pub fn set_timer(&self, delay: Duration) {
        let delay = delay.try_into().expect("the delay is short");
        let once = Itimerspec { it_interval: ZERO, it_value: delay };
        rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)
            .expect("the timer and its delay are valid");
    }

    /// Registers a descriptor, which is ignored until [`listen_once`](Self::listen_once).
    pub fn add(&self, source: BorrowedFd) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, source, EventData::new_u64(EVENT), EventFlags::ONESHOT)?)
    }

    /// Reports the next time that `source` is readable, and then ignores it again.
    pub fn listen_once(&self, source: BorrowedFd) -> io::Result<()> {
        let flags = EventFlags::IN | EventFlags::ONESHOT;
        Ok(epoll::modify(&self.epoll, source, EventData::new_u64(EVENT), flags)?)
    }

    /// Consumes what has made the poller readable, without waiting. An error counts as an event.
    pub fn take_wakeup(&self) -> Wakeup {
        let mut events = [MaybeUninit::uninit(); 8];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&ZERO)) else {
            return Wakeup { by_timer: false, by_event: true };
        };
        let has = |kind| events.iter().any(|event| event.data.u64() == kind);
        Wakeup { by_timer: has(TIMER), by_event: has(EVENT) }
    }
}

impl AsRawFd for Poller {
    fn as_raw_fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }
}

/// Wakes the poller that made `event`.
pub(crate) fn signal_event(event: &OwnedFd) {
    // The write fails only if the counter is full, which takes 2^64 signals.
    let _ = rustix::io::write(event, &1u64.to_ne_bytes());
}
