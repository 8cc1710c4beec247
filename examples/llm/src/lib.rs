//! What `finetune` and `serve` share: GPT-2, its files, and the ranks that run it.

mod hub;
pub mod model;
pub mod pretrained;

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use candle_core::Device;
use rustix::process::{Signal, set_parent_process_death_signal};

pub const DEFAULT_MODEL: &str = "distilbert/distilgpt2";

/// A runtime on this thread alone.
pub fn runtime() -> Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?)
}

/// Keeps each of `ranks` processes from starting a thread for every core.
///
/// # Safety
/// It changes the environment, so no other thread may be running.
pub unsafe fn share_cores(ranks: u16) -> Result<()> {
    let threads = (std::thread::available_parallelism()?.get() / usize::from(ranks)).max(1);
    if env::var_os("RAYON_NUM_THREADS").is_none() {
        // SAFETY: the caller vouches that there is no other thread.
        unsafe { env::set_var("RAYON_NUM_THREADS", threads.to_string()) };
    }
    Ok(())
}

/// Has the kernel end a rank with this thread, however that ends.
pub fn leave_no_orphan(rank: &mut Command) {
    // SAFETY: it makes one system call, which is safe after a fork.
    unsafe { rank.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

/// The CPU, or the GPU whose turn it is for this host's rank `place`.
pub fn device(wants_gpu: bool, place: usize) -> Result<Device> {
    if wants_gpu { gpu(place) } else { Ok(Device::Cpu) }
}

#[cfg(feature = "candle-cuda")]
fn gpu(place: usize) -> Result<Device> {
    // Counting explains a missing GPU, where candle would only give CUDA's code for it.
    Ok(Device::new_cuda_with_stream(place % unisono::cuda::count()?)?)
}

#[cfg(not(feature = "candle-cuda"))]
fn gpu(_: usize) -> Result<Device> {
    anyhow::bail!("this build has no CUDA. For --gpu, build with --features candle-cuda")
}
