//! How ranks find each other and stay in touch.
//!
//! Each rank opens a [`Door`] and describes itself on a [`PeerInfo`]. The peer infos are exchanged at a
//! [rendezvous]. Then a pair of ranks can make a [`Link`], which carries a few control messages
//! and, by closing, the news of a death. Ranks on one machine use abstract Unix sockets, which
//! leave no file behind; only a job on several machines opens a port.

mod ancestors;
mod blame;
mod door;
mod greeting;
mod info;
mod launch;
mod launch_id;
pub(crate) mod launcher_address;
mod launchers;
mod link;
mod network;
pub(crate) mod rendezvous;
pub(crate) mod socket;
pub(crate) mod timer;

pub(crate) use ancestors::ancestor_ids;
pub(crate) use blame::{announce_team, blame};
pub(crate) use door::{Address, Door};
pub(crate) use greeting::Credentials;
pub(crate) use info::{PeerId, PeerInfo};
pub(crate) use launch::{Launch, check_place, explained};
pub use launchers::launcher;
pub(crate) use link::Link;
pub(crate) use network::{
    Meeting, check_devices, is_written_as_loopback, require_named, require_network,
};
pub(crate) use socket::Socket;
