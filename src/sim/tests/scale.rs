//! Teams far larger than one machine can hold.

use super::default_case;
use crate::call::Collective::*;
use crate::notation::show_size;
use crate::select::{Algorithm, Method};
use crate::sim::case::Case;
use crate::sim::model::Model;

fn erratic(case: Case) -> Case {
    Case { model: Model::erratic(0), ..case }
}

#[test]
fn a_thousand_ranks() {
    for collective in [Barrier, Allreduce, ExclusiveScan, Allgather] {
        erratic(default_case(collective, 1024, 1)).check();
    }
    let algorithm = Algorithm::new(Method::ScatterAllgather).radix(4);
    erratic(Case::new(Allreduce, algorithm, 1023, 40)).check();
}

#[test]
fn four_thousand_ranks() {
    erratic(default_case(Allreduce, 4096, 1)).check();
    for collective in [Broadcast, Reduce, Gather, Scatter] {
        erratic(Case { root: 1234, ..default_case(collective, 4096, 2) }).check();
    }
}

/// Prints how the default algorithms scale on the simulator's 100 Gbit/s fabric. That has no congestion
/// and no noise, so a real cluster is slower.
#[test]
#[ignore = "takes minutes"]
fn predicted_times() {
    const K: usize = 1 << 10;
    const M: usize = 1 << 20;
    let rows: [(_, &[usize]); _] = [
        (Barrier, &[0]),
        (Allreduce, &[12, 48 * K, 48 * M]),
        (Broadcast, &[12, 48 * K, 48 * M]),
        (Reduce, &[12, 48 * K, 48 * M]),
        (Scan, &[12, 48 * K]),
        (Allgather, &[48 * K, 12 * M]),
        (ReduceScatter, &[48 * K, 12 * M]),
        (Gather, &[48 * K, 12 * M]),
        (Scatter, &[48 * K, 12 * M]),
        (Alltoall, &[48 * K, 12 * M]),
    ];
    println!(
        "| Collective | Bytes | 1,024 ranks | µs | 4,096 ranks | µs |\n|---|--:|---|--:|---|--:|"
    );
    for (collective, sizes) in rows {
        for &bytes in sizes {
            let has_blocks = !matches!(collective, Barrier | Allreduce | Broadcast | Reduce | Scan);
            let [small, large] = [1024, 4096].map(|size| {
                let elements = bytes / default_case(collective, 1, 0).width();
                default_case(collective, size, if has_blocks { elements / size } else { elements })
            });
            let [small, large] = [small, large].map(|case| {
                format!("`{}` | {}", case.algorithm, case.measure().time().div_ceil(1000))
            });
            println!("| {collective} | {} | {small} | {large} |", show_size(bytes));
        }
    }
}
