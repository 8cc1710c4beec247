//! What `unisono run` and its ranks tell each other.
//!
//! The variables are not settings, so their names lie outside `UNISONO_*`.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;

/// Tells launches apart: the job's name, or with `--nodes` a digest of the command.
pub const RUN_ID: &str = "UNISONORUN_ID";
/// A rank whose team fails names the culprit at this id's [`launcher_address`].
pub const RUN_FAILURES: &str = "UNISONORUN_FAILURES";
/// Set if failed ranks are started again. A rank announces its team at this id's [`launcher_address`].
pub const RUN_RESTARTS: &str = "UNISONORUN_RESTARTS";
/// Set for a process that the launcher has started to join its job in place of a failed rank.
pub const RUN_REPLACEMENT: &str = "UNISONORUN_REPLACEMENT";

/// The address for `job`, and what a hint must start with. Anyone can see a socket's name, so that
/// holds only half of the job's id, and the other half vouches for the sender.
pub fn launcher_address(job: &str) -> Option<(SocketAddr, &str)> {
    let (name, proof) = job.split_at_checked(16)?;
    Some((SocketAddr::from_abstract_name(format!("unisono/launcher/{name}")).ok()?, proof))
}
