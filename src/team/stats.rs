//! Adding up the figures of a team with its internal teams, and those of all teams of a rank.
//!
//! A team that a rank leaves hands its figures over: an internal team to its owner, and any other to
//! the rank. Sums then skip the team, so they never fall and count nothing twice.

use std::rc::Rc;

use super::{RankContext, Team};
use crate::observe::{Queues, Stats};

impl Team {
    /// This rank's figures for the team and for its internal teams.
    pub fn stats(&self) -> Stats {
        let mut stats = self.own_stats();
        for team in
            self.context.counted_teams().filter(|it| it.group.owner_id() == Some(self.group.id))
        {
            stats.add(&team.own_stats(), |rank| team.group.named(rank).in_team);
        }
        stats
    }

    fn own_stats(&self) -> Stats {
        let queues =
            Queues { collectives: self.queue.unfinished() as u64, ..self.messages.queues() };
        let internal_teams = self.group.owner_id().is_some().into();
        let mut stats = Stats { queues, internal_teams, ..self.group.counters.stats() };
        self.backends.add_waits(&mut stats.waited);
        stats
    }

    pub(super) fn hand_over_stats(&self) {
        let (group, stats) = (&self.group, self.own_stats());
        let owner = group.owner_id().and_then(|id| self.context.teams.by_id(id));
        match owner.filter(|owner| !owner.has_handed_over_stats.get()) {
            Some(owner) => owner.group.counters.retire(stats, |rank| group.named(rank).in_team),
            None => self.context.former_teams.retire(stats, |rank| group.job_rank(rank)),
        }
        self.has_handed_over_stats.set(true);
    }
}

impl RankContext {
    /// The figures of all teams that this rank has had, with the waits by rank in the job.
    pub fn team_stats(&self) -> Stats {
        let mut stats = self.former_teams.stats();
        for team in self.counted_teams() {
            stats.add(&team.own_stats(), |rank| team.group.job_rank(rank));
        }
        stats
    }

    fn counted_teams(&self) -> impl Iterator<Item = Rc<Team>> {
        self.teams.joined().into_iter().filter(|team| !team.has_handed_over_stats.get())
    }
}
