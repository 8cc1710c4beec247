//! How the survivors of a team agree on who they are.
//!
//! The protocol is single-decree Paxos in which the ballot numbers are the ranks, each used once. Its
//! only message is a rank's whole [`PaxosState`], which the rank sends to all whenever it changes.
//!
//! 1. Every rank backs a leader: rank 0 at first, and the next rank each time it gives one up. A rank
//!    never goes back to an earlier leader.
//! 2. A leader with a quorum of backers proposes the latest decision that anyone has voted for. If
//!    nobody has voted, it proposes that its backers are the survivors.
//! 3. Ranks vote for their leader's proposal. With a quorum of votes, the leader decides.
//! 4. A rank that hears of a decision repeats it, so it has been sent to all before anyone acts on it.
//!
//! A leader waits until each rank has either supported it or is known never to do so. It then has a
//! quorum in two cases, and otherwise gives up for good.
//!
//! - *The supporters are a majority* of the ranks that may have taken part. Two majorities share a
//!   rank, which carries its vote from one to the other. A rank that ended without a message does not
//!   count. A dead rank that took part does count, as it may have voted across a partition.
//! - *All other ranks are dead*, and none of them had moved on to a later leader. Then any later leader
//!   has voted here first, and whatever an earlier leader proposed has been heard here.
//!
//! Both cases need channels that keep their order and end only after their last message, and need a
//! rank to send each change to all before it makes the next. A [reset](Loss::Reset) can swallow the
//! last messages, as can a channel that was never opened, so such a rank standings as having taken part.
//! One case remains: a majority that is cut off, and dies to the last rank before it is heard again,
//! may have decided otherwise.

use serde::{Deserialize, Serialize};

use crate::error::Loss;

/// What the survivors agree on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Decision {
    /// In ascending order.
    pub survivors: Vec<usize>,
    /// The ranks that are left out and may still be running.
    pub expelled: Vec<usize>,
    /// The last collective that all survivors have finished.
    pub completed: u64,
}

/// How far a rank has got in the agreement.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PaxosState {
    completed: u64,
    leader: usize,
    /// The leader for whose proposal the rank last voted, and that proposal.
    vote: Option<(usize, Decision)>,
    outcome: Option<Outcome>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Decided(Decision),
    /// The leader has given up, because these ranks may be behind another leader.
    NoQuorum(Vec<usize>),
}

/// How a leader counts a rank towards its quorum.
#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Supporter,
    Awaited,
    /// The rank has ended without taking part.
    Absent,
    Dead,
    /// The rank may be, or may have been, behind another leader.
    Doubtful,
}

pub(super) struct Agreement {
    rank: usize,
    states: Vec<Option<PaxosState>>,
    losses: Vec<Option<Loss>>,
}

impl Agreement {
    pub fn new(rank: usize, size: usize) -> Agreement {
        Agreement { rank, states: vec![None; size], losses: vec![None; size] }
    }

    pub fn hear(&mut self, from: usize, state: PaxosState) {
        self.states[from] = Some(state);
    }

    /// A rank that fell silent may still turn out to have ended.
    pub fn lose(&mut self, rank: usize, loss: Loss) {
        if self.losses[rank].is_none() || loss == Loss::Ended {
            self.losses[rank] = Some(loss);
        }
    }

    pub fn has_heard(&self, rank: usize) -> bool {
        self.states[rank].is_some()
    }

    /// The ranks that have not begun to take part, and are not lost.
    pub fn awaited(&self) -> Vec<usize> {
        self.ranks().filter(|&rank| !self.has_heard(rank) && self.losses[rank].is_none()).collect()
    }

    pub fn has_begun(&self) -> bool {
        self.has_heard(self.rank)
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        self.own()?.outcome.as_ref()
    }

    fn own(&self) -> Option<&PaxosState> {
        self.states[self.rank].as_ref()
    }

    /// Changes this rank's state once, if it can. The new state must be sent to all before
    /// the next change. This rank has finished `completed` collectives.
    pub fn advance(&mut self, completed: u64) -> Option<PaxosState> {
        let next = match self.own() {
            None => PaxosState { completed, leader: 0, vote: None, outcome: None },
            Some(PaxosState { outcome: Some(_), .. }) => return None,
            Some(own) => self.after(own)?,
        };
        self.states[self.rank] = Some(next.clone());
        Some(next)
    }

    fn after(&self, own: &PaxosState) -> Option<PaxosState> {
        let decision = self.known().find(|it| matches!(it.outcome, Some(Outcome::Decided(_))));
        if let Some(PaxosState { outcome, .. }) = decision {
            return Some(PaxosState { outcome: outcome.clone(), ..own.clone() });
        }
        let leader = (own.leader..self.rank).find(|&it| self.may_lead(it)).unwrap_or(self.rank);
        if leader != own.leader {
            return Some(PaxosState { leader, ..own.clone() });
        }
        if leader == self.rank {
            return self.lead(own);
        }
        let proposer = self.states[leader].as_ref()?;
        (proposer.proposal_of(leader).is_some() && own.proposal_of(leader).is_none())
            .then(|| PaxosState { vote: proposer.vote.clone(), ..own.clone() })
    }

    fn lead(&self, own: &PaxosState) -> Option<PaxosState> {
        let proposal = own.proposal_of(self.rank);
        let supports = |state: &PaxosState| match proposal {
            Some(_) => state.proposal_of(self.rank).is_some(),
            None => state.leader == self.rank,
        };
        let standings: Vec<_> = self.ranks().map(|rank| self.standing(rank, supports)).collect();
        if standings.contains(&Standing::Awaited) {
            return None;
        }
        let [supporters, dead, doubtful] =
            [Standing::Supporter, Standing::Dead, Standing::Doubtful]
                .map(|kind| Vec::from_iter(self.ranks().filter(|&rank| standings[rank] == kind)));
        let mut next = own.clone();
        if !doubtful.is_empty() && supporters.len() <= dead.len() + doubtful.len() {
            next.outcome = Some(Outcome::NoQuorum(doubtful));
        } else if let Some(decision) = proposal {
            next.outcome = Some(Outcome::Decided(decision.clone()));
        } else {
            let latest = self.known().filter_map(|it| it.vote.as_ref()).max_by_key(|vote| vote.0);
            let decision = latest.map_or_else(|| self.draft(supporters), |vote| vote.1.clone());
            next.vote = Some((self.rank, decision));
        }
        Some(next)
    }

    fn standing(&self, rank: usize, supports: impl Fn(&PaxosState) -> bool) -> Standing {
        match (&self.states[rank], self.losses[rank]) {
            (Some(state), _) if supports(state) => Standing::Supporter,
            (Some(state), _) if state.leader > self.rank => Standing::Doubtful,
            (Some(PaxosState { outcome: Some(_), .. }), _) => Standing::Dead,
            (_, None) => Standing::Awaited,
            (_, Some(Loss::Silent)) => Standing::Doubtful,
            (None, Some(Loss::Ended)) => Standing::Absent,
            (_, Some(Loss::Ended | Loss::Reset)) => Standing::Dead,
        }
    }

    fn draft(&self, mut survivors: Vec<usize>) -> Decision {
        survivors.retain(|&rank| self.losses[rank].is_none());
        let completed = survivors.iter().flat_map(|&it| &self.states[it]).map(|it| it.completed);
        let may_run = |rank: &usize| matches!(self.losses[*rank], None | Some(Loss::Silent));
        let rest = self.ranks().filter(|rank| survivors.binary_search(rank).is_err());
        Decision {
            completed: completed.min().expect("a leader backs itself"),
            expelled: rest.filter(may_run).collect(),
            survivors,
        }
    }

    fn may_lead(&self, rank: usize) -> bool {
        self.losses[rank].is_none() && self.states[rank].iter().all(|it| it.outcome.is_none())
    }

    fn ranks(&self) -> std::ops::Range<usize> {
        0..self.states.len()
    }

    fn known(&self) -> impl Iterator<Item = &PaxosState> {
        self.states.iter().flatten()
    }
}

impl PaxosState {
    fn proposal_of(&self, leader: usize) -> Option<&Decision> {
        self.vote.as_ref().filter(|vote| vote.0 == leader).map(|vote| &vote.1)
    }
}
