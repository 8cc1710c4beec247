//! What the watchdog sees of a matcher. A tick looks at a few calls for each peer, however many are
//! pending: the oldest, and the one whose deadline comes first.

use std::collections::BTreeMap;
use std::time::Duration;

use smallvec::SmallVec;

use super::closing::Phase;
use super::{Matcher, Pending, Receiving};
use crate::engine::RequestId;
use crate::fault::PendingMessage;
use crate::observe::Queues;
use crate::p2p::{ANY_SOURCE, Notice};

/// For how long a rank takes in messages after a `Drain`, and after each message that then comes.
const DRAIN_TIME: Duration = Duration::from_millis(200);

/// Up to so many pending calls are all shown to the watchdog, and so by `unisono status`.
const FEW_CALLS: usize = 16;

/// The pending calls, in the orders that the watchdog needs.
#[derive(Default)]
pub(super) struct Index {
    /// By peer, whether the call has a deadline of its own, and order.
    by_peer: BTreeMap<(usize, bool, u64), RequestId>,
    /// By the time at which the call's own deadline runs out, and order.
    by_expiry: BTreeMap<(Duration, u64), RequestId>,
}

impl Index {
    pub fn insert(&mut self, request: RequestId, pending: &Pending) {
        self.by_peer.extend(peer_keys(pending).map(|key| (key, request)));
        self.by_expiry.extend(expiry_key(pending).map(|key| (key, request)));
    }

    pub fn remove(&mut self, pending: &Pending) {
        peer_keys(pending).for_each(|key| _ = self.by_peer.remove(&key));
        expiry_key(pending).inspect(|key| _ = self.by_expiry.remove(key));
    }

    /// The calls that name `peer`.
    pub fn with(&self, peer: usize) -> impl Iterator<Item = RequestId> {
        self.by_peer.range((peer, false, 0)..=(peer, true, u64::MAX)).map(|(_, &request)| request)
    }

    pub fn oldest_with(&self, peer: usize) -> Option<RequestId> {
        self.with(peer).next()
    }

    /// The oldest call for each peer, and the call whose own deadline runs out first.
    fn representatives(&self) -> impl Iterator<Item = RequestId> {
        let next_peer = |&(&(peer, ..), _): &(&(usize, bool, u64), _)| {
            self.by_peer.range((peer.checked_add(1)?, false, 0)..).next()
        };
        let oldest = std::iter::successors(self.by_peer.first_key_value(), next_peer);
        oldest.map(|(_, &request)| request).chain(self.by_expiry.values().next().copied())
    }
}

fn peer_keys(pending: &Pending) -> impl Iterator<Item = (usize, bool, u64)> {
    pending.call.peers().map(|peer| (peer, pending.deadline.is_some(), pending.order))
}

fn expiry_key(pending: &Pending) -> Option<(Duration, u64)> {
    Some((pending.issued_at.saturating_add(pending.deadline?), pending.order))
}

impl Matcher {
    /// The lengths of the queues, at a cost that follows the number of ranks.
    pub fn queues(&self) -> Queues {
        Queues {
            collectives: 0,
            posted_receives: self.posted.len() as u64,
            blocked_sends: self.all_pairs().map(|(_, pair)| pair.send_window.waiting_sends()).sum(),
            unexpected_messages: self.unexpected.len() as u64,
            unexpected_bytes: self.unexpected.bytes(),
        }
    }

    pub fn set_deadline(&mut self, request: RequestId, deadline: Duration) {
        if let Some(pending) = self.calls.get_mut(&request) {
            self.index.remove(pending);
            pending.deadline = Some(deadline);
            self.index.insert(request, pending);
        }
    }

    /// Asks the ranks that have not read from this one for a whole tick to do so.
    pub fn tick(&mut self) {
        for rank in self.active.clone() {
            let is_gone = self.scope.is_gone(rank);
            let pair = self.pair(rank);
            if is_gone {
                pair.stream.iter_mut().for_each(|stream| stream.abandon_output());
            } else if !std::mem::take(&mut pair.has_moved) && pair.is_sending() {
                self.scope.notify(rank, Notice::Drain);
            }
        }
    }

    /// Takes in what `rank` sends for a while, although no receive is posted.
    pub(super) fn drain(&mut self, rank: usize) {
        self.keep_draining(rank);
        self.activate(rank);
        let waiting = self.unexpected.keys().filter(|key| key.1 == rank);
        for key in Vec::from_iter(waiting.copied()) {
            let mut message = self.unexpected.remove(&key).expect("the key has just been listed");
            self.take_in_pushed(&mut message);
            self.unexpected.insert(key, message);
        }
    }

    pub(super) fn keep_draining(&mut self, rank: usize) {
        self.pair(rank).drains_until = self.local.now() + DRAIN_TIME;
    }

    /// Shows the watchdog the calls that stand for all.
    pub fn for_each_watched(&self, visit: &mut dyn FnMut(PendingMessage)) {
        // A receive from a rank that has sent its last message may be hopeless, whatever its age.
        let finished = self.all_pairs().filter(|(_, pair)| pair.posted > 0 && pair.has_sent_all());
        let hopeless = finished.flat_map(|(rank, _)| self.index.with(rank));
        let mut requests = Vec::from_iter(self.index.representatives().chain(hopeless));
        if self.calls.len() <= FEW_CALLS {
            requests.extend(self.calls.keys());
        }
        requests.sort_by_key(|request| self.calls[request].order);
        requests.dedup();
        for request in requests {
            let pending @ Pending { call, issued_at, deadline, .. } = &self.calls[&request];
            let peers: SmallVec<[_; 2]> = match call.recv {
                Some((ANY_SOURCE, _)) => {
                    self.others().filter(|&it| !self.scope.is_gone(it)).collect()
                }
                _ => call.peers().collect(),
            };
            let (issued_at, deadline) = (*issued_at, *deadline);
            let abandoned_by = self.abandoned_by(request, pending);
            visit(PendingMessage { call, peers: &peers, issued_at, deadline, abandoned_by });
        }
        if let Phase::Flushing(issued_at) = self.phase {
            for (rank, _) in self.all_pairs().filter(|(_, pair)| !pair.is_flushed()) {
                let call = &format_args!("close, with messages to rank {rank} under way,");
                let (peers, deadline, abandoned_by) = (&[rank], None, None);
                visit(PendingMessage { call, peers, issued_at, deadline, abandoned_by });
            }
        }
    }

    pub(super) fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.scope.rank();
        (0..self.scope.size()).filter(move |&rank| rank != own)
    }

    /// A peer that has left, or is leaving, without its half of the call's message.
    fn abandoned_by(&self, request: RequestId, pending: &Pending) -> Option<usize> {
        let pair = |rank: usize| self.pairs[rank].as_ref().expect("a pending call has its pairs");
        let has_left_unread = |&rank: &usize| {
            let received = pair(rank).final_totals.unwrap_or_default().received;
            pending.is_sending && self.scope.has_left(rank) && received < pair(rank).totals.sends
        };
        // A rank that is closing fails such a receive alone. This rank may be about to close too,
        // unless it awaits the receive.
        let will_not_send = |&rank: &usize| match self.scope.has_left(rank) {
            true => pair(rank).last_send.unwrap_or(0) == pair(rank).messages_arrived,
            false => pair(rank).has_sent_all() && self.local.executor.requests.is_awaited(request),
        };
        let is_waiting =
            matches!(pending.receiving, Receiving::Posted) && self.phase == Phase::Open;
        let sender = match pending.call.recv.filter(|_| is_waiting) {
            Some((ANY_SOURCE, _)) => {
                let has_ended_unseen = |it| self.scope.is_gone(it) && pair(it).is_unlinked();
                self.others()
                    .all(|it| will_not_send(&it) || has_ended_unseen(it))
                    .then(|| self.others().next())?
            }
            recv => recv.map(|it| it.0).filter(will_not_send),
        };
        pending.call.send.map(|it| it.0).filter(has_left_unread).or(sender)
    }
}
