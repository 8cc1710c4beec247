//! A rank's openings, and its side of each call's handshake.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures::future::AbortHandle;
use rustc_hash::FxHashMap;

use super::coordinator::{Coordinator, DROPPED};
use super::mailbox::{Body, Data, Mailbox, Message};
use super::{KeyedTeams, others, running};
use crate::call::{Call, Collective};
use crate::engine::AnyOutput;
use crate::error::{Error, Result};
use crate::group::Group;
use crate::reduce::Reducer;
use crate::team::{Job, Task};

mod deadlines;

/// The longest allreduce whose data travels with the handshake.
const SHORT: usize = 1024;

struct Opening {
    key: u64,
    /// The nonce of the next round to which this opening will come.
    nonce: u64,
    calls: VecDeque<(Job, Task)>,
    /// How far the first of the calls has got.
    phase: Phase,
    error: Option<Box<Error>>,
    has_handle: bool,
    /// Whether other ranks may be waiting for the next round. That is assumed of the first.
    is_awaited: bool,
}

enum Phase {
    Idle,
    /// The call awaits its verdict. It has the time at which it asked for a timeout, if it has.
    Arrived(Option<Duration>),
    Running(AbortHandle),
}

pub(super) struct Member {
    group: Rc<Group>,
    teams: Weak<KeyedTeams>,
    pub mailbox: Mailbox,
    pub coordinator: Coordinator,
    openings: FxHashMap<u64, Opening>,
    last_opening: u64,
    /// The openings that have a handle, by key, and those with a running call, by nonce.
    open: FxHashMap<u64, u64>,
    running: FxHashMap<u64, u64>,
    /// The number of calls in all openings.
    pub unfinished: usize,
    /// No deadline runs out before this time, so the ticks until then need not look at the calls.
    pub next_check: Duration,
    /// A member that has left the parent, and when this rank noticed.
    departure: Option<(usize, Duration)>,
    /// The fingerprints of failed calls, under which data may still arrive, and the time of each failure.
    leftovers: VecDeque<(Duration, u64)>,
}

/// The call and its operator, if the task is an allreduce that the coordinator folds.
#[inline]
fn as_short(task: &Task) -> Option<(&Call, &Reducer)> {
    let Task::Call(call, Some(reducer)) = task else { return None };
    let is_short = (1..=SHORT).contains(&call.input.whole.len) && !reducer.is_user_defined();
    (is_short && call.collective == Collective::Allreduce).then_some((call, reducer))
}

impl Member {
    pub fn new(group: Rc<Group>, teams: Weak<KeyedTeams>) -> Member {
        Member {
            mailbox: Mailbox::new(group.clone()),
            coordinator: Coordinator::new(group.clone()),
            group,
            teams,
            openings: FxHashMap::default(),
            last_opening: 0,
            open: FxHashMap::default(),
            running: FxHashMap::default(),
            unfinished: 0,
            next_check: Duration::MAX,
            departure: None,
            leftovers: VecDeque::new(),
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.unfinished == 0
            && self.leftovers.is_empty()
            && !self.coordinator.awaits_answers()
            && self.mailbox.is_idle()
    }

    pub fn open(&mut self, key: u64) -> Option<u64> {
        let Entry::Vacant(entry) = self.open.entry(key) else { return None };
        self.last_opening += 1;
        let (calls, phase) = (VecDeque::with_capacity(1), Phase::Idle);
        let opening = Opening {
            key,
            nonce: 0,
            calls,
            phase,
            error: None,
            has_handle: true,
            is_awaited: true,
        };
        self.openings.insert(self.last_opening, opening);
        Some(*entry.insert(self.last_opening))
    }

    pub fn release(&mut self, id: u64) {
        let opening = self.openings.get_mut(&id).expect("an opening outlives its handle");
        self.open.remove(&opening.key);
        opening.has_handle = false;
        self.advance(id);
    }

    pub fn push(&mut self, id: u64, job: Job, task: Task) {
        let expiry = job.issued_at.saturating_add(self.group.local.config.deadline);
        self.next_check = self.next_check.min(expiry);
        self.unfinished += 1;
        let opening = self.openings.get_mut(&id).expect("an opening outlives its handle");
        if opening.error.is_none() && self.group.has_fault() {
            opening.error = Some(self.group.abort_locally(job.describe()).into());
        }
        opening.calls.push_back((job, task));
        self.advance(id);
        self.handle_inbox();
    }

    /// Looks `spins` times for each message that the only unfinished call needs for its verdict.
    pub fn spin(&mut self, id: u64, spins: u32) {
        let Opening { key, phase: Phase::Arrived(_), .. } = self.openings[&id] else { return };
        let coordinator = self.coordinator_of(key);
        let is_coordinator = coordinator == self.group.rank;
        for rank in others(&self.group).filter(|&rank| is_coordinator || rank == coordinator) {
            if !self.mailbox.read(rank, Some(spins)) {
                break;
            }
        }
    }

    pub fn handle_inbox(&mut self) {
        while let Some((from, message)) = self.mailbox.inbox.pop_front() {
            let Message { key, nonce, .. } = message;
            match message.body {
                Body::Go { opening, is_mismatch } => self.go(opening, is_mismatch, &message),
                Body::Failed { opening, error } => self.fail(opening, (*error).into()),
                Body::Ask { round, error } => {
                    // Nonce 0 does not say which use of the key is meant, so an opening that has it
                    // learns of the failure only when it comes.
                    let id = self.yet_to_come(key, nonce);
                    if let Some(id) = id.filter(|_| nonce != 0) {
                        self.fail(id, (*error).into());
                    }
                    let answer = Body::Answer { round, is_open: id.is_some() && nonce == 0 };
                    self.mailbox.send(from, Message::new(key, nonce, answer));
                }
                Body::Awaited => match self.yet_to_come(key, nonce) {
                    Some(id) => _ = self.openings.entry(id).and_modify(|it| it.is_awaited = true),
                    None => self.mailbox.send(from, Message::new(key, nonce, Body::Dropped)),
                },
                _ => self.coordinator.handle(&mut self.mailbox, (from, message), None),
            }
        }
    }

    /// Fails an opening, and has the coordinator tell the other ranks.
    #[cold]
    pub fn abort(&mut self, id: u64, error: Error) {
        if self.openings.get(&id).is_some_and(|opening| opening.error.is_none()) {
            self.give_up(id, &error);
            self.fail(id, error);
        }
    }

    /// Fails the unfinished calls of a rank that leaves the parent.
    pub fn abort_all(&mut self) {
        for id in self.waiting() {
            self.abort(id, self.group.aborted("it has left the parent of this keyed team"));
        }
        self.leftovers.drain(..).for_each(|(_, nonce)| running::discard(&self.group, nonce));
    }

    /// Ends everything with the error of the parent, which has failed.
    pub fn fail_with_parent(&mut self) {
        for id in self.waiting() {
            let error = self.group.abort_locally(self.openings[&id].calls[0].0.describe());
            self.fail(id, error);
        }
        self.mailbox.clear();
        self.coordinator.clear();
    }

    /// Takes the outcome of the task that has run an opening's first call.
    pub fn end_run(&mut self, id: u64, outcome: Option<Result<AnyOutput>>) {
        let opening = self.openings.get_mut(&id).expect("an opening outlives its calls");
        self.running.remove(&opening.nonce);
        opening.phase = Phase::Idle;
        if !matches!(outcome, Some(Ok(_))) {
            self.leftovers.push_back((self.group.local.now(), opening.nonce));
        }
        match outcome {
            Some(Ok(output)) => self.complete(id, Ok(output)),
            Some(Err(error)) => self.abort(id, error),
            None => {}
        }
        self.advance(id);
    }

    /// The opening that has yet to arrive in the round with this key and nonce.
    fn yet_to_come(&self, key: u64, nonce: u64) -> Option<u64> {
        let id = *self.running.get(&nonce).or(self.open.get(&key))?;
        let opening = &self.openings[&id];
        let is_between_rounds =
            opening.error.is_none() && !matches!(opening.phase, Phase::Arrived(_));
        (opening.nonce == nonce && is_between_rounds).then_some(id)
    }

    /// The openings that have unfinished calls.
    fn waiting(&self) -> Vec<u64> {
        self.openings.iter().filter(|(_, it)| !it.calls.is_empty()).map(|(&id, _)| id).collect()
    }

    #[inline]
    fn coordinator_of(&self, key: u64) -> usize {
        (key % self.group.size() as u64) as usize
    }

    /// Begins the next call of an opening that is between calls, or forgets the opening if it is spent.
    fn advance(&mut self, id: u64) {
        while let Some(opening @ Opening { phase: Phase::Idle, .. }) = self.openings.get_mut(&id) {
            let Some((job, task)) = opening.calls.front() else {
                if !opening.has_handle {
                    // An opening without a call still takes its place in the first round, or this rank's
                    // next use of the key would pair with the other ranks' present one.
                    if opening.is_awaited && opening.error.is_none() && !self.group.has_fault() {
                        self.give_up(id, &self.group.aborted(DROPPED));
                    }
                    self.openings.remove(&id);
                }
                return;
            };
            if opening.error.is_some() || matches!(task, Task::Leave { .. }) {
                let outcome = opening.error.clone().map_or(Ok(None), Err);
                self.complete(id, outcome);
                continue;
            }
            let (key, short) = (opening.key, as_short(task));
            let arrive = Body::Arrive { opening: id, digest: job.signature.digest() };
            let mut message = Message::new(key, opening.nonce, arrive);
            if let Some((call, _)) = short {
                message.data = Data::from_elem(0, call.input.whole.len);
                job.memory.read_into(call.input.whole, &mut message.data);
            }
            let reducer = short.map(|(_, reducer)| reducer.clone());
            opening.phase = Phase::Arrived(None);
            return self.tell_coordinator(message, reducer);
        }
    }

    fn tell_coordinator(&mut self, message: Message, reducer: Option<Reducer>) {
        match self.coordinator_of(message.key) {
            rank if rank != self.group.rank => self.mailbox.send(rank, message),
            rank => self.coordinator.handle(&mut self.mailbox, (rank, message), reducer),
        }
    }

    fn go(&mut self, id: u64, is_mismatch: bool, verdict: &Message) {
        let Message { key, nonce, .. } = *verdict;
        let opening = match self.openings.get_mut(&id) {
            Some(opening) if opening.error.is_none() => opening,
            // The verdict has crossed this rank's giving up, so the others must be stopped in the next round.
            opening => {
                let error = opening.and_then(|opening| opening.error.as_deref().cloned());
                let error = error.unwrap_or_else(|| self.group.aborted("it has given up this key"));
                let error = Box::new(error.into());
                let body = Body::GiveUp { opening: id, has_arrived: false, error };
                self.leftovers.push_back((self.group.local.now(), nonce));
                return self.tell_coordinator(Message::new(key, nonce, body), None);
            }
        };
        (opening.nonce, opening.is_awaited) = (nonce, false);
        let (job, task) = opening.calls.front_mut().expect("a call has arrived");
        if let Some((call, _)) = as_short(task).filter(|_| !is_mismatch) {
            job.memory.write(call.output.whole, &verdict.data);
        } else if is_mismatch || running::has_work(job, task) {
            let teams = self.teams.upgrade().expect("the member is reached through its teams");
            let task = Some(std::mem::replace(task, Task::Refused)).filter(|_| !is_mismatch);
            opening.phase = Phase::Running(running::spawn(teams, id, nonce, job, task));
            self.running.insert(nonce, id);
            return;
        }
        opening.phase = Phase::Idle;
        self.complete(id, Ok(None));
        self.advance(id);
    }

    /// Asks the coordinator to fail the round that the opening is in, or else its next one.
    fn give_up(&mut self, id: u64, error: &Error) {
        let Opening { key, nonce, ref phase, .. } = self.openings[&id];
        let (has_arrived, error) = (matches!(phase, Phase::Arrived(_)), error.clone().into());
        let body = Body::GiveUp { opening: id, has_arrived, error: Box::new(error) };
        self.tell_coordinator(Message::new(key, nonce, body), None);
        self.mailbox.nudge(self.coordinator_of(key));
    }

    /// Fails an opening on this rank alone. The first error stays.
    #[cold]
    fn fail(&mut self, id: u64, error: Error) {
        let Some(opening) = self.openings.get_mut(&id) else { return };
        opening.error.get_or_insert(error.into());
        match &opening.phase {
            // The calls end once the task has let go of the first one's buffers.
            Phase::Running(task) => task.abort(),
            _ => opening.phase = Phase::Idle,
        }
        self.advance(id);
        self.group.executor().note_progress();
    }

    /// Completes the request of an opening's first call.
    fn complete(&mut self, id: u64, outcome: Result<AnyOutput, Box<Error>>) {
        let opening = self.openings.get_mut(&id).expect("an opening outlives its calls");
        // The request can be reused only if nothing else holds its memory when it completes.
        let request = opening.calls.pop_front().expect("the call is unfinished").0.request;
        self.unfinished -= 1;
        self.group.executor().requests.complete(request, outcome);
    }
}
