//! The built-in choices, which apply where no rule fits. `docs/algorithms.md` repeats them.

use super::algorithm::{Algorithm, Method};
use super::parameters::HierarchyForm;
use super::query::{Division, Query, Topology};
use crate::call::Collective;
use crate::os::Caches;

const K1: usize = 1 << 10;
const K4: usize = 4 << 10;
const K8: usize = 8 << 10;
const K16: usize = 16 << 10;
const K32: usize = 32 << 10;
const K128: usize = 128 << 10;
const M1: usize = 1 << 20;
const M64: usize = 64 << 20;

/// The algorithm for ranks that only messages connect. The ring allreduce and the linear scan never
/// appear here, because they round once for every rank.
pub(super) fn algorithm(collective: Collective, bytes: usize, ranks: usize) -> Algorithm {
    use {Collective::*, Method::*};
    let with = Algorithm::new;
    match (collective, bytes, ranks) {
        // In a small team a message costs more than a step. Powers of two leave no rank over.
        (Barrier | Allreduce, ..K8, 4 | 8 | 16) | (Allreduce, K8..K32, 4..=16) => {
            with(Knomial).radix(2)
        }
        (Allreduce, ..M1, 8 | 16) | (Allreduce, K32..K128, 4) => with(ScatterAllgather).radix(2),
        (Allgather | Allgatherv | ReduceScatter | ReduceScatterv, ..K128, 4..=16)
        | (Alltoall, ..K8, 4..=16)
        | (Alltoall, ..K32, 6..=16) => with(Bruck).radix(2),

        (Barrier | Fanin | Fanout, _, _) => with(Knomial),

        (Allreduce, ..K8, _) | (Allreduce, ..K128, ..=2) => with(Knomial),
        (Allreduce, ..K128, 8..) | (Allreduce, ..M1, 17..) => with(ScatterAllgather).radix(4),
        (Allreduce, _, _) => with(ScatterAllgather),

        (Broadcast, K8..M1, 33..) => with(ScatterAllgather).radix(4),
        (Reduce, K8..M1, 33..) => with(ScatterGather).radix(4),
        (Broadcast | Reduce, ..K128, _) | (Broadcast | Reduce, _, ..=2) => with(Knomial),
        (Broadcast, _, _) => with(ScatterAllgather),
        (Reduce, _, _) => with(ScatterGather),

        (Scan | ExclusiveScan, ..K8, _) => with(Knomial),
        (Scan | ExclusiveScan, _, _) => with(Knomial).radix(2),

        (Allgather | Allgatherv | ReduceScatter | ReduceScatterv, ..K32, 17..)
        | (Allgather | Allgatherv | ReduceScatter | ReduceScatterv, ..M1, 33..)
        | (Allgather | Allgatherv, ..M64, 257..)
        | (ReduceScatter | ReduceScatterv, _, 257..) => with(Bruck),
        (Allgather | Allgatherv, _, 33..) => with(Ring),
        (Allgather | Allgatherv | ReduceScatter | ReduceScatterv, _, _) => with(Pairwise),

        (Gather | Scatter, ..K8, 9..) | (Gather | Scatter, ..K128, 33..) => with(Knomial),
        (Gather | Scatter, ..M1, 257..) => with(Knomial),
        (Gather | Scatter | Gatherv | Scatterv, _, _) => with(Linear),

        (Alltoall, ..K8, 17..) | (Alltoall, ..K128, 65..) | (Alltoall, ..M1, 513..) => with(Bruck),
        (Alltoall | Alltoallv, _, _) => with(Pairwise),
        (AlltoallInPlace, _, _) => with(Shift),
    }
}

/// The form of the hierarchy for a call, or `None` if a flat algorithm is better.
pub(super) fn hierarchy_form(
    &Query { collective, bytes, .. }: &Query,
    topology: &Topology,
    Division { parts, smallest, .. }: Division,
) -> Option<HierarchyForm> {
    use {Collective::*, HierarchyForm::*};
    if !MultiLeader.serves(collective) {
        return None;
    }
    if topology.shares_memory {
        // A team on one host is promised one fold in rank order. For other calls, dividing a host
        // shrinks the traffic between its domains by their size, at the price of more steps.
        let must_fold_once = !topology.is_subgroup && collective.folds();
        let gains = collective != Alltoall && bytes >= M1 && smallest >= 4;
        return (gains && !must_fold_once).then_some(MultiLeader);
    }
    match (collective, bytes) {
        (Barrier | Allreduce, ..K32) if parts >= 3 && smallest >= 3 => Some(Spread),
        (Allreduce, K4..) if parts == 2 => Some(MultiLeader),
        // The hierarchy saves an alltoall messages but no bytes, so only short blocks gain.
        (Alltoall, ..K1) => Some(SingleLeader),
        (Alltoall, _) => (bytes / topology.size < K8).then_some(MultiLeader),
        (_, ..K16) => Some(SingleLeader),
        _ => Some(MultiLeader),
    }
}

/// The size from which a reduction in shared memory is sliced. Two ranks move the same bytes
/// either way, while more ranks move `ranks / 2` times as many without slices.
pub(super) fn shm_slices(ranks: usize) -> usize {
    if ranks <= 2 { 64 << 10 } else { (K4 / (ranks - 2)).max(128) }
}

/// The most that a rank publishes in one step in shared memory.
pub(super) fn shm_segment(collective: Collective, ranks: usize, caches: Caches) -> usize {
    use Collective::*;
    match collective {
        // A gatherv has a single round, which is as long as the staging buffer allows.
        Gatherv => usize::MAX,
        // With one sender, short segments let the readers start while it is still copying.
        Broadcast if ranks == 2 => K128,
        Broadcast | Scan | ExclusiveScan => 64 << 10,
        _ => caches.level_2 / 2,
    }
}
