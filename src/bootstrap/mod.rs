//! How the ranks of a job find each other.
//!
//! A process first reads its rank, the job's size and the job's name from its launcher's variables or
//! from its `Config` ([`Launch`]). It opens its listeners and describes itself in a [`PeerInfo`]. The
//! [rendezvous] then gives every rank the [`MemberList`]: the peer infos of all ranks, in order. From
//! that list any rank can dial any other, which is the business of `transport`.

mod allgather;
mod blame;
mod info;
mod interface;
pub(crate) mod joiners;
mod launch;
mod launch_id;
pub(crate) mod launcher_address;
mod launchers;
mod names;
mod network;
pub(crate) mod rendezvous;
mod requests;
mod streams;

pub(crate) use crate::control::PeerId;
pub(crate) use allgather::{decode_infos, encode_info};
pub(crate) use blame::{announce_team, blame};
pub(crate) use info::{MemberList, PeerInfo, Survivors, connect_timeout, lost_while_connecting};
pub(crate) use interface::describe_interface;
pub(crate) use launch::{Launch, Role, check_place, explained, stays_on_one_machine};
pub use launchers::launcher;
pub(crate) use names::{live_ranks, rank_listener};
pub(crate) use network::{AddressBook, listener_of, require_named, require_network};
pub(crate) use requests::{
    Claimant, Request, ask_status, claim_rank, explain_timeout, is_rank_taken, spread_member_list,
};
pub(crate) use streams::{DataStream, StreamAddress, Streams};
