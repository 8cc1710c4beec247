//! The control messages that the machines of two ranks exchange.

use serde::{Deserialize, Serialize};

use super::agreement::Knowledge;
use super::recorder::History;
use super::table::Table;
use crate::bootstrap::PeerId;
use crate::error::Error;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    /// A message within a team, from the member with rank `from`.
    Team { team: u64, from: usize, body: TeamMessage },
    /// What the sender is waiting for. This precedes each answer to a query, or only some of them if
    /// the sender has hundreds of teams.
    Waits(Vec<Wait>),
    /// Asks for a sign of life, on behalf of no team.
    Ping,
    /// The answer to that, and to a query about a team that the sender may be about to form.
    Alive,
    /// The answer to a query about a team that the sender does not have, and never will.
    NoSuchTeam { team: u64 },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum TeamMessage {
    /// The sender's latest calls. A query asks for the receiver's.
    Position { history: History, is_query: bool },
    /// The last collective that each rank is known to have begun, for naming the stragglers.
    Positions(Table<Option<u64>>),
    /// The last round of the roll call that each rank is known to have answered.
    RollCall(Table<u32>),
    /// No collective with a number above `limit` may finish.
    Failed { limit: u64, cause: Cause },
    /// The sender has left, and will not read or write for this team again.
    Left { completed: u64, history: History, has_panicked: bool },
    /// What the sender knows of the agreement on the survivors. If a rank has called `shrink`, which
    /// fails the teams that derive from this one, `shrinker` is its rank in the job.
    Agreement { knowledge: Box<Knowledge>, shrinker: Option<usize> },
    /// A message that the machine only carries.
    Upper(Layer, Vec<u8>),
}

/// A layer above the machine that sends control messages of its own within a team.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Layer {
    P2p,
    Coll,
    Keyed,
}

/// Why a team cannot go on. The first two become errors once it is known which call they fail.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Cause {
    Left { rank: usize, has_panicked: bool },
    Lost { rank: usize, reason: String },
    Error(#[serde(with = "crate::error::wire")] Error),
}

/// A call in which a rank waits for other ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Wait {
    pub waiter: PeerId,
    pub job_rank: usize,
    pub call: String,
    pub awaited: Vec<PeerId>,
    /// Whether the call is a `shrink` that has lasted longer than the timeout.
    pub is_stuck_shrink: bool,
    /// How many ranks have forwarded this.
    pub hops: u8,
}
