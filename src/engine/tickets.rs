//! Where an operation and its handle meet: its memory, its outcome, and who waits for it.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::Waker;
use std::time::Duration;

use super::{Chores, Wakers};
use crate::buffer::{Keepsake, Memory, Pool};
use crate::error::Error;

/// What an operation yields besides its buffers.
pub(crate) type Made = Option<Box<dyn Any + Send>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct TicketId(usize);

struct Ticket {
    memory: Rc<Memory>,
    outcome: Option<Result<Made, Box<Error>>>,
    waker: Option<Waker>,
    deadline: Option<Duration>,
    is_detached: bool,
}

/// A ticket is issued to a handle and an operation, and reused when both are done with it.
#[derive(Default)]
pub(crate) struct Tickets {
    all: RefCell<Vec<Ticket>>,
    free: RefCell<Vec<TicketId>>,
    pool: Rc<Pool>,
    waiters: Cell<usize>,
    latest_waiter: Cell<Option<TicketId>>,
    woken: RefCell<Wakers>,
    forgotten: RefCell<Wakers>,
}

impl Tickets {
    #[inline]
    pub fn issue(&self) -> (TicketId, Rc<Memory>) {
        let mut all = self.all.borrow_mut();
        let id = self.free.borrow_mut().pop().unwrap_or_else(|| {
            let memory = self.new_memory();
            all.push(Ticket {
                memory,
                outcome: None,
                waker: None,
                deadline: None,
                is_detached: false,
            });
            TicketId(all.len() - 1)
        });
        (id, all[id.0].memory.clone())
    }

    pub fn new_memory(&self) -> Rc<Memory> {
        Rc::new(Memory::new(self.pool.clone()))
    }

    /// Ends an operation, which must have let go of its memory.
    #[inline]
    pub fn complete(&self, id: TicketId, outcome: Result<Made, Box<Error>>) {
        self.wake(id);
        let ticket = &mut self.all.borrow_mut()[id.0];
        ticket.outcome = Some(outcome);
        if ticket.is_detached {
            self.recycle(id, ticket);
        }
    }

    #[inline]
    pub fn is_complete(&self, id: TicketId) -> bool {
        self.all.borrow()[id.0].outcome.is_some()
    }

    pub fn is_awaited(&self, id: TicketId) -> bool {
        self.all.borrow()[id.0].waker.is_some()
    }

    pub fn is_detached(&self, id: TicketId) -> bool {
        self.all.borrow()[id.0].is_detached
    }

    #[inline]
    pub fn has_succeeded(&self, id: TicketId) -> bool {
        matches!(self.all.borrow()[id.0].outcome, Some(Ok(_)))
    }

    pub fn memory(&self, id: TicketId) -> Rc<Memory> {
        self.all.borrow()[id.0].memory.clone()
    }

    /// Gives a complete ticket up. `settle` sees the outcome and the memory, and is told whether a
    /// transfer that could not be cancelled still uses the memory.
    #[inline]
    pub fn redeem<T>(
        &self,
        id: TicketId,
        settle: impl FnOnce(Result<Made, Box<Error>>, &Memory, bool) -> T,
    ) -> T {
        let ticket = &mut self.all.borrow_mut()[id.0];
        let outcome = ticket.outcome.take().expect("only a complete ticket is redeemed");
        let settled = settle(outcome, &ticket.memory, Rc::strong_count(&ticket.memory) > 1);
        self.recycle(id, ticket);
        settled
    }

    /// Gives a ticket up without its outcome. The operation goes on, and keeps the buffers.
    pub(super) fn detach(&self, id: TicketId, buffers: impl IntoIterator<Item = Keepsake>) {
        self.forget_waker(id);
        let ticket = &mut self.all.borrow_mut()[id.0];
        ticket.memory.keep(buffers);
        ticket.is_detached = true;
        if ticket.outcome.is_some() {
            self.recycle(id, ticket);
        }
    }

    #[inline]
    fn recycle(&self, id: TicketId, ticket: &mut Ticket) {
        if let Some(Ok(Some(made))) = ticket.outcome.take() {
            self.discard(made);
        }
        match Rc::strong_count(&ticket.memory) {
            1 => ticket.memory.clear(),
            _ => ticket.memory = self.new_memory(),
        }
        (ticket.deadline, ticket.is_detached) = (None, false);
        self.free.borrow_mut().push(id);
    }

    pub fn deadline(&self, id: TicketId) -> Option<Duration> {
        self.all.borrow()[id.0].deadline
    }

    pub fn set_deadline(&self, id: TicketId, deadline: Duration) {
        self.all.borrow_mut()[id.0].deadline = Some(deadline);
    }

    /// Drops `value` once the engine is unlocked.
    pub fn discard(&self, value: Keepsake) {
        self.pool.discards.borrow_mut().push(value);
    }

    pub(super) fn wait(&self, id: TicketId, waker: &Waker) {
        self.forget_waker(id);
        self.all.borrow_mut()[id.0].waker = Some(waker.clone());
        self.waiters.set(self.waiters.get() + 1);
        self.latest_waiter.set(Some(id));
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.waiters.get() > 0
    }

    /// Wakes a task that will drive the engine, if one is waiting.
    pub(super) fn wake_a_waiter(&self) -> Option<TicketId> {
        self.latest_waiter.take().filter(|&id| self.wake(id))
    }

    #[inline]
    fn wake(&self, id: TicketId) -> bool {
        self.take_waker(id).map(|waker| self.woken.borrow_mut().push(waker)).is_some()
    }

    /// Dropping a task's last waker can drop the task, and with it an `Op` that locks the engine.
    pub(super) fn forget_waker(&self, id: TicketId) {
        if let Some(waker) = self.take_waker(id) {
            self.forgotten.borrow_mut().push(waker);
        }
    }

    #[inline]
    fn take_waker(&self, id: TicketId) -> Option<Waker> {
        let waker = self.all.borrow_mut()[id.0].waker.take()?;
        self.waiters.set(self.waiters.get() - 1);
        Some(waker)
    }

    #[inline]
    pub(super) fn take_chores(&self) -> Option<Chores> {
        self.has_chores().then(|| Chores {
            wakers: self.woken.take(),
            forgotten: self.forgotten.take(),
            discards: self.pool.discards.take(),
        })
    }

    #[inline]
    pub(super) fn has_chores(&self) -> bool {
        !self.woken.borrow().is_empty()
            || !self.forgotten.borrow().is_empty()
            || !self.pool.discards.borrow().is_empty()
    }
}
