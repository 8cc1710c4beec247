//! Starting ranks without a launcher. All it takes is three variables.

use std::env;
use std::ops::Range;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};

/// The ranks that this process has started. They are killed if it gives up.
pub struct Others(Vec<Child>);

/// Starts `ranks` as copies of this process, in a job of `ranks.end`. If they start at 1, this
/// process is rank 0. `adjust` gets each one's command.
///
/// # Safety
/// It changes the environment, so no other thread may be running.
pub unsafe fn start(ranks: Range<u16>, adjust: impl Fn(&mut Command)) -> Result<Others> {
    let (job, size) = (format!("example-{:x}", fastrand::u64(..)), ranks.end);
    for (name, value) in [("RANK", "0"), ("WORLD_SIZE", &size.to_string()), ("UNISONO_JOB", &job)] {
        // SAFETY: the caller vouches that there is no other thread.
        unsafe { env::set_var(name, value) };
    }
    let mut others = Others(Vec::new());
    for rank in ranks {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).env("RANK", rank.to_string());
        adjust(command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() }));
        others.0.push(command.spawn().with_context(|| format!("starting rank {rank}"))?);
    }
    Ok(others)
}

impl Others {
    /// Waits for them. One that fails says why itself.
    pub fn all_succeed(mut self) -> Result<bool> {
        self.0.iter_mut().try_fold(true, |all, rank| Ok(rank.wait()?.success() && all))
    }

    /// Waits for the first that succeeds, or for all to fail. A frozen one would never end.
    pub fn any_succeeds(mut self) -> Result<bool> {
        loop {
            let ends = self.0.iter_mut().map(Child::try_wait).collect::<Result<Vec<_>, _>>()?;
            let has_success = ends.iter().flatten().any(|status| status.success());
            if has_success || ends.iter().all(Option::is_some) {
                return Ok(has_success);
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

impl Drop for Others {
    fn drop(&mut self) {
        // All are killed before any is awaited, or each would report the loss of the one before.
        self.0.iter_mut().for_each(|rank| drop(rank.kill()));
        self.0.iter_mut().for_each(|rank| drop(rank.wait()));
    }
}
