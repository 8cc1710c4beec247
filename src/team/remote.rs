//! The way to a rank through UCX. Its address comes over its link, so the first transfers wait for
//! that to be made, and ranks that exchange data always watch each other.

use std::cell::{Cell, OnceCell, RefCell};
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker};

use futures::FutureExt;
use futures::future::Either;

use crate::buffer::{Memory, Span};
use crate::transport::Broken;
use crate::ucx::{self, Endpoint};

pub(super) type Transfer = Either<ucx::Transfer, Deferred>;
/// Sending or receiving.
pub(super) type Start = fn(&Endpoint, u64, &Rc<Memory>, Span) -> ucx::Transfer;

#[derive(Default)]
pub(super) struct Remote {
    endpoint: OnceCell<Endpoint>,
    /// In the order in which they were made.
    deferred: RefCell<Vec<Weak<Slot>>>,
}

/// A transfer that was made before the address was known. Dropped in time, it never starts.
pub(crate) struct Deferred(Rc<Slot>);

struct Slot {
    stage: RefCell<Stage>,
    waker: Cell<Option<Waker>>,
}

enum Stage {
    Waiting(Start, u64, Rc<Memory>, Span),
    Started(ucx::Transfer),
    Failed(String),
}

impl Remote {
    #[inline]
    pub fn endpoint(&self) -> Option<&Endpoint> {
        self.endpoint.get()
    }

    #[cold]
    pub fn defer(&self, start: Start, key: u64, memory: &Rc<Memory>, span: Span) -> Deferred {
        let stage = Stage::Waiting(start, key, memory.clone(), span).into();
        let slot = Rc::new(Slot { stage, waker: Cell::default() });
        self.deferred.borrow_mut().push(Rc::downgrade(&slot));
        Deferred(slot)
    }

    pub fn open(&self, endpoint: Endpoint) {
        let endpoint = self.endpoint.get_or_init(|| endpoint);
        self.settle(|stage| {
            if let Stage::Waiting(start, key, memory, span) = stage {
                *stage = Stage::Started(start(endpoint, *key, memory, *span));
            }
        });
    }

    /// The address will never come.
    pub fn fail(&self, reason: &str) {
        self.settle(|stage| *stage = Stage::Failed(reason.into()));
    }

    fn settle(&self, change: impl Fn(&mut Stage)) {
        for slot in self.deferred.take().iter().filter_map(Weak::upgrade) {
            change(&mut slot.stage.borrow_mut());
            slot.waker.take().into_iter().for_each(Waker::wake);
        }
    }
}

impl Future for Deferred {
    type Output = Result<(), Broken>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match &mut *self.0.stage.borrow_mut() {
            Stage::Waiting(..) => {
                self.0.waker.set(Some(context.waker().clone()));
                Poll::Pending
            }
            Stage::Started(transfer) => transfer.poll_unpin(context),
            Stage::Failed(reason) => Poll::Ready(Err(Broken::Lost(reason.clone()))),
        }
    }
}
