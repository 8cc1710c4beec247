//! Who is in a team, and what this rank has for reaching them.
//!
//! The layers below `team` get a [`Group`] and never the team itself, so each of them must own the
//! state that it needs.

mod health;
mod link;
mod local;

use std::any::Any;
use std::cell::{OnceCell, RefCell};
use std::fmt::Display;
use std::rc::{Rc, Weak};

use futures::future::select;
use serde::Serialize;

pub(crate) use health::FaultDriver;
pub(crate) use local::LocalRank;

use self::health::TeamHealth;
use crate::bootstrap::{PeerId, PeerInfo};
use crate::engine::progress_thread::WATCH;
use crate::engine::{Executor, panic_text, until};
use crate::error::{Error, Fault, Rank, Result};
use crate::fault::{
    FlightRecorder, Layer, NewTeam, Origin, Presence, Roster, Successor, TeamEvent, TeamInput,
};
use crate::observe::{Counters, Timeline};
use crate::transport::Peer;

/// The ordered ranks of one team, as one of them sees them.
pub(crate) struct Group {
    /// The id is the same on all members, and differs from that of every other team.
    pub id: u64,
    pub rank: usize,
    pub local: Rc<LocalRank>,
    pub counters: Counters,
    pub timeline: Timeline,
    pub recorder: RefCell<FlightRecorder>,
    health: TeamHealth,
    /// `None` for this rank.
    peers: Vec<Option<Rc<Peer>>>,
    /// The ranks that were linked with this one when `Peers::links` had this value.
    linked: RefCell<(Option<u64>, Vec<usize>)>,
    owner: Option<Owner>,
    link: OnceCell<link::TeamLink>,
}

/// The user's team, for which the library has derived an *internal* team. The two fail together,
/// errors count ranks as the owner does, and the owner's statistics include the internal team's.
pub(crate) struct Owner {
    id: u64,
    /// Each member's rank in the owner.
    ranks: Vec<usize>,
}

impl Group {
    pub fn new(
        id: u64,
        local: Rc<LocalRank>,
        peers: Vec<Option<Rc<Peer>>>,
        owner: Option<Owner>,
        driver: Weak<dyn FaultDriver>,
    ) -> Group {
        let rank = peers.iter().position(Option::is_none).expect("a rank is in its own team");
        let timeline = local.trace.as_ref().map(|trace| trace.add_team(rank, peers.len()));
        let (counters, timeline) = (Counters::new(peers.len()), timeline.unwrap_or_default());
        let (recorder, health) =
            (FlightRecorder::new(id).into(), TeamHealth::new(id, peers.len(), driver));
        let (linked, link) = Default::default();
        Group { id, rank, local, counters, timeline, recorder, health, peers, linked, owner, link }
    }

    /// The team as the fault machine needs to know it.
    pub fn describe(&self, origin: Origin) -> NewTeam {
        let own = self.local.info.borrow().identity;
        let member = |rank| (self.peer(rank).map_or(own, |it| it.info.identity), self.named(rank));
        let is_sparse = self.peers.iter().flatten().any(|it| !it.is_near());
        let roster = Roster::new((0..self.size()).map(member).collect());
        NewTeam { id: self.id, rank: self.rank, roster, is_sparse, origin, owner: self.owner_id() }
    }

    pub fn owner_id(&self) -> Option<u64> {
        self.owner.as_ref().map(|owner| owner.id)
    }

    /// The owner of an internal team that is derived from this team and has these of its `ranks`.
    pub fn owner_for(&self, ranks: &[usize]) -> Owner {
        let ranks = ranks.iter().map(|&rank| self.named(rank).in_team).collect();
        Owner { id: self.owner_id().unwrap_or(self.id), ranks }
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

    /// Lends `read` the peer info of each member, this rank included.
    pub fn with_infos<T>(&self, read: impl FnOnce(&[&PeerInfo]) -> T) -> T {
        let own = self.local.info.borrow();
        read(&Vec::from_iter(self.peers.iter().map(|it| it.as_ref().map_or(&*own, |it| &it.info))))
    }

    /// The members with which this rank has a control channel, or is making one. A waiting rank asks at
    /// each tick, so the members are searched only after a change.
    pub fn linked(&self) -> Vec<usize> {
        let is_linked = |&rank: &usize| self.peer(rank).is_some_and(|peer| peer.is_linked());
        let ((version, ranks), latest) =
            (&mut *self.linked.borrow_mut(), self.local.peers.links.get());
        if version.replace(latest) != Some(latest) {
            *ranks = (0..self.size()).filter(is_linked).collect();
        }
        ranks.iter().copied().filter(is_linked).collect()
    }

    pub fn is_on_another_host(&self, rank: usize) -> bool {
        self.peer(rank).is_some_and(|peer| !peer.info.shares_host_with(&self.local.info.borrow()))
    }

    /// The number that the launcher gave a member.
    pub fn job_rank(&self, rank: usize) -> usize {
        self.peer(rank).map_or_else(|| self.local.info.borrow().rank, |peer| peer.info.rank)
    }

    /// A member as the user's errors name it.
    pub fn named(&self, rank: usize) -> Rank {
        let in_team = self.owner.as_ref().map_or(rank, |owner| owner.ranks[rank]);
        Rank { in_team, in_job: self.job_rank(rank) }
    }

    /// The error with which this rank gives up.
    pub fn aborted(&self, reason: impl Display) -> Error {
        Error::aborted(self.named(self.rank), reason)
    }

    /// The error for a panic inside a call, which only a user's operator or codec should cause.
    pub fn panicked(&self, panic: &(dyn Any + Send)) -> Error {
        self.aborted(format_args!("its operator panicked ({})", panic_text(panic)))
    }

    /// The error for what went wrong inside `operation` on this rank.
    pub fn error_for(&self, fault: Fault, operation: impl Display) -> Error {
        fault.into_error(operation, self.rank, |rank| self.named(rank))
    }

    /// Counts the bytes for `rank` if they go over a network.
    #[inline]
    pub fn count_sent(&self, rank: usize, bytes: usize) {
        if self.peer(rank).is_some_and(|peer| peer.shm_peer().is_none()) {
            self.counters.count_network_bytes(bytes);
        }
    }
}

/// # Faults and control messages
///
/// The methods that give the fault machine an input must not be called from a
/// [`TeamView`](crate::fault::TeamView), such as the visit of pending messages.
impl Group {
    /// Whether the team has failed. A member that has left in good order is no fault.
    #[inline]
    pub fn has_fault(&self) -> bool {
        self.health.has_fault.get()
    }

    /// Whether the collective with this number can no longer finish.
    #[inline]
    pub fn forbids(&self, number: u64) -> bool {
        number > self.health.limit.get()
    }

    /// Whether a member, which may be this rank, has left the team or been lost.
    pub fn is_gone(&self, rank: usize) -> bool {
        self.health.presence[rank].get() != Presence::Present
    }

    /// Whether a member has said that it has left. All its control messages have then arrived.
    pub fn has_left_in_order(&self, rank: usize) -> bool {
        self.health.presence[rank].get() == Presence::Left
    }

    /// Ends the team on every rank, with `error` unless it has had a fault already.
    pub fn fail(&self, error: Error) {
        self.health.input(TeamInput::Fail(error));
    }

    /// Marks the team as failed for what went wrong inside `operation` on this rank.
    pub fn record_fault(&self, fault: Fault, operation: impl Display) {
        self.health.input(TeamInput::Fault(fault, &operation));
    }

    /// Stops this rank's part in a team that has failed. Returns the error for `operation`, which
    /// from now on is the error for all calls.
    pub fn abort_locally(&self, operation: impl Display) -> Error {
        self.health.abort(&operation).unwrap_or_else(|| self.aborted("it has left the team"))
    }

    /// A broken connection is usually the result of a failure elsewhere, whose report is on its way.
    /// So this waits a moment after such a `fault`, unless `has_come` says that the report is here.
    pub async fn await_explanation(&self, fault: &Fault, has_come: impl Fn() -> bool + Unpin) {
        if let Fault::Lost { .. } = fault {
            select(until(has_come), self.local.after(3 * WATCH)).await;
        }
    }

    /// Aborts collective `number`, which has run into the team's limit or has had a `fault`.
    pub async fn give_up(
        &self,
        operation: String,
        number: u64,
        fault: Option<Box<Fault>>,
    ) -> Error {
        if let Some(fault) = fault {
            self.await_explanation(&fault, || self.forbids(number)).await;
            self.record_fault(*fault, &operation);
        }
        // A rank that leaves early is most likely exiting with an error of its own. After a moment's
        // wait, a launcher sees that error first, and not this rank's complaint about it.
        if self.health.is_departure.get() {
            self.local.after(WATCH).await;
        }
        self.abort_locally(operation)
    }

    /// Ends the team, and agrees with the other survivors on its successor, which includes this
    /// rank. `grow` gives the `joiners` of which all ranks know, and `shrink` gives none.
    pub async fn recover(&self, operation: String, joiners: Vec<PeerId>) -> Result<Successor> {
        self.health.input(TeamInput::Recover { operation, joiners });
        self.health.decided.take().await
    }

    /// Leaves the team. A rank that `confirms` first waits until the others have shown that they made
    /// its last collectives too, and leaves with an error if they do not.
    pub async fn leave(&self, confirms: bool, has_panicked: bool) -> Result<()> {
        self.health.input(TeamInput::Leave { confirms, has_panicked });
        self.health.left.take().await
    }

    /// Sends a control message to the same `layer` of a member, unless that is this rank or lost.
    /// The message arrives in order, even if the member has yet to form the team.
    pub fn send_control(&self, rank: usize, layer: Layer, message: &impl Serialize) {
        let bytes = postcard::to_stdvec(message).expect("control messages can be encoded");
        self.health.input(TeamInput::Send(rank, layer, bytes));
    }

    /// Takes in what the fault machine has concluded about this team.
    pub fn apply(&self, event: TeamEvent) {
        self.health.apply(event);
        self.executor().note_progress();
    }
}
