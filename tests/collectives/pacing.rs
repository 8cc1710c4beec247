//! Calls that the fast path leaves half done, and ranks that share cores.

use common::suites::MAGNITUDES;
use common::{jobs, on_tokio};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use unisono::{Comm, Reduce};

use crate::check::Sums;

/// One rank after the other makes several calls of a few rounds each. The first runs out of staging
/// buffers within a call, and the others then run out of data, so the engine takes over at each round.
#[test]
fn the_engine_goes_on_from_the_round_at_which_the_fast_path_gave_up() {
    for (size, is_scan) in [(2, false), (2, true), (3, false), (3, true)] {
        let mut comms = Comm::local(size).unwrap();
        for (calls, kib) in (1..6).flat_map(|calls| [70, 150, 290, 500].map(|kib| (calls, kib))) {
            let input = |factor: u64, call: u64| {
                Vec::from_iter((0..kib * 128).map(|it| factor * (it + call)))
            };
            let mut pending = Vec::new();
            for (comm, factor) in comms.iter_mut().zip(1..) {
                for call in 0..calls {
                    pending.push(match is_scan {
                        true => {
                            let expected = input((1..=factor).sum(), call);
                            (comm.scan(input(factor, call), Reduce::Sum), expected)
                        }
                        false => (comm.broadcast(input(factor, call), 0), input(1, call)),
                    });
                }
            }
            for (op, expected) in pending {
                assert!(op.wait().unwrap() == expected, "{size} {is_scan} {calls} {kib}");
            }
        }
    }
}

/// Ranks that share a core use other thresholds. All must use the same, even if only some share.
#[test]
fn ranks_agree_on_the_protocol_whichever_of_them_share_a_core() {
    jobs([2, 4]).variants(["PINNED=0123", "PINNED=01", "PINNED=12"]).run_each(|| {
        let variable = |name| std::env::var(name).unwrap();
        if variable("PINNED").contains(&variable("RANK")) {
            let (allowed, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
            one.set((0..CpuSet::MAX_CPU).find(|&cpu| allowed.is_set(cpu)).unwrap());
            sched_setaffinity(None, &one).unwrap();
        }
        on_tokio(async |mut comm| Sums::new().sweep(&mut comm, &MAGNITUDES, 1).await)()
    });
}
