//! Who the members of a team are.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::bootstrap::PeerId;
use crate::error::Rank;

/// Each member's identity, and the numbers by which errors name it.
pub(crate) struct Roster {
    members: Vec<(PeerId, Rank)>,
    ranks: FxHashMap<PeerId, usize>,
}

impl Roster {
    pub fn new(members: Vec<(PeerId, Rank)>) -> Arc<Roster> {
        let ranks = members.iter().enumerate().map(|(rank, member)| (member.0, rank)).collect();
        Arc::new(Roster { members, ranks })
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn member(&self, rank: usize) -> (PeerId, Rank) {
        self.members[rank]
    }

    pub fn rank_of(&self, peer: PeerId) -> Option<usize> {
        self.ranks.get(&peer).copied()
    }
}
