//! Watching all ranks of the job for a stream of changes in membership, without connecting with all.
//!
//! A rank whose stream is awaited begins a numbered round twice a second. A rank that hears of a new
//! round is *on watch* for a while: it asks its neighbours for signs of life, and tells them in a
//! [`Bulletin`] of the round and of all departures that it knows. So the watch ends soon after the last
//! stream has stopped waiting. The neighbours include the next rank that is present, so the bulletins
//! reach all, and every rank is watched by some other.
//!
//! A report that a rank has ended or left is believed. A report that one is silent is not, because it
//! may be the reporter that was cut off. A rank whose stream is awaited dials the suspect itself.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use super::bulletin::{Bulletin, Departure};
use super::{JobMessages, JobNotice, MembershipChange};
use crate::bootstrap::{PeerId, PeerInfo};
use crate::engine::until;
use crate::fault::{MOST_PROBES, neighbours};
use crate::p2p::Scope;
use crate::transport::Peer;

const ROUND: Duration = Duration::from_millis(500);
/// For how long a rank stays on watch after it has heard of a round.
const WATCH_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Watch {
    bulletin: Bulletin,
    is_unsent: bool,
    /// When this rank heard of the latest round. `None` unless it is on watch.
    round_at: Option<Duration>,
}

impl Watch {
    pub fn is_on(&self) -> bool {
        self.round_at.is_some()
    }

    pub fn is_reported(&self, rank: usize) -> bool {
        self.bulletin.departures.contains_key(&rank)
    }

    /// A suspicion gives way to a fact, and otherwise the first report stays.
    pub fn report(&mut self, rank: usize, identity: PeerId, departure: Departure) {
        let is_fact = |it: &Departure| !matches!(it, Departure::Silent(_));
        let known = self.bulletin.departures.get(&rank);
        if known.is_none_or(|known| is_fact(&departure) && !is_fact(&known.1)) {
            self.bulletin.departures.insert(rank, (identity, departure));
            self.is_unsent = true;
        }
    }

    /// Forgets the last holder of a rank that has been taken again.
    pub fn forget(&mut self, rank: usize) {
        self.bulletin.departures.remove(&rank);
    }

    pub fn report_joiners(&mut self, joiners: Vec<PeerInfo>) {
        self.bulletin.looks += 1;
        (self.bulletin.joiners, self.is_unsent) = (joiners, true);
    }

    fn suspicion(&self, rank: usize) -> Option<&String> {
        let (_, Departure::Silent(reason)) = self.bulletin.departures.get(&rank)? else {
            return None;
        };
        Some(reason)
    }
}

impl JobMessages {
    pub(super) fn hear_bulletin(self: &Rc<Self>, heard: Bulletin) {
        let Bulletin { round, departures, looks, joiners } = heard;
        self.join_round(round);
        for (rank, (identity, departure)) in departures {
            let peer = self.scope.peer(rank).filter(|peer| peer.info.identity == identity);
            let Some(peer) = peer else { continue };
            self.watch.borrow_mut().report(rank, identity, departure.clone());
            match departure {
                // The channel tells the same, after the last messages.
                _ if peer.is_connected() => {}
                Departure::Left => self.depart(MembershipChange::Left { rank }),
                Departure::Ended => self.scope.local.peers.note_ended(identity),
                Departure::Silent(_) => {}
            }
        }
        if looks > self.watch.borrow().bulletin.looks {
            self.note_waiting(joiners.clone());
            let Watch { bulletin, is_unsent, .. } = &mut *self.watch.borrow_mut();
            (bulletin.looks, bulletin.joiners, *is_unsent) = (looks, joiners, true);
        }
    }

    /// Begins a round if one is due.
    pub(super) fn call_round(self: &Rc<Self>) {
        let Watch { bulletin: Bulletin { round, .. }, round_at, .. } = *self.watch.borrow();
        if round_at.is_none_or(|at| self.scope.local.now() - at >= ROUND) {
            self.join_round(round + 1);
        }
    }

    fn join_round(self: &Rc<Self>, round: u64) {
        let mut watch = self.watch.borrow_mut();
        if round <= watch.bulletin.round || self.is_closed.get() {
            return;
        }
        (watch.bulletin.round, watch.is_unsent) = (round, true);
        if watch.round_at.replace(self.scope.local.now()).is_none() {
            // The watchdog ticks only while a task is active.
            let this = self.clone();
            let is_over = move || this.is_closed.get() || !this.watch.borrow().is_on();
            self.scope.local.spawn_unhurried(until(is_over));
        }
    }

    /// To be called at each tick. Returns the peers that this rank watches, each with the reason for
    /// which another rank has given it up, if that is why.
    pub(super) fn keep_watch(self: &Rc<Self>) -> Vec<(Rc<Peer>, Option<String>)> {
        let (now, is_awaited) = (self.scope.local.now(), self.is_awaited());
        if is_awaited {
            self.call_round();
        }
        self.watch.borrow_mut().round_at.take_if(|at| now - *at > WATCH_TIME);
        if !self.watch.borrow().is_on() {
            return Vec::new();
        }
        self.look_if_monitor();

        let watch = &mut *self.watch.borrow_mut();
        let peer = |rank| self.scope.peer(rank).filter(|_| self.is_present(rank));
        let mut watched = self.neighbours(watch);
        if std::mem::take(&mut watch.is_unsent) {
            let notice = JobNotice::Bulletin(watch.bulletin.clone());
            watched.iter().filter_map(|&rank| peer(rank)).for_each(|peer| peer.tell(&notice));
            watch.bulletin.joiners.clear();
        }
        let mut suspects = Vec::new();
        for (rank, peer) in
            (0..self.size()).filter(|_| is_awaited).filter_map(|it| Some((it, peer(it)?)))
        {
            if peer.is_connected() {
                watched.insert(rank);
            } else if let Some(reason) =
                watch.suspicion(rank).filter(|_| suspects.len() < MOST_PROBES)
            {
                suspects.push((peer, Some(reason.clone())));
            }
        }
        watched.into_iter().filter_map(peer).map(|peer| (peer, None)).chain(suspects).collect()
    }

    /// Besides its usual neighbours, a rank has the next that is not known to have gone, and one more
    /// for each silent rank before that, so that a long row of frozen ranks is not found one by one.
    fn neighbours(&self, watch: &Watch) -> BTreeSet<usize> {
        let (own, size) = (self.scope.rank(), self.size());
        let is_gone = |&rank: &usize| !self.is_present(rank) || watch.is_reported(rank);
        let ring = || (own + 1..size).chain(0..own);
        let silent = ring().take_while(is_gone).filter(|&it| watch.suspicion(it).is_some()).count();
        let next = ring().filter(|rank| !is_gone(rank)).take(MOST_PROBES.min(1 + silent));
        neighbours(own, size).chain(next).collect()
    }
}
