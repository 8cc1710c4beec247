//! What a running rank does to take joiners in, and what it tells them.

use futures::future::RemoteHandle;

use super::context::RankContext;
use super::verdict::Verdict;
use crate::bootstrap::PeerInfo;
use crate::bootstrap::joiners::{self, Offer};
use crate::error::Result;
use crate::fault::adjacent_joiners;
use crate::transport::Connector;

/// The steps of `grow` and `recover` that need the rendezvous and new connections.
pub(crate) struct Admission<'a>(pub &'a RankContext);

impl Admission<'_> {
    /// How fit this rank is to admit joiners: 2 if it can hold the rendezvous, 1 if it can dial the
    /// holder, and 0 if the job has no rendezvous.
    pub fn fitness(&self) -> u8 {
        let addresses = self.0.local.peers.addresses.get().filter(|it| it.has_rendezvous());
        addresses.map_or(0, |it| 1 + u8::from(it.can_hold_rendezvous(&self.0.local.info.borrow())))
    }

    /// Makes an offer at the rendezvous, and returns the joiners that have been given the member list.
    /// Only for a rank that is [fit](Self::fitness).
    pub fn admit_joiners(&self, offer: Offer) -> RemoteHandle<Result<Vec<PeerInfo>>> {
        let (own, limit) = (self.0.local.peers.own_info(), self.0.local.config.timeout);
        let addresses =
            self.0.local.peers.addresses.get().expect("the rank has a rendezvous").clone();
        let Connector(engine) = self.0.connector();
        let live_ranks = move || engine.with(|context| context.job.live_ranks());
        self.0.on_progress_thread(async move {
            joiners::admit(&addresses, &own, offer, live_ranks, limit).await
        })
    }

    /// Tells joiners that have the member list that the team goes on without them, so they dial again.
    pub fn refuse(&self, joiners: &[PeerInfo]) {
        let peers = joiners.iter().filter_map(|info| self.0.local.peers.get(info.identity));
        peers.for_each(|peer| match peer.is_connected() {
            true => peer.tell(&Verdict::Refused),
            false => self.0.local.peers.expel(&peer, "the team has gone on without it".into()),
        });
    }

    /// Connects with those of the joiners that are on this host or will be its neighbours. This rank
    /// is `rank` of `infos`, and the joiners are those from `first_joiner` on.
    pub fn connect_joiners(
        &self,
        infos: Vec<PeerInfo>,
        rank: usize,
        first_joiner: usize,
    ) -> RemoteHandle<Result<()>> {
        let (connector, limit) = (self.0.connector(), self.0.local.config.timeout);
        self.0.local.peers.clear_failure();
        self.0.on_progress_thread(async move {
            let wanted = adjacent_joiners(rank, first_joiner, infos.len());
            connector.connect_all(&infos, &Vec::from_iter(wanted), limit).await
        })
    }
}
