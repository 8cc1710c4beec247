//! Results of the collectives, with real processes on both transports.

#[path = "../common/mod.rs"]
mod common;

use unisono::Reduce;

#[test]
fn ranks_add_up() {
    common::jobs(common::ALL_SIZES).run(async |mut comm| {
        let sum = comm.allreduce(vec![comm.rank(); 100_000], Reduce::Sum).await.unwrap();
        assert_eq!(sum, vec![(0..comm.size()).sum(); 100_000]);
    });
}
