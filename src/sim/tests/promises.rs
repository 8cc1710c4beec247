//! What the algorithms promise beyond the right result.

use parking_lot::Mutex;
use strum::IntoEnumIterator;

use super::{all_algorithms, default_case, random_case};
use crate::buffer::Blocks;
use crate::call::Collective::{self, *};
use crate::coll::{SCRATCH, algo};
use crate::error::Fault;
use crate::random::Random;
use crate::select::{ALL, Algorithm, Method};
use crate::sim::case::Case;
use crate::sim::cluster::Cluster;
use crate::sim::fold::{Fold, elements};
use crate::sim::model::Model;
use crate::sim::{Failure, Simulated};

#[test]
fn every_rank_and_every_run_gets_the_same_bits() {
    let mut random = Random::new(10);
    for (collective, method) in all_algorithms().filter(|&(it, _)| it.folds()) {
        for size in (2..=13).chain([23]) {
            let case = random_case(collective, method, size, &mut random);
            let case = Case { fold: Fold::Trace, count: case.count + 1, ..case };
            let outputs = case.check().outputs;
            // Other timing, other kinds of send, and other ranks in place.
            let Case { model, schedule, in_place, .. } =
                random_case(collective, method, size, &mut random);
            let again = Case { model, schedule, in_place, ..case }.check().outputs;
            assert_eq!(outputs, again, "{case:?}");
            if collective == Allreduce {
                assert!(outputs.iter().all(|output| *output == outputs[0]), "{case:?}");
            }
        }
    }
}

#[test]
fn folding_once_overrides_any_algorithm() {
    let mut random = Random::new(11);
    for (collective, method) in all_algorithms() {
        for size in (1..=9).chain([16, 17, 23]) {
            let case = random_case(collective, method, size, &mut random);
            Case { fold: Fold::Trace, folds_once: true, ..case }.check();
        }
    }
}

#[test]
fn defaults_round_a_logarithmic_number_of_times() {
    for collective in Collective::iter().filter(|&it| it.folds()) {
        for size in [2, 7, 19, 47] {
            for count in [1, 1 << 10, 1 << 14, 1 << 24] {
                let case = Case { count: 1, ..default_case(collective, size, count) };
                let outputs = case.check().outputs.concat();
                let most = elements(&outputs).iter().map(|element| element.roundings).max();
                assert!(u32::from(most.unwrap_or(0)) <= size.ilog2() + 1, "{case:?}");
            }
        }
    }
}

#[test]
fn no_rank_leaves_before_the_ranks_that_it_waits_for_have_entered() {
    let mut random = Random::new(12);
    let signals = all_algorithms().filter(|(it, _)| matches!(it, Barrier | Fanin | Fanout));
    for (collective, method) in signals {
        for size in (1..=65).chain(2..=16).chain(2..=16) {
            let case = random_case(collective, method, size, &mut random);
            let times_in_call = case.check().times_in_call;
            let (all, root) = (&times_in_call[..], &times_in_call[case.root..=case.root]);
            let (awaited, waiting) = match collective {
                Fanin => (all, root),
                Fanout => (root, all),
                _ => (all, all),
            };
            let last_in = awaited.iter().map(|time| time.start).max();
            assert!(last_in <= waiting.iter().map(|time| time.end).min(), "{case:?}");
        }
    }
}

/// The simulator fails any run that exceeds the bound.
#[test]
fn scratch_is_bounded_whatever_is_forced() {
    let mut most = 0;
    for (collective, method) in all_algorithms() {
        for (size, bytes) in [(2, 200 << 20), (7, 40 << 20), (19, 10 << 20)] {
            for (radix, folds_once) in [(2, false), (ALL, false), (2, true)] {
                let algorithm =
                    Algorithm { radix, window: ALL, segment: 1 << 30, ..Algorithm::new(method) };
                let case = Case::new(collective, algorithm, size, 0);
                let case = Case { count: bytes / case.width(), folds_once, ..case };
                most = most.max(case.measure().scratch);
            }
        }
    }
    assert!((SCRATCH / 2..=SCRATCH).contains(&most));
}

#[test]
fn segments_overlap_folding_and_forwarding() {
    for collective in [Broadcast, Reduce] {
        let time = |segment| {
            let algorithm = Algorithm { segment, ..Algorithm::new(Method::Knomial).radix(2) };
            Case::new(collective, algorithm, 15, 300_000).measure().time()
        };
        assert!(time(64 << 10) < time(1 << 30), "{collective}");
    }
}

#[test]
fn lengths_that_only_two_ranks_know_are_checked() {
    // Rank 0 is the root. Its peer, or rank 0 itself, expects two bytes where none are sent.
    for (collective, receiver, sender) in
        [(Gatherv, 0, 1), (Gatherv, 0, 0), (Scatterv, 1, 0), (Alltoallv, 2, 1), (Alltoallv, 1, 1)]
    {
        let case = default_case(collective, 3, 0);
        let (mut calls, mut memories) = case.lay_out(true);
        let whole = memories[receiver].allocate(2);
        let ranges = (0..3).map(|rank| 0..if rank == sender { 2 } else { 0 });
        calls[receiver].output = Blocks::listed(whole, ranges.collect());
        let fault = Fault::Length { peer: sender, sent: 0, expected: 2 };
        assert_eq!(
            case.run(&calls, memories).err(),
            Some(Failure::Fault { rank: receiver, fault: fault.into() })
        );
    }
}

#[test]
fn the_future_of_a_call_is_small() {
    let case = default_case(Allreduce, 2, 1);
    let (calls, memories) = case.lay_out(true);
    let cluster = Mutex::new(Cluster::new(memories, Model::FABRIC, Fold::Sum, 0));
    let context = Simulated { cluster: &cluster, rank: 0, size: 2, lane: 0 };
    let bytes = size_of_val(&algo::run(&context, &calls[0], case.algorithm));
    assert!(bytes <= 3 << 10, "{bytes} bytes");
}
