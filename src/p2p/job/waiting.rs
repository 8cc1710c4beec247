//! Finding the joiners that wait to be admitted, for the streams of changes in membership.
//!
//! A joiner knows no rank's address, so a rank has to [look](joiners::look) for it. The *monitor* is the
//! lowest rank that is present, if possible one that can hold the rendezvous. While it is
//! [on watch](super::watching), it looks four times a second, and puts whom it has seen in its bulletin. So the
//! looks stop when no stream is awaited, and the next rank takes over when the monitor is lost.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{Either, select};

use super::{JobMessages, MembershipChange};
use crate::bootstrap::{PeerId, PeerInfo, joiners};
use crate::engine::until;
use crate::p2p::Scope;

/// The pause between two looks.
const PAUSE: Duration = Duration::from_millis(200);
/// A joiner that has not been seen for so long has given up or died.
const UNTIL_GONE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Waiting {
    /// The joiners that have been reported, and have neither joined nor gone.
    reported: Vec<Joiner>,
    is_looking: bool,
}

struct Joiner {
    identity: PeerId,
    rank: usize,
    seen_at: Duration,
}

impl Waiting {
    /// The reports that still hold, for a new stream.
    pub fn current(&self) -> impl Iterator<Item = MembershipChange> {
        self.reported.iter().map(|joiner| MembershipChange::Waiting { rank: joiner.rank })
    }

    pub fn forget(&mut self, identity: PeerId) {
        self.reported.retain(|joiner| joiner.identity != identity);
    }
}

impl JobMessages {
    fn is_monitor(&self) -> bool {
        let (local, watch) = (&self.scope.local, self.watch.borrow());
        let Some(addresses) = local.peers.addresses.get().filter(|_| watch.is_on()) else {
            return false;
        };
        let own = (!addresses.can_hold_rendezvous(&local.info.borrow()), self.scope.rank());
        let is_fitter = |rank| {
            self.scope
                .peer(rank)
                .is_some_and(|it| (!addresses.can_hold_rendezvous(&it.info), rank) < own)
        };
        !(0..self.size()).filter(|&it| self.is_present(it) && !watch.is_reported(it)).any(is_fitter)
    }

    /// To be called at each tick while this rank is on watch.
    pub(super) fn look_if_monitor(self: &Rc<Self>) {
        let (mut waiting, now) = (self.waiting.borrow_mut(), self.scope.local.now());
        waiting.reported.retain(|joiner| now - joiner.seen_at < UNTIL_GONE);
        if self.is_monitor()
            && !self.is_closed.get()
            && !std::mem::replace(&mut waiting.is_looking, true)
        {
            let this = self.clone();
            self.scope.local.spawn_unhurried(async move {
                let looks = std::pin::pin!(this.keep_looking());
                if let Either::Right(_) = select(until(|| this.is_closed.get()), looks).await {
                    this.waiting.borrow_mut().is_looking = false;
                }
            });
        }
    }

    async fn keep_looking(&self) {
        let local = &self.scope.local;
        let Some(addresses) = local.peers.addresses.get() else { return };
        while self.is_monitor() {
            let (addresses, own) = (addresses.clone(), local.peers.own_info());
            let (look, seen) = async move { joiners::look(&addresses, &own).await }.remote_handle();
            local.peers.tasks.spawn(look);
            let seen = seen.await;
            if !seen.is_empty() {
                self.note_waiting(seen.clone());
                self.watch.borrow_mut().report_joiners(seen);
            }
            local.after(PAUSE).await;
        }
    }

    /// Reports those of the joiners that the monitor has `seen` which are new to this rank.
    pub(super) fn note_waiting(&self, mut seen: Vec<PeerInfo>) {
        let (mut waiting, local) = (self.waiting.borrow_mut(), &self.scope.local);
        let (seen_at, own) = (local.now(), local.info.borrow().identity);
        seen.retain(|info| {
            let known = waiting.reported.iter_mut().find(|it| it.identity == info.identity);
            let is_new = known.map(|it| it.seen_at = seen_at).is_none();
            // A joiner that is a peer has been admitted since the look, or is about to be.
            is_new
                && self.is_awaited()
                && info.identity != own
                && local.peers.get(info.identity).is_none()
        });
        let taken = BTreeSet::from_iter((0..self.size()).filter(|&rank| self.is_present(rank)));
        joiners::assign_ranks(&mut seen, taken, None);
        for PeerInfo { identity, rank, .. } in seen {
            waiting.reported.push(Joiner { identity, rank, seen_at });
            self.announce(MembershipChange::Waiting { rank });
        }
    }
}
