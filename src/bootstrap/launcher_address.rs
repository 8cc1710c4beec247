//! Where `unisono run` listens for hints from its ranks. The command compiles this file too.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;

/// The address for `job`, and what a hint must start with. Anyone can see a socket's name, so that
/// holds only half of the job's id, and the other half vouches for the sender.
pub fn launcher_address(job: &str) -> Option<(SocketAddr, &str)> {
    let (name, proof) = job.split_at_checked(16)?;
    Some((SocketAddr::from_abstract_name(format!("unisono/launcher/{name}")).ok()?, proof))
}
