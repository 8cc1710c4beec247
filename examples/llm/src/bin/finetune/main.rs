//! Fine-tunes GPT-2 or a Llama on your text, on a mesh of ranks. It resumes from its checkpoint, and
//! goes on when a rank is lost.
//!
//! ```sh
//! cargo run --release -p unisono-llm --bin finetune -- --ranks 4 book.txt
//! target/release/finetune --model HuggingFaceTB/SmolLM2-135M-Instruct --mesh data=2,shard=2 book.txt
//! unisono run -n 8 --keep-going -- target/release/finetune --sharded book.txt
//! ```
//!
//! The placements are in `axes.rs`, a step is in `trainer.rs`, and recovery from a lost rank is in `rank.rs`.

mod adam;
mod axes;
mod export;
mod job;
mod output;
mod rank;
mod state;
mod team;
mod tokens;
mod trainer;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Parser, value_parser};
use unisono::train::Compression;
use unisono_llm::Precision;
use unisono_llm::pretrained::Pretrained;

use crate::axes::Axes;

const DEFAULT_RANKS: u16 = 2;
const MOST_RANKS: u16 = 256;
/// How many killed ranks of a `--mesh` are replaced. A rank that runs out of memory would do so again.
const MOST_REPLACEMENTS: usize = 10;

/// Fine-tunes a language model on your text, on several ranks. Run it again to resume.
#[derive(Parser)]
struct Options {
    /// Text files, or folders of them
    #[arg(required = true)]
    paths: Vec<PathBuf>,
    /// A GPT-2 or a Llama on Hugging Face, or a folder with config.json, tokenizer.json and safetensors
    #[arg(long, default_value = unisono_llm::DEFAULT_MODEL)]
    model: PathBuf,
    /// The folder for the checkpoint and the finished model
    #[arg(short, long, default_value = "finetuned")]
    output: PathBuf,
    /// How many ranks to start, if no launcher has [default: 2]
    #[arg(short = 'n', long, value_parser = value_parser!(u16).range(1..=i64::from(MOST_RANKS)))]
    ranks: Option<u16>,
    /// The sizes of any of the axes data, shard, tensor and pipeline, whose product is the number of ranks
    #[arg(long, value_name = "AXIS=SIZE,...", conflicts_with = "sharded")]
    mesh: Option<Axes>,
    /// The step to stop after [default: one pass over the text]
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    steps: Option<u64>,
    /// The windows of text in a step, over all ranks
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u16).range(1..))]
    batch: u16,
    /// The most windows that a rank takes through the model at once
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u16).range(1..))]
    micro_batch: u16,
    /// The tokens in a window [default: 128, or as many as the model and the text allow]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    context: Option<u32>,
    /// Adam's learning rate
    #[arg(long, default_value_t = 5e-5)]
    rate: f64,
    /// The limit on the gradient's norm
    #[arg(long, default_value_t = 1.0)]
    clip: f64,
    /// Decides the order of the windows
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The steps between two checkpoints
    #[arg(long, default_value_t = 50, value_parser = value_parser!(u64).range(1..))]
    checkpoint_every: u64,
    /// Keep 1/N of the state on each of N ranks, as --mesh shard=N. Losing one goes back to the checkpoint
    #[arg(long)]
    sharded: bool,
    /// Round gradients between hosts
    #[arg(long, value_name = "bf16|int8")]
    compression: Option<Compression>,
    /// The type in which matrices are multiplied, whatever that of the stored weights
    #[arg(long, value_enum, default_value_t)]
    dtype: Precision,
    /// Train on this host's GPUs, which the ranks take in turn
    #[arg(long)]
    gpu: bool,
}

fn main() -> ExitCode {
    run(&Options::parse()).unwrap_or_else(|error| {
        if !error.is::<team::Reported>() {
            example_support::print_error(&error);
        }
        ExitCode::FAILURE
    })
}

fn run(options: &Options) -> Result<ExitCode> {
    ensure!(options.rate > 0.0 && options.rate <= 1.0, "--rate must be above 0 and at most 1");
    ensure!(options.clip > 0.0, "--clip must be above 0. For no clipping give inf");
    if let (Some(axes), Some(ranks)) = (options.mesh, options.ranks) {
        let needed = axes.ranks();
        ensure!(
            needed == usize::from(ranks),
            "--mesh {axes} has {needed} ranks. Leave out --ranks"
        );
    }
    if unisono::launcher().is_some() {
        // SAFETY: this process has only one thread so far.
        unsafe { unisono_llm::share_cores(1) }?;
        keep_freed_memory();
        unisono_llm::runtime()?.block_on(rank::run(options))?;
        return Ok(ExitCode::SUCCESS);
    }
    // Check the settings and fetch the model before starting the ranks, so that a mistake is reported
    // once and no rank waits for the download.
    unisono::Config::from_env()?;
    let config = unisono_llm::runtime()?.block_on(Pretrained::open(&options.model))?.config;
    let (mut size, mut replacements) = (options.ranks.unwrap_or(DEFAULT_RANKS), 0);
    if let Some(axes) = options.mesh {
        axes.check(&config)?;
        let ranks = axes.ranks();
        ensure!(
            ranks <= MOST_RANKS.into(),
            "--mesh {axes} has {ranks} ranks. Start more than {MOST_RANKS} with a launcher"
        );
        (size, replacements) = (ranks as u16, MOST_REPLACEMENTS);
    }

    // This process is no rank itself, so any of them may be lost.
    // SAFETY: the runtime has been dropped, which ended its threads.
    let ranks = unsafe {
        unisono_llm::share_cores(size)?;
        example_support::ranks::start(0..size, unisono_llm::kill_with_parent)?
    };
    let has_succeeded = ranks.any_succeeds(replacements, || output::is_in_use(&options.output))?;
    Ok(if has_succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Each step allocates what the one before has freed. glibc would give that back to the kernel in
/// between, and the page faults would take a tenth of a step.
fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these calls only set thresholds of the allocator, to the largest values that it takes.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
    }
}
