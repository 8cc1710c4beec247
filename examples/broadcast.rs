//! Rank 0 shares a value, and then a buffer whose length the value gives.
//!
//! ```sh
//! cargo run --example broadcast
//! unisono run -n 3 -- target/debug/examples/broadcast
//! ```

use serde::{Deserialize, Serialize};
use unisono::{Comm, Result};

#[derive(Serialize, Deserialize)]
struct Table {
    name: String,
    len: usize,
}

fn main() -> Result<()> {
    example_support::run(rank)
}

async fn rank(mut comm: Comm) -> Result<()> {
    let (rank, root) = (comm.rank(), 0);

    // Any serde value can be broadcast, and the other ranks need not know its size.
    let table = (rank == root).then(|| Table { name: "squares".into(), len: 6 });
    let Table { name, len } = comm.broadcast_value(table.as_ref(), root).await?;

    // A buffer is sent without encoding, and must have the same length on all ranks.
    let entries = if rank == root { (0..len).map(|n| n * n).collect() } else { vec![0; len] };
    let entries = comm.broadcast(entries, root).await?;

    println!("rank {rank}: the {name} are {entries:?}");
    comm.close().await
}
