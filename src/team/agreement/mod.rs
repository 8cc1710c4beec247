//! How the survivors of a team agree on who they are. No clock and no socket: the caller feeds in
//! what it hears and whom it has lost, and tells everyone each [`Stand`] that comes out.
//!
//! It is Paxos in which the ballots are the ranks, each used once.
//!
//! 1. Every rank backs a leader: rank 0, then the next each time it gives one up. It never goes back.
//! 2. A leader with a quorum of backers proposes the latest verdict that anyone has voted for, or
//!    else a new one: its backers.
//! 3. Ranks vote for their leader's proposal. With a quorum of votes the leader decides.
//! 4. Whoever hears of a decision repeats it, so it has been sent to all before anyone acts on it.
//!
//! A leader waits until each rank has either supported it or is out of the question. Then it has a
//! quorum in two cases, and otherwise it resigns for good.
//!
//! - *The supporters are a majority* of the ranks that may have taken part. Two majorities share a
//!   rank, which carries the vote from one to the other. A rank that ended without a word does not
//!   count, but a dead one that took part does: it may have voted across a partition before it died.
//! - *All others are dead*, and none of them had passed this leader over. Then any later leader has
//!   voted here first, and whatever an earlier one proposed has been heard here.
//!
//! Both rest on links that keep their order and end only after their last word, and on a rank
//! telling each change to all before it makes the next. A [reset](Loss::Reset) can swallow last
//! words, as can a link that was never made, so such a rank counts as having taken part.
//! What remains is that a majority which is cut
//! off, and dies to the last rank before it is heard again, may have decided otherwise.

#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

/// What the survivors agree on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Verdict {
    /// In ascending order.
    pub survivors: Vec<usize>,
    /// Those of the rest that may still be running.
    pub expelled: Vec<usize>,
    /// The last collective that all survivors have finished.
    pub completed: u64,
}

/// Where a rank stands. This is the only message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Stand {
    completed: u64,
    leader: usize,
    /// The last proposal that it voted for, and whose that was.
    vote: Option<(usize, Verdict)>,
    pub ending: Option<Ending>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ending {
    Decided(Verdict),
    /// For want of these ranks.
    Resigned(Vec<usize>),
}

pub(crate) use crate::control::Loss;

/// What a leader makes of a rank when it counts.
#[derive(Clone, Copy, PartialEq)]
enum Count {
    Supporter,
    Awaited,
    /// It ended without taking part.
    Absent,
    Dead,
    /// It may be, or have been, behind another leader.
    Doubtful,
}

pub(crate) struct Agreement {
    rank: usize,
    stands: Vec<Option<Stand>>,
    losses: Vec<Option<Loss>>,
}

impl Agreement {
    pub fn new(rank: usize, size: usize) -> Agreement {
        Agreement { rank, stands: vec![None; size], losses: vec![None; size] }
    }

    pub fn hear(&mut self, from: usize, stand: Stand) {
        self.stands[from] = Some(stand);
    }

    /// A rank that fell silent may still turn out to have ended.
    pub fn lose(&mut self, rank: usize, loss: Loss) {
        if self.losses[rank].is_none() || loss == Loss::Ended {
            self.losses[rank] = Some(loss);
        }
    }

    pub fn has_heard(&self, rank: usize) -> bool {
        self.stands[rank].is_some()
    }

    /// The ranks that have not begun to take part, and are not lost.
    pub fn awaited(&self) -> impl Iterator<Item = usize> {
        self.ranks().filter(|&rank| self.stands[rank].is_none() && self.losses[rank].is_none())
    }

    /// `None` until this rank takes part.
    pub fn stand(&self) -> Option<&Stand> {
        self.stands[self.rank].as_ref()
    }

    /// Changes this rank's stand once, if it can. All others must be told before the next change.
    /// This rank has finished `completed` collectives.
    pub fn advance(&mut self, completed: u64) -> Option<Stand> {
        let next = match self.stand() {
            None => Stand { completed, leader: 0, vote: None, ending: None },
            Some(Stand { ending: Some(_), .. }) => return None,
            Some(own) => self.after(own)?,
        };
        self.stands[self.rank] = Some(next.clone());
        Some(next)
    }

    fn after(&self, own: &Stand) -> Option<Stand> {
        let decision = self.known().find(|it| matches!(it.ending, Some(Ending::Decided(_))));
        if let Some(Stand { ending, .. }) = decision {
            return Some(Stand { ending: ending.clone(), ..own.clone() });
        }
        let leader = (own.leader..self.rank).find(|&it| self.may_lead(it)).unwrap_or(self.rank);
        if leader != own.leader {
            return Some(Stand { leader, ..own.clone() });
        }
        if leader == self.rank {
            return self.lead(own);
        }
        let proposer = self.stands[leader].as_ref()?;
        (proposer.proposal_of(leader).is_some() && own.proposal_of(leader).is_none())
            .then(|| Stand { vote: proposer.vote.clone(), ..own.clone() })
    }

    fn lead(&self, own: &Stand) -> Option<Stand> {
        let proposal = own.proposal_of(self.rank);
        let supports = |stand: &Stand| match proposal {
            Some(_) => stand.proposal_of(self.rank).is_some(),
            None => stand.leader == self.rank,
        };
        let counts: Vec<_> = self.ranks().map(|rank| self.count(rank, supports)).collect();
        if counts.contains(&Count::Awaited) {
            return None;
        }
        let [supporters, dead, doubtful] = [Count::Supporter, Count::Dead, Count::Doubtful]
            .map(|kind| Vec::from_iter(self.ranks().filter(|&rank| counts[rank] == kind)));
        let mut next = own.clone();
        if !doubtful.is_empty() && supporters.len() <= dead.len() + doubtful.len() {
            next.ending = Some(Ending::Resigned(doubtful));
        } else if let Some(verdict) = proposal {
            next.ending = Some(Ending::Decided(verdict.clone()));
        } else {
            let latest = self.known().filter_map(|it| it.vote.as_ref()).max_by_key(|vote| vote.0);
            let verdict = latest.map_or_else(|| self.draft(supporters), |vote| vote.1.clone());
            next.vote = Some((self.rank, verdict));
        }
        Some(next)
    }

    fn count(&self, rank: usize, supports: impl Fn(&Stand) -> bool) -> Count {
        match (&self.stands[rank], self.losses[rank]) {
            (Some(stand), _) if supports(stand) => Count::Supporter,
            (Some(stand), _) if stand.leader > self.rank => Count::Doubtful,
            (Some(Stand { ending: Some(_), .. }), _) => Count::Dead,
            (_, None) => Count::Awaited,
            (_, Some(Loss::Silent)) => Count::Doubtful,
            (None, Some(Loss::Ended)) => Count::Absent,
            (_, Some(Loss::Ended | Loss::Reset)) => Count::Dead,
        }
    }

    fn draft(&self, mut survivors: Vec<usize>) -> Verdict {
        survivors.retain(|&rank| self.losses[rank].is_none());
        let completed = survivors.iter().flat_map(|&it| &self.stands[it]).map(|it| it.completed);
        let may_run = |rank: &usize| matches!(self.losses[*rank], None | Some(Loss::Silent));
        let rest = self.ranks().filter(|rank| survivors.binary_search(rank).is_err());
        Verdict {
            completed: completed.min().expect("a leader backs itself"),
            expelled: rest.filter(may_run).collect(),
            survivors,
        }
    }

    fn may_lead(&self, rank: usize) -> bool {
        self.losses[rank].is_none() && self.stands[rank].iter().all(|it| it.ending.is_none())
    }

    fn ranks(&self) -> std::ops::Range<usize> {
        0..self.stands.len()
    }

    fn known(&self) -> impl Iterator<Item = &Stand> {
        self.stands.iter().flatten()
    }
}

impl Stand {
    fn proposal_of(&self, leader: usize) -> Option<&Verdict> {
        self.vote.as_ref().filter(|vote| vote.0 == leader).map(|vote| &vote.1)
    }
}
