//! An HTTP service that finds the nearest vectors in a .npy file, and outlives the loss of any rank.
//!
//! ```sh
//! cargo run --release --example search -- vectors.npy
//! curl localhost:8080/search -d '{"vector": [0.1, 0.2, 0.3], "k": 5}'
//! ```
//!
//! Each rank holds a shard of the rows. Rank 0 also serves HTTP: it sends each query to all ranks, and
//! merges their hits. By itself the example starts its ranks, and replaces those that end. Under
//! `unisono run -n 4 --restarts 100` the launcher does.

mod http;
mod shard;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use example_support::{describe, print_error, supervisor};
use futures::StreamExt;
use tokio::net::TcpListener;
use tokio::time::timeout;
use unisono::Comm;
use unisono::service::MembershipChange;

use crate::http::Frontend;
use crate::shard::{Search, Shard, VectorFile};

/// How often the ranks check their team, and how long they then wait for replacements.
const RECOVERY_INTERVAL: Duration = Duration::from_secs(1);

/// Serves exact nearest neighbours by Euclidean distance. POST {"vector": [...], "k": 5} to /search.
#[derive(Parser)]
#[command(arg_required_else_help = true)]
struct Options {
    /// A .npy file with a vector in each row, as numpy.save writes it. All ranks must be able to read it
    vectors: PathBuf,
    /// The address on which to serve HTTP. The service has no authentication
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// The number of processes to start, unless a launcher has started this one
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=256))]
    ranks: u16,
    /// How long a query waits for a shard, before it is answered without that one
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    deadline: Duration,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let outcome = match unisono::launcher() {
        Some(_) => run_rank(&options),
        None => supervisor::supervise(options.ranks),
    };
    outcome.inspect_err(print_error).unwrap_or(ExitCode::FAILURE)
}

#[tokio::main]
async fn run_rank(options: &Options) -> Result<ExitCode> {
    let mut comm = Comm::from_env().await?;
    let job = comm.job();
    // A replacement's job knows nothing of higher ranks that were down when it joined.
    let shards = std::env::var("WORLD_SIZE").map_or(Ok(job.size()), |size| size.parse())?;
    let started = start(options, job.rank(), shards).await;
    let is_replacement = comm.succession().is_some();
    if !is_replacement && report_first_error(&mut comm, started.as_ref().err()).await {
        return Ok(ExitCode::FAILURE);
    }
    let (shard, listener) = started?;
    supervisor::report_joined();
    let (rank, process) = (job.rank(), std::process::id());
    println!("rank {rank} is process {process}, and has the rows {:?}", shard.rows());

    let (search, shape): (Search, _) = (job.rpc("search"), shard.shape);
    tokio::spawn(search.serve(move |_, query| shard.clone().search(query)));
    if let Some(listener) = listener {
        println!("listening on http://{}", listener.local_addr()?);
        let frontend = Frontend { search, shape, shards, deadline: options.deadline };
        tokio::spawn(axum::serve(listener, frontend.into_router()).into_future());
    }
    admit_replacements(comm, shards).await
}

/// Reads this rank's shard. Rank 0 also opens the port.
async fn start(
    options: &Options,
    rank: usize,
    shards: usize,
) -> Result<(Arc<Shard>, Option<TcpListener>)> {
    let Options { vectors, listen, .. } = options;
    let shard = VectorFile::open(vectors).and_then(|file| file.read_shard(rank, shards));
    let shard = Arc::new(shard.with_context(|| format!("cannot search {vectors:?}"))?);
    if rank > 0 {
        return Ok((shard, None));
    }
    let advise = |error| anyhow!("cannot listen on {listen}: {error}. Name another with --listen");
    Ok((shard, Some(TcpListener::bind(listen).await.map_err(advise)?)))
}

/// Returns whether any rank has failed to start. Rank 0 then prints one error for all.
async fn report_first_error(comm: &mut Comm, own: Option<&anyhow::Error>) -> bool {
    // If a rank is lost meanwhile, the others go on to replace it.
    let errors = comm.allgather_value(&own.map(describe)).await.unwrap_or_default();
    let Some(error) = errors.into_iter().flatten().next() else { return false };
    if comm.rank() == 0 {
        print_error(&anyhow!(error));
    }
    // The other ranks wait until the message is printed, because their exit would end the job.
    _ = comm.barrier().await;
    true
}

/// Brings the team back to its full size whenever ranks are lost. Queries need no team, so they go on
/// meanwhile. This fails if the others have given this rank up, which must then be replaced itself.
async fn admit_replacements(mut comm: Comm, shards: usize) -> Result<ExitCode> {
    let job = comm.job();
    let mut changes = job.membership();
    loop {
        if let Ok(Some(MembershipChange::Lost { rank, reason, .. })) =
            timeout(RECOVERY_INTERVAL, changes.next()).await
            && job.rank() == 0
        {
            println!("rank {rank} is lost: {reason}");
        }
        // Ranks learn of changes at different times, so the team decides: all of its ranks see the
        // same size, and a barrier fails on all once any has called `recover`.
        if comm.size() < shards || comm.barrier().await.is_err() {
            comm = comm.recover(RECOVERY_INTERVAL).await?;
        }
    }
}
