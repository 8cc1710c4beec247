//! The control messages that the machines of two ranks exchange.

use serde::{Deserialize, Serialize};

use super::agreement::PaxosState;
use super::recorder::History;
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
    /// The sender's latest calls, and how many it has finished. A query asks for the receiver's.
    Position { history: History, completed: u64, is_query: bool },
    /// The ranks that the straggler coordinator has found not to have begun collective `number`.
    Stragglers { number: u64, ranks: Vec<usize> },
    /// No collective with a number above `limit` may finish.
    Failed { limit: u64, cause: Cause },
    /// The sender has left, and will not read or write for this team again.
    Left { completed: u64, history: History, has_panicked: bool },
    /// The sender has called `shrink`, which fails the teams that derive from this one.
    Shrinking,
    /// The sender's new state in the agreement on the survivors.
    Paxos(PaxosState),
    /// The sender has seen the channels of these ranks end before they took part in the agreement.
    Absent(Vec<usize>),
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
