//! Fine-tunes GPT-2 on your text, data-parallel. It resumes from its checkpoint, and goes on when a
//! rank is lost.
//!
//! ```sh
//! cargo run --release -p unisono-llm --bin finetune -- --ranks 4 book.txt
//! unisono run -n 8 --keep-going -- target/release/finetune --sharded book.txt
//! ```
//!
//! A step is in `trainer.rs`, and recovery from a lost rank is in `job.rs`.

mod adam;
mod checkpoint;
mod job;
mod tokens;
mod trainer;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Parser, value_parser};
use unisono::train::Compression;
use unisono_llm::pretrained::Pretrained;

const DEFAULT_RANKS: u16 = 2;

/// Fine-tunes GPT-2 on your text, on several ranks. Run it again to resume.
#[derive(Parser)]
struct Options {
    /// Text files, or folders of them
    #[arg(required = true)]
    paths: Vec<PathBuf>,
    /// A GPT-2 on Hugging Face, or a folder with config.json, tokenizer.json and model.safetensors
    #[arg(long, default_value = unisono_llm::DEFAULT_MODEL)]
    model: PathBuf,
    /// The folder for the checkpoint and the finished model
    #[arg(short, long, default_value = "finetuned")]
    output: PathBuf,
    /// How many ranks to start, if no launcher has [default: 2]
    #[arg(short = 'n', long, value_parser = value_parser!(u16).range(1..=256))]
    ranks: Option<u16>,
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
    /// Keep 1/N of Adam's state on each of N ranks. Losing one then goes back to the checkpoint
    #[arg(long)]
    sharded: bool,
    /// Round gradients between hosts
    #[arg(long, value_name = "bf16|int8")]
    compression: Option<Compression>,
    /// Train on this host's GPUs, which the ranks take in turn
    #[arg(long)]
    gpu: bool,
}

fn main() -> ExitCode {
    run(&Options::parse()).unwrap_or_else(|error| {
        if !error.is::<job::Reported>() {
            example_support::print_error(&error);
        }
        ExitCode::FAILURE
    })
}

fn run(options: &Options) -> Result<ExitCode> {
    ensure!(options.rate > 0.0 && options.rate <= 1.0, "--rate must be above 0 and at most 1");
    ensure!(options.clip > 0.0, "--clip must be above 0. For no clipping give inf");
    if unisono::launcher().is_some() {
        // SAFETY: this process has only one thread so far.
        unsafe { unisono_llm::share_cores(1) }?;
        unisono_llm::runtime()?.block_on(job::run_rank(options))?;
        return Ok(ExitCode::SUCCESS);
    }
    // Check the settings and fetch the model before starting the ranks, so that a mistake is reported
    // once and no rank waits for the download.
    unisono::Config::from_env()?;
    unisono_llm::runtime()?.block_on(Pretrained::open(&options.model))?;

    // This process is no rank itself, so any of them may be lost.
    let size = options.ranks.unwrap_or(DEFAULT_RANKS);
    // SAFETY: the runtime has been dropped, which ended its threads.
    let ranks = unsafe {
        unisono_llm::share_cores(size)?;
        example_support::ranks::start(0..size, unisono_llm::kill_with_parent)?
    };
    Ok(if ranks.any_succeeds()? { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
