//! What a running rank does to take joiners in, when its team grows.

use std::time::Duration;

use futures::future::RemoteHandle;

use super::context::RankContext;
use crate::bootstrap::{MemberList, PeerInfo, rendezvous};
use crate::error::Result;

/// The steps of `grow` that need the rendezvous and new connections.
pub(crate) struct Admission<'a>(pub &'a RankContext);

impl Admission<'_> {
    /// Whether this rank can hold the rendezvous at which joiners register.
    pub fn can_admit_joiners(&self) -> bool {
        let addresses = self.0.local.peers.addresses.get();
        addresses.is_some_and(|it| it.can_hold_rendezvous(&self.0.local.info.borrow()))
    }

    /// Holds the rendezvous until `room` joiners have come or `wait` has passed, and tells them that
    /// they are to follow the ranks of `list`. Only for a rank that [can](Self::can_admit_joiners).
    pub fn admit_joiners(
        &self,
        list: MemberList,
        room: usize,
        wait: Duration,
    ) -> RemoteHandle<Result<Vec<PeerInfo>>> {
        let (own, limit) = (self.0.local.peers.own_info(), self.0.local.config.timeout);
        let addresses =
            self.0.local.peers.addresses.get().expect("the rank has a rendezvous").clone();
        let peers = self.0.local.peers.all();
        let alive = peers.iter().filter(|peer| peer.is_connected() && self.0.job.has_member(peer));
        let others = alive.map(|peer| peer.info.rank).collect();
        self.0.on_progress_thread(async move {
            rendezvous::admit_joiners(&addresses, &own, (list, others), room, wait, limit).await
        })
    }

    /// Connects with the joiners, which are the ranks of `infos` from `first_joiner` on.
    pub fn connect_joiners(
        &self,
        infos: Vec<PeerInfo>,
        first_joiner: usize,
    ) -> RemoteHandle<Result<()>> {
        let (connector, limit) = (self.0.connector(), self.0.local.config.timeout);
        self.0.local.peers.clear_failure();
        self.0.on_progress_thread(async move {
            connector.connect_all(&infos, &Vec::from_iter(first_joiner..infos.len()), limit).await
        })
    }
}
