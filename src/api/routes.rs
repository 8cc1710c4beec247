//! Where a team's ranks are and how they are reached, for `unisono doctor`.

use std::collections::HashMap;

use super::Comm;
use crate::bootstrap::PeerInfo;

/// The host of one rank.
pub struct HostOfRank {
    /// Its `UNISONO_HOST`, or else the name that its machine gives itself.
    pub name: String,
    /// The lowest rank on that host.
    pub first_rank: usize,
}

/// The host of each rank of the team. It needs no communication.
pub fn hosts_of_ranks(comm: &Comm) -> Vec<HostOfRank> {
    let hosts_of = |infos: &[&PeerInfo]| {
        let mut first_ranks = HashMap::new();
        let hosts = infos.iter().enumerate().map(|(rank, info)| HostOfRank {
            name: info.host.as_ref().unwrap_or(&info.hostname).clone(),
            first_rank: *first_ranks.entry((&info.machine, &info.host)).or_insert(rank),
        });
        hosts.collect()
    };
    comm.with_team(|team| team.group.with_infos(hosts_of)).unwrap_or_default()
}

/// The transport and the interfaces that carry data to `rank`, once some has passed.
pub fn route(comm: &Comm, rank: usize) -> String {
    comm.with_team(|team| team.group.peer(rank)?.route()).into_iter().flatten().collect()
}
