//! Keeping the ranks of a service running without a launcher.
//!
//! The supervisor is no rank itself, so it can replace any of them. A replacement has `UNISONO_JOIN`
//! set, and waits until the others call `recover`. That takes a rank that is still in the job, so each
//! rank reports when it has joined, over a socket that is its standard input. If no such rank is left,
//! the supervisor starts a new job.

use std::env;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};

const IS_SUPERVISED: &str = "EXAMPLE_IS_SUPERVISED";
const TICK: Duration = Duration::from_millis(50);
/// A rank is started at most this often, in case it fails every time.
const RESTART_INTERVAL: Duration = Duration::from_secs(1);

/// Runs `size` copies of this process as the ranks of a job, and replaces each that ends or stays
/// stopped. It returns only if a rank fails before the job has formed. The ranks end with this process.
pub fn supervise(size: u16) -> Result<ExitCode> {
    // A stopped rank is killed before the others would give it up, for which they need a majority.
    let limit = unisono::Config::from_env()?.timeout / 2;
    loop {
        let job = format!("example-{:x}", fastrand::u64(..));
        let start = |rank, is_joiner| {
            Rank::start(&job, rank, size, is_joiner)
                .with_context(|| format!("starting rank {rank}"))
        };
        let mut ranks = (0..size).map(|rank| start(rank, false)).collect::<Result<Vec<_>>>()?;
        let mut has_formed = false;
        while !has_formed || ranks.iter().any(|rank| rank.has_joined && !rank.has_ended) {
            for (number, rank) in (0..size).zip(&mut ranks) {
                if rank.has_ended && !has_formed {
                    return Ok(ExitCode::FAILURE);
                }
                if rank.has_ended && rank.started_at.elapsed() >= RESTART_INTERVAL {
                    *rank = start(number, true)?;
                }
            }
            std::thread::sleep(TICK);
            for (number, rank) in ranks.iter_mut().enumerate().filter(|it| !it.1.has_ended) {
                rank.check(number, limit)?;
                has_formed |= rank.has_joined;
            }
        }
        eprintln!("{}: no rank is left in the job, so all start again", crate::program_name());
    }
}

/// Tells the supervisor, if there is one, that this rank has started well and is in the job.
pub fn report_joined() {
    if env::var_os(IS_SUPERVISED).is_some() {
        _ = rustix::io::write(std::io::stdin(), &[1]);
    }
}

/// A rank's process. Dropping this kills it.
struct Rank {
    process: Child,
    reports: UnixStream,
    started_at: Instant,
    /// Counted in ticks, so that the time for which the supervisor was stopped too is left out.
    stopped_for: Duration,
    has_joined: bool,
    has_ended: bool,
}

impl Rank {
    fn start(job: &str, rank: u16, size: u16, is_joiner: bool) -> Result<Rank> {
        let (reports, input) = UnixStream::pair()?;
        reports.set_nonblocking(true)?;
        // This path still leads to the running program after a build has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        let mut arguments = env::args_os();
        command
            .arg0(arguments.next().unwrap_or_default())
            .args(arguments)
            .envs([("RANK", rank.to_string()), ("WORLD_SIZE", size.to_string())])
            .envs([("UNISONO_JOB", job), (IS_SUPERVISED, "1")])
            .envs(is_joiner.then_some(("UNISONO_JOIN", "1")))
            .stdin(OwnedFd::from(input));
        let end_with_parent =
            || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: the closure makes one system call, which is safe after a fork.
        let process = unsafe { command.pre_exec(end_with_parent) }.spawn()?;
        let (started_at, stopped_for) = (Instant::now(), Duration::ZERO);
        Ok(Rank { process, reports, started_at, stopped_for, has_joined: false, has_ended: false })
    }

    /// Notes what has become of the process in the last tick.
    fn check(&mut self, number: usize, limit: Duration) -> Result<()> {
        let end = self.process.try_wait()?;
        self.has_joined |= self.reports.read(&mut [0]).is_ok_and(|len| len == 1);
        if let Some(status) = end {
            self.has_ended = true;
            // A rank that exits prints its own error.
            if status.code().is_none() {
                eprintln!("{}: rank {number} has ended with {status}", crate::program_name());
            }
            return Ok(());
        }
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let stop = waitid(WaitId::Pid(Pid::from_child(&self.process)), options);
        let is_stopped = stop.is_ok_and(|stop| stop.is_some());
        self.stopped_for = if is_stopped { self.stopped_for + TICK } else { Duration::ZERO };
        if self.stopped_for > limit {
            self.process.kill()?;
        }
        Ok(())
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
