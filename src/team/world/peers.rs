//! Peers coming, speaking and going.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::World;
use crate::bootstrap::{Card, Identity};
use crate::engine::Pace;
use crate::error::{Error, Result};
use crate::shm::{Channel, Neighbour};
use crate::team::control::News;
use crate::team::peer::Route;
use crate::team::{Line, Message, Offer, Peer, SharedOffer};
use crate::ucx::Endpoint;

impl World {
    /// What the rank with `card` needs to pass data to this one.
    pub fn offer_to(&self, card: &Card) -> Result<Offer> {
        if self.has_shut_down() {
            return Err(Error::system("linking up", "the rank has left"));
        }
        if !self.is_neighbour(card) {
            return Ok(Offer::Ucx(self.ucx()?.address()?));
        }
        let place =
            self.host()?.reserve_place().map_err(|error| self.system_error("linking up", error))?;
        let (segment, doorbell) =
            (self.heap.segment().clone(), self.executor.alarm.doorbell.clone());
        let offer = SharedOffer { segment, doorbell, introduction: place.introduction() };
        self.places.borrow_mut().insert(card.identity, place);
        Ok(Offer::Shared(offer))
    }

    /// Takes up the offer of a rank to which this one has made its own.
    pub fn add_peer(&self, card: Card, line: Line, offer: Offer) -> Result<()> {
        let place = self.places.borrow_mut().remove(&card.identity);
        let route = match (offer, place) {
            (Offer::Shared(SharedOffer { segment, doorbell, introduction }), Some(place)) => {
                let neighbour = Neighbour::new(segment, doorbell, introduction);
                let neighbour =
                    Rc::new(neighbour.map_err(|error| self.system_error("linking up", error))?);
                Route::Shared(neighbour.clone(), Channel::new(place, neighbour))
            }
            (Offer::Ucx(address), None) if !self.has_shut_down() => {
                Route::Ucx(Endpoint::new(self.ucx()?, card.identity, address))
            }
            _ => return Err(Error::system("linking up", "the rank has left")),
        };
        let (gone, asked_at) = (RefCell::new(None), Cell::new(None));
        self.peers
            .borrow_mut()
            .insert(card.identity, Rc::new(Peer { card, line, route, gone, asked_at }));
        Ok(())
    }

    pub fn note_linking(&self, outcome: Result<()>) {
        self.linking.send_modify(|last| *last = outcome.and(last.clone()));
    }

    pub fn peer(&self, identity: Identity) -> Option<Rc<Peer>> {
        self.peers.borrow().get(&identity).cloned()
    }

    pub fn pace(&self) -> Pace {
        let peers = self.peers.borrow();
        let alive = || peers.values().filter(|peer| !peer.is_gone());
        Pace {
            is_crowded: self.card.borrow().is_crowded_by(alive().map(|peer| &peer.card)),
            shares_threads: alive().any(|peer| matches!(peer.line, Line::Local(..))),
        }
    }

    pub fn receive(&self, from: Identity, message: Message) {
        let Some(peer) = self.peer(from) else { return };
        peer.asked_at.set(None);
        let Message::Team { team: id, from: rank, news } = message else { return };
        let is_sender = |peer: &Rc<Peer>| peer.card.identity == from;
        match self.team_named(id) {
            Some(team) if rank < team.size() && team.peer(rank).is_some_and(is_sender) => {
                team.hear(rank, news);
                self.remove_if_deserted(&team);
            }
            _ if matches!(news, News::Position { asks: true, .. }) => peer.tell(Message::Alive),
            _ if self.forming.get() > 0 => {
                self.early.borrow_mut().push((from, Message::Team { team: id, from: rank, news }));
            }
            _ => {}
        }
    }

    /// A peer's link has ended.
    pub fn lose(&self, identity: Identity, reason: String) {
        let Some(peer) = self.peer(identity) else { return };
        peer.gone.replace(Some(reason));
        peer.asked_at.set(None);
        let teams: Vec<_> = self.teams.borrow().iter().map(|(_, team)| team.clone()).collect();
        teams.iter().for_each(|team| self.apply_losses(team));
        self.forget_the_gone();
    }

    /// A forming team may still name a peer that has gone.
    pub(super) fn forget_the_gone(&self) {
        if self.forming.get() == 0 {
            self.peers.borrow_mut().retain(|_, peer| !peer.is_gone());
        }
    }
}
