//! The parent process of the ranks. It passes signals on, replaces ranks, and ends the job.
//!
//! The supervisor is one loop, which reaps children, decides what their exits mean, and sleeps until
//! a child exits, a signal arrives from the launcher, or a timer fires. Two small state machines
//! drive it.
//!
//! [`Shutdown`] ends the job. After a rank fails, the others get half a second to print their own
//! errors, then SIGTERM, and after the grace period SIGKILL.
//!
//! [`FailureReport`] prints the one line that names the cause. When one rank dies, its peers fail
//! too, so the supervisor has to tell the cause from its effects. It takes the rank that began to
//! exit first (see [`exits`](super::exits)), unless that rank has blamed another one (see
//! [`hints`](super::hints)) which also fails.

use std::io;
use std::os::fd::RawFd;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::OptionFuture;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, sleep_until};

use super::exits::{Exits, LATE_KILL_WINDOW};
use super::hints::Hints;
use super::job::Job;
use super::output::Output;
use super::spawner::Spawner;
use crate::os::{Signal, descriptors, processes, signals};

/// The time that ranks get to print their own errors before SIGTERM.
const TIME_TO_REPORT: Duration = Duration::from_millis(500);
/// How long a job that a signal has ended waits for a reader to take the last of its output.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
/// How often the supervisor asks replacements whether they are still waiting to join, once no
/// original rank is left.
const JOINER_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Runs the job that the launcher sends over `link`, which is the number of an inherited socket.
pub fn supervise(link: RawFd) -> Result<ExitCode> {
    // SAFETY: this process has opened nothing yet, so nothing owns a descriptor.
    let link = unsafe { descriptors::inherit(link) }?;
    let link = link.context("`supervise` is internal; use `unisono run`")?;
    crate::block_on(async {
        // Only the signals that come over the link count. A signal that is sent to both processes
        // would otherwise reach the ranks twice.
        let _ignored = signals::listen()?;
        let mut link = UnixStream::from_std(link.into())?;
        let mut job = Vec::new();
        let length = link.read_u64().await.context("the launcher sent no job")?;
        (&mut link).take(length).read_to_end(&mut job).await?;

        processes::adopt_orphans()?;
        let mut supervisor = Supervisor::new(postcard::from_bytes(&job)?, link)?;
        let outcome = supervisor.run().await;
        supervisor.exits.kill_the_rest()?;
        outcome?;
        Ok(supervisor.finish().await.into())
    })
}

struct Supervisor {
    job: Job,
    spawner: Spawner,
    hints: Hints,
    link: UnixStream,
    output: Output,
    exits: Exits,
    replacements: usize,
    shutdown: Shutdown,
    report: FailureReport,
    /// When the supervisor gave up on the job for a reason of its own, and the status to exit with.
    /// Ranks that fail after that time are not reported as the cause.
    abandoned: Option<(Instant, u8)>,
    /// The signals that have asked the job to end.
    stop_signals: Vec<Signal>,
}

/// How far the ending of the job has come.
#[derive(Clone, Copy, PartialEq)]
enum Shutdown {
    NotBegun,
    TerminateAt(Instant),
    KillAt(Instant),
    KillNow,
}

/// How far the reporting of the first failure has come.
#[derive(Clone, Copy, PartialEq)]
enum FailureReport {
    NoFailure,
    /// A rank has failed, but the killing of another one may still come to light.
    DueAt(Instant),
    /// The report follows as soon as the ranks that may be the cause have exited.
    Due,
    /// The failure has been named, and this is its status.
    Made(u8),
}

impl Supervisor {
    fn new(job: Job, link: UnixStream) -> Result<Self> {
        let spawner = Spawner::new(&job)?;
        Ok(Self {
            hints: Hints::listen(&spawner.job_id, &spawner.restarts_id)?,
            output: Output::new(job.label)?,
            exits: Exits::new()?,
            replacements: 0,
            shutdown: Shutdown::NotBegun,
            report: FailureReport::NoFailure,
            abandoned: None,
            stop_signals: Vec::new(),
            job,
            spawner,
            link,
        })
    }

    /// Returns when no process is left, or when it is time to kill those that are.
    async fn run(&mut self) -> Result<()> {
        let mut child_exited = signal(SignalKind::child())?;
        for rank in self.job.local_ranks() {
            if self.shutdown == Shutdown::NotBegun {
                self.start(rank, false)?;
            }
        }
        while self.shutdown != Shutdown::KillNow && self.exits.reap()? {
            self.hints.receive();
            self.replace_failed_ranks()?;
            self.react_to_exits();
            let may_have_no_team =
                self.shutdown == Shutdown::NotBegun && self.exits.only_replacements_run();
            let all_wait = all_wait_to_join(&self.spawner.job_id, self.exits.running().len());
            let escalation = match self.shutdown {
                Shutdown::TerminateAt(time) | Shutdown::KillAt(time) => Some(sleep_until(time)),
                _ => None,
            };
            let report = match self.report {
                FailureReport::DueAt(time) => Some(sleep_until(time)),
                _ => None,
            };
            tokio::select! {
                _ = child_exited.recv() => {}
                signal = next_signal(&mut self.link) => self.pass_on(signal)?,
                Some(error) = self.output.error() => {
                    self.abandon(status_for_lost_output(&error));
                    self.terminate_within(Duration::ZERO);
                }
                Some(()) = OptionFuture::from(escalation) => self.escalate()?,
                Some(()) = OptionFuture::from(report) => self.report = FailureReport::Due,
                () = all_wait, if may_have_no_team => self.end_replacements(),
            }
        }
        Ok(())
    }

    fn start(&mut self, rank: usize, joins: bool) -> Result<()> {
        match self.spawner.spawn(rank, joins) {
            Ok(process) => {
                self.exits.watch(rank, process.pid, process.exit_pipe)?;
                self.output.attach(rank, process.streams)?;
            }
            Err(error) => {
                let (status, message) = self.spawner.explain(rank, &error);
                self.output.say(&message);
                self.kill_now(status);
            }
        }
        Ok(())
    }

    fn replace_failed_ranks(&mut self) -> Result<()> {
        while self.replacements < self.job.restarts
            && self.shutdown == Shutdown::NotBegun
            && self.stop_signals.is_empty()
            && self.exits.running().len() > 0
            && !self.exits.any_succeeded()
        {
            let Some(exit) = self.exits.all_mut().find(|exit| exit.is_failure()) else { break };
            exit.is_replaced = true;
            self.replacements += 1;
            let (rank, number, limit) = (exit.rank, self.replacements, self.job.restarts);
            self.output.say(&format!("{exit}; starting replacement {number} of {limit}"));
            // Until the team has formed there is none to join, and the others wait for this rank.
            self.start(rank, self.hints.has_team_formed())?;
        }
        Ok(())
    }

    /// Ends the replacements whose team has gone. Unless that team finished its work, the failures
    /// that they were to make up for count after all.
    fn end_replacements(&mut self) {
        if !self.exits.any_succeeded() {
            self.exits.all_mut().for_each(|exit| exit.is_replaced = false);
        }
        self.kill_now(0);
    }

    fn react_to_exits(&mut self) {
        let has_failure = self.exits.any_failed();
        if has_failure && self.report == FailureReport::NoFailure {
            self.report = FailureReport::DueAt(Instant::now() + LATE_KILL_WINDOW);
        }
        if self.report == FailureReport::Due
            && let Some(message) = self.name_first_failure(true)
        {
            self.output.say(&message);
        }
        if self.exits.running().len() == 0 {
            self.terminate_within(TIME_TO_REPORT);
        } else if has_failure && !self.job.keep_going {
            // Ranks that the user has signalled may be busy shutting down.
            let is_signalled = !self.stop_signals.is_empty();
            self.terminate_within(if is_signalled { self.job.grace() } else { TIME_TO_REPORT });
        }
    }

    /// The line that names the cause of the job's failure, if the cause is known and has not been
    /// named yet. With `may_wait`, it is not known while a rank that has been blamed still runs.
    fn name_first_failure(&mut self, may_wait: bool) -> Option<String> {
        if let FailureReport::Made(_) = self.report {
            return None;
        }
        self.hints.receive();
        let first = self.exits.first_failure(self.abandoned.map(|(time, _)| time))?;
        let (failure, addition) = match self.hints.blamed_by(first.rank) {
            Some(rank) if !self.exits.is_running(rank) => {
                (self.exits.failure_of(rank).unwrap_or(first), String::new())
            }
            Some(_) if may_wait => return None,
            Some(rank) => (first, format!(" after it had lost rank {rank}")),
            None => (first, String::new()),
        };
        self.report = FailureReport::Made(failure.status());
        Some(format!("{failure}{addition}"))
    }

    fn terminate_within(&mut self, delay: Duration) {
        let time = Instant::now() + delay;
        self.shutdown = match self.shutdown {
            Shutdown::NotBegun => Shutdown::TerminateAt(time),
            Shutdown::TerminateAt(planned) => Shutdown::TerminateAt(planned.min(time)),
            later => later,
        };
    }

    fn escalate(&mut self) -> Result<()> {
        if let Shutdown::KillAt(_) = self.shutdown {
            self.shutdown = Shutdown::KillNow;
            return Ok(());
        }
        // The report cannot wait longer: from here on, ranks fail because they are told to.
        if let Some(message) = self.name_first_failure(false) {
            self.output.say(&message);
        }
        if !self.stop_signals.contains(&Signal::TERM) {
            processes::signal_groups(&[Signal::TERM, Signal::CONT])?;
        }
        self.shutdown = Shutdown::KillAt(Instant::now() + self.job.grace());
        Ok(())
    }

    fn abandon(&mut self, status: u8) {
        self.abandoned.get_or_insert((Instant::now(), status));
    }

    fn kill_now(&mut self, status: u8) {
        self.abandon(status);
        self.shutdown = Shutdown::KillNow;
    }

    fn pass_on(&mut self, signal: Signal) -> Result<()> {
        let is_second_interrupt = signal == Signal::INT && self.stop_signals.contains(&signal);
        if signal == Signal::KILL || is_second_interrupt {
            self.stop_signals.push(signal);
            self.kill_now(status_for(signal));
        } else if signals::ENDING.contains(&signal) {
            self.stop_signals.push(signal);
            // A stopped process acts on a signal only once it is continued.
            processes::signal_groups(&[signal, Signal::CONT])?;
        } else if signals::USER.contains(&signal) {
            // These go to the ranks alone. They would kill a rank's children, which do not expect them.
            self.exits.running().for_each(|pid| processes::signal(pid, signal));
        } else {
            processes::signal_groups(&[signal])?;
        }
        Ok(())
    }

    /// Writes the rest of the output, and returns the job's status. The wait for a slow reader has no
    /// limit until a signal asks the job to end.
    async fn finish(mut self) -> u8 {
        let message = self.name_first_failure(false);
        let status = match self.report {
            FailureReport::Made(status) => Some(status),
            _ => self.abandoned.map(|(_, status)| status),
        };
        let timed_out = async {
            let mut signal = self.stop_signals.last().copied().unwrap_or(Signal::CONT);
            while signal != Signal::KILL && !signals::ENDING.contains(&signal) {
                signal = next_signal(&mut self.link).await;
            }
            sleep(DRAIN_TIMEOUT).await;
            status_for(signal)
        };
        let output_status = tokio::select! {
            status = timed_out => Some(status),
            drained = self.output.finish(message) => drained.err().as_ref().map(status_for_lost_output),
        };
        status.or(output_status).unwrap_or(0)
    }
}

/// Returns once `count` processes of the job are waiting for a team to take them in.
async fn all_wait_to_join(job_id: &str, count: usize) {
    loop {
        sleep(JOINER_POLL_INTERVAL).await;
        let jobs = unisono::status(Some(job_id)).await.unwrap_or_default();
        if jobs.iter().any(|job| job.newcomers() >= count) {
            return;
        }
    }
}

/// The next signal that the launcher received. The link closes only if the launcher is killed, which
/// counts as SIGKILL.
async fn next_signal(link: &mut UnixStream) -> Signal {
    let number = link.read_u8().await.ok();
    number.and_then(|number| Signal::from_named_raw(number.into())).unwrap_or(Signal::KILL)
}

/// The status that a shell gives for a process that `signal` has killed.
fn status_for(signal: Signal) -> u8 {
    128 + signal.as_raw() as u8
}

fn status_for_lost_output(error: &io::Error) -> u8 {
    if error.kind() == io::ErrorKind::BrokenPipe { status_for(Signal::PIPE) } else { 1 }
}
