//! The names of a job's Unix sockets, in the abstract namespace. They all start with the user's id.

use std::io;

use super::info::PeerInfo;
use super::launch::Launch;
use crate::control::Address;
use crate::{digest, os};

const ROOT: &str = "unisono/";

fn prefix() -> String {
    format!("{ROOT}{}/", os::process::user_id())
}

/// What the names of ranks' listeners begin with: those of one job, or of all jobs.
fn prefix_of_ranks(job: Option<&str>) -> String {
    let job = job.map(|job| format!("{:016x}/", digest::chain(0, job)));
    format!("{}rank/{}", prefix(), job.unwrap_or_default())
}

/// Where a rank listens for the processes of its own machine.
pub(crate) fn rank_listener(info: &PeerInfo) -> Address {
    Address::Unix(format!("{}{:016x}", prefix_of_ranks(Some(&info.job)), info.identity))
}

/// The listeners of this user's ranks on this machine: those of one job, or of all jobs.
pub(crate) fn live_ranks(job: Option<&str>) -> io::Result<Vec<Address>> {
    Ok(os::socket::abstract_names(&prefix_of_ranks(job))?.into_iter().map(Address::Unix).collect())
}

/// Another user who runs ranks of a job of this name on this machine.
pub(super) fn other_user_of(job: &str) -> Option<u32> {
    let own = prefix_of_ranks(Some(job));
    let (names, end) = (os::socket::abstract_names(ROOT).ok()?, own.strip_prefix(&prefix())?);
    names.iter().filter(|name| !name.starts_with(&own)).find_map(|name| {
        let (user, rest) = name.strip_prefix(ROOT)?.split_once('/')?;
        user.parse().ok().filter(|_| rest.starts_with(end))
    })
}

/// The rendezvous of a job on one machine.
pub(super) fn rendezvous(job: &str) -> Address {
    Address::Unix(format!("{}job/{:016x}", prefix(), digest::chain(0, job)))
}

/// Where a rank looks for the joiners that wait at the Unix socket `rendezvous`.
pub(super) fn monitor(rendezvous: &str) -> Address {
    Address::Unix(format!("{rendezvous}/waiting"))
}

/// Where the process that has a launch's rank listens, so that no other process takes that rank.
pub(super) fn rank_claim(launch: &Launch) -> Address {
    let Launch { job, rendezvous, id, rank, size, .. } = launch;
    let key = digest::chain(0, (job, rendezvous, id, rank, size));
    Address::Unix(format!("{}taken/{key:016x}", prefix()))
}
