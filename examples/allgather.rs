//! Each rank finds the primes among its own ten numbers, and all ranks get the whole list.
//!
//! ```sh
//! cargo run --example allgather
//! unisono run -n 3 -- target/debug/examples/allgather
//! ```

use unisono::{Comm, Result};

fn main() -> Result<()> {
    example_support::run(rank)
}

async fn rank(mut comm: Comm) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let is_prime = |&n: &usize| n > 1 && (2..n).all(|divisor| n % divisor != 0);
    let mine: Vec<usize> = (10 * rank..10 * (rank + 1)).filter(is_prime).collect();

    // Equal blocks first: how many each rank has found.
    let (_, counts) = comm.allgather(vec![mine.len()], vec![0; size]).await?;
    // Then blocks of those lengths.
    let (_, primes) = comm.allgatherv(mine, vec![0; counts.iter().sum()], &counts).await?;

    println!("rank {rank}: the ranks found {counts:?} primes: {primes:?}");
    comm.close().await
}
