//! Trains a small byte-level language model on several ranks.
//!
//! ```sh
//! cargo run --release --example train
//! cargo run --release --example train -- --ranks 8 --steps 5000 book.txt notes/
//! unisono run -n 8 -- target/release/examples/train
//! ```
//!
//! The collectives are in `trainer.rs`.

mod corpus;
mod model;
#[cfg(test)]
mod tests;
mod trainer;

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use example_support::{ranks, text};
use unisono::Comm;

use crate::corpus::Corpus;
use crate::trainer::Trainer;

const DEFAULT_RANKS: u16 = 4;
const DEFAULT_STEPS: u32 = 2000;
const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(30);
/// Every rank holds the text, and a model this small cannot use more.
const MAX_BYTES: usize = 16 << 20;
const REPORTS: u32 = 10;

/// Trains a small byte-level language model on several ranks.
#[derive(Parser)]
struct Options {
    /// Text files, or folders of them [default: this repository's docs and sources]
    paths: Vec<PathBuf>,
    /// How many ranks to start, if no launcher has [default: 4]
    #[arg(short = 'n', long, value_parser = value_parser!(u16).range(1..=256))]
    ranks: Option<u16>,
    /// How many steps to take [default: 2000, or as many as fit in 30 seconds]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    steps: Option<u32>,
    /// The examples in a step, over all ranks
    #[arg(long, default_value_t = 256, value_parser = value_parser!(u16).range(1..))]
    batch: u16,
    /// The learning rate at the start. It falls to zero
    #[arg(long, default_value_t = 0.004)]
    rate: f32,
    /// Decides the first weights, the batches and the sample
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

fn main() -> ExitCode {
    run(Options::parse()).unwrap_or_else(|error| {
        example_support::print_error(&error);
        ExitCode::FAILURE
    })
}

fn run(options: Options) -> Result<ExitCode> {
    ensure!(options.rate > 0.0 && options.rate <= 1.0, "--rate must be above 0 and at most 1");
    if unisono::launcher().is_some() {
        run_rank(&options, None)?;
        return Ok(ExitCode::SUCCESS);
    }
    // Check the settings and the text now, so that a mistake is reported once and not by every rank.
    unisono::Config::from_env()?;
    let text = options.read_text()?;
    // SAFETY: this process has only one thread so far.
    let others = unsafe { ranks::start(1..options.ranks.unwrap_or(DEFAULT_RANKS), |_| {}) }?;
    run_rank(&options, Some(text))?;
    Ok(if others.all_succeed()? { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Trains as one rank. Rank 0 reads the text, unless it is given as `text`, and only rank 0 prints.
#[tokio::main(flavor = "current_thread")]
async fn run_rank(options: &Options, text: Option<Vec<u8>>) -> Result<()> {
    let mut comm = Comm::from_env().await?;
    let (rank, size) = (comm.rank(), comm.size());
    ensure!(
        options.ranks.is_none_or(|ranks| usize::from(ranks) == size),
        "the launcher has started {size} ranks. Leave out --ranks"
    );
    let say = |line: String| if rank == 0 { writeln!(stdout(), "{line}") } else { Ok(()) };

    let text = match text {
        None if rank == 0 => options.read_text()?,
        text => text.unwrap_or_default(),
    };
    let text = comm.broadcast_bytes(text, 0).await?;
    let corpus = Corpus::new(&text);
    let mut trainer = Trainer::new(comm, &corpus, options.batch.into(), options.seed)?;
    say(format!("ranks: {size}, weights: {}, text: {} bytes", trainer.model.size(), text.len()))?;
    say("\n  step  seconds  training loss  held-out loss (bits a byte)".into())?;

    let (steps, start) = (options.steps.unwrap_or(DEFAULT_STEPS), Instant::now());
    let row = |step: u32, training: &str, held_out: f32| {
        let seconds = start.elapsed().as_secs_f32();
        say(format!("{step:>6} {seconds:>8.1} {training:>14} {held_out:>14.3}"))
    };
    row(0, "-", trainer.held_out_loss().await?)?;
    let mut losses = Vec::new();
    for step in 1..=steps {
        let rate = options.rate * (steps - step + 1) as f32 / steps as f32;
        let loss = trainer.step(rate).await?;
        ensure!(loss.is_finite(), "the loss has diverged at step {step}. Lower --rate");
        losses.push(loss);

        // Clocks differ, and all ranks must stop at the same step.
        let is_late = options.steps.is_none() && start.elapsed() > DEFAULT_TIME_LIMIT;
        let is_late = trainer.on_any_rank(is_late).await?;
        if is_late || step == steps || step.is_multiple_of(steps.div_ceil(REPORTS)) {
            let mean = losses.iter().sum::<f32>() / losses.len() as f32;
            row(step, &format!("{mean:.3}"), trainer.held_out_loss().await?)?;
            losses.clear();
        }
        if is_late {
            say(format!("Stopped after {DEFAULT_TIME_LIMIT:?}. With --steps there is no limit."))?;
            break;
        }
    }
    if rank == 0 {
        say(format!("\nA sample:\n{}", trainer.sample(400)))?;
    }
    Ok(trainer.close().await?)
}

impl Options {
    fn read_text(&self) -> Result<Vec<u8>> {
        if !self.paths.is_empty() {
            return text::read(&self.paths, MAX_BYTES);
        }
        let own = ["docs", "src"].map(|name| Path::new(env!("CARGO_MANIFEST_DIR")).join(name));
        text::read(&own, MAX_BYTES).context("the default text is this crate's source. Name a file")
    }
}
