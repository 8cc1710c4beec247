//! Finding out that ranks wait for each other in different calls.
//!
//! A rank that is asked where it is also answers with what it is waiting for, in all its teams, and
//! with what those ranks have said in turn. So after a few rounds of questions a rank can follow the
//! waits from a late rank back to itself. Such a cycle is no fault yet, as another task on one of
//! the ranks may still make the missing call. It goes into the warning and into the timeout's error.

use std::collections::VecDeque;
use std::fmt::Display;
use std::time::Duration;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::{RankContext, Team};
use crate::control::PeerId;

/// The most waits of its own, and the most in all, that a rank reports.
const OWN_WAITS: usize = 8;
const ALL_WAITS: usize = 32;
/// The most ranks that one wait names.
const AWAITED: usize = 64;
/// A wait is passed on at most so often, so that one that has ended is soon forgotten.
const HOPS: u8 = 16;

/// A call in which a rank waits for other ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Wait {
    waiter: PeerId,
    job_rank: usize,
    call: String,
    awaited: Vec<PeerId>,
    /// Whether it is a `shrink` that has lasted for the timeout.
    is_stuck_shrink: bool,
    hops: u8,
}

impl RankContext {
    /// This rank's waits, and those of the ranks that it waits for.
    pub(super) fn waits(&self, asker: PeerId) -> Vec<Wait> {
        let teams =
            self.teams_where(|team| team.running.get().is_some() || !team.mailbox.is_idle());
        let collectives = teams.iter().filter_map(|team| team.collective_wait(asker));
        let messages = teams.iter().flat_map(|team| {
            let p2p_calls = team.mailbox.p2p_calls(OWN_WAITS).into_iter();
            p2p_calls.map(|p2p_call| team.wait(p2p_call, Vec::from_iter(p2p_call.peers()), asker))
        });
        let mut waits = Vec::from_iter(collectives.chain(messages).take(OWN_WAITS));

        let awaited = FxHashSet::from_iter(waits.iter().flat_map(|wait| &wait.awaited).copied());
        let mut heard = Vec::new();
        for peer in awaited.into_iter().filter_map(|identity| self.peer(identity)) {
            heard.extend(self.waits_of(peer).iter().filter(|wait| wait.hops < HOPS).cloned());
        }
        heard.sort_by_key(|wait| wait.hops);
        let own = self.info.borrow().identity;
        for wait in heard.into_iter().filter(|wait| wait.waiter != own && wait.waiter != asker) {
            let is_known = |it: &Wait| (it.waiter, &it.call) == (wait.waiter, &wait.call);
            if waits.len() < ALL_WAITS && !waits.iter().any(is_known) {
                waits.push(Wait { hops: wait.hops + 1, ..wait });
            }
        }
        waits
    }
}

impl Team {
    fn collective_wait(&self, asker: PeerId) -> Option<Wait> {
        let age = self.context.now() - self.running.get()?.started_at;
        let (recorder, agreement) = (self.recorder.borrow(), self.agreement.borrow());
        if agreement.stand().is_some() {
            let wait = self.wait("shrink", agreement.awaited().collect(), asker);
            return Some(Wait { is_stuck_shrink: age > self.context.config.timeout, ..wait });
        }
        // Until the others have been asked, all of them look late.
        let entry = recorder.get(recorder.completed + 1).filter(|_| age > Duration::ZERO)?;
        Some(self.wait(entry, self.all_laggards(entry.number), asker))
    }

    fn wait(&self, call: impl Display, ranks: Vec<usize>, asker: PeerId) -> Wait {
        let peers = ranks.into_iter().filter_map(|rank| self.peer(rank));
        let mut awaited = Vec::from_iter(peers.map(|peer| peer.info.identity));
        awaited.sort_by_key(|&identity| identity != asker);
        awaited.truncate(AWAITED);
        let (waiter, job_rank) = (self.context.info.borrow().identity, self.job_rank(self.rank));
        Wait { waiter, job_rank, call: call.to_string(), awaited, is_stuck_shrink: false, hops: 0 }
    }

    /// The shortest chain of waits that leads from one of the `late` ranks back to this one.
    pub(super) fn describe_cycle(&self, late: &[usize]) -> Option<String> {
        let own = self.context.info.borrow().identity;
        let late = Vec::from_iter(late.iter().filter_map(|&rank| self.peer(rank)));
        let known = Vec::from_iter(late.iter().flat_map(|peer| self.context.waits_of(peer)));
        let waits_of = |waiter| known.iter().filter(move |wait| wait.waiter == waiter);
        let mut seen = FxHashSet::from_iter(late.iter().map(|peer| peer.info.identity));
        let firsts = late.iter().flat_map(|peer| waits_of(peer.info.identity));
        let mut chains = VecDeque::from_iter(firsts.map(|wait| vec![wait]));
        let chain = loop {
            let chain = chains.pop_front()?;
            let awaited = &chain[chain.len() - 1].awaited;
            if awaited.contains(&own) {
                break chain;
            }
            let nexts = awaited.iter().filter(|&&it| seen.insert(it)).flat_map(|&it| waits_of(it));
            chains.extend(nexts.map(|next| [&chain[..], &[next]].concat()));
        };
        let awaited = chain[1..].iter().map(|wait| wait.job_rank).chain([self.job_rank(self.rank)]);
        let steps = chain.iter().zip(awaited).map(|(Wait { job_rank, call, .. }, awaited)| {
            format!("rank {job_rank} waits for rank {awaited} in {call}")
        });
        Some(format!("The ranks wait for each other: {}", Vec::from_iter(steps).join(", and ")))
    }

    /// One of the `late` ranks that has long been waiting for this one to join a `shrink`.
    pub(super) fn stuck_shrinker(&self, late: &[usize]) -> Option<usize> {
        let own = self.context.info.borrow().identity;
        let is_stuck = |it: &Wait| it.is_stuck_shrink && it.hops == 0 && it.awaited.contains(&own);
        let waits =
            |rank| self.peer(rank).is_some_and(|it| self.context.waits_of(it).iter().any(is_stuck));
        late.iter().copied().find(|&rank| waits(rank))
    }
}
