//! Keyed teams: light teams over a parent's ranks, whose calls pair up by key and in any order.
//!
//! One rank's use of a key is an *opening*. It is only an entry in a table, with a queue of calls.
//! Each call begins with a handshake. The rank tells the key's [coordinator], which is rank
//! `key % size`, that it has arrived, and waits for a verdict. Because one rank decides, a call cannot
//! time out on one rank while another completes it with the first one's data.
//!
//! The verdict to go ahead carries a *nonce*, which the coordinator never gives out again. The
//! opening's next call arrives under that nonce, so it cannot pair with another use of the key. A
//! short allreduce sends its input with the arrival and gets its result with the verdict. Any other
//! call then [runs](running) on point-to-point messages, with the nonce as its fingerprint.
//!
//! One task reads the [mailbox] for all keys, so a key that only waits costs nothing in a pass.

mod coordinator;
mod mailbox;
mod member;
mod running;

use std::cell::{Cell, OnceCell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures::future::select;

use self::member::Member;
use super::{Job, Task};
use crate::engine::{AnyOutput, RequestId, RequestOwner, TaskId, until};
use crate::error::Error;
use crate::fault::PendingMessage;
use crate::group::Group;
use crate::p2p::Link;

/// The most packets that one pass reads from one rank, so that a flood cannot keep the engine.
const PACKETS_IN_A_PASS: usize = 32;

/// All keyed teams of one parent.
pub(crate) struct KeyedTeams {
    group: Rc<Group>,
    /// This is made on first use, as most teams have no keys.
    member: OnceCell<Box<RefCell<Member>>>,
    task: Cell<Option<TaskId>>,
    /// Nudges can come while the member is borrowed, so they wait here for the task.
    nudges: RefCell<Vec<(usize, u64)>>,
    /// Whether messages that a nudge has asked for are still being read.
    is_nudged: Cell<bool>,
    /// Since when there have been unfinished calls without a break.
    waiting_since: Cell<Option<Duration>>,
    is_closed: Cell<bool>,
}

impl KeyedTeams {
    pub(super) fn new(group: Rc<Group>) -> Rc<KeyedTeams> {
        let (member, task, nudges, is_nudged, waiting_since, is_closed) = Default::default();
        Rc::new(KeyedTeams { group, member, task, nudges, is_nudged, waiting_since, is_closed })
    }

    /// Whether this rank has begun to leave the parent. No other method may then be called on a key.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed.get()
    }

    /// Returns the number of the new opening, or `None` if the key is open already.
    #[inline]
    pub fn open(self: &Rc<Self>, key: u64) -> Option<u64> {
        self.member().borrow_mut().open(key)
    }

    /// Ends the handle on an opening. Its unfinished calls go on.
    #[inline]
    pub fn release(self: &Rc<Self>, opening: u64) {
        self.update(|member| member.release(opening));
    }

    /// Issues a call. If no other is unfinished, this spins briefly for the handshake.
    pub fn push(self: &Rc<Self>, opening: u64, job: Job, task: Task) {
        let (executor, request) = (self.group.executor(), job.request);
        self.update(|member| {
            member.push(opening, job, task);
            if member.unfinished == 1 {
                member.spin(opening, executor.pace.get().spins());
            }
        });
        if !executor.requests.is_complete(request) {
            executor.requests.set_owner(request, Rc::downgrade(self) as _);
        }
    }

    /// Fails one opening, and with it that use of its key on all ranks.
    pub fn abort(self: &Rc<Self>, opening: u64, error: Error) {
        self.update(|member| member.abort(opening, error));
    }

    /// Handles a nudge from `rank`, which has sent so many messages in all.
    pub(super) fn hear(self: &Rc<Self>, rank: usize, sent: u64) {
        if !self.is_closed() {
            self.nudges.borrow_mut().push((rank, sent));
            self.wake();
        }
    }

    /// To be called at each tick of the watchdog.
    pub(super) fn tick(self: &Rc<Self>) {
        if self.member.get().is_some() {
            self.update(Member::tick);
        }
    }

    /// Has the watchdog check that the other ranks are alive. The deadlines are not left to it,
    /// because it would fail the parent.
    pub(super) fn for_each_pending(&self, visit: &mut dyn FnMut(PendingMessage)) {
        if let Some(issued_at) = self.waiting_since.get() {
            let peers = Vec::from_iter(others(&self.group).filter(|&it| !self.group.is_gone(it)));
            let (call, deadline) = (&"a call on a keyed team", Some(Duration::MAX));
            visit(PendingMessage { call, peers: &peers, issued_at, deadline, abandoned_by: None });
        }
    }

    /// Fails the unfinished calls of a rank that leaves the parent, and lets its last messages go out.
    pub(super) async fn close(self: &Rc<Self>) {
        if let Some(member) = self.member.get() {
            self.update(|member| member.abort_all());
            let is_flushed = || self.group.has_fault() || member.borrow().mailbox.is_flushed();
            let local = &self.group.local;
            select(until(is_flushed), local.after(local.config.timeout)).await;
            self.update(|member| {
                member.abort_all();
                member.mailbox.clear();
            });
        }
        self.is_closed.set(true);
        self.task.get().inspect(|&task| _ = self.group.executor().resume(task));
        until(|| self.task.get().is_none()).await;
    }

    /// Has the transports drop what peers sent in vain. All of the ranks must have left.
    pub(super) fn discard_leftovers(&self) {
        let id = mailbox::link_id(&self.group);
        others(&self.group).flat_map(|it| self.group.peer(it)).for_each(|it| Link::discard(it, id));
    }

    #[inline]
    fn member(self: &Rc<Self>) -> &RefCell<Member> {
        let new = || Box::new(Member::new(self.group.clone(), Rc::downgrade(self)).into());
        self.member.get_or_init(new)
    }

    /// Changes the member, and resumes the task if that leaves it with work.
    #[inline]
    fn update(self: &Rc<Self>, change: impl FnOnce(&mut Member)) {
        let member = &mut *self.member().borrow_mut();
        change(member);
        member.handle_inbox();
        let since = || self.waiting_since.get().unwrap_or(self.group.local.now());
        self.waiting_since.set((member.unfinished > 0).then(since));
        if !member.is_idle() && !self.is_closed() {
            self.wake();
        }
    }

    fn wake(self: &Rc<Self>) {
        let executor = self.group.executor();
        let task = self.task.get().unwrap_or_else(|| executor.spawn(self.clone().serve()));
        self.task.set(Some(task));
        executor.resume(task);
    }

    async fn serve(self: Rc<Self>) {
        loop {
            poll_fn(|_| if self.pass() { Poll::Ready(()) } else { Poll::Pending }).await;
            if self.is_closed() {
                return self.task.set(None);
            }
            self.group.executor().rest().await;
        }
    }

    /// Takes in what has happened since the last pass. Returns whether nothing needs polling.
    fn pass(self: &Rc<Self>) -> bool {
        if self.is_closed() {
            return self.member.get().is_none_or(|member| member.borrow().unfinished == 0);
        }
        self.update(|member| {
            for (rank, sent) in self.nudges.take() {
                member.mailbox.hear_nudge(rank, sent);
                self.is_nudged.set(true);
            }
            for rank in others(&self.group) {
                member.mailbox.flush(rank);
                // A rank that posts no further receive leaves the next packet for the inline attempt.
                for _ in 0..PACKETS_IN_A_PASS {
                    if member.is_idle() || !member.mailbox.read(rank, None) {
                        break;
                    }
                    member.handle_inbox();
                    self.group.executor().note_progress();
                }
            }
            // A rank that is not in a call has no ticks, but the nudge shows that a peer has waited.
            if self.is_nudged.get() && member.mailbox.is_idle() {
                self.is_nudged.set(false);
                member.coordinator.announce(&mut member.mailbox);
            }
            if self.group.has_fault() {
                member.fail_with_parent();
            }
        });
        self.member().borrow().is_idle() && self.nudges.borrow().is_empty()
    }
}

impl RequestOwner for KeyedTeams {
    fn set_deadline(&self, _: RequestId, _: Duration) {
        self.member.get().inspect(|member| member.borrow_mut().next_check = Duration::ZERO);
    }

    fn detach(self: Rc<Self>, _: RequestId, output: AnyOutput) {
        output.into_iter().for_each(|output| self.group.executor().requests.discard(output));
    }
}

fn others(group: &Group) -> impl Iterator<Item = usize> + use<> {
    let own = group.rank;
    (0..group.size()).filter(move |&rank| rank != own)
}
