//! Computes π: each rank sums its share of an integral, and an allreduce adds up the shares.
//!
//! ```sh
//! cargo run --example allreduce
//! unisono run -n 3 -- target/debug/examples/allreduce
//! ```

use unisono::{Comm, Reduce, Result};

const STRIPS: usize = 1_000_000;

fn main() -> Result<()> {
    example_support::run(rank)
}

async fn rank(mut comm: Comm) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let width = 1.0 / STRIPS as f64;
    let middles = (rank..STRIPS).step_by(size).map(|strip| (strip as f64 + 0.5) * width);
    let share: f64 = middles.map(|x| 4.0 / (1.0 + x * x) * width).sum();

    let mut total = [share];
    comm.allreduce(&mut total, Reduce::Sum).await?;

    println!("rank {rank}: my share is {share:.6}, and π is {:.9}", total[0]);
    comm.close().await
}
