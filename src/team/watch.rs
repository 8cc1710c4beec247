//! Looking into operations that take long. It runs on the progress thread's clock, so a call that finishes
//! in good time pays nothing for it.

use std::cell::LazyCell;
use std::fmt::Display;
use std::time::Duration;

use super::Team;
use super::health::Cause;
use super::lane::Running;
use crate::engine::RequestId;
use crate::engine::progress_thread::WATCH;
use crate::error::Error;

/// Questions come at doubling intervals, up to this.
pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// About how many questions a whole team asks when it has just begun to wait.
const FIRST_QUESTIONS: usize = 128;

/// A waiting operation's age at this watch and the one before.
#[derive(Clone, Copy, Default)]
pub(super) struct Age {
    pub before: Duration,
    pub now: Duration,
}

impl Age {
    /// Whether it has just passed `first`, or a doubling of it.
    pub fn has_doubled(self, first: Duration) -> bool {
        let doublings = |age: Duration| (age.as_nanos() / first.as_nanos().max(1)).checked_ilog2();
        doublings(self.now) != doublings(self.before)
    }

    /// Whether it has just passed a multiple of `pause`.
    pub fn has_lasted_another(self, pause: Duration) -> bool {
        let pause = pause.as_nanos().max(1);
        self.now.as_nanos() / pause != self.before.as_nanos() / pause
    }

    fn is_time_to_ask(self) -> bool {
        // The clock moves in ticks, so one tick may be no time at all.
        self.before > Duration::ZERO && self.has_doubled(WATCH)
            || self.has_lasted_another(LONGEST_PAUSE)
    }
}

impl Team {
    pub(super) fn watch(&self) {
        if let Some(running) = self.running.get() {
            self.watch_collective(running);
        }
        self.mailbox.for_each_pending(self, &mut |message| self.watch_message(message));
    }

    fn watch_message(&self, message: crate::fault::PendingMessage) {
        let crate::fault::PendingMessage { call, peers, issued_at, deadline, abandoned_by } =
            message;
        let now = self.context.now() - issued_at;
        let age = Age { before: now.saturating_sub(self.context.last_tick.get()), now };
        if age.before == Duration::ZERO || self.health.has_fault() {
            return;
        }
        if let Some(rank) = abandoned_by {
            let reason = "it left the team without its half of this message".into();
            self.health.mark_failed(0, Cause::Lost { rank, reason });
            return drop(self.abort_locally(call));
        }
        self.watch_waiting(call, deadline, age, peers.iter().copied(), peers);
        if let Some(deadline) = deadline.filter(|it| now > it.saturating_add(WATCH)) {
            self.time_out(call, peers, deadline, "the call's deadline");
        }
    }

    fn watch_collective(&self, running: Running) {
        let age = Age { before: running.watched, now: self.context.now() - running.started_at };
        self.running.set(Some(Running { watched: age.now, ..running }));
        if self.mailbox.is_closing() {
            // The rank waits for its messages, which the mailbox watches, and for no collective.
            let (messages, late) = (self.mailbox.p2p_calls(1), self.mailbox.peers());
            let waiting =
                String::from_iter(messages.iter().map(|it| format!(", with {it} pending,")));
            let operation = format_args!("close{waiting}");
            return self.enforce_own_deadline(operation, running.request, running.issued_at, &late);
        }
        let number = self.recorder.borrow().started;
        let Some(entry) = self.recorder.borrow().get(number).copied() else { return };
        if age.before == Duration::ZERO || self.health.has_aborted_locally() {
            return;
        }
        // A rank that has left cannot answer, but it may have been ahead when it did.
        self.others()
            .filter(|other| other.1.has_left.get())
            .for_each(|other| self.compare_with(other.0));
        // What a failed rank sent may have been lost with it.
        let is_overdue = self.health.has_fault() && age.now > self.context.config.timeout;
        if self.health.has_loss() && self.backends.is_stuck() || is_overdue {
            return drop(self.abort_locally(entry));
        }
        let config = &self.context.config;
        let deadline =
            self.executor().requests.deadline(running.request).unwrap_or(config.deadline);
        self.look_out(number, age, deadline.min(config.timeout));
        let mut late = self.all_laggards(number);
        // The laggards may be out of view, and then the ranks that see them get to speak first.
        let defers = late.is_empty()
            && age.now <= config.deadline.saturating_add(LONGEST_PAUSE)
            && !self.present().all(|rank| self.has_in_view(rank));
        if late.is_empty() && self.executor().callbacks.are_awaited() {
            late.push(self.rank);
        } else if late.is_empty() {
            late.extend(self.present());
        }
        // All others have done their part and gone, so what has not come by now never will.
        if age.now.min(self.context.free_of_callbacks_for()) > config.timeout
            && number > self.completed()
            && self.size() > 1
            && self.others().all(|other| other.2.is_gone())
        {
            return self
                .fail(Error::system(entry, "data that the other ranks sent has not arrived"));
        }
        let needed = self.present().filter(|&rank| self.has_in_view(rank));
        match defers {
            true => _ = self.watch_silence(entry, age, needed),
            false => self.watch_waiting(
                entry,
                self.executor().requests.deadline(running.request),
                age,
                needed,
                &late,
            ),
        }

        let queued =
            self.queue.borrow().iter().map(|job| (job.request, job.issued_at)).collect::<Vec<_>>();
        for (request, issued_at) in queued.into_iter().chain([(running.request, running.issued_at)])
        {
            self.enforce_own_deadline(entry, request, issued_at, &late);
        }
    }

    /// Asks `needed` for a sign of life, and deals with silence, lateness and the team's deadline.
    pub(super) fn watch_waiting(
        &self,
        operation: impl Display,
        deadline: Option<Duration>,
        age: Age,
        needed: impl Iterator<Item = usize> + Clone,
        late: &[usize],
    ) {
        let config = &self.context.config;
        if !self.watch_silence(&operation, age, needed) {
            return;
        }
        // That rank makes no other call until this one joins it, which it may do only after this call.
        if let Some(rank) = (age.now > config.timeout).then(|| self.stuck_shrinker(late)).flatten()
        {
            let reason =
                "it is in `shrink` on another team, and waits there for a rank of this one";
            self.fail(Error::aborted(self.named(rank), reason));
        } else if deadline.is_none() {
            if age.before > config.deadline {
                self.time_out(operation, late, config.deadline, "UNISONO_DEADLINE");
            } else if age.has_doubled(config.timeout) {
                self.warn(age, late, operation);
            }
        }
    }

    /// Asks `needed` for a sign of life. Returns false if one is silent or its data cannot arrive,
    /// which ends the team.
    fn watch_silence(
        &self,
        operation: impl Display,
        age: Age,
        needed: impl Iterator<Item = usize> + Clone,
    ) -> bool {
        let silence = || {
            let timeout = humantime::format_duration(self.context.config.timeout);
            format!(
                "it has been silent for {timeout} (UNISONO_TIMEOUT), so it is frozen or cut off"
            )
        };
        let silent = needed.clone().find(|&rank| self.is_silent(rank)).map(|it| (it, silence()));
        let unreachable = || needed.clone().find_map(|it| Some((it, self.watch_network(it, age)?)));
        let Some((rank, reason)) = silent.or_else(unreachable) else {
            self.ask_around(age, needed);
            return true;
        };
        self.health.mark_failed(0, Cause::Lost { rank, reason });
        self.abort_locally(operation);
        false
    }

    pub(super) fn is_silent(&self, rank: usize) -> bool {
        let asked_at = self.peer(rank).and_then(|peer| peer.asked_at.get());
        asked_at.is_some_and(|asked_at| self.context.now() - asked_at > self.context.config.timeout)
    }

    pub(super) fn enforce_own_deadline(
        &self,
        operation: impl Display,
        request: RequestId,
        issued_at: Duration,
        late: &[usize],
    ) {
        if let Some(deadline) = self.executor().requests.deadline(request)
            && self.context.now() - issued_at > deadline.saturating_add(WATCH)
        {
            self.time_out(operation, late, deadline, "the call's deadline");
        }
    }

    fn time_out(&self, operation: impl Display, late: &[usize], waited: Duration, setting: &str) {
        self.fail(Error::Timeout {
            ranks: late.iter().map(|&rank| self.named(rank).in_team).collect(),
            job_ranks: self.job_ranks(late).into(),
            cycle: self.describe_cycle(late).map(Into::into),
            operation: format!("{operation} on rank {}", self.job_rank(self.rank)),
            waited,
            setting: setting.into(),
        });
    }

    pub(super) fn warn(&self, age: Age, late: &[usize], operation: impl Display) {
        let (rank, waited, ranks) =
            (self.job_rank(self.rank), age.now.as_secs_f32(), self.job_ranks(late));
        let cycle = self.describe_cycle(late).map(|cycle| format!(". {cycle}")).unwrap_or_default();
        self.executor().log.warn(format!(
            "rank {rank} has waited {waited:.0} s for ranks {ranks:?} in {operation}{cycle}"
        ));
    }

    /// The ranks in view that are not known to have begun collective `number`.
    pub(super) fn laggards(&self, number: u64) -> impl Iterator<Item = usize> {
        self.others()
            .filter(move |other| other.1.history.borrow().position() < number)
            .filter(|other| !other.2.has_vanished() && self.has_in_view(other.0))
            .map(|other| other.0)
    }

    /// Asks the next few of `ranks`, if it is time, and more as the wait goes on. If all asked all at
    /// once, the questions of a large team on few cores would be what keeps it waiting.
    pub(super) fn ask_around(&self, age: Age, ranks: impl Iterator<Item = usize> + Clone) {
        if age.is_time_to_ask() {
            let count =
                (FIRST_QUESTIONS / self.size()).max(age.now.div_duration_f32(WATCH) as usize / 2);
            let after = ranks.clone().filter(|&rank| rank > self.rank);
            self.ask(after.chain(ranks.filter(|&rank| rank < self.rank)).take(count.max(2)));
        }
    }

    /// Asks for the ranks' positions, but none that has yet to answer the last question.
    pub(super) fn ask(&self, ranks: impl Iterator<Item = usize>) {
        let question = LazyCell::new(|| self.position(true));
        for rank in ranks {
            if let Some(peer) =
                self.peer(rank).filter(|peer| peer.asked_at.get().is_none() && !peer.is_gone())
            {
                peer.asked_at.set(Some(self.context.now()));
                self.tell(rank, (*question).clone());
            }
        }
    }
}
