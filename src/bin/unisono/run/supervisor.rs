//! The parent of the ranks. It passes signals on, and decides when and how the job ends.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::OptionFuture;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Signal, kill_process};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, sleep_until};

use super::blame::{Blame, Formation};
use super::deaths::{DOUBT, Deaths};
use super::output::Output;
use super::rank::Plan;
use super::{DEFAULT_GRACE, Job, block_on, processes, signals};

/// The time that processes get to report their own errors before SIGTERM.
const MOMENT: Duration = Duration::from_millis(500);
/// How long a job that was told to end waits for someone to read the last of its output.
const PATIENCE: Duration = Duration::from_secs(2);

/// How often replacements that are on their own are asked whether they have a team.
const ROLL_CALL: Duration = Duration::from_millis(250);

/// Runs the job that the launcher sends over `link`, an inherited socket.
pub fn supervise(link: RawFd) -> Result<ExitCode> {
    let inherited = link > 2 && std::fs::exists(format!("/proc/self/fd/{link}"))?;
    ensure!(inherited, "`supervise` is internal; use `unisono run`");
    // SAFETY: the descriptor is open, and has no owner, as this process has opened nothing yet.
    let link = unsafe { OwnedFd::from_raw_fd(link) };
    fcntl_setfd(&link, FdFlags::CLOEXEC)?;
    block_on(async {
        // Signals count only when they come over the link, or one sent to both would count twice.
        let _ignored = signals::listen()?;
        let mut link = UnixStream::from_std(link.into())?;
        let mut job = Vec::new();
        let length = link.read_u64().await.context("the launcher sent no job")?;
        (&mut link).take(length).read_to_end(&mut job).await?;
        let job = postcard::from_bytes(&job)?;

        processes::adopt_orphans()?;
        let mut supervisor = Supervisor::new(job, link)?;
        let outcome = supervisor.run().await;
        supervisor.deaths.kill_the_rest()?;
        outcome?;
        Ok(supervisor.finish().await.into())
    })
}

struct Supervisor {
    job: Job,
    plan: Plan,
    blame: Blame,
    formation: Formation,
    replaced: usize,
    link: UnixStream,
    output: Output,
    deaths: Deaths,
    stage: Stage,
    verdict: Verdict,
    /// When the supervisor gave up on the job for a reason of its own, and the status for that.
    /// Ranks that fail afterwards are not to blame.
    abandoned: Option<(Instant, u8)>,
    /// The signals that have asked the job to end.
    asked: Vec<Signal>,
}

/// How far the ending of the job has come.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Running,
    TerminateAt(Instant),
    KillAt(Instant),
    Over,
}

/// How far the naming of the first failure has come.
#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    NoFailure,
    DueAt(Instant),
    Overdue,
    Given(u8),
}

impl Supervisor {
    fn new(job: Job, link: UnixStream) -> Result<Self> {
        let plan = Plan::new(&job)?;
        Ok(Self {
            blame: Blame::listen(&plan.id)?,
            formation: Formation::listen(&plan.restarts_id)?,
            plan,
            replaced: 0,
            output: Output::new(job.label)?,
            deaths: Deaths::new()?,
            stage: Stage::Running,
            verdict: Verdict::NoFailure,
            abandoned: None,
            asked: Vec::new(),
            job,
            link,
        })
    }

    /// Returns when no process is left, or when it is time to kill those that are.
    async fn run(&mut self) -> Result<()> {
        let mut child_ended = signal(SignalKind::child())?;
        self.start_ranks()?;
        while self.stage != Stage::Over && self.deaths.reap()? {
            self.replace_failed_ranks()?;
            self.review();
            let may_be_stranded =
                self.stage == Stage::Running && self.deaths.only_replacements_run();
            let running = self.deaths.running().len();
            let step = match self.stage {
                Stage::TerminateAt(time) | Stage::KillAt(time) => Some(sleep_until(time)),
                _ => None,
            };
            let verdict = match self.verdict {
                Verdict::DueAt(time) => Some(sleep_until(time)),
                _ => None,
            };
            tokio::select! {
                _ = child_ended.recv() => {}
                signal = next_signal(&mut self.link) => self.pass_on(signal)?,
                Some(error) = self.output.error() => self.lose_output(&error),
                Some(()) = OptionFuture::from(step) => self.escalate()?,
                Some(()) = OptionFuture::from(verdict) => self.verdict = Verdict::Overdue,
                () = all_wait_to_join(&self.plan.id, running), if may_be_stranded => self.dismiss(),
            }
        }
        Ok(())
    }

    fn start_ranks(&mut self) -> Result<()> {
        for number in self.job.local_ranks() {
            if self.stage == Stage::Running {
                self.start(number, false)?;
            }
        }
        Ok(())
    }

    fn start(&mut self, number: usize, joins: bool) -> Result<()> {
        match self.plan.spawn(number, joins) {
            Ok(rank) => {
                self.deaths.watch(number, rank.pid, rank.lifeline)?;
                self.output.attach(number, rank.stdout, rank.stderr)?;
            }
            Err(error) => {
                let (status, message) = self.plan.explain(number, &error);
                self.output.say(&message);
                self.abandon(status);
                self.stage = Stage::Over;
            }
        }
        Ok(())
    }

    fn replace_failed_ranks(&mut self) -> Result<()> {
        while self.replaced < self.job.restarts
            && self.stage == Stage::Running
            && self.asked.is_empty()
            && self.deaths.running().len() > 0
            && !self.deaths.any_succeeded()
        {
            let Some(death) = self.deaths.all_mut().find(|death| death.is_failure()) else { break };
            death.is_made_up_for = true;
            self.replaced += 1;
            let (rank, replaced, restarts) = (death.rank, self.replaced, self.job.restarts);
            self.output.say(&format!("{death}; starting replacement {replaced} of {restarts}"));
            // Until the team has formed there is none to join, and the others wait for this very rank.
            let joins = self.formation.has_formed();
            self.start(rank, joins)?;
        }
        Ok(())
    }

    /// Ends replacements whose team has gone. Unless it finished, they have made up for nothing.
    fn dismiss(&mut self) {
        if !self.deaths.any_succeeded() {
            self.deaths.all_mut().for_each(|death| death.is_made_up_for = false);
        }
        self.abandon(0);
        self.stage = Stage::Over;
    }

    /// Draws the consequences of the deaths so far.
    fn review(&mut self) {
        self.blame.collect();
        let failed = self.deaths.any_failed();
        if failed && self.verdict == Verdict::NoFailure {
            self.verdict = Verdict::DueAt(Instant::now() + DOUBT);
        }
        if self.verdict == Verdict::Overdue
            && let Some(message) = self.give_verdict(true)
        {
            self.output.say(&message);
        }
        if self.deaths.running().len() == 0 {
            self.end_within(MOMENT);
        } else if failed && !self.job.keep_going {
            // Ranks that the user has signalled may be busy shutting down.
            self.end_within(if self.asked.is_empty() { MOMENT } else { self.grace() });
        }
    }

    /// A rank that failed for the loss of another is passed over, if that one fails too.
    fn give_verdict(&mut self, may_wait: bool) -> Option<String> {
        if let Verdict::Given(_) = self.verdict {
            return None;
        }
        self.blame.collect();
        let first = self.deaths.first_failure(self.abandoned.map(|(time, _)| time))?;
        let culprit = self.blame.laid_by(first.rank);
        let (failure, addition) = match culprit {
            Some(rank) if !self.deaths.is_running(rank) => {
                (self.deaths.failure_of(rank).unwrap_or(first), String::new())
            }
            Some(_) if may_wait => return None,
            Some(rank) => (first, format!(" after it had lost rank {rank}")),
            None => (first, String::new()),
        };
        self.verdict = Verdict::Given(failure.status());
        Some(format!("{failure}{addition}"))
    }

    fn grace(&self) -> Duration {
        // The cap keeps a deadline within what an `Instant` can hold.
        self.job.grace.unwrap_or(DEFAULT_GRACE).min(Duration::from_secs(u32::MAX.into()))
    }

    fn end_within(&mut self, delay: Duration) {
        let time = Instant::now() + delay;
        match self.stage {
            Stage::Running => self.stage = Stage::TerminateAt(time),
            Stage::TerminateAt(planned) => self.stage = Stage::TerminateAt(planned.min(time)),
            _ => {}
        }
    }

    fn escalate(&mut self) -> Result<()> {
        if let Stage::KillAt(_) = self.stage {
            self.stage = Stage::Over;
            return Ok(());
        }
        // From here on ranks fail because they are told to.
        if let Some(message) = self.give_verdict(false) {
            self.output.say(&message);
        }
        if !self.asked.contains(&Signal::TERM) {
            processes::signal_groups(&[Signal::TERM, Signal::CONT])?;
        }
        self.stage = Stage::KillAt(Instant::now() + self.grace());
        Ok(())
    }

    fn abandon(&mut self, status: u8) {
        self.abandoned.get_or_insert((Instant::now(), status));
    }

    fn lose_output(&mut self, error: &io::Error) {
        self.abandon(status_for_lost_output(error));
        self.end_within(Duration::ZERO);
    }

    fn pass_on(&mut self, signal: Signal) -> Result<()> {
        if signal == Signal::KILL || (signal == Signal::INT && self.asked.contains(&signal)) {
            self.asked.push(signal);
            self.abandon(status_for(signal));
            self.stage = Stage::Over;
        } else if signals::ENDING.contains(&signal) {
            self.asked.push(signal);
            // A stopped process acts on a signal only once it is continued.
            processes::signal_groups(&[signal, Signal::CONT])?;
        } else if signals::USER.contains(&signal) {
            // Not to the whole group: this would kill a rank's helpers, which do not expect it.
            for pid in self.deaths.running() {
                let _ = kill_process(pid, signal);
            }
        } else {
            processes::signal_groups(&[signal])?;
        }
        Ok(())
    }

    /// Drains the output and returns the job's status.
    async fn finish(mut self) -> u8 {
        let message = self.give_verdict(false);
        let status = match self.verdict {
            Verdict::Given(status) => Some(status),
            _ => self.abandoned.map(|(_, status)| status),
        };
        let out_of_patience = async {
            let mut signal = self.asked.last().copied().unwrap_or(Signal::CONT);
            while signal != Signal::KILL && !signals::ENDING.contains(&signal) {
                signal = next_signal(&mut self.link).await;
            }
            sleep(PATIENCE).await;
            status_for(signal)
        };
        let trouble = tokio::select! {
            status = out_of_patience => Some(status),
            drained = self.output.finish(message) => drained.err().as_ref().map(status_for_lost_output),
        };
        status.or(trouble).unwrap_or(0)
    }
}

/// Returns once `count` processes of `job` are waiting for a team to take them in.
async fn all_wait_to_join(job: &str, count: usize) {
    loop {
        sleep(ROLL_CALL).await;
        let jobs = unisono::status(Some(job)).await.unwrap_or_default();
        if jobs.iter().any(|job| job.newcomers() >= count) {
            return;
        }
    }
}

/// The next signal that the launcher got. The link closes only if that was SIGKILL, or as bad.
async fn next_signal(link: &mut UnixStream) -> Signal {
    let number = link.read_u8().await.ok();
    number.and_then(|number| Signal::from_named_raw(number.into())).unwrap_or(Signal::KILL)
}

fn status_for(signal: Signal) -> u8 {
    128 + signal.as_raw() as u8
}

fn status_for_lost_output(error: &io::Error) -> u8 {
    if error.kind() == io::ErrorKind::BrokenPipe { status_for(Signal::PIPE) } else { 1 }
}
