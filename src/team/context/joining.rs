//! What a running rank does to take joiners in, when its team grows.

use std::time::Duration;

use futures::FutureExt;
use futures::future::RemoteHandle;
use serde::{Deserialize, Serialize};

use super::RankContext;
use crate::bootstrap::{MemberList, PeerInfo, rendezvous};
use crate::control::{ControlMessage, Topic};
use crate::error::Result;
use crate::transport::Connector;

/// Tells a joiner that the team has agreed to take it in.
#[derive(Serialize, Deserialize)]
pub(super) struct Welcome;

impl ControlMessage for Welcome {
    const TOPIC: Topic = Topic(b'w');
}

impl RankContext {
    /// Runs `work` where sockets and timers work. Dropping the handle cancels it.
    pub fn on_progress_thread<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> RemoteHandle<T> {
        let (Connector(engine), (work, result)) = (self.connector(), work.remote_handle());
        // The pass lets an operation that awaits the result see it.
        self.local.peers.tasks.spawn(work.map(move |()| engine.update(|_| ())));
        result
    }

    fn connector(&self) -> Connector<RankContext> {
        Connector(self.engine.upgrade().expect("the context is reached through its engine"))
    }

    /// Whether this rank can hold the rendezvous at which joiners register.
    pub fn can_admit_joiners(&self) -> bool {
        let addresses = self.local.peers.addresses.get();
        addresses.is_some_and(|it| it.can_hold_rendezvous(&self.local.info.borrow()))
    }

    /// Holds the rendezvous until `room` joiners have come or `wait` has passed, and tells them that
    /// they are to follow the ranks of `list`. Only for a rank that [can](Self::can_admit_joiners).
    pub fn admit_joiners(
        &self,
        list: MemberList,
        room: usize,
        wait: Duration,
    ) -> RemoteHandle<Result<Vec<PeerInfo>>> {
        let (own, limit) = (self.local.peers.own_info(), self.local.config.timeout);
        let addresses =
            self.local.peers.addresses.get().expect("the rank has a rendezvous").clone();
        self.on_progress_thread(async move {
            rendezvous::admit_joiners(&addresses, &own, list, room, wait, limit).await
        })
    }

    /// Connects with the joiners, which are the ranks of `infos` from `first_joiner` on.
    pub fn connect_joiners(
        &self,
        infos: Vec<PeerInfo>,
        first_joiner: usize,
    ) -> RemoteHandle<Result<()>> {
        let (connector, limit) = (self.connector(), self.local.config.timeout);
        self.local.peers.clear_failure();
        self.on_progress_thread(async move {
            connector.connect_all(&infos, &Vec::from_iter(first_joiner..infos.len()), limit).await
        })
    }
}
