//! What a team found when it [connected](super::connect), and the path that follows for a call.

use std::sync::LazyLock;

use super::Work;
use crate::call::Call;
use crate::config::GpuChoice;
use crate::pattern::Hosts;
use crate::select::{
    Algorithm, HierarchyForm, Implementation, Query, Rules, agreed_bytes, message_algorithm, select,
};
use crate::team::Team;

/// A step on a GPU takes as long as copying tens of megabytes there. So these have the fewest steps
/// and long segments.
pub(super) static FEW_STEPS: LazyLock<Rules> = LazyLock::new(|| {
    let rules = "
        allreduce, bytes=..=1M = knomial(segment=64M); allreduce = scatter_allgather(segment=64M)
        broadcast = knomial(segment=64M); reduce = knomial(segment=64M)
        scan = knomial(segment=64M); exclusive_scan = knomial(segment=64M)
        gather = linear; gatherv = linear; scatter = linear; scatterv = linear
        allgather = pairwise; allgatherv = pairwise; alltoall = pairwise; alltoallv = pairwise
        reduce_scatter = pairwise(segment=64M); reduce_scatterv = pairwise(segment=64M)
        alltoall_in_place = shift(segment=64M)";
    rules.parse().expect("they are well formed")
});

/// The same on all ranks.
pub(super) struct Layout {
    /// In each pod if there are pods, and else across the team.
    pub has_nccl: bool,
    /// Whether new teams get their communicators from this one's.
    pub can_split: bool,
    /// Present if there are several.
    pub pods: Option<Hosts>,
    pub shares_a_process: bool,
    pub shares_a_gpu_in_a_process: bool,
    /// The ranks, in an order that any two teams agree on for the processes and GPUs in both.
    pub precedence: Vec<usize>,
}

#[derive(Clone, Copy)]
pub(super) enum Path {
    Nccl,
    Pods,
    Native,
    /// Natively, by the algorithm that a rule names.
    Named(Algorithm),
}

impl Layout {
    pub fn path(&self, team: &Team, work: &Work) -> Path {
        let (config, call) = (&team.context.config, &work.call);
        let bytes = agreed_bytes(call, team.size());
        let suits = |pods: &Hosts| {
            let needs_weights = work.is_mean() && !pods.is_even();
            let is_divided = pods.count() < team.size();
            is_divided
                && HierarchyForm::MultiLeader.serves(call.collective)
                && !call.folds_once
                && !needs_weights
        };
        let query = Query { is_on_device: true, ..Query::new(call.collective, bytes) };
        match select(&config.algorithms, &query, &team.backends.topology(team)) {
            Implementation::Messages(algorithm) if config.gpu != GpuChoice::Nccl => {
                Path::Named(algorithm)
            }
            _ if self.pods.as_ref().is_some_and(suits) => Path::Pods,
            _ if self.pods.is_none() && self.has_nccl => Path::Nccl,
            _ => Path::Native,
        }
    }
}

pub(super) fn with_few_steps(call: &Call, ranks: usize) -> Algorithm {
    message_algorithm(&FEW_STEPS, call, ranks)
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use crate::call::Collective::{self, *};

    #[test]
    fn every_collective_with_data_has_a_rule() {
        for collective in Collective::iter().filter(|it| !matches!(it, Barrier | Fanin | Fanout)) {
            assert!(
                super::FEW_STEPS.to_string().contains(&format!("{collective}=")),
                "{collective}"
            );
        }
    }
}
