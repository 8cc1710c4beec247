//! Transfers that were started before their endpoint could take them.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use futures::channel::oneshot;

use super::transfer::{Transfer, TransferError};
use crate::buffer::{Memory, Span};

/// The waiting sends, or the waiting receives, for one peer, in the order in which they were started.
#[derive(Default)]
pub(super) struct TransferQueue(RefCell<Vec<Queued>>);

struct Queued {
    key: u64,
    /// Weak, so that a cancelled transfer gives its buffer back at once.
    memory: Weak<Memory>,
    span: Span,
    started: oneshot::Sender<Transfer>,
}

impl TransferQueue {
    /// If the returned transfer is dropped while it is queued, the transport never sees it.
    pub fn push(&self, key: u64, memory: &Rc<Memory>, span: Span) -> Transfer {
        let (started, transfer) = oneshot::channel();
        self.0.borrow_mut().push(Queued { key, memory: Rc::downgrade(memory), span, started });
        let memory = memory.clone();
        Transfer::from_future(async move {
            let transfer = transfer.await;
            drop(memory);
            transfer.map_err(|_| TransferError::Lost("this rank has left".into()))?.await
        })
    }

    /// Whether any queued transfer has not been cancelled.
    pub fn is_awaited(&self) -> bool {
        self.0.borrow().iter().any(|queued| !queued.started.is_canceled())
    }

    /// Empties the queue, and lets each transfer go on as the one that `start` returns.
    pub fn start_all(&self, start: impl Fn(u64, &Rc<Memory>, Span) -> Transfer) {
        for Queued { key, memory, span, started } in self.0.take() {
            if let Some(memory) = memory.upgrade().filter(|_| !started.is_canceled()) {
                drop(started.send(start(key, &memory, span)));
            }
        }
    }
}
