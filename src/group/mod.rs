//! Who is in a team, and what this rank has for reaching them.
//!
//! The layers below `team` get a [`Group`] and never the team itself, so each of them must own the
//! state that it needs.

mod local;

use std::cell::{OnceCell, RefCell};
use std::fmt::Display;
use std::rc::{Rc, Weak};

use futures::future::select;
use serde::Serialize;

pub(crate) use local::LocalRank;

use crate::engine::progress_thread::WATCH;
use crate::engine::{Executor, until};
use crate::error::{Error, Fault, Rank};
use crate::fault::{FlightRecorder, Health, Layer};
use crate::observe::{Counters, Timeline};
use crate::transport::Peer;

/// The ordered ranks of one team, as one of them sees them.
pub(crate) struct Group {
    /// The same on all its ranks, and on no other team.
    pub id: u64,
    pub rank: usize,
    pub local: Rc<LocalRank>,
    pub counters: Counters,
    pub timeline: Timeline,
    pub recorder: RefCell<FlightRecorder>,
    pub health: Health,
    pub hooks: OnceCell<Weak<dyn TeamHooks>>,
    /// `None` for this rank.
    peers: Vec<Option<Rc<Peer>>>,
    /// Each member's rank in the user's team, if the library has made this one for its own calls.
    users_ranks: Option<Vec<usize>>,
}

impl Group {
    pub fn new(
        id: u64,
        local: Rc<LocalRank>,
        peers: Vec<Option<Rc<Peer>>>,
        users_ranks: Option<Vec<usize>>,
    ) -> Group {
        let rank = peers.iter().position(Option::is_none).expect("a rank is in its own team");
        let timeline = local.trace.as_ref().map(|trace| trace.add_team(rank, peers.len()));
        let (counters, timeline) = (Counters::new(peers.len()), timeline.unwrap_or_default());
        let (recorder, health, hooks) =
            (FlightRecorder::new(id).into(), Health::new(), OnceCell::new());
        Group { id, rank, local, counters, timeline, recorder, health, hooks, peers, users_ranks }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    #[inline]
    pub fn executor(&self) -> &Executor {
        &self.local.executor
    }

    /// The member with that rank, or `None` for this one.
    #[inline]
    pub fn peer(&self, rank: usize) -> Option<&Rc<Peer>> {
        self.peers[rank].as_ref()
    }

    pub fn is_on_another_host(&self, rank: usize) -> bool {
        self.peer(rank).is_some_and(|peer| !peer.info.shares_host_with(&self.local.info.borrow()))
    }

    /// The number that the launcher gave a member.
    pub fn job_rank(&self, rank: usize) -> usize {
        self.peer(rank).map_or_else(|| self.local.info.borrow().rank, |peer| peer.info.rank)
    }

    pub fn job_ranks(&self, ranks: &[usize]) -> Vec<usize> {
        ranks.iter().map(|&rank| self.job_rank(rank)).collect()
    }

    /// A member as the user's errors name it.
    pub fn named(&self, rank: usize) -> Rank {
        let in_team = self.users_ranks.as_ref().map_or(rank, |ranks| ranks[rank]);
        Rank { in_team, in_job: self.job_rank(rank) }
    }

    /// The error with which this rank gives up.
    pub fn aborted(&self, reason: impl Display) -> Error {
        Error::aborted(self.named(self.rank), reason)
    }

    /// `calls` are this rank's and the other's.
    pub fn mismatch(&self, other: usize, calls: [String; 2]) -> Error {
        Error::mismatch([self.named(self.rank), self.named(other)], calls)
    }

    /// Counts the bytes for `rank` if they go over a network.
    #[inline]
    pub fn count_sent(&self, rank: usize, bytes: usize) {
        if self.peer(rank).is_some_and(|peer| peer.shm_peer().is_none()) {
            self.counters.count_network_bytes(bytes);
        }
    }
}

pub(crate) trait TeamHooks {
    fn fail(&self, error: Error);
    fn abort_locally(&self, operation: &dyn Display) -> Error;
    fn record_fault(&self, fault: Fault, operation: &dyn Display);
    fn has_left(&self, rank: usize) -> bool;
    fn has_left_in_order(&self, rank: usize) -> bool;
    fn send(&self, rank: usize, layer: Layer, bytes: Vec<u8>);
}

/// # The team's health
impl Group {
    fn team(&self) -> Rc<dyn TeamHooks> {
        self.hooks.get().and_then(Weak::upgrade).expect("the team has formed")
    }

    /// Whether the team has failed. A member that has left in good order is no fault.
    #[inline]
    pub fn has_fault(&self) -> bool {
        self.health.has_fault()
    }

    /// Whether the collective with this number can no longer finish.
    #[inline]
    pub fn forbids(&self, number: u64) -> bool {
        self.health.forbids(number)
    }

    /// Ends the team on every rank, with `error` unless it has had a fault already.
    pub fn fail(&self, error: Error) {
        self.team().fail(error);
    }

    /// Marks the team as failed for what went wrong inside `operation` on this rank.
    pub fn record_fault(&self, fault: Fault, operation: impl Display) {
        self.team().record_fault(fault, &operation);
    }

    /// Stops this rank's part in a team that has failed. Returns the error for `operation`.
    pub fn abort_locally(&self, operation: impl Display) -> Error {
        self.team().abort_locally(&operation)
    }

    /// Waits a moment for the real cause of a broken connection, until `has_come` says that it has.
    pub async fn await_explanation(&self, fault: &Fault, has_come: impl Fn() -> bool + Unpin) {
        if let Fault::Lost { .. } = fault {
            select(until(has_come), self.local.after(3 * WATCH)).await;
        }
    }

    /// Whether a member, which may be this rank, has left the team or been lost.
    pub fn is_gone(&self, rank: usize) -> bool {
        self.team().has_left(rank)
    }

    /// Whether a member has said that it has left. All its control messages have then arrived.
    pub fn has_left_in_order(&self, rank: usize) -> bool {
        self.team().has_left_in_order(rank)
    }

    /// Sends a control message to the same `layer` of a member, unless that is this rank or lost.
    pub fn send_control(&self, rank: usize, layer: Layer, message: &impl Serialize) {
        let bytes = postcard::to_stdvec(message).expect("control messages can be encoded");
        self.team().send(rank, layer, bytes);
    }
}
