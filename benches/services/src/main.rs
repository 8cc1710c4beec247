//! What a service costs: remote calls against tonic's, channels, idle receives, and memory under a
//! flood.
//!
//! ```sh
//! cargo run --release --manifest-path benches/services/Cargo.toml
//! cargo run --release --manifest-path benches/services/Cargo.toml -- --flood 10m
//! ```
//!
//! Each part runs in a job of its own: two copies of this process, on a core each. Rank 0 measures.

mod calls;
mod channels;
mod flood;
mod grpc;
mod idle;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use example_support::ranks::{self, ChildRanks};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::runtime::Builder;
use unisono::{Comm, Config};

#[derive(Parser)]
struct Options {
    /// The parts to run. The default is all of them.
    parts: Vec<Part>,
    /// Floods slow and absent receivers for this long instead, and prints resident memory.
    #[arg(long, value_parser = humantime::parse_duration, conflicts_with = "parts")]
    flood: Option<Duration>,
    /// The number of cores for each of the two processes.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    cores: u16,
    /// Marks a process as a rank, which runs this part.
    #[arg(long, hide = true)]
    rank_of: Option<Part>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Calls, on tokio's current-thread runtime.
    Calls,
    /// Calls, on tokio's multi-thread runtime.
    CallsMultiThread,
    Channels,
    Idle,
    #[value(hide = true)]
    Flood,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let outcome = match options.rank_of {
        Some(part) => run_rank(part, &options),
        None => run_jobs(&options),
    };
    outcome.inspect_err(example_support::print_error).map_or(ExitCode::FAILURE, |()| 0.into())
}

fn run_jobs(options: &Options) -> Result<()> {
    let finish = |job: ChildRanks| job.all_succeed()?.then_some(()).context("a rank has failed");
    if options.flood.is_some() {
        let jobs = [start_job(Part::Flood, "auto")?, start_job(Part::Flood, "ucx")?];
        return jobs.into_iter().try_for_each(finish);
    }
    let all = [Part::Calls, Part::CallsMultiThread, Part::Channels, Part::Idle];
    let parts = if options.parts.is_empty() { &all[..] } else { &options.parts };
    parts.iter().try_for_each(|&part| finish(start_job(part, "auto")?))
}

fn start_job(part: Part, transport: &str) -> Result<ChildRanks> {
    let name = part.to_possible_value().expect("every part has a name");
    // SAFETY: the process that starts the jobs has only one thread.
    unsafe {
        ranks::start(0..2, |rank| {
            rank.args(["--rank-of", name.get_name()]).env("UNISONO_TRANSPORT", transport);
        })
    }
}

fn run_rank(part: Part, options: &Options) -> Result<()> {
    pin_to_cores(std::env::var("RANK")?.parse()?, options.cores.into())?;
    let (mut runtime, kind) = match part {
        Part::CallsMultiThread => (Builder::new_multi_thread(), "multi-thread"),
        _ => (Builder::new_current_thread(), "current-thread"),
    };
    runtime.enable_all().build()?.block_on(async {
        let mut comm = Comm::from_env().await?;
        match part {
            Part::Calls | Part::CallsMultiThread => calls::run(&mut comm, kind).await?,
            Part::Channels => channels::run(&comm.job()).await?,
            Part::Idle => idle::run(&mut comm).await?,
            Part::Flood => {
                let transport = Config::from_env()?.transport;
                let duration = options.flood.context("the flood needs --flood")?;
                return flood::run(comm, transport, duration).await;
            }
        }
        Ok(comm.close().await?)
    })
}

/// Gives this rank its own `count` of the cores that the process may use.
fn pin_to_cores(rank: usize, count: usize) -> Result<()> {
    let (allowed, mut own) = (sched_getaffinity(None)?, CpuSet::new());
    let (available, needed) = (allowed.count() as usize, 2 * count);
    ensure!(available >= needed, "two ranks need {needed} cores, and there are {available}");
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    cores.skip(rank * count).take(count).for_each(|core| own.set(core));
    Ok(sched_setaffinity(None, &own)?)
}

/// The value below which `share` of the samples lie.
fn quantile(samples: &mut [f64], share: f64) -> f64 {
    let index = ((samples.len() - 1) as f64 * share) as usize;
    *samples.select_nth_unstable_by(index, f64::total_cmp).1
}
