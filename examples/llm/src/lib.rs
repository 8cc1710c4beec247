//! What `finetune` and `serve` share: the models, their files, and the ranks that run them.

pub mod config;
mod hub;
pub mod model;
pub mod pretrained;
pub mod tokenizer;

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use candle_core::{DType, Device};
use rustix::process::{Signal, set_parent_process_death_signal};

pub const DEFAULT_MODEL: &str = "distilbert/distilgpt2";

/// The type in which matrices are multiplied. All else is computed in `f32`.
#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
pub enum Precision {
    #[default]
    F32,
    Bf16,
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> DType {
        match precision {
            Precision::F32 => DType::F32,
            Precision::Bf16 => DType::BF16,
        }
    }
}

/// A runtime on this thread alone.
pub fn runtime() -> Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?)
}

/// Keeps each of `ranks` processes from starting a thread for every core.
///
/// # Safety
/// This function changes the environment, so no other thread may be running.
pub unsafe fn share_cores(ranks: u16) -> Result<()> {
    let threads = (std::thread::available_parallelism()?.get() / usize::from(ranks)).max(1);
    if env::var_os("RAYON_NUM_THREADS").is_none() {
        // SAFETY: the caller guarantees that there is no other thread.
        unsafe { env::set_var("RAYON_NUM_THREADS", threads.to_string()) };
    }
    Ok(())
}

/// Makes the kernel kill a rank when the thread that starts it exits, for whatever reason.
pub fn kill_with_parent(rank: &mut Command) {
    // SAFETY: the closure makes one system call, which is safe after a fork.
    unsafe { rank.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

/// The CPU, or one of this host's GPUs, to which its ranks are assigned round-robin.
pub fn device(wants_gpu: bool, local_rank: usize) -> Result<Device> {
    if wants_gpu { gpu(local_rank) } else { Ok(Device::Cpu) }
}

#[cfg(feature = "candle-cuda")]
fn gpu(local_rank: usize) -> Result<Device> {
    // `count` explains why there is no GPU, where candle would only give CUDA's error code.
    Ok(Device::new_cuda_with_stream(local_rank % unisono::cuda::count()?)?)
}

#[cfg(not(feature = "candle-cuda"))]
fn gpu(_: usize) -> Result<Device> {
    anyhow::bail!("this build has no CUDA. For --gpu, build with --features candle-cuda")
}
