//! Starting and timing the benchmarks that run as several processes.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use unisono::{Comm, Reduce};

const ROUNDS: usize = 9;

/// Under a launcher, joins its job. Otherwise starts this program again as eight ranks, through
/// `command`, which is the path of the `unisono` command.
pub async fn connect(command: &str) -> Result<Comm> {
    if unisono::launcher().is_none() {
        let mut launcher = Command::new(command);
        launcher.args(["run", "-n", "8", "--"]).arg(std::env::current_exe()?);
        Err(launcher.args(std::env::args_os().skip(1)).exec())?;
    }
    Ok(Comm::from_env().await?)
}

/// The slowest rank's time for `action`, as the median of several rounds.
pub async fn median_time(
    comm: &mut Comm,
    mut action: impl AsyncFnMut(&mut Comm) -> Result<()>,
) -> Result<Duration> {
    median_of(comm, async |comm| {
        comm.barrier().await?;
        let start = Instant::now();
        action(comm).await?;
        Ok(start.elapsed())
    })
    .await
}

/// The longest of the ranks' times, as the median of several rounds after one for warming up.
pub async fn median_of(
    comm: &mut Comm,
    mut round: impl AsyncFnMut(&mut Comm) -> Result<Duration>,
) -> Result<Duration> {
    round(comm).await?;
    let mut seconds = [0.0; ROUNDS];
    for time in &mut seconds {
        *time = round(comm).await?.as_secs_f64();
    }
    comm.allreduce(&mut seconds, Reduce::Max).await?;
    seconds.sort_by(f64::total_cmp);
    Ok(Duration::from_secs_f64(seconds[ROUNDS / 2]))
}
