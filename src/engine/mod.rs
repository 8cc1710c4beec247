//! The executor that runs a rank's operations.
//!
//! Each rank has one [`Engine`]. Its operations are plain futures, polled under one lock by
//! whichever thread has a reason to: the one that makes a call, the one that awaits it, or the
//! process's [progress thread](progress_thread). Such a thread *drives* the engine. A short
//! collective therefore involves no second thread, and a long one advances while its caller computes.
//!
//! One rule keeps operations going: **a thread that unlocks the engine with work unfinished has
//! parked the engine or set its [alarm](Alarm).** So the engine is always in one of three states:
//!
//! - *Driven.* A thread makes passes over the tasks, and spins briefly when nothing moves.
//! - *Parked.* Nothing has moved for a while, so the event [sources](Source) have been armed. Their
//!   next event wakes the progress thread.
//! - *Unattended.* A call has returned before its operation finished. Most likely the caller is about
//!   to await it, so nobody is woken. If not, the alarm brings the progress thread within a few
//!   milliseconds.
//!
//! No code of the user's runs under the lock, since it might block or call the library. Wakers and
//! destructors are [deferred](Deferred) until the lock is released, operators and codecs run as
//! [callbacks](Callbacks), and log events go through a [`WriteQueue`].

mod alarm;
mod block_on;
mod budget;
mod callbacks;
mod drive;
mod executor;
mod outlined;
mod patience;
pub(crate) mod progress_thread;
mod requests;
mod timer;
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

pub(crate) use alarm::{Alarm, Doorbell};
pub(crate) use block_on::{block_on, thread_waker};
pub(crate) use budget::{Cooperation, yield_now, yield_to_runtime};
pub(crate) use callbacks::{Callbacks, panic_text};
pub(crate) use drive::Turn;
pub(crate) use executor::{Executor, Source, TaskId, until};
pub(crate) use outlined::outlined;
pub(crate) use patience::{Pace, Patience};
pub(crate) use requests::{AnyOutput, RequestId, RequestOwner, Requests};
pub(crate) use timer::Timer;
pub(crate) use write_queue::WriteQueue;

use crate::buffer::KeepAlive;
use crate::error::Error;
use crate::os::{self, ForkGeneration};

/// How many bytes an operation copies or folds before it yields to the engine's other work.
pub(crate) const QUANTUM: usize = 256 << 10;

/// What the engine's owner keeps under the engine's lock.
pub(crate) trait State: 'static {
    /// The watchdog's tick. The progress thread calls it about every [`progress_thread::WATCH`]
    /// while work is unfinished, with the time that has gone by.
    fn watch(&self, elapsed: Duration);
}

/// A rank's state `S` and its executor, behind one lock.
///
/// The state is made of `Rc`s and cells, yet different threads use it. That is sound as long as no
/// `Rc` or reference crosses the lock, and the compiler checks this. The state can be reached only
/// inside a closure, and both the closure and its result must be `Send`. So values can be copied out:
///
/// ```
/// # use {std::cell::Cell, unisono::internal::Engine};
/// fn count(engine: &Engine<Cell<u32>>) -> u32 {
///     engine.with(|state| state.get())
/// }
/// ```
///
/// But an `Rc` cannot leave as the result:
///
/// ```compile_fail,E0277
/// # use {std::cell::Cell, unisono::internal::Engine};
/// fn leak(engine: &Engine<Cell<u32>>) {
///     let _state = engine.with(|state| state.clone());
/// }
/// ```
///
/// Nor can it leave, or enter, through a captured variable:
///
/// ```compile_fail,E0277
/// # use {std::cell::Cell, unisono::internal::Engine};
/// fn leak(engine: &Engine<Cell<u32>>) {
///     let mut leaked = None;
///     engine.with(|state| leaked = Some(state.clone()));
/// }
/// ```
///
/// The one way round these bounds is a thread-local variable, so none may hold a part of the state.
pub struct Engine<S> {
    core: Mutex<Core<S>>,
    alarm: Arc<Alarm>,
    /// A forked child must not take the lock, which a thread of its parent may have held.
    pub(crate) generation: ForkGeneration,
}

pub(crate) struct Core<S> {
    pub state: Rc<S>,
    pub executor: Rc<Executor>,
    driving: drive::Driving,
}

// SAFETY: the `Rc`s, cells and raw pointers in a core are shared only among its own parts. Outside
// this module a core is made and reached only in closures that are `Send` and have `Send` results.
unsafe impl<S> Send for Core<S> {}

impl<S> Engine<S> {
    /// An engine with the state that `build` makes.
    pub(crate) fn new(
        progress_thread: &progress_thread::ProgressThread,
        build: impl FnOnce(&std::sync::Weak<Engine<S>>, &Rc<Executor>) -> S + Send,
    ) -> io::Result<Arc<Engine<S>>> {
        let alarm = Arc::new(Alarm::new()?);
        Ok(Arc::new_cyclic(|engine| {
            let executor = Rc::new(Executor::new(alarm.clone(), &progress_thread.runtime));
            let state = Rc::new(build(engine, &executor));
            let core = Core { state, executor, driving: Default::default() };
            Engine { core: Mutex::new(core), alarm, generation: ForkGeneration::here() }
        }))
    }

    /// The engine, unless this process is a forked child of the one that made it.
    #[inline]
    pub(crate) fn unless_forked(&self) -> Result<&Self, Error> {
        if self.generation.is_inherited() { Err(Error::forked()) } else { Ok(self) }
    }

    /// Runs `work` on the state, under the lock.
    #[inline(always)]
    pub fn with<T: Send>(&self, work: impl FnOnce(&Rc<S>) -> T + Send) -> T {
        let core = self.lock();
        let result = work(&core.state);
        // An ordinary drop would be a call, which the fast path can do without.
        // SAFETY: the guard is not used again.
        unsafe { ManuallyDrop::new(core).unlock() };
        result
    }

    /// As [`with`](Self::with), and then makes a pass, so that operations see what has changed.
    pub(crate) fn update<T: Send>(&self, change: impl FnOnce(&Rc<S>) -> T + Send) -> T {
        let mut core = self.lock();
        let result = change(&core.state);
        core.pass();
        result
    }

    /// As [`with`](Self::with), for callers that issue or await a request and so drive the engine.
    #[inline]
    pub(crate) fn drive<T: Send>(&self, work: impl FnOnce(&mut Locked<S>) -> T + Send) -> T {
        work(&mut self.lock())
    }

    #[inline]
    fn lock(&self) -> Locked<'_, S> {
        self.locked(self.core.lock())
    }

    #[inline]
    fn locked<'a>(&'a self, core: MutexGuard<'a, Core<S>>) -> Locked<'a, S> {
        Locked { core: ManuallyDrop::new(core), alarm: &self.alarm, is_progress_thread: false }
    }
}

/// The engine, locked. Dropping this parks the engine or sets its alarm if work is unfinished.
pub(crate) struct Locked<'a, S> {
    core: ManuallyDrop<MutexGuard<'a, Core<S>>>,
    alarm: &'a Alarm,
    /// The progress thread has its own timer for unfinished work, so when it parks it sets no alarm.
    is_progress_thread: bool,
}

/// These are inline so that a task that waits again and again allocates nothing.
type Wakers = smallvec::SmallVec<[Waker; 2]>;

/// Wakes and drops that may run a user's code, and so must wait until the lock is released.
struct Deferred {
    wakers: Wakers,
    dropped_wakers: Wakers,
    discards: Vec<KeepAlive>,
}

impl Deferred {
    /// A panic here belongs to some other call, so it must not unwind through the driving thread.
    fn run(self) {
        let Deferred { wakers, dropped_wakers, discards } = self;
        for waker in wakers {
            let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
        }
        if dropped_wakers.is_empty() && discards.is_empty() {
            return;
        }
        // A destructor may block, which the progress thread must not.
        let drop_all = move || {
            for waker in dropped_wakers {
                let _ = catch_unwind(AssertUnwindSafe(|| drop(waker)));
            }
            for discard in discards {
                let _ = catch_unwind(AssertUnwindSafe(|| drop(discard)));
            }
        };
        progress_thread::keep_off(drop_all);
    }
}

impl<S> Locked<'_, S> {
    /// # Safety
    /// The value must not be used afterwards, nor dropped.
    #[inline(always)]
    unsafe fn unlock(&mut self) {
        // SAFETY: the caller does not use the field again.
        let core = unsafe { ManuallyDrop::take(&mut self.core) };
        if core.executor.needs_attention() || core.executor.requests.has_deferred() {
            return unlock_with_work_left(core, self.alarm, self.is_progress_thread);
        }
        // A caller that makes call after call holds the lock nearly all of the time. After an ordinary
        // unlock it would have the lock again before a waiting progress thread had woken.
        MutexGuard::unlock_fair(core);
    }
}

impl<S> Drop for Locked<'_, S> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this is the last use.
        unsafe { self.unlock() }
    }
}

#[inline(never)]
fn unlock_with_work_left<S>(
    mut core: MutexGuard<Core<S>>,
    alarm: &Alarm,
    is_progress_thread: bool,
) {
    let needs_attention = core.executor.needs_attention();
    if needs_attention {
        core.park_for_waiters();
    }
    let needs_alarm = needs_attention && !(is_progress_thread && core.is_parked());
    let deferred = core.executor.requests.take_deferred();
    MutexGuard::unlock_fair(core);
    if needs_alarm {
        alarm.set();
    }
    if needs_attention && !is_progress_thread {
        alarm.callers_cpu.store(os::current_cpu(), Relaxed);
    }
    deferred.into_iter().for_each(Deferred::run);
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
