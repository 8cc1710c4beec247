//! Which ranks have exited, and which of them failed first.
//!
//! The order in which `wait` returns the ranks does not tell. A dying process closes its sockets
//! before it can be waited for, and in that interval its peers may notice, fail, and be waited for
//! ahead of it. So each rank holds the write end of an *exit pipe*, which carries no data, as its
//! highest descriptor. Linux releases that descriptor first, before any socket, and the order in
//! which the pipes hang up is the order in which the ranks began to exit.
//!
//! A rank's child that inherits the pipe keeps it open. Such a rank gets its place in the order
//! when it is waited for.

use std::collections::HashMap;
use std::fmt;
use std::io::{self, PipeReader};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use tokio::time::Instant;

use crate::os::descriptors::HangUpOrder;
use crate::os::{Pid, Signal, processes, signals};

/// How long after its peers' failures the supervisor may still learn that a rank was killed. A shell
/// that wraps a rank reports its child's signal only when it exits itself.
pub const LATE_KILL_WINDOW: Duration = Duration::from_millis(100);

/// The ranks that are running, and those that have exited, in order.
pub struct Exits {
    exit_pipes: HangUpOrder,
    /// Each process that has not been waited for, with its rank and its exit pipe.
    running: HashMap<Pid, (usize, PipeReader)>,
    order: Vec<Exit>,
}

pub struct Exit {
    pub rank: usize,
    pid: Pid,
    /// `None` from the hang-up of the exit pipe until the process has been waited for.
    status: Option<ExitStatus>,
    seen_at: Instant,
    /// Whether the place in the order comes from the exit pipe, and so is exact.
    is_ordered_by_pipe: bool,
    /// The failure of a rank that has been replaced does not fail the job.
    pub is_replaced: bool,
}

impl Exits {
    pub fn new() -> io::Result<Self> {
        Ok(Self { exit_pipes: HangUpOrder::new()?, running: HashMap::new(), order: Vec::new() })
    }

    pub fn watch(&mut self, rank: usize, pid: Pid, exit_pipe: PipeReader) -> io::Result<()> {
        self.exit_pipes.watch(&exit_pipe, pid)?;
        self.running.insert(pid, (rank, exit_pipe));
        Ok(())
    }

    pub fn running(&self) -> impl ExactSizeIterator<Item = Pid> {
        self.running.keys().copied()
    }

    /// Waits for the children that have exited, adopted orphans included. Returns whether any
    /// children are left.
    pub fn reap(&mut self) -> io::Result<bool> {
        let (exited, has_children) = processes::reap()?;
        for pid in self.exit_pipes.take(self.running.len())? {
            // A hang-up alone proves nothing, because a program may close descriptors and live on.
            if exited.iter().any(|&(other, _)| other == pid) || processes::is_exiting(pid) {
                self.record(pid, true);
            }
        }
        for (pid, status) in exited {
            self.record(pid, false);
            self.complete(pid, status);
        }
        Ok(has_children)
    }

    /// Kills all processes that are left. Only the ranks that had begun to exit count as failures.
    pub fn kill_the_rest(&mut self) -> anyhow::Result<()> {
        for (pid, status) in processes::kill_descendants(&[])? {
            self.complete(pid, status);
        }
        Ok(())
    }

    /// Gives a rank the next place in the order, unless it has a place already.
    fn record(&mut self, pid: Pid, is_ordered_by_pipe: bool) {
        if let Some(&(rank, _)) = self.running.get(&pid)
            && !self.order.iter().any(|exit| exit.is_under_way(pid))
        {
            let (status, seen_at, is_replaced) = (None, Instant::now(), false);
            self.order.push(Exit { rank, pid, status, seen_at, is_ordered_by_pipe, is_replaced });
        }
    }

    fn complete(&mut self, pid: Pid, status: ExitStatus) {
        self.running.remove(&pid);
        if let Some(exit) = self.order.iter_mut().find(|exit| exit.is_under_way(pid)) {
            exit.status = Some(status);
        }
    }

    pub fn any_failed(&self) -> bool {
        self.order.iter().any(Exit::is_failure)
    }

    pub fn any_succeeded(&self) -> bool {
        self.order.iter().any(|exit| exit.status.is_some_and(|status| status.success()))
    }

    pub fn is_running(&self, rank: usize) -> bool {
        self.running.values().any(|running| running.0 == rank)
    }

    pub fn only_replacements_run(&self) -> bool {
        let is_replaced = |rank| self.order.iter().any(|it| it.rank == rank && it.is_replaced);
        self.running.values().all(|running| is_replaced(running.0))
    }

    pub fn failure_of(&self, rank: usize) -> Option<&Exit> {
        self.order.iter().find(|exit| exit.rank == rank && exit.is_failure())
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Exit> {
        self.order.iter_mut()
    }

    /// The first failure that was seen before `cutoff`. Returns `None` while the status of an
    /// earlier exit is unknown.
    pub fn first_failure(&self, cutoff: Option<Instant>) -> Option<&Exit> {
        let mut candidates = self.order.iter().filter(|exit| {
            (exit.status.is_none() || exit.is_failure())
                && cutoff.is_none_or(|cutoff| exit.seen_at < cutoff)
        });
        let first = candidates.next()?;
        if first.status?.signal().is_some() || first.was_killed_earlier() {
            return Some(first);
        }
        let window_end = first.seen_at + LATE_KILL_WINDOW;
        let mut close_behind = candidates.take_while(|exit| exit.seen_at <= window_end);
        close_behind.find(|exit| exit.was_killed_earlier()).or(Some(first))
    }
}

impl Exit {
    pub fn is_failure(&self) -> bool {
        self.status.is_some_and(|status| !status.success()) && !self.is_replaced
    }

    fn is_under_way(&self, pid: Pid) -> bool {
        self.pid == pid && self.status.is_none()
    }

    /// The status as a shell would give it.
    pub fn status(&self) -> u8 {
        self.status.map_or(1, processes::shell_status)
    }

    fn signal(&self) -> Option<i32> {
        self.status?.signal()
    }

    /// Whether a signal struck at some unknown time before this exit was seen, as when a wrapping
    /// shell exits with 128 plus the signal that killed its child. SIGPIPE does not count, because
    /// it is the effect of another process's exit.
    fn was_killed_earlier(&self) -> bool {
        let signal = i32::from(self.status()) - 128;
        let is_time_known = self.is_ordered_by_pipe && self.signal().is_some();
        (1..32).contains(&signal) && signal != Signal::PIPE.as_raw() && !is_time_known
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.signal() {
            Some(signal) => write!(f, "rank {} was killed by {}", self.rank, signals::name(signal)),
            None => write!(f, "rank {} exited with status {}", self.rank, self.status()),
        }
    }
}
