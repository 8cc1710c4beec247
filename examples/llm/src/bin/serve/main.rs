//! Serves GPT-2 over HTTP on loopback, with each layer divided among ranks that it starts itself.
//!
//! ```sh
//! cargo run --release -p unisono-llm --bin serve -- --ranks 4 --port 8080
//! curl localhost:8080/generate --json '{"prompt": "Once upon a time", "max_tokens": 20}'
//! ```
//!
//! This process is rank 0. `rounds.rs` keeps the ranks in step, and `http.rs` serves the clients.

mod http;
mod rounds;

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use unisono::Comm;
use unisono_llm::pretrained::Pretrained;

use crate::rounds::Rank;

/// Set for the ranks that this program starts.
const IS_FOLLOWER: &str = "SERVE_IS_FOLLOWER";

/// Serves GPT-2 on loopback, tensor-parallel: POST /generate {"prompt", "max_tokens"} gives {"text"}.
#[derive(Parser)]
struct Options {
    /// How many ranks share the model: at most as many as it has attention heads
    #[arg(short = 'n', long, default_value_t = 2, value_parser = value_parser!(u16).range(1..))]
    ranks: u16,
    /// The port on 127.0.0.1. With 0 the system chooses one
    #[arg(short, long, default_value_t = 8080)]
    port: u16,
    /// A GPT-2 on Hugging Face, or a folder with config.json, tokenizer.json and model.safetensors
    #[arg(long, default_value = unisono_llm::DEFAULT_MODEL)]
    model: PathBuf,
    /// Run on this host's GPUs, which the ranks take in turn
    #[arg(long)]
    gpu: bool,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let ended =
        if std::env::var_os(IS_FOLLOWER).is_some() { follow(&options) } else { lead(&options) };
    let Err(error) = ended else { return ExitCode::SUCCESS };
    example_support::print_error(&error);
    ExitCode::FAILURE
}

fn lead(options: &Options) -> Result<()> {
    // Check everything before starting the other ranks, so that a mistake is reported only once.
    ensure!(unisono::launcher().is_none(), "it starts its own ranks. Run it without a launcher");
    unisono::Config::from_env()?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port))
        .with_context(|| format!("cannot listen on port {}. Name another --port", options.port))?;
    let pretrained = unisono_llm::runtime()?.block_on(Pretrained::open(&options.model))?;
    let (size, heads) = (options.ranks, pretrained.sizes.heads);
    ensure!(usize::from(size) <= heads, "the model has only {heads} heads to share. Lower --ranks");

    // SAFETY: the runtime has been dropped, which ended its threads.
    let followers = unsafe {
        unisono_llm::share_cores(size)?;
        example_support::ranks::start(1..size, |follower| {
            unisono_llm::kill_with_parent(follower.process_group(0).env(IS_FOLLOWER, "1"));
            ignore_requests_to_stop(follower);
        })?
    };
    let runtime = unisono_llm::runtime()?;
    let mut rank = runtime.block_on(join(options, &pretrained))?;
    let processes = rank.processes()?;

    let (queue, leader) = rounds::lead(rank, pretrained.end_of_text, followers)?;
    let served = runtime.block_on(http::serve(listener, pretrained, queue, &processes));
    // This drops what still holds the queue, which tells the leader to stop.
    drop(runtime);
    leader.join().expect("the leader does not panic").and(served)
}

/// A service manager signals every process, but followers are needed for the requests under way.
fn ignore_requests_to_stop(follower: &mut Command) {
    // SAFETY: `signal` is safe after a fork, and this installs no handler.
    unsafe {
        follower.pre_exec(|| {
            libc::signal(libc::SIGINT, libc::SIG_IGN);
            libc::signal(libc::SIGTERM, libc::SIG_IGN);
            Ok(())
        })
    };
}

fn follow(options: &Options) -> Result<()> {
    let joined = async { join(options, &Pretrained::open(&options.model).await?).await };
    let mut rank = unisono_llm::runtime()?.block_on(joined)?;
    rank.processes()?;
    rank.follow()
}

async fn join(options: &Options, pretrained: &Pretrained) -> Result<Rank> {
    let comm = Comm::from_env().await?;
    let weights = pretrained.weights(&unisono_llm::device(options.gpu, comm.rank())?)?;
    Rank::new(comm, pretrained.sizes, &weights)
}
