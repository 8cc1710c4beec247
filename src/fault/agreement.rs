//! How the survivors of a team agree on who they are.
//!
//! The protocol is single-decree Paxos in which the ballot numbers are the ranks, each used once. Its
//! only message is a rank's [`Knowledge`], which only grows, and which any rank may pass on.
//! [Recovery](super::recovery) decides who is told what and when, and that matters only for speed.
//!
//! 1. Every rank backs a leader: rank 0 at first, and the next rank each time it gives one up. A rank
//!    never goes back to an earlier leader.
//! 2. A leader with a quorum of backers repeats the latest proposal that it knows. Whoever tells it of
//!    a backer also tells it of the proposals that this backer knew. If there are none, it proposes
//!    that its backers are the survivors. Of two that can no longer exchange data, it leaves one out.
//! 3. Ranks vote for their leader's proposal. With a quorum of votes, the leader decides.
//! 4. A rank that hears of a decision repeats it on all its channels before it acts on it.
//!
//! A leader waits until each rank has either supported it or is known never to do so. It then has a
//! quorum in two cases, and otherwise quits for good.
//!
//! - *The supporters are a majority* of the ranks that may have voted. Two majorities share a rank,
//!   which carries its vote from one to the other. A dead rank counts, as it may have voted across a
//!   partition, unless it is *absent*. A rank says on all its channels that it takes part before it
//!   does anything else, so it is absent if one of them has ended in good order without that.
//! - *All other ranks are dead*, and none is known to have moved on to a later leader. Then every
//!   rank that can still act has voted here. A leader believes that a rank to which it has a channel
//!   is dead only when that channel has ended, since a decision may still be on its way there.
//!
//! One case remains: a majority that is cut off, and dies to the last rank before it is heard again,
//! may have decided otherwise.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::table::{RankSet, Table};

/// What the survivors agree on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Decision {
    pub survivors: RankSet,
    /// The ranks that are left out and may still be running.
    pub expelled: RankSet,
    /// The ranks whose processes have ended. The rest have only left the team.
    pub ended: RankSet,
    /// The last collective that all survivors have finished.
    pub completed: u64,
}

/// How far a rank has got. Only that rank changes this, and no field ever falls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Stance {
    leader: usize,
    /// The leader for whose proposal the rank last voted.
    vote: Option<usize>,
    has_quit: bool,
    completed: u64,
    /// A member with which the rank can never exchange data again. If there are several, the next
    /// agreement deals with the others.
    broken_with: Option<usize>,
}

impl Stance {
    /// The leader, and whether the rank has voted for its proposal.
    fn step(self) -> (usize, bool) {
        (self.leader, self.vote == Some(self.leader))
    }
}

/// What ranks have seen of others on their own channels.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Losses {
    /// The ranks that have ended, or have left the team.
    pub dead: RankSet,
    ended: RankSet,
    absent: RankSet,
    /// The ranks that some rank has found silent. That proves nothing, as the fault may be its own.
    pub suspects: RankSet,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Knowledge {
    /// `None` for a rank that is not known to take part.
    stances: Table<Option<Stance>>,
    pub losses: Losses,
    /// By leader.
    proposals: BTreeMap<usize, Decision>,
    pub decision: Option<Decision>,
}

/// The most important thing that has changed in a rank's knowledge.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Change {
    #[default]
    Nothing,
    Stances,
    Losses,
    /// Something that all ranks wait for, such as a proposal or a decision.
    Urgent,
}

/// How a leader counts a rank towards its quorum.
#[derive(Clone, Copy, Default, PartialEq)]
enum Standing {
    #[default]
    Awaited,
    Supporter,
    Absent,
    Dead,
    /// The rank may be, or may have been, behind another leader.
    Doubtful,
}

pub(super) struct Agreement {
    rank: usize,
    size: usize,
    pub known: Knowledge,
    /// What has changed since the owner last reset this.
    pub change: Change,
    /// The ranks that this one waits for no longer, although they may be running.
    given_up: RankSet,
    /// The ranks that this one has itself seen to end or to leave.
    seen_dead: RankSet,
    /// If this rank has quit, the ranks that may be behind another leader.
    pub doubtful: Option<Vec<usize>>,
}

impl Agreement {
    pub fn new(rank: usize, size: usize) -> Agreement {
        let (known, change, given_up, seen_dead, doubtful) = Default::default();
        Agreement { rank, size, known, change, given_up, seen_dead, doubtful }
    }

    fn note(&mut self, change: Change, has_changed: bool) {
        if has_changed {
            self.change = self.change.max(change);
        }
    }

    pub fn hear(&mut self, Knowledge { stances, losses, proposals, decision }: Knowledge) {
        let known = &mut self.known;
        let has_stances = known.stances.merge(&stances);
        let has_losses = known.losses.dead.merge(&losses.dead)
            | known.losses.ended.merge(&losses.ended)
            | known.losses.absent.merge(&losses.absent)
            | known.losses.suspects.merge(&losses.suspects);
        let before = (known.proposals.len(), known.decision.is_some());
        known.proposals.extend(proposals);
        known.decision = known.decision.take().or(decision);
        let is_urgent = before != (known.proposals.len(), known.decision.is_some());
        self.note(Change::Stances, has_stances);
        self.note(Change::Losses, has_losses);
        self.note(Change::Urgent, is_urgent);
    }

    /// All that this rank knows but the stances of the others, which may take much room.
    pub fn summary(&self) -> Knowledge {
        let Knowledge { losses, proposals, decision, .. } = &self.known;
        let stances = Table::only(self.rank..self.rank + 1, self.own());
        let (losses, proposals, decision) = (losses.clone(), proposals.clone(), decision.clone());
        Knowledge { stances, losses, proposals, decision }
    }

    /// Notes that a rank has left, or `has_ended`. `is_heard_out` says that all that it has ever sent
    /// to this rank has arrived.
    pub fn see_dead(&mut self, rank: usize, has_ended: bool, is_heard_out: bool) {
        self.seen_dead.raise(rank, true);
        let Knowledge { losses, stances, .. } = &mut self.known;
        let is_new = losses.dead.raise(rank, true)
            | losses.ended.raise(rank, has_ended)
            | losses.absent.raise(rank, is_heard_out && stances.get(rank).is_none());
        self.note(Change::Losses, is_new);
    }

    pub fn suspect(&mut self, rank: usize) {
        let is_new = self.known.losses.suspects.raise(rank, true);
        self.note(Change::Losses, is_new);
    }

    pub fn give_up(&mut self, ranks: &RankSet) {
        self.given_up.merge(&ranks.without(self.rank));
    }

    /// The ranks that are not known to take part, and are not lost.
    pub fn awaited(&self) -> RankSet {
        self.known.stances.zip(&self.lost(), |stance, is_lost| stance.is_none() && !is_lost)
    }

    fn lost(&self) -> RankSet {
        self.known.losses.dead.zip(&self.given_up, bool::max)
    }

    fn own(&self) -> Option<Stance> {
        self.known.stances.get(self.rank)
    }

    pub fn has_begun(&self) -> bool {
        self.own().is_some()
    }

    /// This rank has finished `completed` collectives. It must say so on all its channels before it
    /// [advances](Self::advance).
    pub fn begin(&mut self, completed: u64, broken_with: Option<usize>) {
        self.take(Stance { leader: 0, vote: None, has_quit: false, completed, broken_with });
        self.change = Change::Urgent;
    }

    fn take(&mut self, stance: Stance) {
        let is_new = self.known.stances.raise(self.rank, Some(stance));
        self.note(if stance.has_quit { Change::Urgent } else { Change::Stances }, is_new);
    }

    /// Goes as far as it can on what it knows. `linked` gives the ranks to which this one has a channel
    /// that is ready.
    pub fn advance(&mut self, linked: impl Fn() -> RankSet) {
        let Some(own) = self.own().filter(|it| !it.has_quit && self.known.decision.is_none())
        else {
            return;
        };
        let has_quit = |rank| self.known.stances.get(rank).is_some_and(|it| it.has_quit);
        let may_lead = |&rank: &usize| {
            !self.known.losses.dead.get(rank) && !self.given_up.get(rank) && !has_quit(rank)
        };
        let leader = (own.leader..self.rank).find(may_lead).unwrap_or(self.rank);
        let has_seen_quitting = (own.leader..leader).any(has_quit);
        let vote = self.known.proposals.contains_key(&leader).then_some(leader).or(own.vote);
        self.take(Stance { leader, vote, ..own });
        if leader == self.rank {
            self.lead(&linked());
        } else if has_seen_quitting {
            // Otherwise the ranks of a minority would each have to lead and quit in turn.
            let (rank, lost) = (self.rank, self.lost());
            let may_support =
                |it: Stance, is_lost: bool| !is_lost && !it.has_quit && it.leader <= rank;
            let hopes = self
                .known
                .stances
                .zip(&lost, |it, is_lost| it.is_some_and(|it| may_support(it, is_lost)));
            self.weigh(&hopes, &linked());
        }
    }

    fn lead(&mut self, linked: &RankSet) {
        let (rank, stances) = (self.rank, &self.known.stances);
        let proposal = self.known.proposals.get(&rank).cloned();
        let supports = |it: Stance| match proposal {
            Some(_) => it.vote == Some(rank),
            None => it.leader == rank && !it.has_quit,
        };
        let supporters = stances.map(|stance| stance.is_some_and(supports));
        if !self.weigh(&supporters, linked) {
            return;
        }
        self.change = Change::Urgent;
        if proposal.is_some() {
            self.known.decision = proposal;
        } else {
            let latest = self.known.proposals.values().next_back().cloned();
            let proposal = latest.unwrap_or_else(|| self.draft(&supporters, linked));
            self.known.proposals.insert(rank, proposal);
            self.advance(|| linked.clone());
        }
    }

    /// The ranks that a leader may count as dead.
    fn surely_dead(&self, linked: &RankSet) -> RankSet {
        let told = self.known.losses.dead.zip(linked, |is_dead, is_linked| is_dead && !is_linked);
        told.zip(&self.seen_dead, bool::max)
    }

    /// Returns whether the `supporters` are a quorum. This rank quits if they never will be.
    fn weigh(&mut self, supporters: &RankSet, linked: &RankSet) -> bool {
        let pair = |a, b| (a, b);
        let fates = self.surely_dead(linked).zip(&self.known.losses.absent, pair);
        let views = supporters.zip(&self.given_up, pair).zip(&fates, |a, b| (a, b));
        let standings = self.known.stances.zip(&views, |stance, view| {
            let ((supports, is_given_up), (is_dead, is_absent)) = view;
            match stance {
                _ if supports => Standing::Supporter,
                Some(stance) if stance.leader > self.rank => Standing::Doubtful,
                Some(stance) if stance.has_quit => Standing::Dead,
                None if is_dead && is_absent => Standing::Absent,
                _ if is_dead => Standing::Dead,
                _ if is_given_up => Standing::Doubtful,
                _ => Standing::Awaited,
            }
        });
        let [awaited, supporting, dead, doubtful] =
            [Standing::Awaited, Standing::Supporter, Standing::Dead, Standing::Doubtful]
                .map(|kind| standings.count(0..self.size, kind));
        let is_quorum = doubtful == 0 || supporting > dead + doubtful;
        if let Some(own) = self.own().filter(|_| awaited == 0 && !is_quorum) {
            self.doubtful = Some(standings.find(0..self.size, Standing::Doubtful).collect());
            self.take(Stance { has_quit: true, ..own });
        }
        awaited == 0 && is_quorum
    }

    fn draft(&self, supporters: &RankSet, linked: &RankSet) -> Decision {
        let mut survivors = supporters.zip(&self.lost(), |supports, is_lost| supports && !is_lost);
        survivors.raise(self.rank, true);
        while let Some(rank) = self.most_broken_with(&survivors) {
            survivors = survivors.without(rank);
        }
        let stances = self.known.stances.zip(&survivors, |it, survives| it.filter(|_| survives));
        let completed = stances.runs(0..self.size).filter_map(|run| Some(run.1?.completed)).min();
        let dead = self.surely_dead(linked);
        Decision {
            completed: completed.expect("a rank is left out only for one that stays"),
            expelled: survivors.zip(&dead, |survives, is_dead| !survives && !is_dead),
            ended: self.known.losses.ended.clone(),
            survivors,
        }
    }

    /// The one of the `survivors` with which the most others have broken, and the highest of several.
    /// A team that had both ranks of such a pair would fail at once, and so would each successor.
    fn most_broken_with(&self, survivors: &RankSet) -> Option<usize> {
        let named =
            self.known.stances.zip(survivors, |it, survives| it.filter(|_| survives)?.broken_with);
        let mut counts = BTreeMap::new();
        for (ranks, other) in named.runs(0..self.size) {
            if let Some(other) = other.filter(|&it| survivors.get(it)) {
                *counts.entry(other).or_insert(0) += ranks.len();
            }
        }
        counts.into_iter().max_by_key(|&(_, count)| count).map(|(rank, _)| rank)
    }

    /// This rank's step, if all ranks from it up to `end` are dead or known to have got as far.
    pub fn step_shared_until(&self, end: usize) -> Option<(usize, bool)> {
        let (step, dead) = (self.own()?.step(), &self.known.losses.dead);
        let mut runs = self.known.stances.runs(self.rank..end.min(self.size));
        runs.all(|(ranks, it)| {
            it.is_some_and(|it| it.step() >= step) || dead.count(ranks, false) == 0
        })
        .then_some(step)
    }
}
