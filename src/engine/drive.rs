//! For how long each kind of visitor drives the engine, and what it does on leaving.

use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::{Chores, Core, Locked, RequestId};
use crate::buffer::KeepAlive;

/// How long a driver spins with nothing moving before it parks. Waking up can take 100 µs, and a
/// rank that is slow to wake makes its peers park in turn, so this is well above that.
const PATIENCE: Duration = Duration::from_micros(400);
/// Where ranks outnumber cores that time is mostly the others', so it also yields this often.
const YIELDS: u32 = 100;
/// How long one poll may keep its thread from other tasks. A step can overrun it by as much again,
/// and `join!` polls a future twice between two turns of another.
const SLICE: Duration = Duration::from_micros(150);
/// How long a call on owned buffers tries to finish before it returns.
const CALL: Duration = Duration::from_micros(4);
/// While spinning, the clock is read and the lock offered once in so many passes.
const PASSES_A_LOOK: u32 = 16;

/// What a waiting rank must make room for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pace {
    /// Peers may need this core.
    pub is_crowded: bool,
    /// Peers may be tasks on this very thread.
    pub shares_threads: bool,
}

impl Pace {
    /// How often a call may look for its peers before it involves the engine: a few microseconds.
    #[inline]
    pub fn spins(self) -> u32 {
        if self.is_crowded { 0 } else { 100 }
    }
}

#[derive(Default)]
pub(super) struct Driving {
    /// Threads inside `drive`, which lets go of the lock now and then.
    drivers: usize,
    is_parked: bool,
    /// Passes since anything moved, and when that was first noticed. Kept across polls.
    idle_passes: u32,
    idle_since: Option<Instant>,
    /// An operation that used up a slice. Until its next poll, others do not start another.
    yielder: Option<RequestId>,
    /// The first of those others. If it is back before the yielder, that one is not being polled.
    turned_away: Option<RequestId>,
}

#[derive(Clone, Copy)]
struct Budget {
    /// For all of the visit.
    time: Duration,
    /// For spinning in one stretch during the visit.
    spin: Duration,
    /// Whether to give up once the engine has stood still for `PATIENCE`, over any number of visits.
    may_stall: bool,
}

/// What a task does after its turn at driving.
pub(crate) enum Turn {
    Complete,
    /// It will be woken.
    Sleep,
    /// It should come back soon. If it does not, it will be woken.
    Yield,
}

#[derive(PartialEq)]
enum Stop {
    Done,
    Stalled,
    OutOfTime,
}

impl<S> Core<S> {
    #[inline]
    pub fn pass(&mut self) -> bool {
        let moved = self.executor.pass();
        if moved {
            self.unpark();
            (self.driving.idle_passes, self.driving.idle_since) = (0, None);
        }
        moved
    }

    #[inline]
    pub fn unpark(&mut self) {
        if std::mem::take(&mut self.driving.is_parked) {
            self.executor.disarm();
        }
    }

    /// Arms the sources, then looks once more, for an event may have come just before.
    fn park(&mut self) -> bool {
        self.driving.is_parked = true;
        if !self.executor.arm() || self.pass() {
            self.unpark();
        }
        self.driving.is_parked
    }

    /// A task that sleeps on an operation should not have to wait for the alarm.
    pub(super) fn park_for_waiters(&mut self) {
        let Driving { drivers, is_parked, yielder, .. } = self.driving;
        if drivers == 0 && !is_parked && yielder.is_none() && self.executor.requests.has_waiters() {
            self.park();
        }
    }

    pub(super) fn is_parked(&self) -> bool {
        self.driving.is_parked
    }
}

impl<S> Locked<'_, S> {
    /// Starts on an operation that was just issued. Returns whether it has finished.
    ///
    /// `lent` bytes would have to be copied out and back if it has not, so it is worth more time.
    #[inline]
    pub fn begin(&mut self, request: RequestId, lent: usize) -> bool {
        let is_complete = |core: &Core<S>| core.executor.requests.is_complete(request);
        self.unpark();
        self.pass();
        if is_complete(self) {
            return true;
        }
        let copying = Duration::from_nanos(lent as u64);
        let budget = Budget { time: CALL + copying, spin: CALL + copying / 8, may_stall: false };
        !self.executor.pace.get().is_crowded && self.drive(budget, is_complete) == Stop::Done
    }

    /// Drives on behalf of a task that awaits `request`.
    #[inline]
    pub fn poll(&mut self, request: RequestId, waker: &Waker) -> Turn {
        let is_complete = |core: &Core<S>| core.executor.requests.is_complete(request);
        let Driving { yielder, turned_away, .. } = &mut self.driving;
        if yielder.is_none_or(|it| it == request) || *turned_away == Some(request) {
            (*yielder, *turned_away) = (None, None);
        }
        self.executor.requests.forget_waker(request);
        let stop = if is_complete(self) {
            Stop::Done
        } else if self.driving.yielder.is_some() {
            self.driving.turned_away.get_or_insert(request);
            Stop::OutOfTime
        } else if self.driving.is_parked && !self.pass() {
            Stop::Stalled
        } else {
            let spin = if self.executor.pace.get().shares_threads { CALL } else { SLICE };
            match self.drive(Budget { time: SLICE, spin, may_stall: true }, is_complete) {
                Stop::Stalled if !self.park() => Stop::OutOfTime,
                stop => stop,
            }
        };
        if is_complete(self) {
            return Turn::Complete;
        }
        self.executor.requests.wait(request, waker);
        if stop == Stop::Stalled {
            return Turn::Sleep;
        }
        self.driving.yielder.get_or_insert(request);
        Turn::Yield
    }

    /// Lets an operation go on without its handle.
    pub fn detach(&mut self, request: RequestId, buffers: Vec<KeepAlive>) {
        self.driving.yielder.take_if(|yielder| *yielder == request);
        self.executor.requests.detach(request, buffers);
    }

    /// Drives on behalf of nobody. Returns whether there is more to do at once.
    pub(super) fn help(&mut self, was_rung: bool) -> bool {
        if was_rung {
            self.unpark(); // The sources ring once for each arming.
        }
        if self.driving.drivers > 0 {
            return false;
        }
        self.driving.yielder = None;
        let was_busy = self.executor.is_busy();
        let moved = self.pass();
        if was_busy && moved {
            self.alarm.adapt(true);
        }
        if moved && self.executor.is_busy() {
            // The progress thread serves the whole process, so a task with nothing else to do takes over.
            self.driving.yielder = self.executor.requests.wake_a_waiter();
            if self.driving.yielder.is_some() {
                return false;
            }
            let is_relieved =
                |core: &Core<S>| core.driving.drivers > 1 || !core.executor.is_hurried();
            let budget = Budget { time: SLICE, spin: SLICE, may_stall: true };
            if self.drive(budget, is_relieved) == Stop::OutOfTime {
                return true;
            }
        }
        let is_left = self.driving.drivers == 0 && !self.driving.is_parked;
        is_left && self.executor.needs_attention() && !self.park()
    }

    fn drive(&mut self, budget: Budget, is_done: impl Fn(&Core<S>) -> bool) -> Stop {
        self.driving.drivers += 1;
        let mut started = None;
        let stop = loop {
            let moved = self.pass();
            if is_done(self) {
                break Stop::Done;
            }
            if !moved {
                self.driving.idle_passes = self.driving.idle_passes.wrapping_add(1);
                if !self.executor.pace.get().is_crowded
                    && !self.driving.idle_passes.is_multiple_of(PASSES_A_LOOK)
                {
                    std::hint::spin_loop();
                    continue;
                }
            }
            let now = Instant::now();
            let spent = now - *started.get_or_insert(now);
            if !moved {
                let idle = now - *self.driving.idle_since.get_or_insert(now);
                let has_yielded =
                    !self.executor.pace.get().is_crowded || self.driving.idle_passes > YIELDS;
                if budget.may_stall && idle > PATIENCE && has_yielded {
                    break Stop::Stalled;
                }
                if idle.min(spent) > budget.spin {
                    break Stop::OutOfTime;
                }
            }
            if spent > budget.time {
                break Stop::OutOfTime;
            }
            self.make_way(!moved && self.executor.pace.get().is_crowded);
        };
        self.driving.drivers -= 1;
        stop
    }

    /// Lets other threads have the lock, finished operations their tasks, and peers the core.
    fn make_way(&mut self, yield_core: bool) {
        let chores = self.executor.requests.take_chores();
        if chores.is_none() && !yield_core {
            return MutexGuard::bump(&mut self.core);
        }
        MutexGuard::unlocked_fair(&mut self.core, || {
            chores.into_iter().for_each(Chores::run);
            if yield_core {
                std::thread::yield_now();
            }
        });
    }
}
