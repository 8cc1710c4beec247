//! What runs is what the selector says, on the fast path and in the engine, in every topology.

use common::{BOTH_TRANSPORTS, jobs};
use unisono::raw::Collective::{self, *};
use unisono::{Comm, Config, Reduce};

/// The bytes in each rank's block, from a call for the fast path to one of many segments.
const BLOCKS: [usize; 4] = [8, 2 << 10, 24 << 10, 320 << 10];

/// Makes one call, and returns the name of the implementation that the statistics show for it.
async fn what_runs(comm: &mut Comm, collective: Collective, block: usize) -> String {
    let before = comm.stats().algorithms;
    let (one, all) = (vec![1_f32; block / 4], vec![1_f32; comm.size() * block / 4]);
    match collective {
        Barrier => comm.barrier().await,
        Allreduce => comm.allreduce(all, Reduce::Sum).await.map(drop),
        Broadcast => comm.broadcast(all, 0).await.map(drop),
        Scan => comm.scan(all, Reduce::Sum).await.map(drop),
        Allgather => comm.allgather(one, all).await.map(drop),
        ReduceScatter => comm.reduce_scatter(all, one, Reduce::Sum).await.map(drop),
        Alltoall => comm.alltoall(all.clone(), all).await.map(drop),
        _ => unreachable!("the test makes no {collective}"),
    }
    .unwrap();
    let (prefix, mut ran) = (format!("{collective}="), comm.stats().algorithms);
    ran.retain(|rule, count| rule.starts_with(&prefix) && before.get(rule) != Some(count));
    assert_eq!(ran.len(), 1, "{ran:?}");
    ran.pop_first().unwrap().0.split_off(prefix.len())
}

#[test]
fn each_call_runs_what_the_selector_says() {
    let rules = "UNISONO_ALGORITHMS=allreduce,bytes=1K..=ring;broadcast,bytes=..64K=hierarchy";
    let variants = [
        BOTH_TRANSPORTS[0].into(),
        BOTH_TRANSPORTS[1].into(),
        "UNISONO_HOST={pair}".into(),
        "UNISONO_HOST={quad}".into(),
        "UNISONO_HOST={turn} UNISONO_REPRODUCIBLE=true".into(),
        format!("UNISONO_DOMAIN={{pair}} {rules}"),
        format!("UNISONO_HOST={{turn}} {rules}"),
    ];
    jobs([6]).variants(variants).run(async |mut comm| {
        let rules = Config::from_env().unwrap().algorithms;
        for collective in [Barrier, Allreduce, Broadcast, Scan, Allgather, ReduceScatter, Alltoall]
        {
            for block in BLOCKS {
                let bytes = if collective == Barrier { 0 } else { block * comm.size() };
                let selected = comm.selection(&rules, collective, bytes);
                let ran = what_runs(&mut comm, collective, block).await;
                assert_eq!(ran, selected, "{collective} of {bytes} bytes");
            }
        }
    });
}

/// The team must also describe its topology to the selector correctly.
#[test]
fn an_allreduce_runs_the_documented_default_for_its_topology() {
    let cases = [
        ("UNISONO_HOST=one", ["shared_memory", "shared_memory"]),
        // The last host has one rank, so a vector has only one slice.
        ("UNISONO_HOST={pair}", ["hierarchy_leader", "hierarchy_leader"]),
        ("UNISONO_HOST={turn}", ["hierarchy_spread", "hierarchy"]),
        ("UNISONO_HOST={rank}", ["knomial", "scatter_allgather"]),
        (
            "UNISONO_HOST={rank} UNISONO_ALGORITHMS=link(latency=2s)",
            ["knomial(radix=16)", "knomial(radix=16,segment=4M)"],
        ),
    ];
    let variants = (0..).zip(cases).map(|(index, case)| format!("{} CASE={index}", case.0));
    jobs([9]).variants(variants).run(async |mut comm| {
        let (_, expected) = cases[std::env::var("CASE").unwrap().parse::<usize>().unwrap()];
        for (block, expected) in [BLOCKS[0], BLOCKS[3]].into_iter().zip(expected) {
            assert_eq!(what_runs(&mut comm, Allreduce, block).await, expected);
        }
    });
}

/// All ranks are on one thread, so the fast path can never finish a sliced allreduce. The first two
/// ranks leave it in the first step, and the last rank in the second, when it has already
/// overwritten part of its input.
#[test]
fn the_engine_resumes_a_call_where_the_fast_path_left_it() {
    jobs([1]).variants([BOTH_TRANSPORTS[0]]).run_each(|| {
        let mut comms = Comm::local(3).unwrap();
        for (round, len) in (0..40).zip([4, 3000].into_iter().cycle()) {
            let input = |rank: u32| Vec::from_iter((0..len).map(|it| it * round + rank));
            let calls =
                (0..).zip(&mut comms).map(|(rank, it)| it.allreduce(input(rank), Reduce::Sum));
            for call in Vec::from_iter(calls) {
                assert!(call.wait().unwrap().into_iter().eq((0..len).map(|it| 3 * it * round + 3)));
            }
        }
    });
}
