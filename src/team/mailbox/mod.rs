//! Tagged messages between two ranks of a team: the task that runs them side by side.
//!
//! An errand is made of [parts](Part), and ends with the last. A short message's transfers are over
//! as soon as they start; only the others become futures, which are polled when they are woken. So
//! a pass costs nothing for the errands that are merely waiting.

mod account;
mod attempt;
mod closing;
mod errand;
mod exchange;

use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeSet;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use rustc_hash::FxHashMap;
use slab::Slab;

pub(crate) use self::account::Tally;
use self::account::{Account, Listener};
pub(crate) use self::errand::{Carrier, Errand, Receipt};
use super::health::Cause;
use super::trace::Track;
use super::watch::Age;
use super::{Peer, Team, Verb};
use crate::buffer::Span;
use crate::engine::{TaskId, TicketId};
use crate::error::{Error, Fallible, Fault};
use crate::transport::{Broken, Wire};

type Transfer = <Peer as Wire>::Transfer;

struct Pending {
    errand: Errand,
    carrier: Option<Rc<dyn Carrier>>,
    ticket: TicketId,
    issued_at: Duration,
    watched: Duration,
    unfinished_parts: u8,
    received: Span,
    /// Why the errand fails while the team goes on.
    refusal: Option<Box<Error>>,
}

/// Something to wait for, with the key of the pending errand that it belongs to.
#[derive(Clone, Copy)]
enum Part {
    /// The call itself, until it has started the others.
    Call(usize),
    Sending(usize),
    /// Until an envelope matches.
    Claim(usize),
    Receiving(usize),
    /// A message that is taken in only to be thrown away.
    Discard,
}

impl Part {
    fn key(self) -> Option<usize> {
        match self {
            Part::Call(key) | Part::Sending(key) | Part::Claim(key) | Part::Receiving(key) => {
                Some(key)
            }
            Part::Discard => None,
        }
    }
}

/// A part's transfer with a rank, when it has ended.
type Ended = (Part, usize, Result<(), Broken>);

#[derive(Default)]
pub(super) struct Mailbox {
    accounts: RefCell<FxHashMap<usize, Account>>,
    pending: RefCell<Slab<Pending>>,
    listeners: RefCell<Vec<Listener>>,
    transfers: RefCell<FuturesUnordered<LocalBoxFuture<'static, Ended>>>,
    /// What went wrong outside the task, for it to deal with.
    fault: Cell<Option<Box<Fault>>>,
    task: Cell<Option<TaskId>>,
    discards: Cell<usize>,
    /// The rank is leaving, and will start no more errands.
    is_closing: Cell<bool>,
    is_closed: Cell<bool>,
}

impl Team {
    /// Starts an errand. Its place in the order of messages is fixed on return.
    pub fn dispatch(
        self: &Rc<Self>,
        errand: Errand,
        carrier: Option<Rc<dyn Carrier>>,
        ticket: TicketId,
    ) {
        let key = self.mailbox.pending.borrow_mut().insert(Pending {
            errand,
            carrier,
            ticket,
            issued_at: self.world.now(),
            watched: Duration::ZERO,
            unfinished_parts: 1,
            received: Span::EMPTY,
            refusal: None,
        });
        self.trace_start(Track::Message(key), errand.name(), errand);
        if !self.health.has_fault() {
            let start = || {
                let memory = self.executor().tickets.memory(ticket);
                let send = errand.send.filter(|_| !errand.is_sent);
                send.map_or(Ok(()), |send| self.send(key, &errand, send, &memory))?;
                errand.recv.map_or(Ok(()), |(rank, _)| self.receive(key, rank, errand.tag))
            };
            match start() {
                Ok(()) => self.end_part(Part::Call(key), self.rank),
                Err(fault) => self.mailbox.fault.set(Some(fault)),
            }
        }
        if !self.mailbox.is_idle() {
            let spawn = || self.executor().spawn(self.clone().deliver());
            let task = self.mailbox.task.get().unwrap_or_else(spawn);
            self.mailbox.task.set(Some(task));
            self.executor().resume(task);
        }
    }

    /// Makes `transfer`, with `rank`, a part.
    fn track(
        &self,
        part: Part,
        rank: usize,
        mut transfer: impl Future<Output = Result<(), Broken>> + Unpin + 'static,
    ) -> Fallible {
        self.begin_part(part);
        match (&mut transfer).now_or_never() {
            Some(outcome) => {
                drop(transfer);
                self.end_transfer((part, rank, outcome))
            }
            None => {
                let ended = transfer.map(move |outcome| (part, rank, outcome));
                self.mailbox.transfers.borrow().push(ended.boxed_local());
                self.executor().note_progress();
                Ok(())
            }
        }
    }

    fn end_transfer(&self, (part, rank, outcome): Ended) -> Fallible {
        // If a discarded message's sender is gone by now, so much the better.
        if part.key().is_some() {
            outcome.map_err(|broken| broken.at(rank))?;
        }
        self.end_part(part, rank);
        Ok(())
    }

    fn begin_part(&self, part: Part) {
        match part.key() {
            Some(key) => self.mailbox.pending.borrow_mut()[key].unfinished_parts += 1,
            None => self.mailbox.discards.update(|count| count + 1),
        }
    }

    fn end_part(&self, part: Part, rank: usize) {
        let (mailbox, tickets) = (&self.mailbox, &self.executor().tickets);
        self.executor().note_progress();
        let Some(key) = part.key() else { return mailbox.discards.update(|count| count - 1) };
        if let Part::Receiving(_) = part {
            mailbox.account(rank).tally.taken += 1;
        }
        let mut pending = mailbox.pending.borrow_mut();
        pending[key].unfinished_parts -= 1;
        if pending[key].unfinished_parts == 0 {
            let Pending { errand, ticket, received, refusal, .. } = pending.remove(key);
            self.trace_end(Track::Message(key), errand.name(), refusal.as_deref());
            let made = (errand.is_unsized && refusal.is_none()).then(|| {
                self.count_bytes(Verb::Named(errand.name()), received.len);
                let bytes = errand.recv.map(|_| tickets.memory(ticket).disown(received));
                Box::new(Ok::<_, Error>(Bytes::from(bytes.unwrap_or_default()))) as _
            });
            tickets.complete(ticket, refusal.map_or(Ok(made), Err));
        }
    }

    async fn deliver(self: Rc<Self>) {
        let mailbox = &self.mailbox;
        while !mailbox.is_closed.get() {
            if mailbox.is_idle() {
                self.executor().rest().await;
                continue;
            }
            let is_over = || self.health.has_fault() || mailbox.is_closed.get();
            // What has arrived is delivered even if its sender has died since.
            let advanced = poll_fn(|context| match self.advance_errands(context) {
                Ok(()) if !mailbox.is_idle() && !is_over() => Poll::Pending,
                advanced => Poll::Ready(advanced),
            });
            if let Err(fault) = advanced.await {
                self.await_explanation(&fault, || self.health.has_fault()).await;
                let errands = mailbox.describe();
                self.suffer(*fault, errands.first().map_or("a message", String::as_str));
            }
            if is_over() {
                self.end_all_errands();
            }
        }
        self.end_all_errands();
        mailbox.task.take();
    }

    fn advance_errands(&self, context: &mut Context<'_>) -> Fallible {
        self.mailbox.fault.take().map_or(Ok(()), Err)?;
        self.take_in_envelopes()?;
        let mut next = || {
            let mut transfers = self.mailbox.transfers.borrow_mut();
            if transfers.is_empty() { Poll::Pending } else { transfers.poll_next_unpin(context) }
        };
        while let Poll::Ready(Some(ended)) = next() {
            self.end_transfer(ended)?;
        }
        Ok(())
    }

    fn end_all_errands(&self) {
        self.mailbox.transfers.borrow_mut().clear();
        self.mailbox.listeners.take();
        self.mailbox.accounts.borrow_mut().values_mut().for_each(Account::forget_claims);
        self.mailbox.discards.set(0);
        for (key, Pending { errand, ticket, .. }) in self.mailbox.pending.take() {
            // A healthy team closes only on receives whose `Op` is gone.
            let error = self.health.has_fault().then(|| self.surrender(errand));
            self.trace_end(Track::Message(key), errand.name(), error.as_ref());
            self.executor().tickets.complete(ticket, error.map_or(Ok(None), |it| Err(it.into())));
        }
    }
}

impl Mailbox {
    #[inline]
    fn account(&self, rank: usize) -> RefMut<'_, Account> {
        RefMut::map(self.accounts.borrow_mut(), |accounts| accounts.entry(rank).or_default())
    }

    fn errand(&self, key: usize) -> (Errand, TicketId) {
        let pending = &self.pending.borrow()[key];
        (pending.errand, pending.ticket)
    }

    fn carrier(&self, key: usize) -> Option<Rc<dyn Carrier>> {
        self.pending.borrow()[key].carrier.clone()
    }

    /// Whether the rank is leaving, and still waits for its errands.
    pub fn is_closing(&self) -> bool {
        self.is_closing.get() && !self.is_closed.get()
    }

    /// At most `count` of the pending errands.
    pub fn errands(&self, count: usize) -> Vec<Errand> {
        self.pending.borrow().iter().map(|(_, pending)| pending.errand).take(count).collect()
    }

    /// The ranks at the other ends of the pending errands.
    pub fn peers(&self) -> Vec<usize> {
        let pending = self.pending.borrow();
        Vec::from_iter(BTreeSet::from_iter(pending.iter().flat_map(|(_, it)| it.errand.peers())))
    }

    pub fn is_idle(&self) -> bool {
        self.pending.borrow().is_empty() && self.discards.get() == 0
    }

    pub fn tally(&self, rank: usize) -> Tally {
        self.accounts.borrow().get(&rank).map_or_else(Tally::default, |account| account.tally)
    }

    /// Notes the last tally of a rank that has left.
    pub fn close_account(&self, rank: usize, theirs: Tally) {
        let mut account = self.account(rank);
        (account.closing, account.last_sent) = (Some(theirs), Some(theirs.sent));
    }

    /// Whether nothing is pending but receives that nobody awaits and no sender has begun.
    pub fn is_settled(&self, team: &Team) -> bool {
        let pending = self.pending.borrow();
        let is_forgotten = |it: &Pending| {
            it.errand.send.is_none() && team.executor().tickets.is_detached(it.ticket)
        };
        pending.len() <= self.accounts.borrow().values().map(Account::claims).sum()
            && pending.iter().all(|(_, it)| is_forgotten(it))
    }

    pub fn describe(&self) -> Vec<String> {
        self.pending.borrow().iter().map(|(_, pending)| pending.errand.to_string()).collect()
    }

    pub fn watch(&self, team: &Team) {
        for (_, pending) in self.pending.borrow_mut().iter_mut() {
            let Pending { errand, ticket, issued_at, watched, .. } = *pending;
            let age = Age { before: watched, now: team.world.now() - issued_at };
            pending.watched = age.now;
            if watched == Duration::ZERO || team.health.has_fault() {
                continue;
            }
            let unread =
                errand.send.map(|it| it.0).filter(|&rank| self.account(rank).has_left_unread());
            // A rank that is closing fails such a receive alone. This one may be about to close too,
            // unless it awaits the receive.
            let is_hopeless = |account: &Account| {
                let is_awaited = team.executor().tickets.is_awaited(ticket);
                account.is_unsent(errand.tag) && (account.closing.is_some() || is_awaited)
            };
            let sender = errand.recv.map(|it| it.0).filter(|_| !self.is_closing.get());
            let unsent = sender.filter(|&rank| is_hopeless(&self.account(rank)));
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
