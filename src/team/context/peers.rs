//! Peers coming, speaking and going.

use std::rc::Rc;

use super::RankContext;
use crate::bootstrap::{PeerId, PeerInfo};
use crate::engine::Pace;
use crate::error::{Error, Result};
use crate::fault::Loss;
use crate::team::peer::Route;
use crate::team::{Line, Message, Offer, Peer};
use crate::transport::shm::{Channel, ShmPeer};
use crate::transport::ucx::Endpoint;

impl RankContext {
    /// What the shared-memory peer with `info` needs to pass data to this rank.
    pub fn offer_to(&self, info: &PeerInfo) -> Result<Offer> {
        self.check_is_running()?;
        let place =
            self.host()?.reserve_place().map_err(|error| self.system_error("linking up", error))?;
        let (segment, doorbell) =
            (self.heap.segment().clone(), self.executor.alarm.doorbell.clone());
        let offer = Offer { segment, doorbell, introduction: place.introduction() };
        self.places.borrow_mut().insert(info.identity, place);
        Ok(offer)
    }

    /// Takes up the offer of a rank to which this one has made its own.
    pub fn add_shm_peer(&self, info: PeerInfo, line: Line, offer: Offer) -> Result<()> {
        self.check_is_running()?;
        let place = self.places.borrow_mut().remove(&info.identity);
        let place = place.ok_or_else(|| Error::system("linking up", "a rank came twice"))?;
        let shm_peer = ShmPeer::new(offer.segment, offer.doorbell, offer.introduction);
        let shm_peer = Rc::new(shm_peer.map_err(|error| self.system_error("linking up", error))?);
        self.add_peer(info, line, Route::Shared(shm_peer.clone(), Channel::new(place, shm_peer)));
        Ok(())
    }

    pub(super) fn add_peer(&self, info: PeerInfo, line: Line, route: Route) {
        let (gone, parting, probing) = Default::default();
        let peer = Peer { info, line: line.into(), route, gone, parting, probing };
        self.peers.borrow_mut().insert(peer.info.identity, Rc::new(peer));
    }

    pub fn note_linking(&self, outcome: Result<()>) {
        self.linking.send_modify(|last| *last = outcome.and(last.clone()));
    }

    pub fn peer(&self, identity: PeerId) -> Option<Rc<Peer>> {
        self.peers.borrow().get(&identity).cloned()
    }

    pub(super) fn pace(&self) -> Pace {
        let peers = self.peers.borrow();
        let alive = || peers.values().filter(|peer| !peer.is_gone());
        Pace {
            is_crowded: self.info.borrow().is_crowded_by(alive().map(|peer| &peer.info)),
            shares_threads: alive().any(|peer| peer.is_local()),
        }
    }

    pub fn receive(&self, from: PeerId, message: Message) {
        let Some(peer) = self.peer(from).filter(|peer| !peer.is_gone()) else { return };
        match message {
            Message::Fault(message) => {
                self.drive(|machine, view| machine.receive(view, from, message))
            }
            Message::Hello { address } => {
                if let (Some(remote), Ok(worker)) = (peer.remote(), self.ucx()) {
                    remote.open(Endpoint::new(worker, from, address));
                    self.executor.note_progress();
                }
                self.note_linking(Ok(()));
            }
            Message::Connect => peer.hear_connect(&self.executor),
            Message::Connected => {
                peer.remote().inspect(|remote| remote.hear_connected());
                self.executor.note_progress();
            }
            Message::Probe => peer.send_probe(&self.executor),
            Message::Probed => peer.probing.note_sent(self.now()),
            Message::Parting { has_farewell } => peer.hear_parting(has_farewell, &self.executor),
            Message::Welcome => drop(self.is_welcome.send_replace(true)),
            Message::Expelled => {
                peer.hang_up();
                self.lose(from, Loss::Silent, "it has gone on without this rank".into());
            }
        }
    }

    /// Breaks with a peer that may still be running, in all teams.
    pub fn expel(&self, peer: &Peer) {
        peer.tell(Message::Expelled);
        self.lose(peer.info.identity, Loss::Silent, "it was expelled as silent or late".into());
    }

    /// No more will be heard from a peer. The first reason stays.
    pub fn lose(&self, identity: PeerId, loss: Loss, reason: String) {
        let Some(peer) = self.peer(identity).filter(|peer| !peer.is_gone()) else { return };
        peer.remote().inspect(|remote| remote.fail(&reason));
        if loss == Loss::Silent {
            self.cut_off.borrow_mut().insert(identity);
        }
        peer.gone.replace(Some((loss, reason.clone())));
        self.note_linking(Ok(()));
        self.drive(|machine, view| machine.peer_lost(view, identity, loss, &reason));
        self.forget_the_gone();
    }

    /// A forming team may still name a peer that has gone.
    pub(super) fn forget_the_gone(&self) {
        if !self.machine.borrow().is_forming() {
            self.peers.borrow_mut().retain(|_, peer| !peer.is_gone());
        }
    }
}
