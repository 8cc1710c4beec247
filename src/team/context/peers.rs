//! Passes what happens to a rank's peers on to the layer that it concerns.

use std::io;

use super::RankContext;
use super::joining::Welcome;
use crate::control::{ControlMessage, Message, Topic};
use crate::engine::Pace;
use crate::error::{Error, Loss};
use crate::fault;
use crate::team::Team;
use crate::transport::{Peer, PeerEvents, Peers};

impl ControlMessage for fault::Message {
    const TOPIC: Topic = Topic(b'f');
}

impl PeerEvents for RankContext {
    fn peers(&self) -> &Peers {
        &self.local.peers
    }

    fn on_connected(&self, peer: &Peer) {
        self.drive(|machine, _| machine.channel_opened(peer.info.identity));
    }

    fn on_message(&self, peer: &Peer, message: &Message) -> io::Result<()> {
        match message.topic {
            fault::Message::TOPIC => {
                let message = message.decode()?;
                self.drive(|machine, view| machine.receive(view, peer.info.identity, message));
            }
            Welcome::TOPIC => drop(self.is_welcome.send_replace(true)),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
        Ok(())
    }

    fn on_lost(&self, peer: &Peer, loss: Loss, reason: &str) {
        self.drive(|machine, view| machine.peer_lost(view, peer.info.identity, loss, reason));
        self.forget_lost_peers();
    }

    fn on_connect_failure(&self, error: &Error) {
        let may_need_connection = |team: &Team| {
            let mut peers = (0..team.group.size()).flat_map(|rank| team.group.peer(rank));
            peers.any(|peer| peer.awaits_endpoint())
        };
        self.teams_where(may_need_connection)
            .iter()
            .for_each(|team| team.group.fail(error.clone()));
    }
}

impl RankContext {
    /// Whether this rank shares its cores or its threads with the peers that it has now.
    pub(super) fn pace(&self) -> Pace {
        let peers = self.local.peers.all();
        let alive = || peers.iter().filter(|peer| !peer.is_lost());
        Pace {
            is_crowded: self.local.info.borrow().is_crowded_by(alive().map(|peer| &peer.info)),
            shares_threads: alive().any(|peer| peer.is_in_process()),
        }
    }

    /// Lost peers are kept while a team is forming, because its member list may name them.
    pub(super) fn forget_lost_peers(&self) {
        if !self.machine.borrow().is_forming() {
            self.local.peers.forget_lost();
        }
    }
}
