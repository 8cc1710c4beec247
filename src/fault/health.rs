//! How a team ends. There is one path: lower the limit, and say why.
//!
//! A rank that stops after `n` collectives has done its part in those, so the others may still
//! finish them. Only later ones fail. That way a call that was fine on one rank is not failed on
//! another by what the first did next.

use std::cell::{Cell, RefCell};

use serde::{Deserialize, Serialize};

use crate::error::Error;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Cause {
    /// Without a panic this is no fault, until a call needs that rank.
    Left {
        rank: usize,
        has_panicked: bool,
    },
    Lost {
        rank: usize,
        reason: String,
    },
    Error(#[serde(with = "crate::error::wire")] Error),
}

impl Cause {
    fn is_fault(&self) -> bool {
        !matches!(self, Cause::Left { has_panicked: false, .. })
    }
}

pub(crate) struct Health {
    /// The number of the last collective that may finish.
    limit: Cell<u64>,
    pub cause: RefCell<Option<Cause>>,
    pub has_told: Cell<bool>,
    /// Whether a rank has been lost, even if that is not the first cause.
    has_loss: Cell<bool>,
}

impl Health {
    pub fn new() -> Health {
        let (cause, has_told, has_loss) = Default::default();
        Health { limit: Cell::new(u64::MAX), cause, has_told, has_loss }
    }

    /// The first fault stays the cause.
    pub fn mark_failed(&self, limit: u64, cause: Cause) {
        self.has_loss.update(|it| it || matches!(cause, Cause::Lost { .. }));
        if !self.has_fault() && (cause.is_fault() || limit < self.limit.get()) {
            self.cause.replace(Some(cause));
        }
        self.lower(limit);
    }

    /// For a cause that has been given already.
    pub fn lower(&self, limit: u64) {
        self.limit.set(self.limit.get().min(limit));
    }

    #[inline]
    pub fn forbids(&self, collective: u64) -> bool {
        collective > self.limit.get()
    }

    pub fn limit(&self) -> u64 {
        self.limit.get()
    }

    pub fn has_fault(&self) -> bool {
        self.cause.borrow().as_ref().is_some_and(Cause::is_fault)
    }

    pub fn has_aborted_locally(&self) -> bool {
        self.has_told.get()
    }

    pub fn is_due_to_leaving(&self) -> bool {
        matches!(*self.cause.borrow(), Some(Cause::Left { .. }))
    }

    pub fn has_loss(&self) -> bool {
        self.has_loss.get()
    }
}
