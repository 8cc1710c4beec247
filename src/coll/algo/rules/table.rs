//! The built-in choices. The table in `docs/algorithms.md` follows this one.

use super::{Choice, Level, Place, Rails};
use crate::call::Collective;
use crate::coll::algo::{Algorithm, Method, folds};

const K1: usize = 1 << 10;
const K4: usize = 4 << 10;
const K8: usize = 8 << 10;
const K16: usize = 16 << 10;
const K32: usize = 32 << 10;
const K128: usize = 128 << 10;
const M1: usize = 1 << 20;
const M64: usize = 64 << 20;

/// The ring allreduce and the linear scan never appear: they round once for every rank.
#[inline]
pub(super) fn built_in(collective: Collective, bytes: usize, ranks: usize, place: Place) -> Choice {
    use {Collective::*, Method::*};
    match place {
        Place::SameHost => return Choice::SHARED_MEMORY,
        Place::Device => return Choice::Nccl,
        Place::Network => {}
    }
    let with = Algorithm::new;
    Choice::Messages(match (collective, bytes, ranks) {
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
    })
}

pub(super) fn rails(
    collective: Collective,
    bytes: usize,
    ranks: usize,
    level: Level,
) -> Option<Rails> {
    use {Collective::*, Level::*};
    match (collective, bytes, level) {
        _ if !Rails::All.serve(collective) => None,

        (Barrier | Allreduce, ..K32, Hosts { count: 3.., smallest: 3.. }) => Some(Rails::Spread),
        (Allreduce, K4.., Hosts { count: 2, .. }) => Some(Rails::All),
        // Levels save an alltoall messages but no bytes.
        (Alltoall, ..K1, Hosts { .. }) => Some(Rails::Leader),
        (Alltoall, _, Hosts { .. }) if bytes / ranks < K8 => Some(Rails::All),
        (Alltoall, _, _) => None,
        (_, ..K16, Hosts { .. }) => Some(Rails::Leader),
        (_, _, Hosts { .. }) => Some(Rails::All),

        // A team on one host is promised one fold in rank order.
        (_, _, Domains { is_whole_team: true, .. }) if folds(collective) => None,
        // What crosses between domains shrinks by their size, at the price of more steps.
        (_, M1.., Domains { smallest: 4.., .. }) => Some(Rails::All),
        (_, _, Domains { .. }) => None,
    }
}
