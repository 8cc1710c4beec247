//! The tasks and event sources of one rank, and a single pass over them.
//!
//! This executor ignores wakers. Most events are flags in shared memory, which can only be polled, so
//! every *pass* polls every active task. There are few tasks: a team has one for its work queue and
//! one for its messages. A task that has nothing to do *rests*, at no cost, until a call resumes it.
//! Starting an operation therefore allocates nothing.
//!
//! A rank may have thousands of teams that each wait in a call. So beyond a [few](FEW_TASKS), a pass
//! polls the tasks that were just resumed, and the next few of the others in turn. What a call costs
//! then does not depend on how many are waiting. A *full* pass polls all, and precedes any sleep.
//!
//! Without wakers, the executor cannot tell whether a task that returned `Pending` got further. Code
//! that does get further says so with [`Executor::note_progress`]. After enough passes without such a
//! note, the engine parks.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures::future::LocalBoxFuture;
use slab::Slab;
use tokio::runtime::Handle;

use super::requests::Requests;
use super::{Alarm, Callbacks, Pace, WriteQueue};

/// Up to so many active tasks are all polled in every pass.
const FEW_TASKS: usize = 8;

type Task = (TaskId, LocalBoxFuture<'static, ()>);

/// Something outside the engine that operations wait for, such as a transport.
pub(crate) trait Source {
    /// Handles the events that have arrived. Returns whether there were any.
    fn progress(&self) -> bool {
        false
    }

    /// Asks for the progress thread to be woken by the next event. Returns false if events are
    /// pending, so that it is too soon to park. The engine makes one more pass after arming.
    fn arm(&self) -> bool;

    /// Says that a thread is driving again, so that peers may save themselves the wake-up.
    fn disarm(&self) {}

    /// Whether transfers are under way that the kernel carries on while no thread drives.
    fn is_buffered(&self) -> bool {
        false
    }

    /// Whether the source needs progress for its peers even when this rank has no unfinished operation.
    fn lingers(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy)]
pub(crate) struct TaskId(usize);

pub(crate) struct Executor {
    pub requests: Requests,
    pub alarm: Arc<Alarm>,
    pub callbacks: Callbacks,
    /// For warnings and log events.
    pub log: WriteQueue,
    pub pace: Cell<Pace>,
    /// False while the thread that drives would rather sleep than spin.
    pub(super) may_spin: Cell<bool>,
    /// `None` for a task that is active.
    resting: RefCell<Slab<Option<LocalBoxFuture<'static, ()>>>>,
    active: RefCell<Vec<Task>>,
    /// The tasks that were resumed in the course of a pass, while `active` was borrowed.
    resumed: RefCell<Vec<Task>>,
    /// How many of the active tasks have been polled since they were resumed. They come first.
    polled: Cell<usize>,
    /// The index of the active task whose turn is next, while there are more than a few.
    next_turn: Cell<usize>,
    wants_rest: Cell<bool>,
    sources: RefCell<Vec<Rc<dyn Source>>>,
    lingers: Cell<bool>,
    moved: Cell<bool>,
    /// How many active tasks are of low priority: the progress thread does not spin for those.
    pub unhurried: Cell<usize>,
}

impl Executor {
    pub(super) fn new(alarm: Arc<Alarm>, pool: &Handle) -> Executor {
        Executor {
            requests: Requests::default(),
            callbacks: Callbacks::new(pool.clone(), alarm.doorbell.clone()),
            log: WriteQueue::new(pool.clone()),
            alarm,
            pace: Cell::default(),
            may_spin: Cell::new(true),
            resting: RefCell::default(),
            active: RefCell::default(),
            resumed: RefCell::default(),
            polled: Cell::new(0),
            next_turn: Cell::new(0),
            wants_rest: Cell::new(false),
            sources: RefCell::default(),
            lingers: Cell::new(false),
            moved: Cell::new(false),
            unhurried: Cell::new(0),
        }
    }

    /// Adds a task, at rest. Its id is free for reuse once it has finished.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) -> TaskId {
        TaskId(self.resting.borrow_mut().insert(Some(Box::pin(task))))
    }

    /// Makes a task active. Returns whether it was at rest.
    #[inline]
    pub fn resume(&self, id: TaskId) -> bool {
        let Some(task) = self.resting.borrow_mut()[id.0].take() else { return false };
        self.active.try_borrow_mut().unwrap_or_else(|_| self.resumed.borrow_mut()).push((id, task));
        true
    }

    /// Puts the calling task to rest until it is resumed.
    pub fn rest(&self) -> impl Future<Output = ()> {
        suspend(&self.wants_rest)
    }

    /// Interrupts a long piece of work, so that the driving thread can check its time and other tasks.
    pub fn yield_now(&self) -> impl Future<Output = ()> {
        let mut suspended = suspend(&self.moved);
        // The waker matters inside a combinator that polls only what was woken.
        poll_fn(move |cx| {
            let poll = std::pin::Pin::new(&mut suspended).poll(cx);
            if poll.is_pending() {
                cx.waker().wake_by_ref();
            }
            poll
        })
    }

    /// Notes that an operation got further, so that the engine does not park.
    #[inline]
    pub fn note_progress(&self) {
        self.moved.set(true);
    }

    pub fn add_source(&self, source: Rc<dyn Source>) {
        self.lingers.set(self.lingers.get() || source.lingers());
        self.sources.borrow_mut().push(source);
    }

    pub fn remove_source(&self, source: &impl Source) {
        self.sources.borrow_mut().retain(|it| !std::ptr::addr_eq(Rc::as_ptr(it), source));
    }

    pub fn remove_sources(&self) {
        self.lingers.set(false);
        self.sources.take();
    }

    /// Polls `is_ready` for a microsecond or two, which is quicker than descending through the
    /// caller's futures in each pass. It does so only right after progress, and so leaves a long wait
    /// to the engine. Among many tasks, the progress was most likely another's, so it does not.
    #[inline]
    pub fn spin(&self, mut is_ready: impl FnMut() -> bool) -> bool {
        let is_worth_it = self.moved.get() && self.may_spin.get() && !self.has_many_tasks();
        let spins = if is_worth_it { self.pace.get().spins() / 2 } else { 0 };
        (0..spins).any(|_| {
            std::hint::spin_loop();
            is_ready()
        })
    }

    /// Returns whether any source had events.
    #[inline]
    pub fn progress_sources(&self) -> bool {
        let mut has_moved = false;
        for source in self.sources.borrow().iter() {
            has_moved |= source.progress();
        }
        self.moved.set(self.moved.get() | has_moved);
        has_moved
    }

    /// Polls every source once, and every active task if those are few or the pass `is_full`. Returns
    /// whether anything moved.
    #[inline]
    pub(super) fn pass(&self, is_full: bool) -> bool {
        self.progress_sources();
        self.poll_tasks(is_full)
    }

    /// The second half of a [pass](Self::pass).
    #[inline]
    pub(super) fn poll_tasks(&self, is_full: bool) -> bool {
        let mut active = self.active.borrow_mut();
        match self.has_many_tasks() && !is_full {
            true => self.poll_in_turn(&mut active),
            false => _ = self.poll_from(&mut active, 0, usize::MAX),
        }
        self.polled.set(active.len());
        let mut resumed = self.resumed.borrow_mut();
        if !resumed.is_empty() {
            active.append(&mut resumed);
            self.note_progress();
        }
        self.moved.take()
    }

    #[cold]
    fn poll_in_turn(&self, active: &mut Vec<Task>) {
        self.poll_from(active, self.polled.get(), usize::MAX);
        let next = self.poll_from(active, self.next_turn.get(), FEW_TASKS);
        self.next_turn.set(if next < active.len() { next } else { 0 });
    }

    /// Polls the tasks from `index` on, until `most` of them are pending. Returns the next index.
    #[inline(always)]
    fn poll_from(&self, active: &mut Vec<Task>, mut index: usize, most: usize) -> usize {
        let (mut cx, end) = (Context::from_waker(Waker::noop()), index.saturating_add(most));
        while let Some((_, task)) = active.get_mut(index).filter(|_| index < end) {
            if task.as_mut().poll(&mut cx).is_ready() {
                let (id, _) = active.swap_remove(index);
                self.resting.borrow_mut().remove(id.0);
                self.note_progress();
            } else if self.wants_rest.take() {
                let (id, task) = active.swap_remove(index);
                self.resting.borrow_mut()[id.0] = Some(task);
            } else {
                index += 1;
            }
        }
        index
    }

    /// Whether an ordinary pass leaves tasks out.
    #[inline]
    pub(super) fn has_many_tasks(&self) -> bool {
        self.polled.get() > FEW_TASKS
    }

    pub(super) fn arm(&self) -> bool {
        self.sources.borrow().iter().all(|source| source.arm())
    }

    pub(super) fn is_buffered(&self) -> bool {
        self.sources.borrow().iter().any(|source| source.is_buffered())
    }

    pub(super) fn disarm(&self) {
        self.sources.borrow().iter().for_each(|source| source.disarm());
    }

    /// Whether any operation is unfinished.
    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        !self.active.borrow().is_empty()
    }

    pub(super) fn has_urgent_task(&self) -> bool {
        self.active.borrow().len() > self.unhurried.get()
    }

    #[inline]
    pub(super) fn needs_attention(&self) -> bool {
        self.is_busy() || self.lingers.get()
    }
}

/// A future that is pending once, and sets `flag` to tell the executor why.
fn suspend(flag: &Cell<bool>) -> impl Future<Output = ()> + Unpin {
    let mut is_first = true;
    poll_fn(move |_| {
        if std::mem::take(&mut is_first) {
            flag.set(true);
            Poll::Pending
        } else {
            Poll::Ready(())
        }
    })
}

/// Waits for a condition that is checked in every pass. The future wakes nobody, so it works only in
/// the engine's tasks, and not inside a combinator such as `FuturesUnordered` that polls only the
/// futures that were woken.
#[inline]
pub(crate) fn until(is_true: impl Fn() -> bool + Unpin) -> impl Future<Output = ()> + Unpin {
    poll_fn(move |_| if is_true() { Poll::Ready(()) } else { Poll::Pending })
}
