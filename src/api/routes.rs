//! Where a team's ranks are and how they are reached, for `unisono doctor`.

use std::collections::HashMap;

use super::Comm;

/// The host of one rank.
pub struct HostOfRank {
    /// Its `UNISONO_HOST`, or else the name that its machine gives itself.
    pub name: String,
    /// The lowest rank on that host.
    pub first_rank: usize,
}

/// The host of each rank of the team. It needs no communication.
pub fn hosts_of_ranks(comm: &Comm) -> Vec<HostOfRank> {
    let hosts = comm.with_team(|team| {
        let (own, mut first_ranks) = (team.group.local.info.borrow(), HashMap::new());
        let host_of = |rank| {
            let info = team.group.peer(rank).map_or(&*own, |peer| &peer.info);
            let first_rank = *first_ranks.entry((&info.machine, &info.host)).or_insert(rank);
            HostOfRank { name: info.host.as_ref().unwrap_or(&info.hostname).clone(), first_rank }
        };
        (0..team.group.size()).map(host_of).collect()
    });
    hosts.unwrap_or_default()
}

/// The transport and the interfaces that carry data to `rank`, once some has passed.
pub fn route(comm: &Comm, rank: usize) -> String {
    comm.with_team(|team| team.group.peer(rank)?.route()).into_iter().flatten().collect()
}
