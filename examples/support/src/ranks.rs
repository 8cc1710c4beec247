//! Starting ranks without a launcher. A process needs only `RANK`, `WORLD_SIZE` and `UNISONO_JOB`.
//! `LOCAL_WORLD_SIZE` says that all are on this host, whatever `MASTER_ADDR` they inherit.

use std::env;
use std::ops::Range;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// A rank that keeps failing is started again only so often.
const RESTART_PERIOD: Duration = Duration::from_secs(1);
/// How long a rank may take to exit, once it has left its team.
const EXIT_TIME: Duration = Duration::from_secs(5);

/// The ranks that this process has started. Dropping this kills them.
#[derive(Default)]
pub struct ChildRanks(Vec<ChildRank>);

struct ChildRank {
    rank: usize,
    command: Command,
    process: Child,
    /// When the process was started, if it is a replacement that has not been seen in the job yet.
    joining_since: Option<Instant>,
}

/// Starts `ranks` as copies of this process, in a job of `ranks.end` ranks. If the range starts at 1,
/// this process is rank 0. `adjust` may change each rank's command before it runs.
///
/// # Safety
/// This function changes the environment, so no other thread may be running.
pub unsafe fn start(ranks: Range<u16>, adjust: impl Fn(&mut Command)) -> Result<ChildRanks> {
    let (job, size) = (format!("example-{:x}", fastrand::u64(..)), ranks.end);
    let sizes = ["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, size.to_string()));
    for (name, value) in sizes.into_iter().chain([("RANK", "0".into()), ("UNISONO_JOB", job)]) {
        // SAFETY: the caller guarantees that there is no other thread.
        unsafe { env::set_var(name, value) };
    }
    let mut children = ChildRanks(Vec::new());
    for rank in ranks {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).env("RANK", rank.to_string());
        adjust(command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() }));
        let process = command.spawn().with_context(|| format!("starting rank {rank}"))?;
        children.0.push(ChildRank { rank: rank.into(), command, process, joining_since: None });
    }
    Ok(children)
}

impl ChildRank {
    fn replace(&mut self) -> Result<()> {
        self.process.kill().and_then(|()| self.process.wait())?;
        let joiner = self.command.env("UNISONO_JOIN", "1").spawn();
        self.process = joiner.with_context(|| format!("replacing rank {}", self.rank))?;
        self.joining_since = Some(Instant::now());
        Ok(())
    }
}

impl ChildRanks {
    /// Starts a joiner for each rank that is not `present` in the job and has none on its way. It first
    /// kills the rank's old process, which may only be frozen. Call it again until all have joined.
    pub fn replace_absent(&mut self, present: &[usize]) -> Result<()> {
        for child in &mut self.0 {
            if present.contains(&child.rank) {
                child.joining_since = None;
                continue;
            }
            let has_ended = child.process.try_wait()?.is_some();
            if child.joining_since.is_none_or(|it| has_ended && it.elapsed() > RESTART_PERIOD) {
                child.replace()?;
            }
        }
        Ok(())
    }

    fn processes(&mut self) -> impl Iterator<Item = &mut Child> {
        self.0.iter_mut().map(|child| &mut child.process)
    }

    /// Waits for all ranks. A rank that fails prints its own error.
    pub fn all_succeed(mut self) -> Result<bool> {
        self.processes().try_fold(true, |all, rank| Ok(rank.wait()?.success() && all))
    }

    /// Waits until one rank succeeds or all have failed. Waiting for all would hang on a frozen rank.
    ///
    /// Meanwhile it starts up to so many `replacements` for ranks that a signal has ended. They would wait
    /// for minutes to join a team that is gone, so once only they are left, `has_team` must vouch for one.
    pub fn any_succeeds(
        mut self,
        mut replacements: usize,
        has_team: impl Fn() -> bool,
    ) -> Result<bool> {
        let mut last_sign_of_team = Instant::now();
        loop {
            let ends = self.processes().map(Child::try_wait).collect::<Result<Vec<_>, _>>()?;
            let has_success = ends.iter().flatten().any(|status| status.success());
            if has_success || ends.iter().all(Option::is_some) {
                return Ok(has_success);
            }
            let is_original = |(child, end): (&ChildRank, &Option<_>)| {
                child.joining_since.is_none() && end.is_none()
            };
            if self.0.iter().zip(&ends).any(is_original) || has_team() {
                last_sign_of_team = Instant::now();
            }
            ensure!(last_sign_of_team.elapsed() < EXIT_TIME, "all ranks have been lost");
            for (child, end) in self.0.iter_mut().zip(ends) {
                if replacements > 0 && end.is_some_and(|it| it.code().is_none()) {
                    child.replace()?;
                    replacements -= 1;
                }
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

impl Drop for ChildRanks {
    fn drop(&mut self) {
        // All are killed before any is awaited, or each would report the loss of the one before.
        self.processes().for_each(|rank| drop(rank.kill()));
        self.processes().for_each(|rank| drop(rank.wait()));
    }
}
