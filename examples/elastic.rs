//! Training that goes on when a rank is killed, and takes its replacement in.
//!
//! ```sh
//! cargo build --example elastic
//! cargo run -- run -n 4 --restarts 3 -- target/debug/examples/elastic
//! ```
//!
//! Then `kill -9` one of the processes that it lists.

use std::future::ready;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use serde::{Deserialize, Serialize};
use unisono::service::MembershipChange::Waiting;
use unisono::{Comm, Error, Reduce, Result};

const STEPS: u64 = 1000;
const BATCH: u64 = 64;
/// For how long the survivors wait for a replacement before they go on without it.
const PATIENCE: Duration = Duration::from_secs(5);

/// A line, fitted to points on y = 3x − 1.
#[derive(Default, Serialize, Deserialize)]
struct Model {
    step: u64,
    slope: f64,
    offset: f64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let mut comm = Comm::from_env().await?;
    let mut model = Model::default();
    loop {
        let (rank, size, process) = (comm.rank(), comm.size(), std::process::id());
        println!("process {process} is rank {rank} of {size}");
        match train(&mut comm, &mut model).await {
            Ok(()) if model.step == STEPS => break,
            Ok(()) => {}
            Err(error @ Error::PeerLost { .. }) => eprintln!("{error}"),
            Err(error) => return Err(error.into()),
        }
        comm = comm.recover(PATIENCE).await?;
    }
    println!("after {} steps, y = {:.3}x {:+.3}", model.step, model.slope, model.offset);
    Ok(comm.close().await?)
}

/// Trains to the end, or until a late replacement is waiting.
async fn train(comm: &mut Comm, model: &mut Model) -> Result<()> {
    let job = comm.job();
    let mut waiting = job.membership().filter(|it| ready(matches!(it, Waiting { .. })));
    // Survivors may be a step apart, and a rank that has just joined has no model.
    let models = comm.allgather_value(model).await?;
    *model = models.into_iter().max_by_key(|model| model.step).unwrap_or_default();

    while model.step < STEPS {
        // The batch is the same however many ranks share it.
        let mut gradient = [0.0; 2];
        for sample in (0..BATCH).skip(comm.rank()).step_by(comm.size()) {
            let x = ((model.step * BATCH + sample) as f64).sin();
            let miss = model.slope * x + model.offset - (3.0 * x - 1.0);
            gradient = [gradient[0] + miss * x, gradient[1] + miss];
        }
        tokio::time::sleep(Duration::from_millis(10)).await; // A real model takes its time.

        comm.allreduce(&mut gradient[..], Reduce::Sum).await?;
        model.slope -= 0.02 * gradient[0] / BATCH as f64;
        model.offset -= 0.02 * gradient[1] / BATCH as f64;
        model.step += 1;

        // The ranks hear of a replacement at different moments, and must stop at the same step.
        if comm.size() < job.size() {
            let has_heard = u8::from(waiting.next().now_or_never().is_some());
            if comm.allreduce(vec![has_heard], Reduce::Max).await? == [1] {
                break;
            }
        }
    }
    Ok(())
}
