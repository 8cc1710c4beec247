//! How teams that come from one another fail together.
//!
//! A team that a user derives, with `split` or the like, fails apart from its parent. But `shrink`
//! needs every live rank of the parent, and a rank that waits in a derived team for one that is
//! shrinking would never come. So shrinking a team fails all teams that derive from it, at any depth.
//!
//! An *internal* team is one that the library derives for its own calls, such as those on gradients.
//! The user cannot see it, so it stands for its *owner*, the user's team: when one of the two fails
//! on a rank so does the other, its errors count ranks as the owner does, and the owner's statistics
//! include its own.

use std::cell::Cell;
use std::rc::Rc;

use super::Team;
use super::health::Cause;
use crate::error::Error;
use crate::observe::Stats;

#[derive(Default)]
pub(crate) struct Family {
    /// The id of the team whose place this one has taken through `shrink` and `grow`, or `None` if
    /// that is its own.
    origin: Option<u64>,
    /// The origins of the teams that it derives from.
    ancestors: Vec<u64>,
    owner: Option<Owner>,
    /// The job's rank of a member that is known to be shrinking the team.
    shrinker: Cell<Option<usize>>,
    /// Whether another team has taken this one's place, and with it the derived teams.
    is_replaced: Cell<bool>,
}

struct Owner {
    id: u64,
    /// Each member's rank in the owner.
    ranks: Vec<usize>,
}

impl Family {
    pub(super) fn users_ranks(&self) -> Option<Vec<usize>> {
        self.owner.as_ref().map(|owner| owner.ranks.clone())
    }
}

impl Team {
    fn origin(&self) -> u64 {
        self.family.origin.unwrap_or(self.id)
    }

    /// The family of a team that is derived from this one, and has these of its `ranks`.
    pub fn family_of_child(&self, ranks: &[usize], is_internal: bool) -> Family {
        let owner = is_internal.then(|| Owner {
            id: self.owner_id().unwrap_or(self.id),
            ranks: ranks.iter().map(|&rank| self.named(rank).in_team).collect(),
        });
        let ancestors = [&self.family.ancestors[..], &[self.origin()]].concat();
        Family { ancestors, owner, ..Family::default() }
    }

    /// The family of the team that replaces this one.
    pub fn family_of_successor(&self) -> Family {
        self.family.is_replaced.set(true);
        let ancestors = self.family.ancestors.clone();
        Family { origin: Some(self.origin()), ancestors, ..Family::default() }
    }

    pub(super) fn owner_id(&self) -> Option<u64> {
        self.family.owner.as_ref().map(|owner| owner.id)
    }

    pub(super) fn internal_teams(&self) -> Vec<Rc<Team>> {
        self.context.teams_where(|team| team.owner_id() == Some(self.id))
    }

    /// This rank's figures for the team and for its internal teams.
    pub fn stats(&self) -> Stats {
        let mut stats = self.counters.stats();
        self.backends.add_waits(&mut stats.waited);
        for team in self.internal_teams() {
            stats.add(&team.stats(), |rank| team.named(rank).in_team);
        }
        stats
    }

    /// Leaves an internal team's figures to its owner.
    pub(super) fn retire_stats(&self) {
        if let Some(owner) = self.owner_id().and_then(|id| self.context.team_named(id)) {
            owner.counters.retire(&self.stats(), |rank| self.named(rank).in_team);
        }
    }

    /// Gives `error` to the user's team and to all of its internal teams, of which this is one.
    pub(super) fn share_failure(&self, error: &Error) {
        let users = self.owner_id().unwrap_or(self.id);
        let kin = self.context.teams_where(|team| team.owner_id().unwrap_or(team.id) == users);
        for team in kin.iter().filter(|team| !team.health.has_aborted_locally()) {
            team.fail(error.clone());
        }
    }

    /// Fails the derived teams, now that `shrinker` is known to be shrinking this one.
    pub(super) fn note_shrinking(&self, shrinker: usize) {
        if !self.has_left()
            && !self.family.is_replaced.get()
            && self.family.shrinker.replace(Some(self.job_rank(shrinker))).is_none()
        {
            let is_derived = |team: &Team| team.family.ancestors.contains(&self.origin());
            self.context.teams_where(is_derived).iter().for_each(|team| self.stop_derived(team));
        }
    }

    /// Gives a team that has just been derived from this one what it would have had by now.
    pub fn catch_up(&self, child: &Team) {
        let is_ancestor = |team: &Team| child.family.ancestors.contains(&team.origin());
        let is_shrinking =
            |team: &Team| team.family.shrinker.get().is_some() && !team.family.is_replaced.get();
        let ancestors = self.context.teams_where(|team| is_shrinking(team) && is_ancestor(team));
        ancestors.iter().for_each(|ancestor| ancestor.stop_derived(child));
    }

    /// The collective that is under way in `derived` may still finish, but no later one.
    fn stop_derived(&self, derived: &Team) {
        let shrinker = self.family.shrinker.get().expect("the team is being shrunk");
        let member = |job_rank| (0..derived.size()).find(|&it| derived.job_rank(it) == job_rank);
        let cause = match self.failure("it") {
            Some(error) if derived.owner_id() == Some(self.id) => Cause::Error(error),
            Some(Error::PeerLost { job_rank, reason, .. }) if let Some(rank) = member(job_rank) => {
                Cause::Lost { rank, reason }
            }
            failure => {
                let why = match failure {
                    Some(Error::PeerLost { job_rank, reason, .. }) => {
                        format!(", which lost rank {job_rank} ({reason})")
                    }
                    _ => String::new(),
                };
                let reason =
                    format!("rank {shrinker} is shrinking a team that this one derives from{why}");
                let reporter = derived.named(member(shrinker).unwrap_or(derived.rank));
                Cause::Error(Error::aborted(reporter, reason))
            }
        };
        derived.health.mark_failed(derived.recorder.borrow().started, cause);
        derived.health_news().inspect(|news| derived.tell_linked(news));
        self.executor().note_progress();
    }
}
