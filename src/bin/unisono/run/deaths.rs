//! Which rank failed first.
//!
//! The order in which `wait` returns ranks does not tell. A dying process closes its sockets before
//! it can be waited for, and in between its peers may notice, fail and overtake it. So each rank
//! holds a pipe, its lifeline, as its highest descriptor, which Linux releases first. All lifelines
//! are in one epoll, which lists them in the order in which they hung up.

use std::collections::HashMap;
use std::fmt;
use std::io::{self, PipeReader};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, wait};
use tokio::time::Instant;

use super::{processes, signals};

/// How much later than its peers' failures the killing of a rank may come to light.
pub const DOUBT: Duration = Duration::from_millis(100);

/// The ranks that run, and those that have ended, in order.
pub struct Deaths {
    lifelines: OwnedFd,
    running: HashMap<Pid, (usize, PipeReader)>,
    order: Vec<Death>,
}

pub struct Death {
    pub rank: usize,
    pid: Pid,
    /// `None` while the kernel is still taking the process apart.
    status: Option<ExitStatus>,
    seen: Instant,
    /// Whether the lifeline gave its place in the order. A child that holds it open prevents that.
    by_lifeline: bool,
    /// A failure that a replacement makes up for is not the job's.
    pub is_made_up_for: bool,
}

impl Deaths {
    pub fn new() -> io::Result<Self> {
        let lifelines = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self { lifelines, running: HashMap::new(), order: Vec::new() })
    }

    pub fn watch(&mut self, rank: usize, pid: Pid, lifeline: PipeReader) -> io::Result<()> {
        let key = epoll::EventData::new_u64(pid.as_raw_pid() as u64);
        epoll::add(&self.lifelines, &lifeline, key, epoll::EventFlags::ONESHOT)?;
        self.running.insert(pid, (rank, lifeline));
        Ok(())
    }

    pub fn running(&self) -> impl ExactSizeIterator<Item = Pid> {
        self.running.keys().copied()
    }

    /// Waits for the children that have ended, adopted ones too, and tells whether any are left.
    pub fn reap(&mut self) -> io::Result<bool> {
        let mut ended = Vec::new();
        let children_left = loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => ended.push((pid, ExitStatus::from_raw(status.as_raw()))),
                Ok(None) => break true,
                Err(Errno::CHILD) => break false,
                Err(error) => return Err(error.into()),
            }
        };
        for pid in self.hung_up()? {
            // A program may also close descriptors that it does not know, and live on.
            if ended.iter().any(|&(other, _)| other == pid) || processes::is_exiting(pid) {
                self.note(pid, true);
            }
        }
        for (pid, status) in ended {
            if let Some(death) = self.note(pid, false) {
                death.status = Some(status);
                self.running.remove(&pid);
            }
        }
        Ok(children_left)
    }

    /// Kills all that is left of the job. Only ranks that were dying anyway count as deaths.
    pub fn kill_the_rest(&mut self) -> anyhow::Result<()> {
        for (pid, status) in processes::kill_descendants(&[])? {
            self.running.remove(&pid);
            if let Some(death) = self.order.iter_mut().find(|death| death.is_under_way(pid)) {
                death.status = Some(status);
            }
        }
        Ok(())
    }

    fn hung_up(&self) -> io::Result<impl Iterator<Item = Pid> + use<>> {
        let mut events = Vec::with_capacity(self.running.len() + 1);
        epoll::wait(&self.lifelines, spare_capacity(&mut events), Some(&Timespec::default()))?;
        Ok(events.into_iter().filter_map(|event| Pid::from_raw(event.data.u64() as i32)))
    }

    /// Gives a rank the next place in the order, unless it has one.
    fn note(&mut self, pid: Pid, by_lifeline: bool) -> Option<&mut Death> {
        let &(rank, _) = self.running.get(&pid)?;
        if !self.order.iter().any(|death| death.is_under_way(pid)) {
            let (status, seen, is_made_up_for) = (None, Instant::now(), false);
            self.order.push(Death { rank, pid, status, seen, by_lifeline, is_made_up_for });
        }
        self.order.iter_mut().find(|death| death.is_under_way(pid))
    }

    pub fn any_failed(&self) -> bool {
        self.order.iter().any(Death::is_failure)
    }

    pub fn any_succeeded(&self) -> bool {
        self.order.iter().any(|death| death.status.is_some_and(|status| status.success()))
    }

    pub fn is_running(&self, rank: usize) -> bool {
        self.running.values().any(|running| running.0 == rank)
    }

    /// Whether all that run are replacements.
    pub fn only_replacements_run(&self) -> bool {
        let is_replaced = |rank| self.order.iter().any(|it| it.rank == rank && it.is_made_up_for);
        self.running.values().all(|running| is_replaced(running.0))
    }

    pub fn failure_of(&self, rank: usize) -> Option<&Death> {
        self.order.iter().find(|death| death.rank == rank && death.is_failure())
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Death> {
        self.order.iter_mut()
    }

    /// The first failure seen before `cutoff`, or `None` while an earlier status is still unknown.
    pub fn first_failure(&self, cutoff: Option<Instant>) -> Option<&Death> {
        let mut suspects = self.order.iter().filter(|death| {
            (death.status.is_none() || death.is_failure())
                && cutoff.is_none_or(|cutoff| death.seen < cutoff)
        });
        let first = suspects.next()?;
        if first.status?.signal().is_some() || first.was_killed_earlier() {
            return Some(first);
        }
        let mut close_behind = suspects.take_while(|death| death.seen <= first.seen + DOUBT);
        close_behind.find(|death| death.was_killed_earlier()).or(Some(first))
    }
}

impl Death {
    pub fn is_failure(&self) -> bool {
        self.status.is_some_and(|status| !status.success()) && !self.is_made_up_for
    }

    fn is_under_way(&self, pid: Pid) -> bool {
        self.pid == pid && self.status.is_none()
    }

    /// The status as a shell would give it.
    pub fn status(&self) -> u8 {
        self.status.map_or(1, processes::shell_status)
    }

    /// Whether a signal struck at some unknown time before this death was seen, as when a shell
    /// wrapper exits with 128 + the signal that killed its child. SIGPIPE is an effect, not a cause.
    fn was_killed_earlier(&self) -> bool {
        let signal = i32::from(self.status()) - 128;
        let timed = self.by_lifeline && self.status.is_some_and(|status| status.signal().is_some());
        (1..32).contains(&signal) && signal != libc::SIGPIPE && !timed
    }
}

impl fmt::Display for Death {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.rank;
        match self.status.and_then(|status| status.signal()) {
            Some(signal) => {
                write!(formatter, "rank {rank} was killed by {}", signals::name(signal))
            }
            None => write!(formatter, "rank {rank} exited with status {}", self.status()),
        }
    }
}
