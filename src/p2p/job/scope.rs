//! The whole job as the scope of messages. A fault fails only the calls that name its rank.

use std::cell::RefCell;
use std::rc::Rc;

use futures::FutureExt;
use futures::future::{LocalBoxFuture, select};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::bulletin::Bulletin;
use super::members::{Members, MembershipChange};
use crate::control::{ControlMessage, Topic};
use crate::engine::progress_thread::WATCH;
use crate::engine::until;
use crate::error::{Error, Fault, Rank};
use crate::group::LocalRank;
use crate::observe::{Counters, Timeline};
use crate::p2p::{Incident, Messages, Notice, P2pCall, Scope};
use crate::transport::Peer;

/// A tag with this bit belongs to one remote call. A message with such a tag is thrown away unless a
/// receive is posted for it or the tag is open, so that late replies to dropped calls cannot pile up.
pub(crate) const EPHEMERAL: u64 = 1 << 63;

/// What the job scopes of two ranks tell each other over the control channel.
#[derive(Serialize, Deserialize)]
pub(crate) enum JobNotice {
    Matcher(Notice),
    /// The sender's last team has ended, so the end of this channel is no death.
    Leaving,
    /// The sender's channel with this tag was sent a type that it does not take.
    WrongType(TypeRefusal),
    Bulletin(Bulletin),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct TypeRefusal {
    pub tag: u64,
    pub sent: String,
    pub expected: String,
}

impl ControlMessage for JobNotice {
    const TOPIC: Topic = Topic(b'j');
}

pub(super) struct JobScope {
    pub local: Rc<LocalRank>,
    pub members: RefCell<Members>,
    pub open_tags: RefCell<FxHashSet<u64>>,
    pub counters: Counters,
    pub timeline: Timeline,
}

impl JobScope {
    /// The error of a call that names `rank`, if that rank has gone.
    pub fn absence(&self, rank: usize, call: &P2pCall) -> Option<Error> {
        let members = self.members.borrow();
        let reason = match members.all[rank].departure.as_ref()? {
            MembershipChange::Lost { reason, .. } => reason,
            _ => "it has left the job",
        };
        Some(Error::lost(self.named(rank), call, reason))
    }
}

impl Scope for JobScope {
    /// Teams' ids are digests, so a constant differs from all of them.
    fn id(&self) -> u64 {
        1
    }

    fn rank(&self) -> usize {
        self.local.info.borrow().rank
    }

    fn size(&self) -> usize {
        self.members.borrow().all.len()
    }

    fn local(&self) -> &Rc<LocalRank> {
        &self.local
    }

    fn peer(&self, rank: usize) -> Option<Rc<Peer>> {
        self.members.borrow().all.get(rank)?.peer.clone()
    }

    fn is_gone(&self, rank: usize) -> bool {
        self.members.borrow().all.get(rank).is_none_or(|member| member.departure.is_some())
    }

    fn has_left(&self, rank: usize) -> bool {
        let members = self.members.borrow();
        matches!(members.all[rank].departure, Some(MembershipChange::Left { .. }))
    }

    fn named(&self, rank: usize) -> Rank {
        Rank { in_team: rank, in_job: rank }
    }

    fn counters(&self) -> &Counters {
        &self.counters
    }

    fn timeline(&self) -> &Timeline {
        &self.timeline
    }

    fn notify(&self, rank: usize, notice: Notice) {
        if let Some(peer) = self.peer(rank).filter(|_| !self.is_gone(rank)) {
            peer.tell(&JobNotice::Matcher(notice));
        }
    }

    fn keeps_unexpected(&self, tag: u64) -> bool {
        tag & EPHEMERAL == 0 || self.open_tags.borrow().contains(&tag)
    }

    fn has_failed(&self) -> bool {
        false
    }

    fn abort(&self, _: &P2pCall) -> Error {
        Error::job_closed()
    }

    /// Messages may be missing after a fault, so this rank breaks with the other. It first waits a
    /// moment for the news that the other has left or died, and the matcher goes on meanwhile.
    fn handle<'a>(&'a self, _: &'a Messages, incident: Incident) -> LocalBoxFuture<'a, ()> {
        if let Some(peer) = self.peer(incident.rank) {
            let reason = match *incident.fault {
                Fault::Lost { reason, .. } => reason,
                Fault::System(reason) => format!("this rank {reason}"),
                Fault::Other(error) => error.to_string(),
                Fault::Length { sent, expected, .. } => {
                    format!("it sent {sent} bytes where it had announced {expected}")
                }
            };
            let (local, executor) = (self.local.clone(), &self.local.executor);
            executor.resume(executor.spawn(async move {
                select(until(|| peer.is_lost()), local.after(3 * WATCH)).await;
                local.peers.expel(&peer, reason);
            }));
        }
        async {}.boxed_local()
    }
}
