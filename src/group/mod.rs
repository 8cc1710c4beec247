//! Who is in a team, and what this rank has for reaching them.
//!
//! The layers below `team` get a [`Group`] and never the team itself, so each of them must own the
//! state that it needs.

mod local;

use std::fmt::Display;
use std::rc::Rc;

pub(crate) use local::LocalRank;

use crate::engine::Executor;
use crate::error::{Error, Rank};
use crate::observe::{Counters, Timeline};
use crate::team::Peer;

/// The ordered ranks of one team, as one of them sees them.
pub(crate) struct Group {
    /// The same on all its ranks, and on no other team.
    pub id: u64,
    pub rank: usize,
    pub local: Rc<LocalRank>,
    pub counters: Counters,
    pub timeline: Timeline,
    /// `None` for this rank.
    peers: Vec<Option<Rc<Peer>>>,
    /// Each member's rank in the user's team, if the library has made this one for its own calls.
    users_ranks: Option<Vec<usize>>,
}

impl Group {
    pub fn new(
        id: u64,
        local: Rc<LocalRank>,
        peers: Vec<Option<Rc<Peer>>>,
        users_ranks: Option<Vec<usize>>,
    ) -> Group {
        let rank = peers.iter().position(Option::is_none).expect("a rank is in its own team");
        let timeline = local.trace.as_ref().map(|trace| trace.add_team(rank, peers.len()));
        let (counters, timeline) = (Counters::new(peers.len()), timeline.unwrap_or_default());
        Group { id, rank, local, counters, timeline, peers, users_ranks }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    #[inline]
    pub fn executor(&self) -> &Executor {
        &self.local.executor
    }

    /// The member with that rank, or `None` for this one.
    #[inline]
    pub fn peer(&self, rank: usize) -> Option<&Rc<Peer>> {
        self.peers[rank].as_ref()
    }

    pub fn is_on_another_host(&self, rank: usize) -> bool {
        self.peer(rank).is_some_and(|peer| !peer.info.shares_host_with(&self.local.info.borrow()))
    }

    /// The number that the launcher gave a member.
    pub fn job_rank(&self, rank: usize) -> usize {
        self.peer(rank).map_or_else(|| self.local.info.borrow().rank, |peer| peer.info.rank)
    }

    pub fn job_ranks(&self, ranks: &[usize]) -> Vec<usize> {
        ranks.iter().map(|&rank| self.job_rank(rank)).collect()
    }

    /// A member as the user's errors name it.
    pub fn named(&self, rank: usize) -> Rank {
        let in_team = self.users_ranks.as_ref().map_or(rank, |ranks| ranks[rank]);
        Rank { in_team, in_job: self.job_rank(rank) }
    }

    /// The error with which this rank gives up.
    pub fn aborted(&self, reason: impl Display) -> Error {
        Error::aborted(self.named(self.rank), reason)
    }

    /// `calls` are this rank's and the other's.
    pub fn mismatch(&self, other: usize, calls: [String; 2]) -> Error {
        Error::mismatch([self.named(self.rank), self.named(other)], calls)
    }

    /// Counts the bytes for `rank` if they go over a network.
    #[inline]
    pub fn count_sent(&self, rank: usize, bytes: usize) {
        if self.peer(rank).is_some_and(|peer| peer.shm_peer().is_none()) {
            self.counters.count_network_bytes(bytes);
        }
    }
}
