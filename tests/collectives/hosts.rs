//! Teams that span hosts, sockets and caches, and run hierarchical collectives.

use common::jobs;
use unisono::{Reduce, bf16};

use crate::check::Sums;

/// At 7 ranks the hosts interleave, and have 3, 2 and 2.
const INTERLEAVED: &str = "UNISONO_HOST={turn}";

/// Rules that give every collective with a hierarchical form the `algorithm`.
fn always(algorithm: &str) -> String {
    let collectives = "barrier allreduce reduce broadcast allgather allgatherv reduce_scatter \
        reduce_scatterv alltoall";
    let rules: Vec<_> = collectives.split(' ').map(|it| format!("{it}={algorithm}")).collect();
    format!("UNISONO_ALGORITHMS={}", rules.join(";"))
}

fn both_forms(layout: &str) -> [String; 2] {
    ["hierarchy", "hierarchy_leader"].map(|algorithm| format!("{layout} {}", always(algorithm)))
}

#[test]
fn uneven_and_interleaved_hosts() {
    jobs([4, 7]).variants(both_forms(INTERLEAVED)).run(async |mut comm| {
        Sums::new().sweep(&mut comm, &[64, 64 << 10, 4 << 20], 0).await;
        comm.barrier().await.unwrap();
        common::assert_rules_followed(&comm);
    });
}

/// Five hosts of two ranks take two rounds, and leave one host over.
#[test]
fn ranks_that_each_talk_to_another_host() {
    let rules = "UNISONO_ALGORITHMS=allreduce=hierarchy_spread;barrier=hierarchy_spread";
    jobs([10]).variants([format!("UNISONO_HOST={{pair}} {rules}")]).run(async |mut comm| {
        for len in [1, 1000, 100_000] {
            comm.barrier().await.unwrap();
            let mean = comm.allreduce(vec![comm.rank() as f64; len], Reduce::Avg).await.unwrap();
            assert!(mean.iter().all(|it| (it - 4.5).abs() < 1e-12), "{}", mean[0]);
        }
        common::assert_rules_followed(&comm);
    });
}

#[test]
fn an_element_may_be_longer_than_a_slice() {
    jobs([4]).variants(both_forms("UNISONO_HOST={pair}")).run(async |mut comm| {
        let elements = |bytes: Vec<u8>| bytemuck::cast_vec::<u8, [[u8; 1024]; 640]>(bytes);
        let block = |rank: usize| vec![rank as u8 + 1; 640 << 10];
        let gathering = comm.allgather(elements(block(comm.rank())), elements(vec![0; 2560 << 10]));
        assert!(gathering.await.unwrap().1 == elements([0, 1, 2, 3].map(block).concat()));
    });
}

/// Three sockets, of which the first has ranks 0, 3 and 6 on two caches.
#[test]
fn sockets_and_caches_of_one_host() {
    let layout = "UNISONO_DOMAIN=socket{turn}/cache{quad}";
    jobs([7]).variants(both_forms(layout)).run(async |mut comm| {
        Sums::new().sweep(&mut comm, &[64, 64 << 10, 2 << 20], 0).await;
    });
}

#[test]
fn sockets_within_hosts() {
    let layout = "UNISONO_HOST={quad} UNISONO_DOMAIN={pair}";
    jobs([7]).variants(both_forms(layout)).run(async |mut comm| {
        Sums::new().sweep(&mut comm, &[64, 64 << 10, 2 << 20], 0).await;
    });
}

/// On each socket 256 + 1 would round back to 256.
#[test]
fn a_host_with_two_sockets_still_rounds_once() {
    jobs([8]).variants(["UNISONO_DOMAIN={quad}"]).run(async |mut comm| {
        let value = [256.0, 1.0, 0.0, 0.0][comm.rank() % 4] * (1 + comm.rank() / 4) as f32;
        let sums = comm.allreduce(vec![bf16::from_f32(value); 1 << 20], Reduce::Sum).await.unwrap();
        assert!(sums.iter().all(|sum| sum.to_f32() == 772.0), "{}", sums[0]);
        Sums::new().sweep(&mut comm, &[1 << 20, 2 << 20], 0).await;
    });
}

#[test]
fn a_mean_weighs_ranks_and_not_hosts() {
    jobs([6, 7]).variants([INTERLEAVED]).run(async |mut comm| {
        let (own, size) = (comm.rank() as f64, comm.size());
        let is_mean = |it: &f64| (it - (size - 1) as f64 / 2.0).abs() < 1e-12;
        for len in [1, 100_000] {
            let mean = comm.allreduce(vec![own; len], Reduce::Avg).await.unwrap();
            assert!(mean.iter().all(is_mean), "{}", mean[0]);
            let blocks = comm.reduce_scatter(vec![own; len * size], vec![0.0; len], Reduce::Avg);
            assert!(blocks.await.unwrap().1.iter().all(is_mean));
        }
    });
}
