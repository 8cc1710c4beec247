//! Ending single calls, or all traffic with one rank, in a scope that goes on without them.

use std::collections::BTreeSet;

use super::pair::Data;
use super::receiving::keys;
use super::{Matcher, Pending, Receiving};
use crate::engine::RequestId;
use crate::error::Error;
use crate::p2p::{ANY_SOURCE, P2pCall};
use crate::transport::shm::Channel;

impl Matcher {
    /// Whether this rank has had anything to do with `rank`.
    pub fn knows(&self, rank: usize) -> bool {
        matches!(self.pairs.get(rank), Some(Some(_)))
    }

    /// Ends a send whose envelope has not gone out. Returns whether it was such a send.
    pub fn withdraw(&mut self, request: RequestId) -> bool {
        // The call completes while it is still sending, so its message is not counted as sent.
        self.dequeue(request).then(|| self.complete(request)).is_some()
    }

    fn dequeue(&mut self, request: RequestId) -> bool {
        let Some(&Pending { call, order, .. }) = self.calls.get(&request) else { return false };
        let pair = call.send.and_then(|(rank, _)| self.pairs[rank].as_mut());
        let Some(pair) = pair else { return false };
        let compare = |send: &RequestId| self.calls[send].order.cmp(&order);
        let was_waiting = pair.send_window.withdraw(call.tag, compare);
        pair.totals.sends -= u64::from(was_waiting);
        was_waiting
    }

    /// Throws away the unexpected messages that `rank` has sent with `tag`.
    pub fn discard_tag(&mut self, rank: usize, tag: u64) {
        while let Some((&key, _)) = self.unexpected.range(keys(tag, rank)).next() {
            let message = self.unexpected.remove(&key).expect("the key has just been found");
            self.discard(message);
        }
    }

    /// Fails the receives that have no message, and the sends that wait for their receiver.
    pub fn fail_unmatched(&mut self) {
        let announced = self.pairs.iter_mut().flatten().flat_map(|pair| pair.announced.drain());
        for (_, request) in Vec::from_iter(announced) {
            self.refuse(request, self.scope.abort(&self.calls[&request].call));
            self.complete(request);
        }
        for request in self.calls_in_order() {
            let pending = &self.calls[&request];
            let (call, order) = (pending.call, pending.order);
            let is_unmatched = match call.recv {
                Some((source, _)) if matches!(pending.receiving, Receiving::Posted) => {
                    self.unpost((call.tag, source, order));
                    true
                }
                _ => self.dequeue(request),
            };
            if is_unmatched {
                self.refuse(request, self.scope.abort(&call));
                self.complete(request);
            }
        }
    }

    /// Fails the calls that name `rank` with `error`, and forgets all state of the pair. The messages
    /// that have arrived from it in full stay in the unexpected queue. But if it was lost, those
    /// that follow an incomplete message with their tag do not, so that no receiver meets a gap.
    pub fn disconnect(&mut self, rank: usize, error: &dyn Fn(&P2pCall) -> Error) {
        let pair = self.pair(rank);
        let had_stream = pair.stream.is_some();
        pair.transfers.clear();
        let mut incomplete = BTreeSet::from_iter(pair.inbound.drain().map(|it| it.receipt.key()));
        for request in Vec::from_iter(self.index.with(rank)) {
            let pending = &self.calls[&request];
            let (call, key) = (pending.call, (pending.call.tag, rank, pending.order));
            self.posted.remove(&key);
            self.refuse(request, error(&call));
            self.complete(request);
        }
        self.pairs[rank] = None;
        self.active.retain(|&active| active != rank);
        // Each receive from a rank that has gone comes here again, and must not pay for these searches.
        if had_stream {
            // A rank that leaves has given the sends of its incomplete messages an error.
            let has_left = self.scope.has_left(rank);
            self.unexpected.retain(|&key, message| {
                let (tag, source, _) = key;
                if source != rank {
                    return true;
                }
                // The credit for a message is not due to a replacement of its sender.
                message.cost = 0;
                if !matches!(message.data, Data::Here(_)) {
                    incomplete.insert(key);
                    return false;
                }
                has_left || incomplete.range((tag, rank, 0)..key).next().is_none()
            });
            // A receive from any rank that had matched a message which never came looks for another.
            let is_stranded = |request: &RequestId| match self.calls[request].receiving {
                Receiving::Inbound(source, _) => source == rank,
                _ => false,
            };
            let stranded = Vec::from_iter(self.index.with(ANY_SOURCE).filter(is_stranded));
            stranded.into_iter().for_each(|request| self.post(request));
        }
        if self.posted_for_any > 0 {
            self.activate(rank);
        }
    }

    /// Takes in what `rank`, which is being drained, has left in its shared-memory ring.
    pub fn empty_ring(&mut self, rank: usize) {
        // Each round reads at least one packet, whichever scope that is for.
        for _ in 0..Channel::SLOTS {
            self.local.executor.progress_sources();
            // The rank is about to be disconnected, so a fault changes nothing.
            _ = self.poll_pair(rank);
        }
    }

    /// The ranks for which a call or a frame waits.
    pub fn awaited_ranks(&self) -> Vec<usize> {
        let is_awaited = |rank| self.index.oldest_with(rank).is_some();
        let pairs = self.all_pairs().filter(|&(rank, pair)| {
            is_awaited(rank) || !pair.is_flushed() || !pair.transfers.is_empty()
        });
        pairs.map(|(rank, _)| rank).collect()
    }

    pub fn forget_pairs(&mut self) {
        self.active.clear();
        self.pairs.clear();
        self.unexpected.clear();
    }
}
