//! Serves GPT-2 or a Llama over HTTP on loopback, with each layer divided among ranks that it starts itself.
//!
//! ```sh
//! cargo run --release -p unisono-llm --bin serve -- --ranks 4 --port 8080
//! curl localhost:8080/generate --json '{"prompt": "Once upon a time", "max_tokens": 20}'
//! ```
//!
//! This process is rank 0, and replaces any other rank that is lost. Under `unisono run --restarts` it
//! starts no ranks, and the launcher replaces rank 0 too. `rounds.rs` keeps the ranks in step,
//! `recovery.rs` makes their team whole again, and `http.rs` serves the clients.

mod http;
mod recovery;
mod rounds;

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, value_parser};
use example_support::ranks::ChildRanks;
use tokio::runtime::Runtime;
use unisono::Comm;
use unisono_llm::Precision;
use unisono_llm::pretrained::Pretrained;

use crate::recovery::Wait;
use crate::rounds::Rank;

const DEFAULT_RANKS: u16 = 2;

/// Serves a language model on loopback, tensor-parallel: POST /generate {"prompt", "max_tokens"} gives {"text"}.
#[derive(Parser)]
struct Options {
    /// How many ranks share the model: at most as many as it has attention heads [default: 2, or the launcher's]
    #[arg(short = 'n', long, value_parser = value_parser!(u16).range(1..))]
    ranks: Option<u16>,
    /// The port on 127.0.0.1. With 0 the system chooses one
    #[arg(short, long, default_value_t = 8080)]
    port: u16,
    /// A GPT-2 or a Llama on Hugging Face, or a folder with config.json, tokenizer.json and safetensors
    #[arg(long, default_value = unisono_llm::DEFAULT_MODEL)]
    model: PathBuf,
    /// The type in which matrices are multiplied, whatever that of the stored weights
    #[arg(long, value_enum, default_value_t)]
    dtype: Precision,
    /// Run on this host's GPUs, which the ranks take in turn
    #[arg(long)]
    gpu: bool,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let ended = match unisono::launcher() {
        Some(_) => run_as_rank(&options),
        None => start_ranks(&options),
    };
    let Err(error) = ended else { return ExitCode::SUCCESS };
    example_support::print_error(&error);
    ExitCode::FAILURE
}

fn start_ranks(options: &Options) -> Result<()> {
    // Check everything before starting the other ranks, so that a mistake is reported only once.
    unisono::Config::from_env()?;
    let listener = listen(options)?;
    let pretrained = unisono_llm::runtime()?.block_on(Pretrained::open(&options.model))?;
    let size = options.ranks.unwrap_or(DEFAULT_RANKS);
    check_size(size.into(), &pretrained)?;

    // SAFETY: the runtime has been dropped, which ended its threads.
    let followers = unsafe {
        unisono_llm::share_cores(size)?;
        example_support::ranks::start(1..size, |follower| {
            unisono_llm::kill_with_parent(follower.process_group(0));
            follower.pre_exec(ignore_requests_to_stop);
        })?
    };
    let runtime = unisono_llm::runtime()?;
    let mut rank = load(runtime.block_on(Comm::from_env())?, options, &pretrained)?;
    let processes = rank.processes()?;
    lead(runtime, listener, pretrained, (rank, &processes), followers)
}

/// Runs a rank that a launcher or `start_ranks` has started, be it the first or a replacement.
fn run_as_rank(options: &Options) -> Result<()> {
    let runtime = unisono_llm::runtime()?;
    let pretrained = runtime.block_on(Pretrained::open(&options.model))?;
    let comm = runtime.block_on(Comm::from_env())?;
    let (is_leader, size) = (comm.job().rank() == 0, comm.job().size());
    let is_as_asked = options.ranks.is_none_or(|ranks| usize::from(ranks) == size);
    ensure!(is_as_asked, "the launcher has started {size} ranks. Leave --ranks out");
    check_size(size, &pretrained)?;
    let listener = is_leader.then(|| listen(options)).transpose()?;
    if !is_leader {
        ignore_requests_to_stop()?;
    }
    let mut rank = load(comm, options, &pretrained)?;
    let processes = rank.processes().or_else(|error| rank.recover(error, &mut Wait))?;
    let Some(listener) = listener else {
        drop((runtime, pretrained));
        return rank.follow();
    };
    lead(runtime, listener, pretrained, (rank, &processes), ChildRanks::default())
}

fn lead(
    runtime: Runtime,
    listener: TcpListener,
    pretrained: Pretrained,
    (rank, processes): (Rank, &[u32]),
    followers: ChildRanks,
) -> Result<()> {
    let (is_running, ended) = tokio::sync::oneshot::channel();
    let (queue, leader) =
        rounds::lead(rank, pretrained.config.ends_of_text.clone(), followers, is_running)?;
    let served = runtime.block_on(http::serve(listener, pretrained, queue, processes, ended));
    // This drops what still holds the queue, which tells the leader to stop.
    drop(runtime);
    leader.join().expect("the leader does not panic").and(served)
}

fn listen(options: &Options) -> Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, options.port))
        .with_context(|| format!("cannot listen on port {}. Name another --port", options.port))
}

fn check_size(size: usize, pretrained: &Pretrained) -> Result<()> {
    pretrained.config.check_tensor_ranks(size).map_err(|error| anyhow!("{error}. Use fewer ranks"))
}

/// A service manager signals every process, but followers are needed for the requests under way.
fn ignore_requests_to_stop() -> std::io::Result<()> {
    // SAFETY: `signal` is safe after a fork, and this installs no handler.
    unsafe {
        libc::signal(libc::SIGINT, libc::SIG_IGN);
        libc::signal(libc::SIGTERM, libc::SIG_IGN);
    }
    Ok(())
}

fn load(comm: Comm, options: &Options, pretrained: &Pretrained) -> Result<Rank> {
    let device = unisono_llm::device(options.gpu, comm.job().rank())?;
    Rank::new(comm, pretrained, &device, options.dtype.into())
}
