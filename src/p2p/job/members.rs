//! Who holds each rank of the job, and the log of changes to that.

use std::collections::VecDeque;
use std::rc::Rc;

use crate::bootstrap::PeerId;
use crate::transport::Peer;

/// How many changes are kept for a stream that has fallen behind.
const KEPT_CHANGES: usize = 4096;

/// A change in who belongs to the job. See [`Job::membership`](crate::Job::membership).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MembershipChange {
    /// A rank has died, or has been given up because it was silent or could not be reached.
    #[non_exhaustive]
    Lost {
        /// Its rank in the job.
        rank: usize,
        /// What is known of its end.
        reason: String,
    },
    /// A rank has closed or dropped its last `Comm`.
    #[non_exhaustive]
    Left {
        /// Its rank in the job.
        rank: usize,
    },
    /// A process waits to be admitted by [`grow`](crate::Comm::grow) or
    /// [`recover`](crate::Comm::recover). It is reported once, within about half a second, unless a
    /// team admits it first. It is reported anew if a team begins to admit it and then fails.
    #[non_exhaustive]
    Waiting {
        /// The rank in the job that it would get if it alone were admitted now.
        rank: usize,
    },
    /// A process has been admitted, and can now be sent to.
    #[non_exhaustive]
    Joined {
        /// Its rank in the job.
        rank: usize,
    },
}

impl MembershipChange {
    /// The rank in the job that the change is about.
    pub fn rank(&self) -> usize {
        let (Self::Lost { rank, .. }
        | Self::Left { rank }
        | Self::Waiting { rank }
        | Self::Joined { rank }) = *self;
        rank
    }
}

/// What this rank knows about the holder of one rank of the job.
#[derive(Default)]
pub(super) struct Member {
    /// `None` for this rank, and once nothing more can be read from the holder.
    pub peer: Option<Rc<Peer>>,
    /// How the holder went, or `None` while it is present.
    pub departure: Option<MembershipChange>,
}

#[derive(Default)]
pub(super) struct Members {
    /// By rank in the job.
    pub all: Vec<Member>,
    log: VecDeque<MembershipChange>,
    /// How many changes have been dropped from the front of the log.
    forgotten: u64,
}

impl Members {
    /// The rank that the process `identity` holds, or held until a moment ago.
    pub fn rank_of(&self, peer: &Peer) -> Option<usize> {
        let rank = peer.info.rank;
        self.is_held_by(rank, peer.info.identity).then_some(rank)
    }

    pub fn is_held_by(&self, rank: usize, identity: PeerId) -> bool {
        let peer = self.all.get(rank).and_then(|member| member.peer.as_ref());
        peer.is_some_and(|peer| peer.info.identity == identity)
    }

    /// Makes room for `rank`. The ranks that this skips count as lost before this rank joined.
    pub fn entry(&mut self, rank: usize) -> &mut Member {
        for rank in self.all.len()..=rank {
            let reason = "it was not in the job when this rank joined".into();
            let departure = Some(MembershipChange::Lost { rank, reason });
            self.all.push(Member { peer: None, departure });
        }
        &mut self.all[rank]
    }

    pub fn record(&mut self, change: MembershipChange) {
        if self.log.len() == KEPT_CHANGES {
            self.log.pop_front();
            self.forgotten += 1;
        }
        self.log.push_back(change);
    }

    /// The number that the next change will have.
    pub fn next_change(&self) -> u64 {
        self.forgotten + self.log.len() as u64
    }

    /// The changes from number `first` on, as far as they are kept.
    pub fn changes_since(&self, first: u64) -> VecDeque<MembershipChange> {
        self.log.iter().skip(first.saturating_sub(self.forgotten) as usize).cloned().collect()
    }
}
