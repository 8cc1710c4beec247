//! The cases that are run both on host memory and on a GPU.

use crate::case::Case;
use crate::case::Form::{self, *};
use crate::random::{length, number};

/// Together these rules name every algorithm of every collective.
pub const RULES: [&str; 4] = [
    "allreduce=knomial(radix=3);reduce=knomial(radix=2,segment=4K);broadcast=knomial(radix=3);\
     scan=knomial(radix=3);exclusive_scan=knomial(radix=2);gather=knomial(radix=2);\
     scatter=knomial(radix=3,segment=4K);allgather=bruck(radix=2);allgatherv=bruck(radix=3);\
     reduce_scatter=bruck(radix=2);reduce_scatterv=bruck(radix=3);alltoall=bruck(radix=2);\
     barrier=knomial(radix=2);alltoall_in_place=shift(window=1)",
    "allreduce=ring(segment=4K);reduce=linear;broadcast=linear;scan=linear;exclusive_scan=linear;\
     gather=linear(window=1);scatter=linear;gatherv=linear;scatterv=linear(window=2);\
     allgather=ring;allgatherv=ring;reduce_scatter=pairwise;reduce_scatterv=pairwise(segment=4K);\
     alltoall=pairwise(window=1,direction=down);alltoallv=pairwise(window=2)",
    "allreduce=scatter_allgather(radix=2);reduce=scatter_gather(radix=3);\
     broadcast=scatter_allgather(radix=2);allgather=pairwise;allgatherv=pairwise(window=1);\
     alltoall=pairwise(window=all);alltoall_in_place=shift(segment=4K)",
    "broadcast=relay(segment=4K);reduce=relay",
];

/// The bounds of spans of bytes, from which [`sweep`] gives lengths of every magnitude.
pub const MAGNITUDES: [usize; 8] =
    [64, 512, 2 << 10, 8 << 10, 32 << 10, 128 << 10, 512 << 10, 2 << 20];

pub fn short_at_every_root(size: usize) -> impl Iterator<Item = Case> {
    Form::ALL.iter().flat_map(move |&form| {
        (0..if form.has_root() { size } else { 1 }).flat_map(move |root| {
            [0, 1, size - 1, 13 + 2 * root].map(|len| Case { form, size, root, len, seed: root })
        })
    })
}

/// Every form at a tiny length, and at a random one in each span between two of `bytes`, for
/// elements of 8 bytes.
pub fn sweep(size: usize, bytes: &[usize], seed: usize) -> impl Iterator<Item = Case> {
    Form::ALL.iter().flat_map(move |&form| {
        let lengths = bytes.array_windows().map(move |&[low, high]| {
            form.block_for(length((form, size, low, seed), low, high) / 8, size)
        });
        let lengths = [1 + number((form, seed)) % size].into_iter().chain(lengths);
        lengths.map(move |len| Case::new(form, size, len, seed))
    })
}

/// The forms with counts, each followed by a call that shows whether the ranks are in step.
pub fn sparse(size: usize) -> impl Iterator<Item = Case> {
    (0..20).flat_map(move |seed| {
        [Alltoallv, Allgatherv, Gatherv, Scatterv, ReduceScatterv].into_iter().flat_map(
            move |form| {
                let len = length((form, seed), 1, 20_000);
                [Case::new(form, size, len, seed), Case::new(Allreduce, size, 1, seed)]
            },
        )
    })
}
