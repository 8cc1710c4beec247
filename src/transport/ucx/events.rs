//! How a sleeping rank learns that its UCX worker has work.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use crate::os::Poller;

/// The shortest and the longest time between two polls of a worker without events.
const PERIODS: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(4)];

pub(super) enum Events {
    /// The worker's own descriptor, which becomes readable when it is armed and has work.
    Descriptor(RawFd),
    /// A timer, for devices that have no events. It has the worker's count of activity when that last
    /// changed, and the time of the change.
    Timer(Poller, Cell<(u64, Instant)>),
}

impl Events {
    pub fn timer() -> io::Result<Events> {
        Ok(Events::Timer(Poller::new()?, (0, Instant::now()).into()))
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        let descriptor = match self {
            Events::Descriptor(descriptor) => *descriptor,
            Events::Timer(poller, _) => poller.as_raw_fd(),
        };
        // SAFETY: the descriptor is open as long as the worker, which owns this.
        unsafe { BorrowedFd::borrow_raw(descriptor) }
    }

    /// Starts the timer, if there is one. A rank sleeps for an eighth of the time for which nothing has
    /// happened, so polling adds that much to a wait at most, and costs an idle rank next to nothing.
    pub fn start_timer(&self, activity: u64) -> bool {
        let Events::Timer(poller, last_change) = self else { return false };
        if last_change.get().0 != activity {
            last_change.set((activity, Instant::now()));
        }
        poller.take_wakeup();
        poller.set_timer((last_change.get().1.elapsed() / 8).clamp(PERIODS[0], PERIODS[1]));
        true
    }
}
