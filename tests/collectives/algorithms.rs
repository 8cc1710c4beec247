//! Algorithms forced by name, settings that ranks must share, and UCX set up in other ways.

use common::case::{Case, Form, Values, assert_same};
use common::suites::RULES;
use common::{BOTH_TRANSPORTS, assert_says, jobs};
use unisono::{Comm, Error, Reduce, bf16};

use crate::check::{Fold, Sums};

/// Each set of rules on each transport, with further `settings`.
fn forced(settings: &str) -> impl Iterator<Item = String> {
    RULES.iter().flat_map(move |rules| {
        BOTH_TRANSPORTS
            .map(|transport| format!("{transport} UNISONO_ALGORITHMS={rules} {settings}"))
    })
}

#[test]
fn each_algorithm_gives_the_same_results() {
    jobs([2, 5, 8]).variants(forced("")).run(async |mut comm| {
        Sums::new().sweep(&mut comm, &[256, 32 << 10, 1 << 20], 1).await;
        comm.barrier().await.unwrap();
        common::assert_rules_followed(&comm);
    });
}

#[test]
fn each_algorithm_takes_a_mean_at_awkward_team_sizes() {
    jobs([3, 5, 7, 15]).variants(forced("")).run(async |mut comm| {
        let (rank, size) = (comm.rank(), comm.size());
        let mean = |column: &[f64]| column.iter().sum::<f64>() / column.len() as f64;
        let floats = Values::new(|random| (random % 1000) as f64);
        let integers = Values::new(|random| random as i64);
        let exact = Fold::new(Reduce::Avg, |column: &[i64]| {
            (column.iter().map(|&it| i128::from(it)).sum::<i128>() / column.len() as i128) as i64
        });
        for &form in Form::FOLDING {
            let case = Case::new(form, size, form.block_for(601, size), 0);
            let [send, recv] = case.inputs(rank, &floats);
            let [_, found] = case.call(&mut comm, send, recv, Reduce::Avg.into()).await.unwrap();
            for (found, expected) in found.iter().zip(case.expected(rank, &floats, &mean)) {
                assert!((found - expected).abs() < 1e-9, "{case:?}: {found}, not {expected}");
            }
            exact.check(&mut comm, case, &integers).await;
        }
        for mean in comm.allreduce(vec![f32::MAX; 99], Reduce::Avg).await.unwrap() {
            assert!((0.999_99..=1.0).contains(&(mean / f32::MAX)), "{mean}");
        }
    });
}

/// Floats whose sum depends on the order of its terms.
fn uneven(random: usize) -> f32 {
    (random as i16) as f32 * 1.37_f32.powi((random >> 16) as i32 % 20)
}

#[test]
fn every_rank_and_every_run_gets_the_same_bits() {
    jobs([7]).variants(forced("").chain(common::ALL_LAYOUTS.map(String::from))).run(
        async |mut comm| {
            for len in [5, 3000, 40_000] {
                let case = Case::new(Form::Allreduce, 7, len, 0);
                let [input, _] = case.inputs(comm.rank(), &Values::new(uneven));
                let first = comm.allreduce(input.clone(), Reduce::Sum).await.unwrap();
                let second = comm.allreduce(input, Reduce::Sum).await.unwrap();
                assert_same(&second, &first, case);
                assert_same(&comm.broadcast(second, 0).await.unwrap(), &first, case);
            }
        },
    );
}

/// All of them equal the fold in rank order, and so each other.
#[test]
fn reproducible_bits_depend_on_neither_algorithm_nor_bucket() {
    let reproducible = "UNISONO_REPRODUCIBLE=true";
    let plain = common::ALL_LAYOUTS.map(|layout| format!("{layout} {reproducible}"));
    jobs([7]).variants(forced(reproducible).chain(plain)).run(async |mut comm| {
        let (floats, halves) = (Values::new(uneven), Values::new(|it| bf16::from_f32(uneven(it))));
        let sum = Fold::pairwise(Reduce::Sum, |a: f32, b| a + b);
        let rounded_once = Fold::new(Reduce::Sum, |column: &[bf16]| {
            bf16::from_f32(column.iter().map(|it| it.to_f32()).sum())
        });
        for &form in Form::FOLDING {
            sum.check(&mut comm, Case::new(form, 7, form.block_for(9001, 7), 0), &floats).await;
            rounded_once.check(&mut comm, Case::new(form, 7, 33, 0), &halves).await;
        }
        for operator in [Reduce::Sum, Reduce::Avg] {
            let [joined, _] = Case::new(Form::Allreduce, 7, 40_000, 0).inputs(comm.rank(), &floats);
            let a = comm.allreduce(joined[..101].to_vec(), operator).await.unwrap();
            let b = comm.allreduce(joined[101..].to_vec(), operator).await.unwrap();
            assert_same(
                &comm.allreduce(joined, operator).await.unwrap(),
                &[a, b].concat(),
                operator,
            );
        }
    });
}

#[test]
fn ucx_with_any_threshold_and_over_tcp_alone() {
    let settings = ["UCX_RNDV_THRESH=1", "UCX_RNDV_THRESH=inf", "UCX_TLS=tcp,self"];
    jobs([2, 5]).variants(settings.map(|it| format!("{} {it}", BOTH_TRANSPORTS[1]))).run(
        async |mut comm| {
            Sums::new().sweep(&mut comm, &[256, 32 << 10, 1 << 20], 2).await;
            crate::messages::pass_round_every_size(&mut comm).await;
            comm.close().await.unwrap();
        },
    );
}

#[test]
fn ranks_that_disagree_on_a_setting_do_not_connect() {
    let settings = [
        "UNISONO_ALGORITHMS=allreduce,ranks={pair}..9=ring",
        "UNISONO_REPRODUCIBLE={pair}",
        "UNISONO_MAX_MESSAGE=1{pair}K",
    ];
    let body = || {
        let error = common::block_on(Comm::from_env()).unwrap_err();
        let Error::Config { setting, .. } = &error else { panic!("{error}") };
        assert!(std::env::var_os(setting).is_some(), "{error}");
        assert_says(&error, &["on rank 0", "on rank 2", "Set it alike"]);
    };
    jobs([3]).variants(settings).run_each(body);
}

/// Every way through shared memory, at sizes where the defaults would take another.
#[test]
fn shared_memory_gives_the_same_results_at_any_thresholds() {
    let rules = |folds: &str, moves: &str| {
        let folding = ["allreduce", "reduce", "scan", "exclusive_scan"].map(|it| (it, folds));
        let moving = ["broadcast", "allgather", "alltoallv", "reduce_scatter", "scatterv"];
        let all = folding.into_iter().chain(moving.map(|it| (it, moves)));
        let rules: Vec<_> = all.map(|(it, set)| format!("{it}=shared_memory({set})")).collect();
        format!("UNISONO_ALGORITHMS={}", rules.join(";"))
    };
    let variants = [
        rules("slices=0,in_place=0,segment=1", "in_place=0,segment=1"),
        rules("slices=1G,in_place=1G,segment=20000", "in_place=1G,segment=1G"),
    ];
    jobs([2, 3]).variants(variants).run(async |mut comm| {
        let sums = Sums::new();
        sums.sweep(&mut comm, &[64, 4 << 10, 1 << 20], 0).await;
        // Long enough for the gathering to trail the folding, in place on all ranks.
        let (rank, size) = (comm.rank() as u32, comm.size() as u32);
        let mut buffer = comm.alloc::<u32>(2_500_001).unwrap();
        buffer.iter_mut().zip(rank..).for_each(|(element, value)| *element = value);
        let buffer = comm.allreduce(buffer, unisono::Reduce::Sum).await.unwrap();
        let first = size * (size - 1) / 2;
        assert!(buffer.iter().zip(0..).all(|(&sum, index)| sum == first + index * size));
    });
}
