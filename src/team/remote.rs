//! The way to a rank through UCX. Its address comes over its link, so the first transfers wait for
//! that to be made, and ranks that exchange data always watch each other.
//!
//! A first long send begins a handshake. UCX 1.13 aborts a receiver that loses the sender while its
//! answer waits for its own connection. So there a rank sends nothing until the peer has connected.

use std::cell::{Cell, OnceCell, RefCell};
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker};

use futures::FutureExt;
use futures::future::Either;

use super::{Message, Peer};
use crate::buffer::{Memory, Span};
use crate::engine::{Executor, until};
use crate::transport::ucx::{self, Endpoint, Worker};
use crate::transport::{TransferError, Wire};

pub(super) type Transfer = Either<ucx::Transfer, Deferred>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Way {
    Send,
    Receive,
}

pub(super) struct Remote {
    endpoint: OnceCell<Endpoint>,
    leave: Cell<Leave>,
    /// In the order in which they were made.
    deferred: RefCell<Vec<(Way, Weak<Slot>)>>,
}

/// Leave to send, which the peer gives once it has connected.
#[derive(Clone, Copy, PartialEq)]
enum Leave {
    Needed,
    Asked,
    Given,
}

/// A transfer that was made before it could start. Dropped in time, it never does.
pub(crate) struct Deferred(Rc<Slot>);

struct Slot {
    stage: RefCell<Stage>,
    waker: Cell<Option<Waker>>,
}

enum Stage {
    Waiting(u64, Rc<Memory>, Span),
    Started(ucx::Transfer),
    Failed(String),
}

impl Remote {
    pub fn new(worker: &Worker) -> Remote {
        let leave = if worker.has_brittle_handshake() { Leave::Needed } else { Leave::Given };
        Remote { endpoint: OnceCell::new(), leave: leave.into(), deferred: RefCell::default() }
    }

    #[inline]
    pub fn endpoint(&self) -> Option<&Endpoint> {
        self.endpoint.get()
    }

    pub fn open(&self, endpoint: Endpoint) {
        self.endpoint.get_or_init(|| endpoint);
        self.start_deferred();
    }

    pub fn hear_connected(&self) {
        self.leave.set(Leave::Given);
        self.endpoint().inspect(|endpoint| endpoint.is_used.set(true));
        self.start_deferred();
    }

    /// Nothing that waits will ever start.
    pub fn fail(&self, reason: &str) {
        for slot in self.deferred.take().iter().filter_map(|(_, slot)| slot.upgrade()) {
            slot.change(Stage::Failed(reason.into()));
        }
    }

    #[inline(always)]
    fn try_start(
        &self,
        way: Way,
        (key, memory, span): (u64, &Rc<Memory>, Span),
    ) -> Option<ucx::Transfer> {
        let endpoint = self.endpoint()?;
        match way {
            Way::Receive => Some(endpoint.recv(key, memory, span)),
            Way::Send => {
                (self.leave.get() == Leave::Given).then(|| endpoint.send(key, memory, span))
            }
        }
    }

    fn start_deferred(&self) {
        self.deferred.borrow_mut().retain(|(way, slot)| {
            let Some(slot) = slot.upgrade() else { return false };
            let started = match &*slot.stage.borrow() {
                Stage::Waiting(key, memory, span) => self.try_start(*way, (*key, memory, *span)),
                _ => None,
            };
            started.map(|transfer| slot.change(Stage::Started(transfer))).is_none()
        });
    }
}

impl Peer {
    #[inline(always)]
    pub(super) fn through(
        &self,
        remote: &Remote,
        way: Way,
        message: (u64, &Rc<Memory>, Span),
    ) -> Transfer {
        match remote.try_start(way, message) {
            Some(transfer) => Either::Left(transfer),
            None => Either::Right(self.defer(remote, way, message)),
        }
    }

    #[cold]
    fn defer(
        &self,
        remote: &Remote,
        way: Way,
        (key, memory, span): (u64, &Rc<Memory>, Span),
    ) -> Deferred {
        let stage = Stage::Waiting(key, memory.clone(), span).into();
        let slot = Rc::new(Slot { stage, waker: Cell::default() });
        remote.deferred.borrow_mut().push((way, Rc::downgrade(&slot)));
        if let Some((_, reason)) = &*self.gone.borrow() {
            remote.fail(reason);
        } else if way == Way::Send && remote.leave.get() == Leave::Needed {
            remote.leave.set(Leave::Asked);
            self.tell(Message::Connect);
        }
        self.call();
        Deferred(slot)
    }

    /// Whether it has been asked to connect, and may be doing so.
    pub(super) fn is_connecting(&self) -> bool {
        self.remote().is_some_and(|remote| remote.leave.get() == Leave::Asked) && !self.is_gone()
    }

    /// Answers whatever comes of it, as the peer's own sends will tell it more.
    pub(super) fn hear_connect(self: Rc<Self>, executor: &Executor) {
        executor.resume(executor.spawn(async move {
            until(|| !self.is_yet_to_meet()).await;
            let endpoint = self.endpoint().filter(|_| !self.is_parting());
            if let Some(greeting) = endpoint.map(Endpoint::greet) {
                until(|| greeting.has_ended() || self.is_gone()).await;
            }
            self.tell(Message::Connected);
        }));
    }
}

impl Slot {
    fn change(&self, stage: Stage) {
        self.stage.replace(stage);
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

impl Future for Deferred {
    type Output = Result<(), TransferError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match &mut *self.0.stage.borrow_mut() {
            Stage::Waiting(..) => {
                self.0.waker.set(Some(cx.waker().clone()));
                Poll::Pending
            }
            Stage::Started(transfer) => transfer.poll_unpin(cx),
            Stage::Failed(reason) => Poll::Ready(Err(TransferError::Lost(reason.clone()))),
        }
    }
}
