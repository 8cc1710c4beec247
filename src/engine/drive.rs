//! For how long a thread drives the engine, and when it parks the engine.
//!
//! Three kinds of thread drive. A *caller* that has just issued an operation tries for a few
//! microseconds to finish it. A *task* that awaits an operation drives for a time slice in each poll,
//! and then yields to its runtime. If nothing has moved for [`IDLE_TIMEOUT`], it parks the engine and
//! sleeps instead. The *progress thread* drives only if nobody else does, and hands over to a waiting
//! task if there is one.
//!
//! Several operations may be awaited in one task, as under `join!`. If each took a slice in the same
//! poll, the task would hold its thread for all of those slices. So the operation that has used up a
//! slice is noted, and the others yield at once until that one has been polled again.

use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::{Core, Deferred, Locked, RequestId};
use crate::buffer::KeepAlive;

/// How long a driver spins with nothing moving before it parks. Waking up can take 100 µs, and a
/// rank that is slow to wake makes its peers park in turn, so this is well above that.
const IDLE_TIMEOUT: Duration = Duration::from_micros(400);
/// Where ranks outnumber cores, other ranks use most of that time. So a driver also gives up its
/// core this many times before it parks.
const YIELDS: u32 = 100;
/// How long one poll may keep its thread from other tasks. A step can overrun this by as much again,
/// and `join!` polls a future twice between two turns of another.
const SLICE: Duration = Duration::from_micros(150);
/// How long a call on owned buffers tries to finish before it returns.
const CALL: Duration = Duration::from_micros(4);
/// A spinning driver reads the clock, and offers the lock to other threads, once in so many passes.
const PASSES_PER_CHECK: u32 = 16;
/// Among many tasks, the progress thread polls all of a parked engine's once in so many wake-ups.
const WAKEUPS_PER_SWEEP: u32 = 8;

#[derive(Default)]
pub(super) struct Driving {
    /// The number of threads inside `drive`, which releases the lock now and then.
    drivers: usize,
    is_parked: bool,
    /// The passes since anything moved, and when that was first noticed. Both outlast a poll.
    idle_passes: u32,
    idle_since: Option<Instant>,
    /// How often the progress thread has come to drive.
    wakeups: u32,
    /// The operation that has used up a slice. Until its next poll, no other starts a slice.
    yielder: Option<RequestId>,
    /// The first operation that was refused a slice. If it is polled again before the yielder is,
    /// then nobody is polling the yielder, which loses its claim.
    refused: Option<RequestId>,
}

/// How long one thread may drive at a time.
#[derive(Clone, Copy)]
struct Budget {
    /// In all.
    time: Duration,
    /// For spinning in one stretch. With none, the first pass that moves nothing is a stall.
    spin: Duration,
    /// Whether to give up once the engine has stood still for `IDLE_TIMEOUT`, whoever drove it.
    may_stall: bool,
}

/// What a task does after its turn at driving.
pub(crate) enum Turn {
    Complete,
    /// The task will be woken.
    Sleep,
    /// The task should poll again soon. If it does not, it will be woken.
    Yield,
}

#[derive(PartialEq)]
enum Stop {
    Done,
    Stalled,
    OutOfTime,
}

impl<S> Core<S> {
    /// Makes an ordinary pass. Returns whether anything moved.
    #[inline]
    pub fn pass(&mut self) -> bool {
        self.make_pass(false)
    }

    #[inline]
    fn make_pass(&mut self, is_full: bool) -> bool {
        let moved = self.executor.pass(is_full);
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

    /// Arms the sources, then makes a full pass, because an event may have come just before.
    /// Returns whether the engine is parked.
    fn park(&mut self) -> bool {
        self.driving.is_parked = true;
        if !self.executor.arm() || self.make_pass(true) {
            self.unpark();
        }
        self.driving.is_parked
    }

    /// Parks the engine if a task sleeps on an operation, so that the task need not wait for the alarm.
    /// Among many tasks that is left to the alarm after all, because each call would pay for a full pass.
    pub(super) fn park_for_waiters(&mut self) {
        let Driving { drivers, is_parked, yielder, .. } = self.driving;
        let is_due = self.executor.requests.has_waiters() && !self.executor.has_many_tasks();
        if drivers == 0 && !is_parked && yielder.is_none() && is_due {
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
    /// If it has not, `borrowed` bytes must be copied out and back, so those make it worth more time.
    #[inline]
    pub fn begin(&mut self, request: RequestId, borrowed: usize) -> bool {
        let is_complete = |core: &Core<S>| core.executor.requests.is_complete(request);
        self.unpark();
        // Polling a network's source takes a system call, which the first message should not wait for.
        if self.executor.poll_tasks(false) {
            self.executor.note_progress();
        }
        if !is_complete(self) {
            self.pass();
        }
        if is_complete(self) {
            return true;
        }
        let copying = Duration::from_nanos(borrowed as u64);
        let budget = Budget { time: CALL + copying, spin: CALL + copying / 8, may_stall: false };
        !self.executor.pace.get().is_crowded && self.drive(budget, is_complete) == Stop::Done
    }

    /// Drives on behalf of a task that awaits `request`.
    #[inline]
    pub fn poll(&mut self, request: RequestId, waker: &Waker) -> Turn {
        let is_complete = |core: &Core<S>| core.executor.requests.is_complete(request);
        let Driving { yielder, refused, .. } = &mut self.driving;
        if yielder.is_none_or(|it| it == request) || *refused == Some(request) {
            (*yielder, *refused) = (None, None);
        }
        self.executor.requests.forget_waker(request);
        let stop = if is_complete(self) {
            Stop::Done
        } else if self.driving.yielder.is_some() {
            self.driving.refused.get_or_insert(request);
            Stop::OutOfTime
        } else if self.driving.is_parked && !self.pass() {
            Stop::Stalled
        } else {
            let is_shared = self.executor.requests.shares_thread(request);
            let spin =
                if is_shared || self.executor.pace.get().shares_threads { CALL } else { SLICE };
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

    /// Drives on the progress thread. Returns whether there is more to do at once.
    pub(super) fn progress(&mut self, had_event: bool) -> bool {
        if had_event {
            self.unpark(); // The sources wake the thread only once for each arming.
        }
        if self.driving.drivers > 0 {
            return false;
        }
        // The caller is computing, maybe on this core. A socket's buffers keep its link busy while this
        // thread sleeps, so spinning would only take time from that computation.
        let may_spin = !self.executor.is_buffered();
        self.executor.may_spin.set(may_spin);
        let has_more = self.drive_unattended(if may_spin { SLICE } else { Duration::ZERO });
        self.executor.may_spin.set(true);
        has_more
    }

    fn drive_unattended(&mut self, spin: Duration) -> bool {
        self.driving.yielder = None;
        let was_busy = self.executor.is_busy();
        // A parked engine is not parked again, so a change that notes no progress, such as that of the
        // clock, needs a full pass here.
        self.driving.wakeups = self.driving.wakeups.wrapping_add(1);
        let is_full =
            self.driving.is_parked && self.driving.wakeups.is_multiple_of(WAKEUPS_PER_SWEEP);
        let moved = self.make_pass(is_full);
        if was_busy && moved {
            self.alarm.adapt(true);
        }
        if moved && self.executor.is_busy() {
            // The progress thread serves the whole process, so a task with nothing else to do takes over.
            self.driving.yielder = self.executor.requests.wake_a_waiter();
            if self.driving.yielder.is_some() {
                return false;
            }
            let can_stop =
                |core: &Core<S>| core.driving.drivers > 1 || !core.executor.has_urgent_task();
            let budget = Budget { time: SLICE, spin, may_stall: true };
            if self.drive(budget, can_stop) == Stop::OutOfTime {
                return true;
            }
        }
        let is_unattended = self.driving.drivers == 0 && !self.driving.is_parked;
        is_unattended && self.executor.needs_attention() && !self.park()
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
                if budget.spin.is_zero() {
                    break Stop::Stalled;
                }
                self.driving.idle_passes = self.driving.idle_passes.wrapping_add(1);
                if !self.executor.pace.get().is_crowded
                    && !self.driving.idle_passes.is_multiple_of(PASSES_PER_CHECK)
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
                if budget.may_stall && idle > IDLE_TIMEOUT && has_yielded {
                    break Stop::Stalled;
                }
                if idle.min(spent) > budget.spin {
                    break Stop::OutOfTime;
                }
            }
            if spent > budget.time {
                break Stop::OutOfTime;
            }
            self.yield_lock(!moved && self.executor.pace.get().is_crowded);
        };
        self.driving.drivers -= 1;
        stop
    }

    /// Offers the lock to other threads, wakes the tasks of finished operations, and if `yield_core`
    /// offers the core to other ranks.
    fn yield_lock(&mut self, yield_core: bool) {
        let deferred = self.executor.requests.take_deferred();
        if deferred.is_none() && !yield_core {
            return MutexGuard::bump(&mut self.core);
        }
        MutexGuard::unlocked_fair(&mut self.core, || {
            deferred.into_iter().for_each(Deferred::run);
            if yield_core {
                std::thread::yield_now();
            }
        });
    }
}
