//! Starting ranks without a launcher. All it takes is three variables.

use std::env;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

/// The ranks from 1 up. They are killed if rank 0 gives up, and get an error if it dies.
pub struct Others(Vec<Child>);

/// Makes this process rank 0 of `size`, and starts the others as copies of it.
///
/// # Safety
/// It changes the environment, so no other thread may be running.
pub unsafe fn start(size: u16) -> Result<Others> {
    let job = format!("train-{:x}", fastrand::u64(..));
    for (name, value) in [("RANK", "0"), ("WORLD_SIZE", &size.to_string()), ("UNISONO_JOB", &job)] {
        // SAFETY: the caller vouches that there is no other thread.
        unsafe { env::set_var(name, value) };
    }
    let mut others = Others(Vec::new());
    for rank in 1..size {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).env("RANK", rank.to_string()).stdin(Stdio::null());
        others.0.push(command.spawn().with_context(|| format!("starting rank {rank}"))?);
    }
    Ok(others)
}

impl Others {
    /// Waits for them. One that fails says why itself.
    pub fn all_succeed(mut self) -> Result<bool> {
        self.0.iter_mut().try_fold(true, |all, rank| Ok(rank.wait()?.success() && all))
    }
}

impl Drop for Others {
    fn drop(&mut self) {
        // All are killed before any is awaited, or each would report the loss of the one before.
        self.0.iter_mut().for_each(|rank| drop(rank.kill()));
        self.0.iter_mut().for_each(|rank| drop(rank.wait()));
    }
}
