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

use std::time::Duration;

use anyhow::Result;
use futures::future::OptionFuture;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, sleep_until};

use super::ending::{finish_output, status_for, status_for_lost_output};
use super::exits::{Exits, LATE_KILL_WINDOW};
use super::hints::Hints;
use super::job::Job;
use super::link::{Failure, Link, Order, Report};
use super::output::Output;
use super::spawner::Spawner;
use crate::os::{Signal, processes, signals};

/// The time that ranks get to print their own errors before SIGTERM.
const TIME_TO_REPORT: Duration = Duration::from_millis(500);
/// How often the supervisor asks replacements whether they are still waiting to join, once no
/// original rank is left.
const JOINER_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Runs this host's ranks of `job`, and returns the status to exit with.
pub async fn supervise(job: Job, link: Link<Report, Order>) -> Result<u8> {
    let mut supervisor = Supervisor::new(job, link)?;
    let outcome = supervisor.run().await;
    supervisor.exits.kill_the_rest()?;
    outcome?;
    Ok(supervisor.finish().await)
}

struct Supervisor {
    job: Job,
    spawner: Spawner,
    hints: Hints,
    link: Link<Report, Order>,
    output: Output,
    exits: Exits,
    replacements: usize,
    /// Whether all that runs on this host is replacements that wait to join.
    is_waiting: bool,
    /// Whether the coordinator has ended the job, whose cause of failure may then lie on another host.
    is_told_to_end: bool,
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
    fn new(job: Job, link: Link<Report, Order>) -> Result<Self> {
        let spawner = Spawner::new(&job)?;
        Ok(Self {
            hints: Hints::listen(&spawner.job_id, &spawner.restarts_id)?,
            output: Output::new(job.label)?,
            exits: Exits::new()?,
            replacements: 0,
            is_waiting: false,
            is_told_to_end: false,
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
        while self.shutdown != Shutdown::KillNow {
            let has_children = self.exits.reap()?;
            self.hints.receive();
            self.replace_failed_ranks()?;
            if !has_children && self.exits.running().len() == 0 {
                break;
            }
            self.react_to_exits();
            let may_have_no_team =
                self.shutdown == Shutdown::NotBegun && self.exits.only_replacements_run();
            let name = self.spawner.job_name().filter(|_| may_have_no_team);
            let all_wait = name.map(|name| all_wait_to_join(name, self.exits.running().len()));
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
                order = self.link.next_order() => self.obey(order)?,
                Some(error) = self.output.error() => {
                    self.abandon(status_for_lost_output(&error));
                    self.terminate_within(Duration::ZERO);
                }
                Some(()) = OptionFuture::from(escalation) => self.escalate()?,
                Some(()) = OptionFuture::from(report) => self.report = FailureReport::Due,
                Some(is_waiting) = OptionFuture::from(all_wait) => self.note_waiting(is_waiting),
            }
        }
        Ok(())
    }

    fn start(&mut self, rank: usize, joins: bool) -> Result<()> {
        match self.spawner.spawn(rank, joins) {
            Ok(process) => {
                self.exits.watch(rank, process.pid, process.exit_pipe)?;
                self.output.attach(rank, false, process.stdout)?;
                self.output.attach(rank, true, process.stderr)?;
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
            && (self.exits.running().len() > 0 || self.job.coordinated_as().is_some())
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

    /// Only the coordinator of several hosts knows whether a team is left on another.
    fn note_waiting(&mut self, is_waiting: bool) {
        let has_succeeded = self.exits.any_succeeded();
        let has_changed = std::mem::replace(&mut self.is_waiting, is_waiting) != is_waiting;
        match self.job.coordinated_as() {
            Some(_) if has_changed => {
                self.link.send(&Report::Waiting { is_waiting, has_succeeded })
            }
            None if is_waiting => self.end_replacements(has_succeeded),
            _ => {}
        }
    }

    /// Ends the replacements whose team has gone. Unless that team finished its work, the failures
    /// that they were to make up for count after all.
    fn end_replacements(&mut self, has_succeeded: bool) {
        if !has_succeeded {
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
            self.end_after_failure();
        }
    }

    fn end_after_failure(&mut self) {
        // Ranks that the user has signalled may be busy shutting down.
        let is_signalled = !self.stop_signals.is_empty();
        self.terminate_within(if is_signalled { self.job.grace() } else { TIME_TO_REPORT });
    }

    /// The line that names the cause of the job's failure, if the cause is known and has not been
    /// named yet. With `may_wait`, it is not known while a rank that has been blamed still runs.
    /// If there is a coordinator, the failure is reported to it instead.
    fn name_first_failure(&mut self, may_wait: bool) -> Option<String> {
        if let FailureReport::Made(_) = self.report {
            return None;
        }
        self.hints.receive();
        let first = self.exits.first_failure(self.abandoned.map(|(time, _)| time))?;
        let (exit, lost_rank) = match self.hints.blamed_by(first.rank) {
            Some(rank) if !self.job.local_ranks().contains(&rank) => (first, Some(rank)),
            Some(rank) if !self.exits.is_running(rank) => {
                (self.exits.failure_of(rank).unwrap_or(first), None)
            }
            Some(_) if may_wait => return None,
            lost_rank => (first, lost_rank),
        };
        let failure = Failure { description: exit.to_string(), status: exit.status(), lost_rank };
        self.report = FailureReport::Made(failure.status);
        if self.job.coordinated_as().is_none() {
            return Some(failure.message());
        }
        self.link.send(&Report::Failed(failure));
        None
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
        if self.is_told_to_end {
            self.abandon(0);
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

    fn obey(&mut self, order: Order) -> Result<()> {
        match order {
            Order::End => {
                self.is_told_to_end = true;
                self.end_after_failure();
            }
            Order::NoTeamIsLeft { has_succeeded } if self.is_waiting => {
                self.end_replacements(has_succeeded);
            }
            order => order.signal().map_or(Ok(()), |signal| self.pass_on(signal))?,
        }
        Ok(())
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

    /// Writes the rest of the output, and returns the job's status.
    async fn finish(mut self) -> u8 {
        let message = self.name_first_failure(false);
        let status = match self.report {
            FailureReport::Made(status) => Some(status),
            _ => self.abandoned.map(|(_, status)| status),
        };
        let (writing, signal) = (self.output.finish(message), self.stop_signals.last().copied());
        status.or(finish_output(writing, &mut self.link, signal).await).unwrap_or(0)
    }
}

/// Says, after a pause, whether `count` processes of the job are waiting for a team to take them in.
async fn all_wait_to_join(job: &str, count: usize) -> bool {
    sleep(JOINER_POLL_INTERVAL).await;
    let jobs = unisono::status(Some(job)).await.unwrap_or_default();
    jobs.iter().any(|job| job.newcomers() >= count)
}
