//! A team's health, as the layers above see it.
//!
//! The [fault machine](crate::fault) decides. Its conclusions are copied into the cells here as soon
//! as it reaches them, so that a call can check its team with one load.

use std::cell::{Cell, OnceCell};
use std::fmt::Display;
use std::future::poll_fn;
use std::rc::Weak;
use std::task::Poll;

use crate::error::{Error, Result};
use crate::fault::{Presence, Successor, TeamEvent, TeamInput};

/// Gives an input to the rank's fault machine, and carries out all outputs before it returns.
pub(crate) trait FaultDriver {
    fn handle(&self, team: u64, input: TeamInput);
}

pub(super) struct TeamHealth {
    team: u64,
    driver: Weak<dyn FaultDriver>,
    pub limit: Cell<u64>,
    pub has_fault: Cell<bool>,
    /// Whether the cause of the limit is that a member has left.
    pub is_departure: Cell<bool>,
    pub presence: Vec<Cell<Presence>>,
    /// The error of all calls, once this rank has aborted locally.
    error: OnceCell<Error>,
    pub decided: Reply<Successor>,
    pub left: Reply<()>,
}

/// The result of an input that takes time.
pub(super) struct Reply<T>(Cell<Option<Box<Result<T>>>>);

impl<T> Reply<T> {
    pub async fn take(&self) -> Result<T> {
        *poll_fn(|_| self.0.take().map_or(Poll::Pending, Poll::Ready)).await
    }
}

impl TeamHealth {
    pub fn new(team: u64, size: usize, driver: Weak<dyn FaultDriver>) -> TeamHealth {
        TeamHealth {
            team,
            driver,
            limit: Cell::new(u64::MAX),
            has_fault: Cell::new(false),
            is_departure: Cell::new(false),
            presence: vec![Cell::new(Presence::Present); size],
            error: OnceCell::new(),
            decided: Reply(Cell::new(None)),
            left: Reply(Cell::new(None)),
        }
    }

    pub fn input(&self, input: TeamInput) {
        if let Some(driver) = self.driver.upgrade() {
            driver.handle(self.team, input);
        }
    }

    /// Returns `None` if the machine no longer has the team.
    pub fn abort(&self, operation: &dyn Display) -> Option<Error> {
        self.input(TeamInput::Abort(operation));
        self.error.get().cloned()
    }

    pub fn apply(&self, event: TeamEvent) {
        match event {
            TeamEvent::Limited { limit, has_fault, is_departure } => {
                self.limit.set(limit);
                self.has_fault.set(has_fault);
                self.is_departure.set(is_departure);
            }
            TeamEvent::Gone(rank, presence) => self.presence[rank].set(presence),
            TeamEvent::Aborted(error) => drop(self.error.set(error)),
            TeamEvent::Decided(result) => self.decided.0.set(Some(result.into())),
            TeamEvent::Left(result) => self.left.0.set(Some(result.into())),
            TeamEvent::Received(..) | TeamEvent::Removed { .. } => {}
        }
    }
}
