//! Transposes a matrix of which each rank holds one row.
//!
//! ```sh
//! cargo run --example alltoall
//! unisono run -n 3 -- target/debug/examples/alltoall
//! ```

use unisono::{Comm, Result};

fn main() -> Result<()> {
    example_support::run(rank)
}

async fn rank(mut comm: Comm) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let row: Vec<usize> = (0..size).map(|column| rank * size + column).collect();

    // Element `j` goes to rank `j`. Both vectors move into the call, and come back.
    let (row, column) = comm.alltoall(row, vec![0; size]).await?;

    println!("rank {rank}: row {row:?} became column {column:?}");
    comm.close().await
}
