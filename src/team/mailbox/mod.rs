//! Tagged messages between two ranks of a team: the task that runs them side by side.

mod account;
mod exchange;

use std::cell::{Cell, RefCell, RefMut};
use std::fmt::{self, Display};
use std::future::poll_fn;
use std::panic::Location;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures::future::{LocalBoxFuture, select};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use rustc_hash::FxHashMap;
use slab::Slab;
use tracing::Instrument;

use self::account::Account;
pub(crate) use self::account::Tally;
use super::health::Cause;
use super::watch::Age;
use super::{ElementType, Team};
use crate::buffer::Span;
use crate::engine::helper::WATCH;
use crate::engine::{Made, TaskId, TicketId, until};
use crate::error::Fallible;

/// A call that sends, receives, or does both.
#[derive(Clone, Copy)]
pub(crate) struct Errand {
    pub element: ElementType,
    pub tag: u64,
    pub send: Option<(usize, Span)>,
    pub recv: Option<(usize, Receipt)>,
    /// Whether the receiver does not know the length, which is therefore limited. The errand then
    /// makes a `Result<Bytes>`.
    pub is_unsized: bool,
    pub caller: &'static Location<'static>,
}

#[derive(Clone, Copy)]
pub(crate) enum Receipt {
    Into(Span),
    Whatever,
}

impl Errand {
    pub fn name(&self) -> &'static str {
        match (self.send, self.recv) {
            (Some(_), Some(_)) => "sendrecv",
            (Some(_), None) => "send",
            (None, _) => "recv",
        }
    }

    pub fn peers(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        self.send.map(|it| it.0).into_iter().chain(self.recv.map(|it| it.0))
    }
}

impl Display for Errand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Errand { element, tag, caller, .. } = self;
        let count = |span: Span| span.len / element.width.max(1);
        write!(f, "{}(", self.name())?;
        if let Some((peer, span)) = self.send {
            write!(f, "{} × {element} to rank {peer}, ", count(span))?;
        }
        match self.recv {
            Some((peer, Receipt::Into(span))) => {
                write!(f, "{} × {element} from rank {peer}, ", count(span))?
            }
            Some((peer, Receipt::Whatever)) => write!(f, "bytes from rank {peer}, ")?,
            None => {}
        }
        write!(f, "tag {tag}) at {caller}")
    }
}

#[derive(Clone, Copy)]
struct Pending {
    errand: Errand,
    ticket: TicketId,
    issued_at: Duration,
    watched: Duration,
}

/// The outcome of the pending errand with that key, or of work that belongs to none.
type Finished = (Option<usize>, Fallible<Made>);

#[derive(Default)]
pub(super) struct Mailbox {
    accounts: RefCell<FxHashMap<usize, Account>>,
    pending: RefCell<Slab<Pending>>,
    futures: RefCell<FuturesUnordered<LocalBoxFuture<'static, Finished>>>,
    task: Cell<Option<TaskId>>,
    /// Messages that are being taken in only to be thrown away.
    discards: Cell<usize>,
    is_closed: Cell<bool>,
}

impl Team {
    /// Starts an errand. Its place in the order of messages is fixed on return.
    pub fn dispatch(self: &Rc<Self>, errand: Errand, ticket: TicketId, span: tracing::Span) {
        let mailbox = &self.mailbox;
        let pending =
            Pending { errand, ticket, issued_at: self.world.now(), watched: Duration::ZERO };
        let key = mailbox.pending.borrow_mut().insert(pending);
        if !self.health.has_fault() {
            let work =
                self.exchange(errand, self.executor().tickets.memory(ticket)).instrument(span);
            mailbox
                .futures
                .borrow()
                .push(work.map(move |outcome| (Some(key), outcome)).boxed_local());
        }
        let spawn = || self.executor().spawn(self.clone().deliver());
        let task = mailbox.task.get().unwrap_or_else(spawn);
        mailbox.task.set(Some(task));
        self.executor().resume(task);
    }

    async fn deliver(self: Rc<Self>) {
        let (mailbox, tickets) = (&self.mailbox, &self.executor().tickets);
        while !mailbox.is_closed.get() {
            if mailbox.pending.borrow().is_empty() && mailbox.discards.get() == 0 {
                self.executor().rest().await;
                continue;
            }
            let finished =
                poll_fn(|context| match mailbox.futures.borrow_mut().poll_next_unpin(context) {
                    // What has arrived is delivered even if its sender has died since.
                    Poll::Ready(Some(finished)) => Poll::Ready(Some(finished)),
                    _ if self.health.has_fault() || mailbox.is_closed.get() => Poll::Ready(None),
                    _ => Poll::Pending,
                });
            match finished.await {
                Some((Some(key), Ok(made))) => {
                    let ticket = mailbox.pending.borrow_mut().remove(key).ticket;
                    tickets.complete(ticket, Ok(made));
                    self.executor().note_progress();
                }
                Some((None, Ok(_))) => self.executor().note_progress(),
                Some((key, Err(fault))) => {
                    self.await_explanation(&fault, || self.health.has_fault()).await;
                    let errand = key.map(|key| mailbox.pending.borrow()[key].errand.to_string());
                    self.suffer(*fault, errand.as_deref().unwrap_or("recv"));
                }
                None => self.end_all_errands(),
            }
        }
        self.end_all_errands();
        mailbox.task.take();
    }

    /// Waits for the errands of a rank that is leaving, and then ends their task.
    pub(super) async fn close_mailbox(self: &Rc<Self>) {
        let is_settled = || self.mailbox.is_settled(self);
        select(until(is_settled), self.world.after(WATCH)).await;
        // Ranks that leave with sends to each other that nobody receives would wait for ever.
        until(|| {
            if !is_settled() {
                self.others().for_each(|(rank, ..)| self.discard_unclaimed(rank));
            }
            is_settled()
        })
        .await;
        // UCX cannot end a receive that has matched.
        let are_discarded = until(|| self.mailbox.discards.get() == 0);
        select(are_discarded, self.world.after(self.world.config.timeout)).await;
        self.mailbox.is_closed.set(true);
        if let Some(task) = self.mailbox.task.get() {
            self.executor().resume(task);
        }
        // The task holds the team, and once the last team is left nothing polls it any more.
        until(|| self.mailbox.task.get().is_none()).await;
    }

    fn end_all_errands(&self) {
        self.mailbox.futures.borrow_mut().clear();
        self.mailbox.discards.set(0);
        for (_, Pending { errand, ticket, .. }) in self.mailbox.pending.take() {
            // A healthy team closes only on receives whose `Op` is gone.
            let outcome =
                if self.health.has_fault() { Err(self.surrender(errand).into()) } else { Ok(None) };
            self.executor().tickets.complete(ticket, outcome);
        }
    }
}

impl Mailbox {
    fn account(&self, rank: usize) -> RefMut<'_, Account> {
        RefMut::map(self.accounts.borrow_mut(), |accounts| accounts.entry(rank).or_default())
    }

    pub fn tally(&self, rank: usize) -> Tally {
        self.accounts.borrow().get(&rank).map_or_else(Tally::default, |account| account.tally)
    }

    /// Notes the last tally of a rank that has left.
    pub fn close_account(&self, rank: usize, theirs: Tally) {
        self.account(rank).closing = Some(theirs);
    }

    /// Whether nothing is pending but receives that nobody awaits and no sender has begun.
    pub fn is_settled(&self, team: &Team) -> bool {
        let pending = self.pending.borrow();
        let is_forgotten = |it: &Pending| {
            it.errand.send.is_none() && team.executor().tickets.is_detached(it.ticket)
        };
        pending.iter().all(|(_, it)| is_forgotten(it))
            && pending.len() <= self.accounts.borrow().values().map(Account::claims).sum()
    }

    pub fn describe(&self) -> Vec<String> {
        self.pending.borrow().iter().map(|(_, pending)| pending.errand.to_string()).collect()
    }

    pub fn watch(&self, team: &Team) {
        for (_, pending) in self.pending.borrow_mut().iter_mut() {
            let Pending { errand, ticket, issued_at, watched } = *pending;
            let age = Age { before: watched, now: team.world.now() - issued_at };
            pending.watched = age.now;
            if watched == Duration::ZERO || team.health.has_fault() {
                continue;
            }
            let unread =
                errand.send.map(|it| it.0).filter(|&rank| self.account(rank).has_left_unread());
            let unsent = errand
                .recv
                .map(|it| it.0)
                .filter(|&rank| self.account(rank).has_left_unsent(errand.tag));
            if let Some(rank) = unread.or(unsent) {
                let reason = "it left the team without its half of this message".into();
                team.health.doom(0, Cause::Lost { rank, reason });
                team.surrender(errand);
                continue;
            }
            let peers: smallvec::SmallVec<[_; 2]> = errand.peers().collect();
            team.watch_waiting(errand, ticket, age, errand.peers(), &peers);
            team.enforce_own_deadline(errand, ticket, issued_at, &peers);
        }
    }
}
