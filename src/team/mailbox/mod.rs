//! Tagged messages between two ranks of a team: the task that runs them side by side.
//!
//! An point-to-point call is made of [parts](Part), and ends with the last. A short message's transfers are over
//! as soon as they start; only the others become futures, which are polled when they are woken. So
//! a pass costs nothing for the point-to-point calls that are merely waiting.

mod account;
mod attempt;
mod closing;
mod exchange;
mod p2p_call;

use std::cell::{Cell, RefCell, RefMut};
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

use self::account::Tally;
use self::account::{Account, Listener};
pub(crate) use self::p2p_call::{DeviceTransfer, P2pCall, RecvTarget};
use super::Team;
use crate::buffer::Span;
use crate::call::OperationKind;
use crate::engine::{RequestId, TaskId};
use crate::error::{Error, Fallible, Fault};
use crate::fault::PendingMessage;
use crate::observe::Track;
use crate::transport::TransferError;

type Transfer = crate::transport::Transfer;

struct Pending {
    p2p_call: P2pCall,
    device_transfer: Option<Rc<dyn DeviceTransfer>>,
    request: RequestId,
    issued_at: Duration,
    unfinished_parts: u8,
    received: Span,
    /// Why the point-to-point call fails while the team goes on.
    refusal: Option<Box<Error>>,
}

/// Something to wait for, with the key of the pending point-to-point call that it belongs to.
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
type Ended = (Part, usize, Result<(), TransferError>);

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
    /// The rank is leaving, and will start no more point-to-point calls.
    is_closing: Cell<bool>,
    is_closed: Cell<bool>,
}

impl Team {
    /// Starts an point-to-point call. Its place in the order of messages is fixed on return.
    pub fn dispatch(
        self: &Rc<Self>,
        p2p_call: P2pCall,
        device_transfer: Option<Rc<dyn DeviceTransfer>>,
        request: RequestId,
    ) {
        let key = self.mailbox.pending.borrow_mut().insert(Pending {
            p2p_call,
            device_transfer,
            request,
            issued_at: self.context.now(),
            unfinished_parts: 1,
            received: Span::EMPTY,
            refusal: None,
        });
        self.timeline.start(Track::Message(key), p2p_call.name(), p2p_call);
        if !self.group.has_fault() {
            let start = || {
                let memory = self.executor().requests.memory(request);
                let send = p2p_call.send.filter(|_| !p2p_call.is_sent);
                send.map_or(Ok(()), |send| self.send(key, &p2p_call, send, &memory))?;
                p2p_call.recv.map_or(Ok(()), |(rank, _)| self.receive(key, rank, p2p_call.tag))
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
    fn track<T>(
        &self,
        part: Part,
        rank: usize,
        transfer: impl Future<Output = Result<T, TransferError>> + Unpin + 'static,
    ) -> Fallible {
        let mut transfer = transfer.map(|outcome| outcome.map(drop));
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
        let (mailbox, requests) = (&self.mailbox, &self.executor().requests);
        self.executor().note_progress();
        let Some(key) = part.key() else { return mailbox.discards.update(|count| count - 1) };
        if let Part::Receiving(_) = part {
            mailbox.account(rank).tally.taken += 1;
        }
        let mut pending = mailbox.pending.borrow_mut();
        pending[key].unfinished_parts -= 1;
        if pending[key].unfinished_parts == 0 {
            let Pending { p2p_call, request, received, refusal, .. } = pending.remove(key);
            self.timeline.end(Track::Message(key), p2p_call.name(), refusal.as_deref());
            let made = (p2p_call.is_unsized && refusal.is_none()).then(|| {
                self.counters.count_bytes(OperationKind::Named(p2p_call.name()), received.len);
                let bytes = p2p_call.recv.map(|_| requests.memory(request).disown(received));
                Box::new(Ok::<_, Error>(Bytes::from(bytes.unwrap_or_default()))) as _
            });
            requests.complete(request, refusal.map_or(Ok(made), Err));
        }
    }

    async fn deliver(self: Rc<Self>) {
        let mailbox = &self.mailbox;
        while !mailbox.is_closed.get() {
            if mailbox.is_idle() {
                self.executor().rest().await;
                continue;
            }
            let is_over = || self.group.has_fault() || mailbox.is_closed.get();
            // What has arrived is delivered even if its sender has died since.
            let advanced = poll_fn(|cx| match self.advance_p2p_calls(cx) {
                Ok(()) if !mailbox.is_idle() && !is_over() => Poll::Pending,
                advanced => Poll::Ready(advanced),
            });
            if let Err(fault) = advanced.await {
                self.await_explanation(&fault, || self.group.has_fault()).await;
                let p2p_calls = mailbox.describe();
                self.record_fault(*fault, p2p_calls.first().map_or("a message", String::as_str));
            }
            if is_over() {
                self.end_all_p2p_calls();
            }
        }
        self.end_all_p2p_calls();
        mailbox.task.take();
    }

    fn advance_p2p_calls(&self, cx: &mut Context<'_>) -> Fallible {
        self.mailbox.fault.take().map_or(Ok(()), Err)?;
        self.take_in_envelopes()?;
        let mut next = || {
            let mut transfers = self.mailbox.transfers.borrow_mut();
            if transfers.is_empty() { Poll::Pending } else { transfers.poll_next_unpin(cx) }
        };
        while let Poll::Ready(Some(ended)) = next() {
            self.end_transfer(ended)?;
        }
        Ok(())
    }

    fn end_all_p2p_calls(&self) {
        self.mailbox.transfers.borrow_mut().clear();
        self.mailbox.listeners.take();
        self.mailbox.accounts.borrow_mut().values_mut().for_each(Account::forget_claims);
        self.mailbox.discards.set(0);
        for (key, Pending { p2p_call, request, .. }) in self.mailbox.pending.take() {
            // A healthy team closes only on receives whose `Op` is gone.
            let error = self.group.has_fault().then(|| self.abort_locally(p2p_call));
            self.timeline.end(Track::Message(key), p2p_call.name(), error.as_ref());
            self.executor().requests.complete(request, error.map_or(Ok(None), |it| Err(it.into())));
        }
    }
}

impl Mailbox {
    #[inline]
    fn account(&self, rank: usize) -> RefMut<'_, Account> {
        RefMut::map(self.accounts.borrow_mut(), |accounts| accounts.entry(rank).or_default())
    }

    fn p2p_call(&self, key: usize) -> (P2pCall, RequestId) {
        let pending = &self.pending.borrow()[key];
        (pending.p2p_call, pending.request)
    }

    fn device_transfer(&self, key: usize) -> Option<Rc<dyn DeviceTransfer>> {
        self.pending.borrow()[key].device_transfer.clone()
    }

    /// Whether the rank is leaving, and still waits for its point-to-point calls.
    pub fn is_closing(&self) -> bool {
        self.is_closing.get() && !self.is_closed.get()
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
            it.p2p_call.send.is_none() && team.executor().requests.is_detached(it.request)
        };
        pending.len() <= self.accounts.borrow().values().map(Account::claims).sum()
            && pending.iter().all(|(_, it)| is_forgotten(it))
    }

    pub fn describe(&self) -> Vec<String> {
        self.pending.borrow().iter().map(|(_, pending)| pending.p2p_call.to_string()).collect()
    }

    pub fn for_each_pending(&self, team: &Team, visit: &mut dyn FnMut(PendingMessage)) {
        for (_, pending) in self.pending.borrow().iter() {
            let Pending { p2p_call, request, issued_at, .. } = *pending;
            for rank in p2p_call.peers().filter(|&rank| team.has_left_in_order(rank)) {
                if self.account(rank).closing.is_none() {
                    self.close_account(rank, Tally::default());
                }
            }
            let unread =
                p2p_call.send.map(|it| it.0).filter(|&rank| self.account(rank).has_left_unread());
            // A rank that is closing fails such a receive alone. This one may be about to close too,
            // unless it awaits the receive.
            let is_hopeless = |account: &Account| {
                let is_awaited = team.executor().requests.is_awaited(request);
                account.is_unsent(p2p_call.tag) && (account.closing.is_some() || is_awaited)
            };
            let sender = p2p_call.recv.map(|it| it.0).filter(|_| !self.is_closing.get());
            let unsent = sender.filter(|&rank| is_hopeless(&self.account(rank)));
            let peers: smallvec::SmallVec<[_; 2]> = p2p_call.peers().collect();
            let (deadline, abandoned_by) =
                (team.executor().requests.deadline(request), unread.or(unsent));
            visit(PendingMessage {
                call: &p2p_call,
                peers: &peers,
                issued_at,
                deadline,
                abandoned_by,
            });
        }
    }
}
