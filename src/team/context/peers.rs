//! Passes what happens to a rank's peers on to the layer that it concerns.

use std::io;
use std::rc::Rc;

use futures::FutureExt;

use super::{RankContext, quarantine};
use crate::control::{ControlMessage, Message, Topic};
use crate::error::{Error, Loss};
use crate::fault;
use crate::p2p::JobNotice;
use crate::team::Team;
use crate::team::verdict::Verdict;
use crate::transport::{Connector, Peer, PeerEvents, Peers};

impl ControlMessage for fault::Message {
    const TOPIC: Topic = Topic(b'f');
}

impl PeerEvents for RankContext {
    fn peers(&self) -> &Peers {
        &self.local.peers
    }

    fn on_connected(&self, peer: &Peer) {
        self.drive(|machine, view| machine.channel_opened(view, peer.info.identity));
        self.job.messages.on_connected();
        self.teams.joined().iter().for_each(|team| team.messages.on_connected());
        if self.admitted.borrow_mut().remove(&peer.info.identity) {
            self.admit(peer);
        }
    }

    fn on_message(&self, peer: &Peer, message: &Message) -> io::Result<()> {
        match message.topic {
            fault::Message::TOPIC => {
                let message = message.decode()?;
                self.drive(|machine, view| machine.receive(view, peer.info.identity, message));
            }
            JobNotice::TOPIC => self.job.hear(peer, message.decode()?),
            Verdict::TOPIC => self.note_verdict(message.decode()?),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
        Ok(())
    }

    fn on_lost(&self, peer: &Peer, loss: Loss, reason: &str) {
        let is_reader = |peer: &Rc<Peer>| peer.is_cut_off() && peer.is_near();
        if let Some(peer) = self.local.peers.get(peer.info.identity).filter(is_reader) {
            let (Connector(engine), identity) = (self.connector(), peer.info.identity);
            let release = move |()| engine.with(|context| context.quarantine.release(identity));
            self.local.peers.tasks.spawn(quarantine::end_of(peer.info.clone()).map(release));
            self.quarantine.add_peer(peer);
        }
        self.drive(|machine, view| machine.peer_lost(view, peer.info.identity, loss, reason));
        self.admitted.borrow_mut().remove(&peer.info.identity);
        self.job.on_lost(peer, reason);
        self.note_verdict(Verdict::Doubtful);
        self.forget_lost_peers();
    }

    fn on_connect_failure(&self, error: &Error) {
        let may_need_connection = |team: &Team| {
            let mut peers = (0..team.group.size()).flat_map(|rank| team.group.peer(rank));
            peers.any(|peer| peer.awaits_endpoint())
        };
        let teams = self.teams.joined();
        teams
            .iter()
            .filter(|it| may_need_connection(it))
            .for_each(|it| it.group.fail(error.clone()));
    }
}
