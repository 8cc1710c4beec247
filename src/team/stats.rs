//! A team's statistics, which include those of its internal teams.

use super::Team;
use crate::observe::Stats;

impl Team {
    /// This rank's figures for the team and for its internal teams.
    pub fn stats(&self) -> Stats {
        let mut stats = self.group.counters.stats();
        self.backends.add_waits(&mut stats.waited);
        for team in self.context.teams_where(|team| team.group.owner_id() == Some(self.group.id)) {
            stats.add(&team.stats(), |rank| team.group.named(rank).in_team);
        }
        stats
    }

    /// Leaves an internal team's figures to its owner.
    pub(super) fn retire_stats(&self) {
        if let Some(owner) = self.group.owner_id().and_then(|id| self.context.team_named(id)) {
            owner.group.counters.retire(&self.stats(), |rank| self.group.named(rank).in_team);
        }
    }
}
