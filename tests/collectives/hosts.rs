//! Teams that span hosts of several ranks, which work on two levels.

use unisono::Reduce;

use crate::check::Sums;
use crate::common::jobs;

/// At 7 ranks the hosts interleave, and have 3, 2 and 2.
const INTERLEAVED: &str = "UNISONO_HOST={turn}";

#[test]
fn uneven_and_interleaved_hosts() {
    let leaders = "UNISONO_ALGORITHMS=allreduce=hierarchy_leader;reduce=hierarchy_leader;broadcast=hierarchy_leader";
    let rails = leaders.replace("_leader", "");
    let variants = [leaders, &rails].map(|rules| format!("{INTERLEAVED} {rules}"));
    jobs([4, 7]).variants(variants).run(async |mut comm| {
        Sums::new().sweep(&mut comm, &[64, 64 << 10, 4 << 20], 0).await;
    });
}

#[test]
fn a_mean_weighs_ranks_and_not_hosts() {
    jobs([6, 7]).variants([INTERLEAVED]).run(async |mut comm| {
        for len in [1, 100_000] {
            let mean = comm.allreduce(vec![comm.rank() as f64; len], Reduce::Avg).await.unwrap();
            let expected = (comm.size() - 1) as f64 / 2.0;
            assert!(mean.iter().all(|it| (it - expected).abs() < 1e-12), "{}", mean[0]);
        }
    });
}
