//! Starting ranks without a launcher. A process needs only `RANK`, `WORLD_SIZE` and `UNISONO_JOB`.

use std::env;
use std::ops::Range;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};

/// The ranks that this process has started. Dropping this kills them.
pub struct ChildRanks(Vec<Child>);

/// Starts `ranks` as copies of this process, in a job of `ranks.end` ranks. If the range starts at 1,
/// this process is rank 0. `adjust` may change each rank's command before it runs.
///
/// # Safety
/// This function changes the environment, so no other thread may be running.
pub unsafe fn start(ranks: Range<u16>, adjust: impl Fn(&mut Command)) -> Result<ChildRanks> {
    let (job, size) = (format!("example-{:x}", fastrand::u64(..)), ranks.end);
    for (name, value) in [("RANK", "0"), ("WORLD_SIZE", &size.to_string()), ("UNISONO_JOB", &job)] {
        // SAFETY: the caller guarantees that there is no other thread.
        unsafe { env::set_var(name, value) };
    }
    let mut children = ChildRanks(Vec::new());
    for rank in ranks {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).env("RANK", rank.to_string());
        adjust(command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() }));
        children.0.push(command.spawn().with_context(|| format!("starting rank {rank}"))?);
    }
    Ok(children)
}

impl ChildRanks {
    /// Waits for all ranks. A rank that fails prints its own error.
    pub fn all_succeed(mut self) -> Result<bool> {
        self.0.iter_mut().try_fold(true, |all, rank| Ok(rank.wait()?.success() && all))
    }

    /// Waits until one rank succeeds or all have failed. Waiting for all would hang on a frozen rank.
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

impl Drop for ChildRanks {
    fn drop(&mut self) {
        // All are killed before any is awaited, or each would report the loss of the one before.
        self.0.iter_mut().for_each(|rank| drop(rank.kill()));
        self.0.iter_mut().for_each(|rank| drop(rank.wait()));
    }
}
