//! The executor that runs a rank's operations.
//!
//! Operations are plain futures, polled under one lock by whichever thread cares at the moment:
//! the one that makes a call, the one that awaits it, or the process's [progress thread](progress_thread). One rule
//! keeps them going: **whoever leaves the engine with work unfinished has parked it or set its
//! alarm.**
//!
//! - *Driven.* A thread makes passes, and spins briefly when nothing moves.
//! - *Parked.* Nothing moved for a while, so the sources were armed. Their next event wakes the
//!   progress thread.
//! - *Left.* A call returned before its operation finished. Most likely it is about to be awaited,
//!   so nobody is woken. If not, the alarm brings the progress thread within a few milliseconds.

mod alarm;
mod budget;
mod callbacks;
mod drive;
mod executor;
pub(crate) mod progress_thread;
mod requests;
mod write_queue;

use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rustix::thread::sched_getcpu;

pub(crate) use alarm::{Alarm, Doorbell};
#[cfg(feature = "cuda")]
pub(crate) use budget::yield_now;
pub(crate) use budget::{Cooperation, yield_to_runtime};
pub(crate) use callbacks::{Callbacks, panic_text};
pub(crate) use drive::{Pace, Turn};
pub(crate) use executor::{Executor, Source, TaskId, until};
pub(crate) use requests::{AnyOutput, RequestId, RequestOwner};
pub(crate) use write_queue::WriteQueue;

use crate::buffer::KeepAlive;
use crate::os::ForkGeneration;

/// How much an operation copies or folds before it lets the engine look up.
pub(crate) const QUANTUM: usize = 256 << 10;

/// What the engine's owner keeps under the engine's lock.
pub(crate) trait State: 'static {
    /// Called about every [`progress_thread::WATCH`] while work is unfinished, with the time that has gone by.
    fn watch(&self, elapsed: Duration);
}

pub(crate) struct Engine<S> {
    core: Mutex<Core<S>>,
    alarm: Arc<Alarm>,
    /// A forked child must not take the lock.
    pub generation: ForkGeneration,
}

pub(crate) struct Core<S> {
    pub state: Rc<S>,
    pub executor: Rc<Executor>,
    driving: drive::Driving,
}

// SAFETY: the `Rc`s, cells and raw pointers in a core are shared only among its own parts. They are
// made and used under the lock, and no clone of one is kept outside it.
unsafe impl<S> Send for Core<S> {}

impl<S: State> Engine<S> {
    /// `build` makes the state, and must keep no clone of its parts.
    pub fn new(
        progress_thread: &progress_thread::ProgressThread,
        build: impl FnOnce(&std::sync::Weak<Engine<S>>, &Rc<Executor>) -> S,
    ) -> io::Result<Arc<Engine<S>>> {
        let alarm = Arc::new(Alarm::new()?);
        Ok(Arc::new_cyclic(|engine| {
            let executor = Rc::new(Executor::new(alarm.clone(), &progress_thread.runtime));
            let state = Rc::new(build(engine, &executor));
            let core = Core { state, executor, driving: Default::default() };
            Engine { core: Mutex::new(core), alarm, generation: ForkGeneration::here() }
        }))
    }

    #[inline]
    pub fn lock(&self) -> Locked<'_, S> {
        self.locked(self.core.lock())
    }

    #[inline]
    fn locked<'a>(&'a self, core: MutexGuard<'a, Core<S>>) -> Locked<'a, S> {
        Locked { core: ManuallyDrop::new(core), alarm: &self.alarm, is_watched: false }
    }

    /// Runs `work` on the state, under the lock.
    #[inline(always)]
    pub fn with<T: Send>(&self, work: impl FnOnce(&Rc<S>) -> T + Send) -> T {
        work(&self.lock().state)
    }

    /// As [`with`](Self::with), and then lets the operations see what `change` has done.
    pub fn update<T>(&self, change: impl FnOnce(&Rc<S>) -> T) -> T {
        let mut core = self.lock();
        let result = change(&core.state);
        core.pass();
        result
    }

    /// As [`with`](Self::with), for callers that issue or await a request and so drive the engine.
    #[inline]
    pub fn drive<T: Send>(&self, work: impl FnOnce(&mut Locked<S>) -> T + Send) -> T {
        work(&mut self.lock())
    }
}

/// The engine, locked. Dropping this upholds the rule for leaving.
pub(crate) struct Locked<'a, S> {
    core: ManuallyDrop<MutexGuard<'a, Core<S>>>,
    alarm: &'a Alarm,
    /// The progress thread knows of the unfinished work, so once parked it needs no alarm.
    is_watched: bool,
}

/// A task that waits again and again should allocate nothing.
type Wakers = smallvec::SmallVec<[Waker; 2]>;

/// What may run a user's code, and so must wait until the lock is released.
struct Chores {
    wakers: Wakers,
    forgotten: Wakers,
    discards: Vec<KeepAlive>,
}

impl Chores {
    /// A panic here is some other call's, and must not unwind through whoever happens to drive.
    fn run(self) {
        let Chores { wakers, forgotten, discards } = self;
        for waker in wakers {
            let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
        }
        if forgotten.is_empty() && discards.is_empty() {
            return;
        }
        let drop_all = move || {
            for waker in forgotten {
                let _ = catch_unwind(AssertUnwindSafe(|| drop(waker)));
            }
            for discard in discards {
                let _ = catch_unwind(AssertUnwindSafe(|| drop(discard)));
            }
        };
        progress_thread::keep_off(drop_all);
    }
}

impl<S> Drop for Locked<'_, S> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let core = unsafe { ManuallyDrop::take(&mut self.core) };
        if core.executor.needs_attention() || core.executor.requests.has_chores() {
            leave(core, self.alarm, self.is_watched);
        }
    }
}

fn leave<S>(mut core: MutexGuard<Core<S>>, alarm: &Alarm, is_watched: bool) {
    let needs_attention = core.executor.needs_attention();
    if needs_attention {
        core.park_for_waiters();
    }
    let needs_alarm = needs_attention && !(is_watched && core.is_parked());
    let chores = core.executor.requests.take_chores();
    drop(core);
    if needs_alarm {
        alarm.set();
    }
    if needs_attention && !is_watched {
        alarm.callers_cpu.store(sched_getcpu(), Relaxed);
    }
    chores.into_iter().for_each(Chores::run);
}

impl<S> Deref for Locked<'_, S> {
    type Target = Core<S>;

    fn deref(&self) -> &Core<S> {
        &self.core
    }
}

impl<S> DerefMut for Locked<'_, S> {
    fn deref_mut(&mut self) -> &mut Core<S> {
        &mut self.core
    }
}
