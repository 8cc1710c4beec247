//! The coordinator of a key, which alone decides whether each of its calls goes ahead.
//!
//! One call of all ranks is a *round*. A rank's arrival takes that rank's place in the oldest round of
//! its key and nonce where the place is vacant. First calls all have nonce 0, so the uses of a key
//! pair up in the order in which each rank opened them.
//!
//! A round that has failed stays until all of its places are settled, so that a latecomer gets the
//! error and cannot pair with a later use. After a timeout the late ranks may never come, so the
//! coordinator *asks* them, and settles the place of each that has not opened the key. It holds the
//! error back until they have answered. Otherwise a rank could open the key for a second attempt, and
//! then say that it has it open.
//!
//! A rank that drops its team after some calls sends nothing, as that is how every use ends. So when a
//! later round has to wait, the coordinator tells the missing ranks that they are awaited, and one that
//! has dropped its team says so.

use std::rc::Rc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::mailbox::{Body, Data, Mailbox, Message, link_id};
use crate::digest;
use crate::error::{Error, WireError};
use crate::group::Group;
use crate::reduce::Reducer;

/// For how long a timeout is held back for the answer of a rank that may be frozen.
pub(super) const ANSWER_TIME: Duration = Duration::from_millis(500);
/// How often the coordinator looks for failed rounds that have outlived the team's deadline.
const SWEEP_PERIOD: Duration = Duration::from_secs(1);

pub(super) const DROPPED: &str = "it dropped this keyed team without making the call";

/// A key and a nonce.
type Name = (u64, u64);

enum Place {
    Vacant,
    Arrived { opening: u64, digest: u64, data: Data },
    Settled,
}

struct Round {
    number: u64,
    places: SmallVec<[Place; 2]>,
    /// The operator of the coordinator's own call, if that is a short allreduce.
    reducer: Option<Reducer>,
    failure: Option<(Box<WireError>, Instant)>,
}

pub(super) struct Coordinator {
    group: Rc<Group>,
    /// Nonces are made from this, so that they differ from those of all other coordinators.
    seed: u64,
    rounds: FxHashMap<Name, SmallVec<[Round; 1]>>,
    last_round: u64,
    /// The rounds whose error is held back, by number, with the answers that are missing and the time.
    held: FxHashMap<u64, (Name, usize, Duration)>,
    /// The later rounds whose missing ranks have not been told that they are awaited.
    unannounced: FxHashSet<Name>,
    swept_at: Instant,
}

impl Coordinator {
    pub fn new(group: Rc<Group>) -> Coordinator {
        let seed = digest::chain_word(link_id(&group), group.rank as u64);
        let (rounds, last_round, held, unannounced) = Default::default();
        Coordinator { group, seed, rounds, last_round, held, unannounced, swept_at: Instant::now() }
    }

    #[inline]
    pub fn awaits_answers(&self) -> bool {
        !self.held.is_empty()
    }

    /// Handles a member's message. `reducer` comes with this rank's own arrival.
    pub fn handle(
        &mut self,
        mailbox: &mut Mailbox,
        (from, message): (usize, Message),
        reducer: Option<Reducer>,
    ) {
        let Message { key, nonce, body, data } = message;
        let name = (key, nonce);
        let index = match body {
            Body::Arrive { opening, digest } => {
                Some(self.take_place(name, from, Place::Arrived { opening, digest, data }, reducer))
            }
            Body::GiveUp { has_arrived: false, error, .. } => {
                let index = self.take_place(name, from, Place::Settled, None);
                Some(self.fail(mailbox, name, index, error))
            }
            // If the round has gone, the member's verdict is on its way.
            Body::GiveUp { opening: own, error, .. } => {
                let is_own =
                    |it: &Place| matches!(*it, Place::Arrived { opening, .. } if opening == own);
                let index = self.find(name, |round| is_own(&round.places[from]));
                index.map(|index| self.fail(mailbox, name, index, error))
            }
            // If the member's place is taken, it had made its call before it dropped the team.
            Body::Dropped => self.find(name, |round| round.is_vacant(from)).map(|_| {
                let error = Error::aborted(self.group.named(from), DROPPED);
                let index = self.take_place(name, from, Place::Settled, None);
                self.fail(mailbox, name, index, Box::new(error.into()))
            }),
            Body::Answer { round, is_open } => self.take_answer(name, from, round, is_open),
            _ => None,
        };
        index.into_iter().for_each(|index| self.decide(mailbox, name, index));
    }

    /// Tells the ranks that are missing from later rounds that they are awaited, once for each round.
    pub fn announce(&mut self, mailbox: &mut Mailbox) {
        if self.unannounced.is_empty() {
            return;
        }
        for name @ (key, nonce) in self.unannounced.drain() {
            for rank in self.rounds.get(&name).into_iter().flatten().flat_map(Round::missing) {
                mailbox.send(rank, Message::new(key, nonce, Body::Awaited));
            }
        }
        mailbox.nudge_all();
    }

    /// Stops waiting for answers that are overdue.
    pub fn tick(&mut self, mailbox: &mut Mailbox) {
        let now = self.group.local.now();
        let overdue = Vec::from_iter(self.held.extract_if(|_, it| now > it.2 + ANSWER_TIME));
        for (number, (name, ..)) in overdue {
            if let Some(index) = self.find(name, |round| round.number == number) {
                self.decide(mailbox, name, index);
            }
        }
        self.announce(mailbox);
        self.sweep();
    }

    pub fn clear(&mut self) {
        (self.rounds, self.held, self.unannounced) = Default::default();
    }

    fn find(&self, name: Name, is_wanted: impl Fn(&Round) -> bool) -> Option<usize> {
        self.rounds.get(&name)?.iter().position(is_wanted)
    }

    /// Returns the index of the round among those of its name.
    fn take_place(&mut self, name: Name, rank: usize, place: Place, own: Option<Reducer>) -> usize {
        let rounds = self.rounds.entry(name).or_default();
        let index = rounds.iter().position(|round| round.is_vacant(rank));
        let index = index.unwrap_or_else(|| {
            self.last_round += 1;
            let places = (0..self.group.size()).map(|_| Place::Vacant).collect();
            rounds.push(Round { number: self.last_round, places, reducer: None, failure: None });
            rounds.len() - 1
        });
        rounds[index].places[rank] = place;
        rounds[index].reducer = own.or(rounds[index].reducer.take());
        index
    }

    fn take_answer(
        &mut self,
        name: Name,
        rank: usize,
        number: u64,
        is_open: bool,
    ) -> Option<usize> {
        if let Some((_, missing, _)) = self.held.get_mut(&number) {
            *missing -= 1;
            if *missing == 0 {
                self.held.remove(&number);
            }
        }
        let index = self.find(name, |round| round.number == number)?;
        // A key that is open will fill one place, which is the first vacant one.
        let first_vacant = self.find(name, |round| round.is_vacant(rank));
        let place = &mut self.rounds.get_mut(&name)?[index].places[rank];
        if matches!(place, Place::Vacant) && !(is_open && first_vacant == Some(index)) {
            *place = Place::Settled;
        }
        Some(index)
    }

    /// Marks a round as failed, unless it has failed already. Returns `index`.
    #[cold]
    fn fail(
        &mut self,
        mailbox: &mut Mailbox,
        name @ (key, nonce): Name,
        index: usize,
        mut error: Box<WireError>,
    ) -> usize {
        let round = &mut self.rounds.get_mut(&name).expect("the round exists")[index];
        if round.failure.is_some() {
            return index;
        }
        let late = Vec::from_iter(round.missing());
        let mut must_ask = nonce != 0;
        if let WireError::Timeout { ranks, job_ranks, .. } = &mut *error
            && !late.is_empty()
        {
            *ranks = late.iter().map(|&rank| self.group.named(rank).in_team).collect();
            *job_ranks = late.iter().map(|&rank| self.group.job_rank(rank)).collect();
            self.held.insert(round.number, (name, late.len(), self.group.local.now()));
            must_ask = true;
        }
        for rank in late.into_iter().filter(|_| must_ask) {
            let ask = Body::Ask { round: round.number, error: error.clone() };
            mailbox.send(rank, Message::new(key, nonce, ask));
        }
        round.failure = Some((error, Instant::now()));
        index
    }

    /// Sends the verdicts that are due, and forgets the round if it needs no more.
    fn decide(&mut self, mailbox: &mut Mailbox, name @ (key, nonce): Name, index: usize) {
        let rounds = self.rounds.get_mut(&name).expect("the round exists");
        let round = &mut rounds[index];
        let is_full = round.missing().next().is_none();
        let has_failed = round.failure.is_some();
        if nonce != 0 {
            match is_full || has_failed {
                true => self.unannounced.remove(&name),
                false => self.unannounced.insert(name),
            };
        }
        match &round.failure {
            None if !is_full => return,
            None => round.go(mailbox, key, digest::chain_word(self.seed, round.number).max(1)),
            Some(_) if self.held.contains_key(&round.number) => return,
            Some((error, _)) => {
                for (rank, place) in round.places.iter_mut().enumerate() {
                    if let Place::Arrived { opening, .. } = *place {
                        *place = Place::Settled;
                        let failed = Body::Failed { opening, error: error.clone() };
                        mailbox.send(rank, Message::new(key, nonce, failed));
                    }
                }
            }
        }
        if is_full {
            match rounds.len() {
                1 => drop(self.rounds.remove(&name)),
                _ => drop(rounds.remove(index)),
            }
        } else if has_failed {
            self.sweep();
        }
    }

    /// Forgets the failed rounds whose latecomers have not come within the team's deadline. This goes
    /// by the wall clock, because the rank's own stands still while no operation is unfinished.
    fn sweep(&mut self) {
        if self.rounds.is_empty() || self.swept_at.elapsed() < SWEEP_PERIOD {
            return;
        }
        let (now, deadline) = (Instant::now(), self.group.local.config.deadline);
        self.swept_at = now;
        self.rounds.retain(|_, rounds| {
            rounds.retain(|round| {
                self.held.contains_key(&round.number)
                    || round.failure.as_ref().is_none_or(|(_, at)| now - *at < deadline)
            });
            !rounds.is_empty()
        });
    }
}

impl Round {
    fn is_vacant(&self, rank: usize) -> bool {
        matches!(self.places[rank], Place::Vacant)
    }

    fn missing(&self) -> impl Iterator<Item = usize> {
        (0..self.places.len()).filter(|&rank| self.is_vacant(rank))
    }

    /// Tells all ranks, which have arrived, to go ahead, and gives them the `next` nonce.
    fn go(&self, mailbox: &mut Mailbox, key: u64, next: u64) {
        let arrivals = self.places.iter().map(|place| match place {
            Place::Arrived { opening, digest, data } => (*opening, (*digest, data.len()), data),
            _ => unreachable!("a round that has not failed is settled by this verdict only"),
        });
        let (_, first @ (_, len), _) = arrivals.clone().next().expect("a team has a rank");
        let is_mismatch = arrivals.clone().any(|(_, call, _)| call != first);
        let mut result = Data::new();
        if let Some(reducer) = self.reducer.as_ref().filter(|_| !is_mismatch) {
            let inputs: SmallVec<[_; 16]> = arrivals.clone().map(|it| it.2.as_ptr()).collect();
            result.resize(len, 0);
            // SAFETY: all inputs are as long as this rank's own, which has whole elements.
            unsafe { reducer.fold(&inputs, None, result.as_mut_ptr(), len) };
        }
        for (rank, (opening, ..)) in arrivals.enumerate() {
            let (body, data) = (Body::Go { opening, is_mismatch }, Data::from_slice(&result));
            mailbox.send(rank, Message { key, nonce: next, body, data });
        }
    }
}
