//! Awaits a GPU, then averages a buffer on it across the ranks.
//!
//! ```sh
//! cargo build --release --features cuda --bins --example gpu
//! target/release/unisono run -n 2 -- target/release/examples/gpu
//! ```

use unisono::{Comm, Reduce, cuda};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut comm = Comm::from_env().await?;
    let rank = comm.rank();
    let stream = comm.open_gpu()?.default_stream();

    // Any work on a stream can be awaited. The thread is free for other tasks meanwhile.
    let gradients = stream.clone_htod(&vec![rank as f32; 1 << 20])?;
    cuda::finished(&stream).await?;
    println!("rank {rank}: the upload has finished");

    // This is the same method as for a `Vec`. It runs after the upload even without the wait above.
    let gradients = comm.allreduce(gradients, Reduce::Avg).await?;
    println!("rank {rank}: the mean is {}", stream.clone_dtoh(&gradients)?[0]);

    // Or order the call on the stream, and go on launching. Its completion says if all went well.
    let (sums, completion) = comm.allreduce(gradients, Reduce::Sum).enqueued()?;
    let copy = stream.clone_dtod(&sums)?;
    completion.await?;
    println!("rank {rank}: the means add up to {}", stream.clone_dtoh(&copy)?[0]);

    Ok(comm.close().await?)
}
