//! The Fourier transform of a 3-D array in a .npy file, as `numpy.fft.fftn` gives it.
//!
//! ```sh
//! cargo build --release --examples
//! unisono run -n 8 -- target/release/examples/fft3d IN.npy OUT.npy
//! ```
//!
//! Each rank reads, holds and writes only its own pencils. The transposes are in `transform.rs`.

#[cfg(feature = "cuda")]
mod gpu;
mod npy;
mod transform;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Parser;
use unisono::Comm;
use unisono::pencil::Pencils;

use crate::npy::{Input, PendingFile};
use crate::transform::{Host, Processor, transform};

/// Writes the Fourier transform of a 3-D array, as numpy.fft.fftn gives it.
#[derive(Parser)]
struct Options {
    /// A .npy file of booleans, integers, floats or complex numbers, which all ranks can read
    input: PathBuf,
    /// The .npy file to write. It is replaced only once the result is complete
    output: PathBuf,
    /// Transform with cuFFT, on a GPU for each rank
    #[arg(long)]
    gpu: bool,
    /// Then transform so many times more, and print the median time
    #[arg(long, value_name = "TIMES", default_value_t = 0)]
    time: u8,
}

/// An error that all ranks have, and that only rank 0 prints.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct SharedError(String);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    let (options, mut comm) = (Options::parse(), Comm::from_env().await?);
    let outcome = match options.gpu {
        false => run(&mut comm, &options, Ok(Host::default())).await,
        #[cfg(feature = "cuda")]
        true => {
            let local_rank = comm.split_by_host().await?.rank();
            run(&mut comm, &options, gpu::Gpu::open(local_rank)).await
        }
        #[cfg(not(feature = "cuda"))]
        true => {
            Err(SharedError("this build has no --gpu. Build it with `--features cuda`".into())
                .into())
        }
    };
    if let Err(error) = &outcome {
        let is_shared = error.is::<SharedError>();
        if comm.rank() == 0 || !is_shared {
            example_support::print_error(error);
        }
        if is_shared {
            // The other ranks wait until the message is printed, because their exit would end the job.
            let _ = comm.barrier().await;
        }
        return Ok(ExitCode::FAILURE);
    }
    comm.close().await?;
    Ok(ExitCode::SUCCESS)
}

async fn run<P: Processor>(comm: &mut Comm, options: &Options, processor: Result<P>) -> Result<()> {
    let mut processor = fail_together(comm, processor).await?;
    let reading = || format!("cannot read {}", options.input.display());
    let writing = || format!("cannot write {}", options.output.display());
    let input = fail_together(comm, Input::open(&options.input).with_context(reading)).await?;
    let pending = (comm.rank() == 0).then(|| PendingFile::create(&options.output, &input));
    let pending = fail_together(comm, pending.transpose().with_context(writing)).await?;
    let output = comm.broadcast_value(pending.as_ref().map(PendingFile::output), 0).await?;

    let pencils = Pencils::new(comm, input.shape)?;
    let own = pencils.layouts()[0].boxes()[comm.rank()].clone();
    let loaded = processor.load(comm, pencils.buffer_len(), |values| input.read(&own, values));
    let buffers = fail_together(comm, loaded.with_context(reading)).await?;
    let mut buffers = transform(comm, &mut processor, &pencils, buffers).await?;
    let stored = processor.store(&buffers.0, |values| output.write(&own, values));
    fail_together(comm, stored.with_context(writing)).await?;
    fail_together(comm, pending.map(PendingFile::publish).transpose().with_context(writing))
        .await?;

    let mut times = Vec::new();
    for _ in 0..options.time {
        comm.barrier().await?;
        let start = Instant::now();
        buffers = transform(comm, &mut processor, &pencils, buffers).await?;
        comm.barrier().await?;
        times.push(start.elapsed());
    }
    times.sort();
    if let Some(median) = times.get(times.len() / 2).filter(|_| comm.rank() == 0) {
        println!("a transform takes {:.3} ms", median.as_secs_f64() * 1e3);
    }
    Ok(())
}

/// Fails on all ranks if `outcome` is an error on any.
async fn fail_together<T>(comm: &mut Comm, outcome: Result<T>) -> Result<T> {
    let own = outcome.as_ref().err().map(example_support::describe);
    let all: Vec<Option<String>> = comm.allgather_value(&own).await?;
    match all.into_iter().enumerate().find_map(|(rank, error)| Some((rank, error?))) {
        Some((0, error)) => Err(SharedError(error).into()),
        Some((rank, error)) => Err(SharedError(format!("on rank {rank}: {error}")).into()),
        None => outcome,
    }
}
