//! Finding the joiners that wait to be admitted, for the streams of changes in membership.
//!
//! A joiner knows no rank's address, so a rank has to [look](joiners::look) for it. The *monitor* is the
//! lowest rank that is present and can hold the rendezvous. A rank whose stream is awaited asks the
//! monitor twice a second, and the monitor then looks a few times and tells it whom it has seen. So the
//! looks stop when nobody asks, and the next rank takes over when the monitor is lost.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{Either, select};

use super::{JobMessages, JobNotice, MembershipChange};
use crate::bootstrap::{PeerId, PeerInfo, joiners};
use crate::engine::until;
use crate::p2p::Scope;

const ASK_PERIOD: Duration = Duration::from_millis(500);
/// The pause between two looks.
const PAUSE: Duration = Duration::from_millis(200);
/// How many looks one request is good for. They last longer than `ASK_PERIOD`.
const LOOKS_FOR_A_REQUEST: u8 = 4;
/// A joiner that has not been seen for so many requests has given up or died.
const REQUESTS_UNTIL_GONE: u8 = 20;

#[derive(Default)]
pub(super) struct Waiting {
    /// The joiners that have been reported, and have neither joined nor gone.
    reported: Vec<Joiner>,
    /// The monitor that this rank asked last, and when.
    asked: Option<(usize, Duration)>,
    /// The ranks for which this one is the monitor, with the number of looks that each still gets.
    askers: BTreeMap<usize, u8>,
    is_looking: bool,
}

struct Joiner {
    identity: PeerId,
    rank: usize,
    requests_left: u8,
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
    /// Asks the monitor who is waiting, if that is due.
    pub(super) fn ask_monitor(self: &Rc<Self>) {
        let (local, now) = (&self.scope.local, self.scope.local.now());
        let Some(addresses) = local.peers.addresses.get() else { return };
        let can_look = |&rank: &usize| match self.scope.peer(rank) {
            Some(peer) => addresses.can_hold_rendezvous(&peer.info),
            None => addresses.can_hold_rendezvous(&local.info.borrow()),
        };
        let mut present = (0..self.size()).filter(|&rank| self.is_present(rank));
        let Some(monitor) = present.find(can_look) else { return };
        let mut waiting = self.waiting.borrow_mut();
        if waiting.asked.is_some_and(|(asked, at)| asked == monitor && now < at + ASK_PERIOD) {
            return;
        }
        waiting.asked = Some((monitor, now));
        waiting.reported.iter_mut().for_each(|joiner| joiner.requests_left -= 1);
        waiting.reported.retain(|joiner| joiner.requests_left > 0);
        drop(waiting);
        match self.scope.peer(monitor) {
            Some(peer) => peer.tell(&JobNotice::WhoWaits),
            None => self.look_for(monitor),
        }
    }

    /// Makes this rank the monitor of `asker` for a while.
    pub(super) fn look_for(self: &Rc<Self>, asker: usize) {
        let mut waiting = self.waiting.borrow_mut();
        waiting.askers.insert(asker, LOOKS_FOR_A_REQUEST);
        if !self.is_closed.get() && !std::mem::replace(&mut waiting.is_looking, true) {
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
        while !self.waiting.borrow().askers.is_empty() {
            let (addresses, own) = (addresses.clone(), local.peers.own_info());
            let (look, seen) = async move { joiners::look(&addresses, &own).await }.remote_handle();
            local.peers.tasks.spawn(look);
            let seen = seen.await;
            let mut askers = std::mem::take(&mut self.waiting.borrow_mut().askers);
            askers.retain(|&asker, looks| {
                match self.scope.peer(asker) {
                    _ if seen.is_empty() || !self.is_present(asker) => {}
                    Some(peer) => peer.tell(&JobNotice::Waiting(seen.clone())),
                    None => self.note_waiting(seen.clone()),
                }
                *looks -= 1;
                *looks > 0
            });
            self.waiting.borrow_mut().askers.extend(askers);
            local.after(PAUSE).await;
        }
    }

    /// Reports those of the joiners that the monitor has `seen` which are new to this rank.
    pub(super) fn note_waiting(&self, mut seen: Vec<PeerInfo>) {
        let mut waiting = self.waiting.borrow_mut();
        seen.retain(|info| {
            let known = waiting.reported.iter_mut().find(|it| it.identity == info.identity);
            let is_new = known.map(|it| it.requests_left = REQUESTS_UNTIL_GONE).is_none();
            // A joiner that is a peer has been admitted since the look, or is about to be.
            is_new && self.scope.local.peers.get(info.identity).is_none()
        });
        let taken = BTreeSet::from_iter((0..self.size()).filter(|&rank| self.is_present(rank)));
        joiners::assign_ranks(&mut seen, taken, None);
        for PeerInfo { identity, rank, .. } in seen {
            waiting.reported.push(Joiner { identity, rank, requests_left: REQUESTS_UNTIL_GONE });
            self.announce(MembershipChange::Waiting { rank });
        }
    }
}
