//! The link between a team's hosts, as every member works it out from the same peer infos.

use super::Group;
use crate::select::Link;

/// What the members' peer infos say about the network between them.
#[derive(Clone, Copy)]
pub(super) struct TeamLink {
    shares_memory: bool,
    link: Link,
}

impl Group {
    /// What messages between the members cost. It is the same on all of them.
    pub fn link(&self) -> Link {
        self.team_link().link
    }

    /// Whether all members reach each other through shared memory.
    pub fn shares_memory(&self) -> bool {
        self.team_link().shares_memory
    }

    fn team_link(&self) -> &TeamLink {
        self.link.get_or_init(|| {
            let config = &self.local.config;
            let (shares_memory, link) = self.with_infos(|infos| {
                let own = infos[self.rank];
                let link = match infos.iter().all(|info| info.machine == own.machine) {
                    true => Link::LOOPBACK,
                    false => Link::among(infos.iter().filter_map(|info| info.interface)),
                };
                (infos.iter().all(|info| info.is_shm_peer(own, config)), link)
            });
            // The rules' figures describe the network, which such a team does not use.
            let link = if shares_memory { link } else { config.algorithms.link(link) };
            TeamLink { shares_memory, link }
        })
    }
}
