//! Every algorithm of every collective against the reference.

use super::{all_algorithms, random_case};
use crate::call::Collective::{self, *};
use crate::random::Random;
use crate::select::{ALL, Method, agreed_bytes};
use crate::sim::case::Case;
use crate::sim::fold::Fold;

/// Each algorithm at each size: many draws for small teams, one for large ones.
fn sweep(collectives: &[Collective]) {
    let mut random = Random::new(1);
    for (collective, method) in all_algorithms().filter(|(it, _)| collectives.contains(it)) {
        for size in 1..=65 {
            for _ in 0..if size <= 9 { 12 } else { 1 } {
                random_case(collective, method, size, &mut random).check();
            }
        }
    }
}

#[test]
fn allreduce() {
    sweep(&[Allreduce]);
}

#[test]
fn broadcast_and_reduce() {
    sweep(&[Broadcast, Reduce]);
}

#[test]
fn scans() {
    sweep(&[Scan, ExclusiveScan]);
}

#[test]
fn allgather() {
    sweep(&[Allgather, Allgatherv]);
}

#[test]
fn reduce_scatter() {
    sweep(&[ReduceScatter, ReduceScatterv]);
}

#[test]
fn gather_and_scatter() {
    sweep(&[Gather, Gatherv, Scatter, Scatterv]);
}

#[test]
fn alltoall() {
    sweep(&[Alltoall, AlltoallInPlace, Alltoallv]);
}

#[test]
fn every_root() {
    let mut random = Random::new(2);
    let rooted = [Broadcast, Reduce, Gather, Gatherv, Scatter, Scatterv];
    for (collective, method) in all_algorithms().filter(|(it, _)| rooted.contains(it)) {
        for size in 1..=65 {
            for root in 0..size {
                let mut case = Case { root, ..random_case(collective, method, size, &mut random) };
                if size > 16 {
                    // Few messages, to keep thousands of cases quick.
                    (case.count, case.algorithm.radix) = (1, 2 + random.below(3));
                    case.algorithm.segment = 1 << 20;
                }
                case.check();
            }
        }
    }
}

#[test]
fn means_weigh_every_rank_alike() {
    let mut random = Random::new(3);
    for (collective, method) in all_algorithms().filter(|&(it, _)| it.folds()) {
        for size in [3, 5, 7, 15] {
            let has_radix =
                !matches!(method, Method::Linear | Method::Pairwise | Method::Relay | Method::Ring);
            for radix in (2..size).filter(|_| has_radix).chain([ALL]) {
                let mut case = random_case(collective, method, size, &mut random);
                (case.fold, case.count, case.algorithm.radix) = (Fold::Mean, case.count + 1, radix);
                case.check();
            }
        }
    }
}

#[test]
fn listed_blocks_may_all_be_empty_on_one_rank() {
    let mut random = Random::new(4);
    let listed = [Allgatherv, ReduceScatterv, Gatherv, Scatterv, Alltoallv];
    for (collective, method) in all_algorithms().filter(|(it, _)| listed.contains(it)) {
        for idle in 0..6 {
            let case = random_case(collective, method, 6, &mut random);
            Case { idle: Some(idle), count: 5, root: 2, ..case }.check();
        }
    }
}

#[test]
fn all_ranks_agree_on_the_size_of_a_call() {
    let mut random = Random::new(5);
    for (collective, method) in all_algorithms() {
        let case = Case { count: 4, ..random_case(collective, method, 7, &mut random) };
        let calls = case.lay_out(true).0;
        let held = calls.iter().flat_map(|call| [&call.input, &call.output]);
        let largest = held.map(|blocks| (0..7).map(|rank| blocks.get(rank).len).sum()).max();
        let is_known = !matches!(collective, Gatherv | Scatterv | Alltoallv);
        for call in &calls {
            let expected = largest.filter(|_| is_known).unwrap_or(0);
            assert_eq!(agreed_bytes(call, 7), expected, "{collective}");
        }
    }
}
