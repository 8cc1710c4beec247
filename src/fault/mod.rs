//! Detection of faults, agreement on the survivors, and recovery, as one state machine without I/O.
//!
//! Each rank has one [`Machine`] for all of its teams. The machine reads no clock and owns no
//! socket. Its driver calls one method for each input: a control message, the start or end of a
//! control channel, a tick, or a local event such as an abort or a call of `shrink`. With each input
//! the driver lends a read-only [`View`] of what the rank is doing, and afterwards it carries out the
//! [`Output`]s in order. `team/context/faults.rs` drives the machine in production, and `sim` drives it
//! for whole jobs in virtual time.
//!
//! A healthy team exchanges no control message between its start and its end, and a call that
//! finishes within one tick never reaches the machine.
//!
//! | Module | Protocol |
//! |---|---|
//! | [`recorder`] | Fingerprints make ranks that disagree stall, and their histories show where. |
//! | [`health`] | A failure is a limit on the collectives that may still finish, and a cause. |
//! | [`watchdog`] | A rank that waits asks the others where they are, and enforces the time limits. |
//! | [`members`] | Failures spread by gossip where not all ranks are connected. |
//! | [`stragglers`] | In such a team, the names of the late ranks spread by gossip too. |
//! | [`roll_call`] | So do signs of life, for a rank that waits for all others. |
//! | [`cycles`] | Ranks that wait for each other in different calls are shown the cycle. |
//! | [`agreement`] | The survivors agree on who they are, by Paxos. |
//! | [`spreading`] | What they know goes up a tree, and is flooded back. |
//! | [`recovery`] | They expel the others, and admit joiners. |
//! | [`departures`] | Members that connect late learn that this rank has left. |
//! | [`machine`] | Teams form, fail together with related teams, and end. |

mod agreement;
mod context;
mod cycles;
mod departures;
mod health;
mod interface;
mod machine;
mod members;
mod message;
mod recorder;
mod recovery;
mod roll_call;
mod roster;
mod series;
#[cfg(test)]
mod sim;
mod spreading;
mod stragglers;
mod table;
mod team;
mod watchdog;

pub(crate) use interface::{
    Activity, DataNetwork, Deadline, Link, NewTeam, Origin, Output, PeerAction, PendingMessage,
    Presence, Running, Successor, TeamEvent, TeamInput, TeamView, View,
};
pub(crate) use machine::Machine;
pub(crate) use members::{adjacent_joiners, neighbours};
pub(crate) use message::{Layer, Message};
pub(crate) use recorder::FlightRecorder;
pub(crate) use recovery::successor_id;
pub(crate) use roll_call::MOST_PROBES;
pub(crate) use roster::Roster;
pub(crate) use series::{MeshPlace, Series};
