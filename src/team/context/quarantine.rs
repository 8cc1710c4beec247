//! Keeping shared memory for the ranks of this host that have been cut off, until they have ended.
//!
//! Such a rank may only be frozen. When it wakes, it goes on reading this rank's rings and control
//! blocks, so those must not be reused. Its control channel says nothing more about it, but its listener
//! is open for exactly as long as it can read.

use std::cell::RefCell;
use std::io::ErrorKind::ConnectionRefused;
use std::rc::Rc;
use std::time::Duration;

use crate::bootstrap::{PeerId, PeerInfo, rank_listener};
use crate::team::Team;
use crate::transport::Peer;

/// How often a rank that has woken is asked whether it is still there.
const PERIOD: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Quarantine {
    peers: RefCell<Vec<Rc<Peer>>>,
    /// The teams that all members have left, but for some of those peers.
    teams: RefCell<Vec<Rc<Team>>>,
}

impl Quarantine {
    pub fn add_peer(&self, peer: Rc<Peer>) {
        self.peers.borrow_mut().push(peer);
    }

    /// Frees the shared memory of `team` as soon as none of its members can read it.
    pub fn add_team(&self, team: Rc<Team>) {
        self.teams.borrow_mut().push(team);
        self.retire_teams();
    }

    /// Frees what has been kept for a peer that has ended.
    pub fn release(&self, identity: PeerId) {
        let is_it = |peer: &mut Rc<Peer>| peer.info.identity == identity;
        self.peers.borrow_mut().extract_if(.., is_it).for_each(|peer| peer.retire());
        self.retire_teams();
    }

    fn retire_teams(&self) {
        let is_unread = |team: &mut Rc<Team>| {
            let mut members = (0..team.group.size()).filter_map(|rank| team.group.peer(rank));
            !members.any(|member| self.peers.borrow().iter().any(|it| Rc::ptr_eq(it, member)))
        };
        let unread = Vec::from_iter(self.teams.borrow_mut().extract_if(.., is_unread));
        unread.into_iter().for_each(|team| team.backends.retire());
    }

    /// Lets go of everything. The memory then stays until the segment's last user closes the segment.
    pub fn clear(&self) {
        drop((self.peers.take(), self.teams.take()));
    }
}

/// Waits until a rank of this machine has ended, or has left its last team. A frozen rank leaves the
/// dial waiting.
pub(super) async fn end_of(rank: PeerInfo) {
    let listener = rank_listener(&rank);
    while !listener.connect().await.is_err_and(|error| error.kind() == ConnectionRefused) {
        tokio::time::sleep(PERIOD).await;
    }
}
