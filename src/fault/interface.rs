//! What the machine is given, and what it asks for. Times are by the clock of the ticks.

use std::cell::Ref;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::message::{Layer, Message};
use super::recorder::FlightRecorder;
use super::roster::Roster;
use super::table::RankSet;
use crate::bootstrap::PeerId;
use crate::error::{Error, Fault, Result};

/// The network over which a peer's data comes.
pub(crate) struct DataNetwork {
    pub name: String,
    pub has_lost_probe: bool,
    /// Whether the transport has given up its connection to the peer, which it does for good.
    pub is_broken: bool,
}

/// A team that has just formed on this rank.
pub(crate) struct NewTeam {
    pub id: u64,
    pub rank: usize,
    pub roster: Arc<Roster>,
    /// Whether two of the members may lack a control channel. All members give the same.
    pub is_sparse: bool,
    pub origin: Origin,
    /// The user's team, if the library has derived this one for its own calls.
    pub owner: Option<u64>,
}

#[derive(Clone, Copy)]
pub(crate) enum Origin {
    /// The rank has connected to its job.
    First,
    /// The team comes from the one with this id by `split` or the like.
    DerivedFrom(u64),
    /// The team takes the place of the one with this id, by `shrink` or `grow`.
    Replaces(u64),
}

/// Something that this rank does in one team.
pub(crate) enum TeamInput<'a> {
    /// Ends the team on every rank, with this error unless it has had a fault already.
    Fail(Error),
    /// Marks the team as failed, for a fault inside this operation.
    Fault(Fault, &'a dyn Display),
    /// Stops this rank's part in a team that has failed, because this operation cannot finish.
    Abort(&'a dyn Display),
    /// Sends a message of an upper layer to a member.
    Send(usize, Layer, Vec<u8>),
    /// Ends the team, and begins the agreement on who goes on. The call is a `grow` if it has
    /// `joiners`, and otherwise a `shrink`. The result is a [`TeamEvent::Decided`].
    Recover { operation: String, joiners: Vec<PeerId> },
    /// Leaves the team, which gives a [`TeamEvent::Left`]. A rank that `confirms` first waits until
    /// the others have made the collectives in which it only sent.
    Leave { confirms: bool, has_panicked: bool },
}

/// Something that the driver must do. The order matters.
pub(crate) enum Output {
    Peer(PeerId, PeerAction),
    Team(u64, TeamEvent),
    Warn(String),
}

pub(crate) enum PeerAction {
    /// Sends the message, after opening a control channel if there is none.
    Send(Message),
    /// Opens a control channel if there is none.
    Dial,
    /// Tests the network that carries the peer's data, unless a test is under way.
    Probe,
    /// Breaks with a peer that may still be running, and tells it so. The text is the reason.
    Expel(String),
    /// Takes a peer with which this rank has no channel for lost, as others have seen it end.
    NoteEnded,
    /// Tells a joiner, once it is connected, that it is in the successor. The
    /// [`TeamEvent::Decided`] follows.
    Admit,
}

pub(crate) enum TeamEvent {
    /// No collective with a number above `limit` may finish. `is_departure` says that the cause is
    /// a member's leaving.
    Limited {
        limit: u64,
        has_fault: bool,
        is_departure: bool,
    },
    /// A member, which may be this rank, has left or been lost.
    Gone(usize, Presence),
    /// This rank has stopped its part in the team. All its calls fail with this error, and peers
    /// must take no more data from its buffers.
    Aborted(Error),
    /// A message has come for an upper layer, from the member with this rank.
    Received(usize, Layer, Vec<u8>),
    Decided(Result<Successor>),
    Left(Result<()>),
    /// No connected member is in the team any more, so the machine has forgotten it. `unmatched`
    /// has the fingerprints under which members may have sent data, each with that member's rank.
    Removed {
        unmatched: Vec<(usize, u64)>,
    },
}

/// The team that replaces a recovered one. All survivors get the same.
#[derive(Clone)]
pub(crate) struct Successor {
    pub old_ranks: RankSet,
    /// Whether the joiners follow those ranks.
    pub admits_joiners: bool,
    /// The number of the last collective that all survivors have finished.
    pub completed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    Present,
    /// The member has said that it has left, and all its earlier messages have arrived.
    Left,
    Lost,
}

/// What the machine may read of its rank while it handles an input.
pub(crate) trait View {
    /// The machine asks only for teams that have been added and not yet removed.
    fn team(&self, id: u64) -> &dyn TeamView;
}

/// What the machine may read of one team. No method may call the machine in turn.
pub(crate) trait TeamView {
    fn recorder(&self) -> Ref<'_, FlightRecorder>;

    /// How far the control channel to another member has got, or had got when it ended.
    fn link(&self, rank: usize) -> Link;

    /// The members whose link is not [`Link::Unused`], in ascending order.
    fn linked(&self) -> Vec<usize>;

    /// The request at the head of the work queue, if that is under way.
    fn running(&self) -> Option<Running>;

    /// Visits the unfinished sends and receives.
    fn for_each_message(&self, _visit: &mut dyn FnMut(PendingMessage)) {}

    /// In a team that shares memory, the last collective for which the member has left its data
    /// there, or `u64::MAX` until that can be read.
    fn completed_in_shared_memory(&self, _rank: usize) -> Option<u64> {
        None
    }

    /// Whether the running collective may still get further on what lies in shared memory.
    fn is_advancing_in_shared_memory(&self) -> bool {
        false
    }

    /// The network that carries a member's data, if it has one.
    fn data_network(&self, _rank: usize) -> Option<DataNetwork> {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Link {
    Unused,
    Dialing,
    /// Messages are sent at once.
    Open,
    /// Also, the messages with which the peer began the channel have all arrived.
    Ready,
}

#[derive(Default)]
pub(crate) struct Running {
    pub started_at: Duration,
    /// The deadline that the user has given this request, if any.
    pub deadline: Option<Deadline>,
    /// The deadlines of the requests behind it, which can run out while they are queued.
    pub queued: Vec<Deadline>,
    /// Whether the request is a `close` that still waits for the rank's sends and receives.
    pub awaits_messages: bool,
    /// Whether the request is a `shrink`, `grow` or `recover`.
    pub is_recovery: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    pub issued_at: Duration,
    pub limit: Duration,
}

/// An unfinished send or receive.
pub(crate) struct PendingMessage<'a> {
    pub call: &'a dyn Display,
    /// The ranks at its other ends.
    pub peers: &'a [usize],
    pub issued_at: Duration,
    /// The deadline that the user has given this call, if any.
    pub deadline: Option<Duration>,
    /// A peer that has left the team without its half of this message, which can thus never finish.
    pub abandoned_by: Option<usize>,
}

/// What this rank is doing in a team, for `unisono status`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Activity {
    /// The running call, and for how long it has run.
    pub current: Option<(String, Duration)>,
    /// The ranks in the job that are known to hold that call up.
    pub awaited: Vec<usize>,
    /// The unfinished sends and receives.
    pub messages: Vec<String>,
    pub failure: Option<String>,
}
