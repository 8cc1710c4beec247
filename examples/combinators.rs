//! Operations are futures, so `join!`, `select!` and timeouts work on them.
//!
//! ```sh
//! cargo run --example combinators
//! unisono run -n 3 -- target/debug/examples/combinators
//! ```

use std::time::Duration;

use tokio::time::{interval, sleep, timeout};
use unisono::{Comm, Reduce, Result};

const DELAY: Duration = Duration::from_millis(500);

fn main() -> Result<()> {
    example_support::run(rank)
}

async fn rank(mut comm: Comm) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let is_straggler = rank == size - 1;

    // The calls fix the order. The operations do not borrow `comm`, so several can be pending.
    let sum = comm.allreduce(vec![rank], Reduce::Sum);
    let greatest = comm.allreduce(vec![rank], Reduce::Max);
    let (sum, greatest) = tokio::join!(sum, greatest);
    println!("rank {rank}: join! gave sum {:?} and greatest {:?}", sum?, greatest?);

    // A rank that waits leaves its thread free for other work.
    if is_straggler {
        sleep(DELAY).await;
    }
    let (mut barrier, mut clock, mut ticks) = (comm.barrier(), interval(DELAY / 10), 0);
    loop {
        tokio::select! {
            result = &mut barrier => break result?,
            _ = clock.tick() => ticks += 1,
        }
    }
    println!("rank {rank}: select! counted ticks during the barrier: {ticks}");

    // A timeout cancels nothing. Pass the operation by reference, and go on waiting afterwards.
    if is_straggler {
        sleep(DELAY).await;
    }
    let mut count = comm.allreduce(vec![1], Reduce::Sum);
    let count = match timeout(DELAY / 10, &mut count).await {
        Ok(count) => count?,
        Err(_) => {
            println!("rank {rank}: timed out, and goes on waiting");
            count.await?
        }
    };
    println!("rank {rank}: all {} came in the end", count[0]);

    // To give up on all ranks instead, set a deadline. Its error names those that are late.
    comm.barrier().deadline(Duration::from_secs(60)).await?;
    comm.close().await
}
