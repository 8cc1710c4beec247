//! What a rank's teams do when its peers connect, send control messages and are lost.

use std::io;
use std::rc::Rc;

use super::RankContext;
use super::joining::Welcome;
use crate::control::{self, ControlMessage, Loss};
use crate::engine::Pace;
use crate::error::Error;
use crate::team::control::News;
use crate::team::{Message, Team};
use crate::transport::{Peer, PeerEvents, Peers};

/// How many teams' partings are kept for ranks that may yet call. Beyond that they are all called.
const MOST_PARTINGS: usize = 1024;

impl PeerEvents for RankContext {
    fn peers(&self) -> &Peers {
        &self.local.peers
    }

    fn on_connected(&self, peer: &Rc<Peer>) {
        for (_, team) in self.teams.borrow().iter() {
            team.health_news().into_iter().for_each(|news| peer.tell(&team.message(news)));
        }
        self.partings.borrow().iter().for_each(|parting| peer.tell(parting));
    }

    fn on_message(&self, peer: &Rc<Peer>, message: &control::Message) -> io::Result<()> {
        self.asked_at.borrow_mut().remove(&peer.info.identity);
        match message.topic {
            Message::TOPIC => self.receive(peer, message.decode()?),
            Welcome::TOPIC => drop(self.is_welcome.send_replace(true)),
            _ => {}
        }
        Ok(())
    }

    fn on_lost(&self, peer: &Rc<Peer>) {
        self.asked_at.borrow_mut().remove(&peer.info.identity);
        let teams: Vec<_> = self.teams.borrow().iter().map(|(_, team)| team.clone()).collect();
        teams.iter().for_each(|team| self.apply_losses(team));
        if self.forming.get() == 0 {
            self.local.peers.forget_lost();
        }
    }

    fn on_connect_failure(&self, error: &Error) {
        let is_concerned = |team: &Team| team.others().any(|other| other.2.awaits_endpoint());
        self.teams_where(is_concerned).iter().for_each(|team| team.fail(error.clone()));
    }
}

impl RankContext {
    pub(super) fn pace(&self) -> Pace {
        let peers = self.local.peers.all();
        let alive = || peers.iter().filter(|peer| !peer.is_lost());
        Pace {
            is_crowded: self.local.info.borrow().is_crowded_by(alive().map(|peer| &peer.info)),
            shares_threads: alive().any(|peer| peer.is_in_process()),
        }
    }

    fn receive(&self, peer: &Rc<Peer>, message: Message) {
        match message {
            Message::Team { team, from: rank, news } => self.receive_news(peer, team, rank, news),
            Message::Waits(waits) => {
                drop(self.peer_waits.borrow_mut().insert(peer.info.identity, waits))
            }
            Message::Alive => {}
            Message::Stranger { team } => {
                if let Some(team) = self.team_named(team)
                    && let Some(rank) = team.present().find(|&rank| team.is_peer(rank, peer))
                {
                    team.lose(rank, Loss::Silent, "it failed before it had joined the team");
                    self.remove_if_deserted(&team);
                }
            }
        }
    }

    fn receive_news(&self, peer: &Rc<Peer>, id: u64, rank: usize, news: News) {
        let (is_question, is_forming) =
            (matches!(news, News::Position { asks: true, .. }), self.forming.get() > 0);
        match self.team_named(id) {
            Some(team) if team.is_peer(rank, peer) => {
                team.hear(rank, news);
                self.remove_if_deserted(&team);
            }
            _ if is_question && is_forming => peer.tell(&Message::Alive),
            _ if is_question => peer.tell(&Message::Stranger { team: id }),
            _ if is_forming => {
                self.early.borrow_mut().push((peer.clone(), id, rank, news));
            }
            _ => {}
        }
    }

    /// Takes in the news that was kept, of which some may be for a team that has just formed.
    pub(super) fn receive_early_news(&self) {
        for (peer, id, rank, news) in self.early.take() {
            self.receive_news(&peer, id, rank, news);
        }
    }

    /// Keeps the news that this rank has left `team`, for members that are not linked yet.
    pub(in crate::team) fn keep_parting(&self, team: &Team, news: News) {
        let is_unlinked = |peer: &Peer| !peer.is_connected() && !peer.is_lost();
        let (peers, mut partings) = (self.local.peers.all(), self.partings.borrow_mut());
        if team.others().any(|other| is_unlinked(other.2)) {
            partings.push(team.message(news));
        } else if !partings.is_empty() && !peers.iter().any(|peer| is_unlinked(peer)) {
            partings.clear();
        }
        if partings.len() >= MOST_PARTINGS {
            peers.iter().for_each(|peer| peer.connect());
        }
    }

    pub(in crate::team) fn waits_of(&self, peer: &Peer) -> Vec<crate::team::cycles::Wait> {
        self.peer_waits.borrow().get(&peer.info.identity).cloned().unwrap_or_default()
    }

    pub(in crate::team) fn asked_at(&self, peer: &Peer) -> Option<std::time::Duration> {
        self.asked_at.borrow().get(&peer.info.identity).copied()
    }
}
