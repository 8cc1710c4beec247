//! A send or receive in progress, as one type for all transports.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use futures::FutureExt;
use futures::future::LocalBoxFuture;

use crate::error::{Fallible, Fault};

/// The number of bytes that a transfer moved, or why it failed.
pub(crate) type Outcome = Result<usize, TransferError>;

/// A future that gives the length of the message, once a send's buffer may be reused or a receive's
/// holds the message. Transfers match in the order in which they were started, whichever is polled
/// first. Dropping a transfer cancels it.
pub(crate) struct Transfer(State);

enum State {
    Ended(Result<usize, Box<TransferError>>),
    Running(Rc<dyn TransferTable>, u64),
}

/// A transport's own table of running transfers. A transport that keeps one, and reuses its entries,
/// starts a transfer without allocating.
pub(crate) trait TransferTable {
    /// Returns the outcome, or arranges for `cx`'s waker to be woken when there is one.
    fn poll(&self, id: u64, cx: &mut Context<'_>) -> Poll<Outcome>;

    /// Forgets the transfer, and cancels it if it is unfinished. Called once for each.
    fn release(&self, id: u64);
}

/// The outcome of an entry in a [`TransferTable`], and the waker of whoever waits for it.
#[derive(Default)]
pub(super) struct Completion {
    outcome: Option<Outcome>,
    waker: Option<Waker>,
}

impl Completion {
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.outcome.is_some()
    }

    #[inline]
    pub fn finish(&mut self, outcome: Outcome) {
        self.outcome = Some(outcome);
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    #[inline]
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Outcome> {
        let Some(outcome) = &mut self.outcome else {
            self.waker.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
            return Poll::Pending;
        };
        Poll::Ready(std::mem::replace(outcome, Ok(0)))
    }
}

impl Transfer {
    #[inline]
    pub fn running(table: Rc<dyn TransferTable>, id: u64) -> Transfer {
        Transfer(State::Running(table, id))
    }

    #[inline]
    pub fn ended(outcome: Outcome) -> Transfer {
        Transfer(State::Ended(outcome.map_err(Box::new)))
    }

    /// A transfer that ends with `future`. This allocates, and `future` runs only when it is polled,
    /// so it should only wait for work that has been started already.
    pub fn from_future(future: impl Future<Output = Outcome> + 'static) -> Transfer {
        Transfer::running(Rc::new(RefCell::new(future.boxed_local())), 0)
    }
}

impl TransferTable for RefCell<LocalBoxFuture<'static, Outcome>> {
    fn poll(&self, _: u64, cx: &mut Context<'_>) -> Poll<Outcome> {
        self.borrow_mut().poll_unpin(cx)
    }

    fn release(&self, _: u64) {}
}

impl Future for Transfer {
    type Output = Outcome;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome> {
        match &mut self.0 {
            State::Ended(outcome) => {
                Poll::Ready(std::mem::replace(outcome, Ok(0)).map_err(|it| *it))
            }
            State::Running(table, id) => table.poll(*id, cx),
        }
    }
}

impl Drop for Transfer {
    #[inline]
    fn drop(&mut self) {
        if let State::Running(table, id) = &self.0 {
            table.release(*id);
        }
    }
}

/// Why a transfer failed. It does not name the peer's rank, which differs from team to team.
#[derive(Debug)]
pub(crate) enum TransferError {
    /// The peer cannot be reached, for this reason.
    Lost(String),
    /// The message is longer than the receive's buffer.
    TooLong { sent: usize, capacity: usize },
    /// Something failed on this rank.
    Fault(Box<Fault>),
}

impl TransferError {
    /// The fault of a team in which the peer has the rank `peer`.
    pub fn at(self, peer: usize) -> Box<Fault> {
        match self {
            TransferError::Lost(reason) => Box::new(Fault::Lost { peer, reason }),
            TransferError::TooLong { sent, capacity } => {
                Box::new(Fault::Length { peer, sent, expected: capacity })
            }
            TransferError::Fault(fault) => fault,
        }
    }
}

impl From<Box<Fault>> for TransferError {
    fn from(fault: Box<Fault>) -> TransferError {
        TransferError::Fault(fault)
    }
}

/// The result of a transfer with rank `peer` whose message must have exactly `expected` bytes.
#[inline]
pub(crate) fn expect_length(outcome: Outcome, expected: usize, peer: usize) -> Fallible {
    match outcome {
        Ok(sent) if sent == expected => Ok(()),
        Ok(sent) => Err(Box::new(Fault::Length { peer, sent, expected })),
        Err(error) => Err(error.at(peer)),
    }
}
