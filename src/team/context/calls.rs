//! Links with ranks on other hosts, which either side may ask for at any time.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::UnboundedSender;

use super::RankContext;
use crate::bootstrap::{Link, PeerId, PeerInfo};
use crate::error::{Error, Result};
use crate::team::peer::Route;
use crate::team::remote::Remote;
use crate::team::{Line, Message, Team};

/// The first words of the rank that is called.
#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Linked,
    /// As a rule the two have called each other, and the other call is the one that counts.
    NotNow,
    /// Another rank has the door by now.
    WrongRank,
}

impl RankContext {
    /// Makes peers of the ranks that are reached through UCX, and calls none of them.
    pub fn add_remotes(&self, infos: &[PeerInfo], caller: &UnboundedSender<PeerId>) -> Result<()> {
        let own = self.info.borrow().identity;
        let is_new = |info: &&PeerInfo| {
            info.identity != own && !self.is_shm_peer(info) && self.peer(info.identity).is_none()
        };
        let add = |info: &PeerInfo| self.add_remote(info.clone(), Line::Unused(caller.clone()));
        infos.iter().filter(is_new).try_for_each(add)
    }

    pub fn add_remote(&self, info: PeerInfo, line: Line) -> Result<()> {
        self.check_is_running()?;
        self.add_peer(info, line, Route::Ucx(Remote::new(&*self.ucx()?)));
        Ok(())
    }

    /// Replies to the rank with `info`, who asks for rank `to`. Returns whether they are now linked.
    pub fn take_call(&self, info: &PeerInfo, to: PeerId, link: &Arc<Link>) -> bool {
        let own = self.info.borrow().identity;
        let reply = match self.peer(info.identity) {
            _ if to != own => Reply::WrongRank,
            _ if self.cut_off.borrow().contains(&info.identity) => Reply::Linked,
            Some(peer) if peer.is_linked() || peer.is_gone() => Reply::NotNow,
            Some(peer) if peer.is_being_called() && own < info.identity => Reply::NotNow,
            Some(_) => Reply::Linked,
            // It has had the roster first.
            None => {
                let added = self.add_remote(info.clone(), Line::Calling(Vec::new()));
                let reply = if added.is_ok() { Reply::Linked } else { Reply::NotNow };
                self.note_linking(added);
                reply
            }
        };
        link.send(&reply);
        let is_linked = matches!(reply, Reply::Linked);
        if is_linked {
            self.attach(info.identity, link);
        }
        is_linked
    }

    /// Begins a link with all that the peer would have been told by now. The address comes last, so
    /// whoever has it has missed nothing.
    pub fn attach(&self, identity: PeerId, link: &Arc<Link>) {
        if self.check_is_running().is_err() {
            return;
        }
        // Silence would pass for death, and a rank that finds all others dead goes on alone.
        let Some(peer) = self.peer(identity).filter(|peer| !peer.is_gone()) else {
            return link.send(&Message::Expelled);
        };
        peer.attach(link.clone());
        self.drive(|machine, _| machine.channel_opened(identity));
        match self.hello() {
            Ok(hello) => peer.tell(hello),
            Err(error) => self.fail_to_link(error),
        }
    }

    /// What a peer needs to pass data to this rank through UCX.
    pub fn hello(&self) -> Result<Message> {
        Ok(Message::Hello { address: self.ucx()?.address()? })
    }

    /// This rank cannot make a link that it or a peer needs.
    pub fn fail_to_link(&self, error: Error) {
        let is_concerned = |team: &Team| {
            (0..team.size()).flat_map(|it| team.peer(it)).any(|it| it.is_yet_to_meet())
        };
        self.teams_where(is_concerned).iter().for_each(|team| team.fail(error.clone()));
        self.note_linking(Err(error));
    }
}
