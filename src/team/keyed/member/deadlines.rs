//! What ends a keyed call that gets no further: its deadline, or a member that has left the parent.
//!
//! A call whose deadline has run out asks the coordinator for a timeout and goes on waiting, because
//! only the coordinator knows who is late, and whether the call has gone ahead after all.

use std::time::Duration;

use super::{Member, Phase};
use crate::engine::progress_thread::WATCH;
use crate::error::Error;
use crate::team::Job;
use crate::team::keyed::coordinator::ANSWER_TIME;
use crate::team::keyed::{others, running};

/// For how long a call waits for a coordinator that it has asked for a timeout, and that may be frozen.
const VERDICT_TIME: Duration = ANSWER_TIME.saturating_mul(3);
/// For how long data may still be on its way after its sender has failed or left.
const IN_FLIGHT: Duration = WATCH.saturating_mul(10);

impl Member {
    pub fn tick(&mut self) {
        let now = self.group.local.now();
        self.mailbox.tick();
        self.coordinator.tick(&mut self.mailbox);
        while let Some((_, nonce)) = self.leftovers.pop_front_if(|it| now > it.0 + IN_FLIGHT) {
            running::discard(&self.group, nonce);
        }
        if self.unfinished == 0 {
            return;
        }
        let gone = || others(&self.group).find(|&it| self.group.has_left_in_order(it));
        self.departure = self.departure.or_else(|| Some((gone()?, now)));
        if now >= self.next_check || self.departure.is_some() {
            let checks = self.waiting().into_iter().filter_map(|id| self.check(id, now));
            self.next_check = checks.min().unwrap_or(Duration::MAX);
        }
    }

    /// Returns when the opening must be checked again, unless it has failed.
    fn check(&mut self, id: u64, now: Duration) -> Option<Duration> {
        let (group, opening) = (&self.group, self.openings.get(&id)?);
        let limit = |job: &Job| match group.executor().requests.deadline(job.request) {
            Some(limit) => (limit, "the call's deadline"),
            None => (group.local.config.deadline, "UNISONO_DEADLINE"),
        };
        let expiry = |job: &Job| job.issued_at.saturating_add(limit(job).0).saturating_add(WATCH);
        let job = opening.calls.iter().map(|(job, _)| job).min_by_key(|job| expiry(job))?;
        let operation = || format!("{} with key {}", job.describe(), opening.key);
        let timeout = |late: &[usize]| {
            let operation = format!("{} on rank {}", operation(), group.job_rank(group.rank));
            Error::timeout(late.iter().map(|&rank| group.named(rank)), operation, limit(job))
        };
        let departed = self.departure.filter(|&(_, at)| now > at.max(job.issued_at) + IN_FLIGHT);
        match (&opening.phase, departed) {
            (Phase::Arrived(_), Some((rank, _))) => {
                let error = Error::lost(group.named(rank), operation(), "it has left the team");
                self.abort(id, error);
            }
            _ if now <= expiry(job) => return Some(expiry(job)),
            (Phase::Arrived(None), _) => {
                let error = timeout(&[]);
                self.openings.get_mut(&id)?.phase = Phase::Arrived(Some(now));
                self.give_up(id, &error);
                return Some(now);
            }
            (&Phase::Arrived(Some(asked_at)), _) if now <= asked_at + VERDICT_TIME => {
                return Some(now);
            }
            (Phase::Arrived(_), _) => self.fail(id, timeout(&[self.coordinator_of(opening.key)])),
            _ => self.abort(id, timeout(&Vec::from_iter(others(group)))),
        }
        None
    }
}
