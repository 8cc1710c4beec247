//! [`Succession`]: how a team follows from the one that it replaced.

use super::Comm;
use crate::bootstrap::Survivors;

/// How a team follows from the one that it replaced. All ranks that have it have the same.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Succession {
    /// The number that each surviving rank had in the old team, in the order of the new one. After
    /// `shrink` and `grow` the survivors come first, so the index is the new rank. After `recover`
    /// newcomers may stand between them: see [`old_rank`](Self::old_rank).
    pub old_ranks: Vec<usize>,
    /// The ranks of the new team that were not in the old one, in ascending order.
    pub newcomers: Vec<usize>,
    /// How many collectives every one of the survivors finished in the old team. Some may have
    /// finished more. [`Comm::collectives`] counts in the same way.
    pub completed: u64,
}

impl Succession {
    /// The number that a rank of the new team had in the old one. `None` for a newcomer, and for a
    /// rank that the new team does not have.
    pub fn old_rank(&self, rank: usize) -> Option<usize> {
        let newcomers_before = self.newcomers.binary_search(&rank).err()?;
        self.old_ranks.get(rank - newcomers_before).copied()
    }

    /// The ranks of the new team that were in the old one, in ascending order. The first is a good
    /// root from which to send newcomers the job's state.
    pub fn survivors(&self) -> impl Iterator<Item = usize> {
        let size = self.old_ranks.len() + self.newcomers.len();
        (0..size).filter(|&rank| self.old_rank(rank).is_some())
    }
}

impl Survivors {
    /// The succession of a team of `size` ranks, in which the joiners follow the survivors.
    pub(super) fn followed_by_joiners(self, size: usize) -> Succession {
        let Survivors { old_ranks, completed } = self;
        Succession { newcomers: (old_ranks.len()..size).collect(), old_ranks, completed }
    }

    /// Sorts `members`, which are the survivors and then the joiners, by their ranks in the job.
    pub(super) fn in_job_order<T>(
        &self,
        members: &mut [T],
        job_rank: impl Fn(&T) -> usize,
    ) -> Succession {
        let mut order = Vec::from_iter(0..members.len());
        order.sort_by_key(|&index| job_rank(&members[index]));
        members.sort_by_key(job_rank);
        let old_rank = |rank: usize| self.old_ranks.get(order[rank]).copied();
        Succession {
            old_ranks: (0..order.len()).filter_map(old_rank).collect(),
            newcomers: (0..order.len()).filter(|&rank| old_rank(rank).is_none()).collect(),
            completed: self.completed,
        }
    }
}

impl Comm {
    /// Whether this process has come into a job that was running, and has not started with the others.
    /// Such a process knows nothing of the job's state. It is a joiner, or a rank that was started again.
    pub fn is_joiner(&self) -> bool {
        self.with_team(|team| team.context.has_joined.get()).unwrap_or(false)
    }

    /// The ranks in the job that this team has when it is whole.
    pub(super) fn places(&self) -> Vec<usize> {
        self.members().iter().map(|it| it.in_job).chain(self.vacancies.iter().copied()).collect()
    }

    /// Makes this team the successor of one that had those `places` when it was whole.
    pub(super) fn succeeding(mut self, succession: Option<Succession>, places: Vec<usize>) -> Comm {
        self.vacancies = vacancies(&places, self.members().iter().map(|it| it.in_job));
        self.succession = succession.map(Box::new);
        self
    }
}

/// The `places` that none of the `members` has.
pub(super) fn vacancies(places: &[usize], members: impl Iterator<Item = usize>) -> Vec<usize> {
    let members = std::collections::BTreeSet::from_iter(members);
    places.iter().copied().filter(|place| !members.contains(place)).collect()
}
