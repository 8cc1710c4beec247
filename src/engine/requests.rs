//! The table of requests. A request is what an operation shares with the handle on it: its memory,
//! its outcome, its deadline, and the waker of the task that awaits it.
//!
//! A request's slot is reused once the operation has completed and the handle has taken the outcome
//! or detached. A transfer that cannot be cancelled may outlive both. It holds an `Rc` of the memory,
//! and the slot then gets new memory.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::task::Waker;
use std::time::Duration;

use super::{Deferred, Wakers};
use crate::buffer::{KeepAlive, Memory, Pool};
use crate::error::Error;

/// What an operation yields besides its buffers.
pub(crate) type AnyOutput = Option<Box<dyn Any + Send>>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct RequestId(usize);

/// The runner of an operation, if it needs to know what the user does with the handle.
pub(crate) trait RequestOwner {
    fn set_deadline(&self, request: RequestId, deadline: Duration);

    /// The handle has been dropped. `output` is that of an operation which has already succeeded.
    fn detach(self: Rc<Self>, request: RequestId, output: AnyOutput);
}

struct Slot {
    memory: Rc<Memory>,
    outcome: Option<Result<AnyOutput, Box<Error>>>,
    waker: Option<Waker>,
    deadline: Option<Duration>,
    owner: Option<Weak<dyn RequestOwner>>,
    /// Whether the task that awaits the request is likely to share its thread with others.
    shares_thread: bool,
    is_detached: bool,
}

#[derive(Default)]
pub(crate) struct Requests {
    all: RefCell<Vec<Slot>>,
    free: RefCell<Vec<RequestId>>,
    pool: Rc<Pool>,
    /// How many requests have a waker.
    waiters: Cell<usize>,
    latest_waiter: Cell<Option<RequestId>>,
    /// The wakers to wake, and those only to drop, once the engine is unlocked.
    woken: RefCell<Wakers>,
    dropped_wakers: RefCell<Wakers>,
}

impl Requests {
    #[inline]
    pub fn issue(&self) -> (RequestId, Rc<Memory>) {
        let mut all = self.all.borrow_mut();
        let id = self.free.borrow_mut().pop().unwrap_or_else(|| {
            let memory = self.new_memory();
            all.push(Slot {
                memory,
                outcome: None,
                waker: None,
                deadline: None,
                owner: None,
                shares_thread: false,
                is_detached: false,
            });
            RequestId(all.len() - 1)
        });
        (id, all[id.0].memory.clone())
    }

    pub fn new_memory(&self) -> Rc<Memory> {
        Rc::new(Memory::new(self.pool.clone()))
    }

    /// See [`Pool::keep_long`].
    pub fn keep_long_staging(&self) {
        self.pool.keep_long();
    }

    /// Ends an operation, which must have dropped its `Rc` of the memory.
    #[inline]
    pub fn complete(&self, id: RequestId, outcome: Result<AnyOutput, Box<Error>>) {
        self.wake(id);
        let request = &mut self.all.borrow_mut()[id.0];
        request.outcome = Some(outcome);
        if request.is_detached {
            self.recycle(id, request);
        }
    }

    #[inline]
    pub fn is_complete(&self, id: RequestId) -> bool {
        self.all.borrow()[id.0].outcome.is_some()
    }

    pub fn is_awaited(&self, id: RequestId) -> bool {
        self.all.borrow()[id.0].waker.is_some()
    }

    #[inline]
    pub fn has_succeeded(&self, id: RequestId) -> bool {
        matches!(self.all.borrow()[id.0].outcome, Some(Ok(_)))
    }

    pub fn memory(&self, id: RequestId) -> Rc<Memory> {
        self.all.borrow()[id.0].memory.clone()
    }

    /// Takes the outcome of a complete request. After a success, staged results are first copied to
    /// the buffers that they were borrowed from.
    ///
    /// The flag says that the operation failed while a transfer that cannot be cancelled was using
    /// its memory. The caller must then [detach](Self::detach) the request and give it the buffers.
    /// Otherwise the request is free for reuse.
    ///
    /// # Safety
    /// The call's borrowed buffers are still alive.
    #[inline]
    pub unsafe fn take_outcome(&self, id: RequestId) -> (Result<AnyOutput, Box<Error>>, bool) {
        let request = &mut self.all.borrow_mut()[id.0];
        let outcome = request.outcome.replace(Ok(None)).expect("the request is complete");
        match outcome {
            // SAFETY: the caller vouches for the borrows.
            Ok(_) => unsafe { request.memory.copy_back() },
            Err(_) if Rc::strong_count(&request.memory) > 1 => return (outcome, true),
            Err(_) => {}
        }
        self.recycle(id, request);
        (outcome, false)
    }

    /// Gives a request up without its outcome. The operation goes on, and keeps the buffers.
    pub fn detach(&self, id: RequestId, buffers: impl IntoIterator<Item = KeepAlive>) {
        self.forget_waker(id);
        if let Some(owner) = self.owner(id) {
            let output = |slot: &mut Slot| slot.outcome.as_mut()?.as_mut().ok()?.take();
            let output = output(&mut self.all.borrow_mut()[id.0]);
            owner.detach(id, output);
        }
        let request = &mut self.all.borrow_mut()[id.0];
        request.memory.keep(buffers);
        request.is_detached = true;
        if request.outcome.is_some() {
            self.recycle(id, request);
        }
    }

    #[inline]
    fn recycle(&self, id: RequestId, request: &mut Slot) {
        if let Some(Ok(Some(output))) = request.outcome.take() {
            self.discard(output);
        }
        match Rc::strong_count(&request.memory) {
            1 => request.memory.clear(),
            _ => request.memory = self.new_memory(),
        }
        (request.deadline, request.owner, request.is_detached) = (None, None, false);
        request.shares_thread = false;
        self.free.borrow_mut().push(id);
    }

    pub fn deadline(&self, id: RequestId) -> Option<Duration> {
        self.all.borrow()[id.0].deadline
    }

    pub fn set_deadline(&self, id: RequestId, deadline: Duration) {
        self.all.borrow_mut()[id.0].deadline = Some(deadline);
        self.owner(id).inspect(|owner| owner.set_deadline(id, deadline));
    }

    /// Has the request's task spin only briefly in each poll, for the sake of the thread's other tasks.
    pub fn share_thread(&self, id: RequestId) {
        self.all.borrow_mut()[id.0].shares_thread = true;
    }

    pub(super) fn shares_thread(&self, id: RequestId) -> bool {
        self.all.borrow()[id.0].shares_thread
    }

    pub fn set_owner(&self, id: RequestId, owner: Weak<dyn RequestOwner>) {
        self.all.borrow_mut()[id.0].owner = Some(owner);
    }

    fn owner(&self, id: RequestId) -> Option<Rc<dyn RequestOwner>> {
        self.all.borrow()[id.0].owner.as_ref()?.upgrade()
    }

    /// Drops `value` once the engine is unlocked.
    pub fn discard(&self, value: KeepAlive) {
        self.pool.discards.borrow_mut().push(value);
    }

    pub(super) fn wait(&self, id: RequestId, waker: &Waker) {
        self.forget_waker(id);
        self.all.borrow_mut()[id.0].waker = Some(waker.clone());
        self.waiters.set(self.waiters.get() + 1);
        self.latest_waiter.set(Some(id));
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.waiters.get() > 0
    }

    /// Wakes a task that will drive the engine, if one is waiting.
    pub(super) fn wake_a_waiter(&self) -> Option<RequestId> {
        self.latest_waiter.take().filter(|&id| self.wake(id))
    }

    #[inline]
    fn wake(&self, id: RequestId) -> bool {
        self.take_waker(id).map(|waker| self.woken.borrow_mut().push(waker)).is_some()
    }

    /// The waker is dropped later, because dropping a task's last waker can drop the task, and with
    /// it an `Op` that locks the engine.
    pub(super) fn forget_waker(&self, id: RequestId) {
        if let Some(waker) = self.take_waker(id) {
            self.dropped_wakers.borrow_mut().push(waker);
        }
    }

    #[inline]
    fn take_waker(&self, id: RequestId) -> Option<Waker> {
        let waker = self.all.borrow_mut()[id.0].waker.take()?;
        self.waiters.set(self.waiters.get() - 1);
        Some(waker)
    }

    #[inline]
    pub(super) fn take_deferred(&self) -> Option<Deferred> {
        self.has_deferred().then(|| Deferred {
            wakers: self.woken.take(),
            dropped_wakers: self.dropped_wakers.take(),
            discards: self.pool.discards.take(),
        })
    }

    #[inline]
    pub(super) fn has_deferred(&self) -> bool {
        !self.woken.borrow().is_empty()
            || !self.dropped_wakers.borrow().is_empty()
            || !self.pool.discards.borrow().is_empty()
    }
}
