//! Messages between the ranks of the whole job, on which channels and remote calls are built.
//!
//! These belong to no team. They are addressed by the launcher's ranks, so they go on while teams
//! fail and re-form, and a replacement takes over the rank of the process that it replaces.
//!
//! When a rank goes, what it has already sent may still lie in the transport. So this rank first takes
//! that into the unexpected queue, and only then *disconnects* the rank: it fails the calls that name
//! the rank, and forgets the pair's state, so that a replacement starts with fresh streams.

mod bulletin;
mod members;
mod scope;
mod waiting;
mod watching;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use futures::future::select;
use rustc_hash::FxHashMap;

use self::bulletin::Departure;
use self::members::Member;
pub use self::members::MembershipChange;
use self::scope::JobScope;
pub(crate) use self::scope::{EPHEMERAL, JobNotice, TypeRefusal};
use self::waiting::Waiting;
use self::watching::Watch;
use super::{ANY_SOURCE, Messages, Notice, P2pCall, Scope};
use crate::bootstrap::PeerId;
use crate::engine::{AnyOutput, RequestId, RequestOwner, until};
use crate::error::{Error, Result};
use crate::group::LocalRank;
use crate::observe::{Counters, Stats};
use crate::transport::Peer;

/// For how long the last messages of a rank that has left may take to arrive.
const LAST_MESSAGES: Duration = Duration::from_millis(500);

/// The output of a request for changes of membership.
pub(crate) struct Changes {
    pub changes: VecDeque<MembershipChange>,
    /// The number of the first change that is not among them.
    pub next: u64,
}

/// One rank's state for the messages of its job.
pub(crate) struct JobMessages {
    scope: Rc<JobScope>,
    pub messages: Rc<Messages>,
    /// The requests that wait for a change of membership, with the number of the first change that
    /// each wants, and whether it has silent ranks looked for.
    watchers: RefCell<FxHashMap<RequestId, (u64, bool)>>,
    watch: RefCell<Watch>,
    waiting: RefCell<Waiting>,
    /// The types that other ranks' channels have refused, by rank.
    refusals: RefCell<Vec<(usize, TypeRefusal)>>,
    is_closed: Cell<bool>,
}

impl JobMessages {
    pub fn new(local: Rc<LocalRank>) -> Rc<JobMessages> {
        let (members, open_tags, timeline) = Default::default();
        let counters = Counters::new(0);
        let scope = Rc::new(JobScope { local, members, open_tags, counters, timeline });
        let (watchers, watch, waiting, refusals, is_closed) = Default::default();
        let messages = Messages::new(scope.clone());
        Rc::new(JobMessages { scope, messages, watchers, watch, waiting, refusals, is_closed })
    }

    pub fn size(&self) -> usize {
        self.scope.size()
    }

    pub fn is_present(&self, rank: usize) -> bool {
        !self.scope.is_gone(rank) && !self.is_closed.get()
    }

    pub fn holder_of(&self, rank: usize) -> Option<PeerId> {
        let own = || self.scope.local.info.borrow().identity;
        self.is_present(rank).then(|| self.scope.peer(rank).map_or_else(own, |it| it.info.identity))
    }

    /// This rank, and those with which it is connected. A rank without a connection may have ended unseen.
    pub fn live_ranks(&self) -> BTreeSet<usize> {
        let is_live = |&rank: &usize| self.scope.peer(rank).is_none_or(|peer| peer.is_connected());
        (0..self.size()).filter(|&rank| self.is_present(rank)).filter(is_live).collect()
    }

    pub fn stats(&self) -> Stats {
        Stats { queues: self.messages.queues(), ..self.scope.counters.stats() }
    }

    /// Takes in the members of the first team, or of one that has admitted joiners.
    pub fn add_members(self: &Rc<Self>, peers: &[Option<Rc<Peer>>]) {
        let is_first = self.size() == 0;
        *self.scope.members.borrow_mut().entry(self.scope.rank()) = Member::default();
        // A replacement must also count the ranks that are absent when it joins.
        let launched = peers.iter().flatten().map(|peer| peer.info.size).max().filter(|_| is_first);
        launched.inspect(|size| _ = self.scope.members.borrow_mut().entry(size - 1));
        for peer in peers.iter().flatten() {
            let (rank, is_lost) = (peer.info.rank, peer.is_lost());
            if self.scope.members.borrow().rank_of(peer).is_some() || is_lost && !is_first {
                continue;
            }
            // Another team may have admitted a replacement before this rank noticed the loss.
            if let Some(old) = self.scope.peer(rank) {
                self.on_lost(&old, "another process has taken its rank");
                self.disconnect(rank);
            }
            let member = Member { peer: Some(peer.clone()), departure: None };
            *self.scope.members.borrow_mut().entry(rank) = member;
            if !is_first {
                self.refusals.borrow_mut().retain(|refusal| refusal.0 != rank);
                self.disconnect(rank);
                self.watch.borrow_mut().forget(rank);
                self.waiting.borrow_mut().forget(peer.info.identity);
                self.announce(MembershipChange::Joined { rank });
            } else if is_lost {
                self.on_lost(peer, "it ended while the job was forming");
            }
        }
    }

    /// Notes ranks that the job had lost before this rank joined it.
    pub fn add_vacancies(&self, ranks: &[usize]) {
        ranks.iter().for_each(|&rank| _ = self.scope.members.borrow_mut().entry(rank));
    }

    /// Fails if `call` cannot start. A receive from a rank that has gone can, as its message may
    /// have arrived.
    pub fn check(&self, call: &P2pCall, type_name: &str) -> Result<()> {
        if self.is_closed.get() {
            return Err(Error::job_closed());
        }
        let size = self.size();
        let invalid = |problem| {
            let (rank, operation) = (self.scope.rank(), call.to_string());
            Err(Error::InvalidArgument { rank, operation, problem })
        };
        let mut ranks = call
            .send
            .map(|it| it.0)
            .into_iter()
            .chain(call.recv.map(|it| it.0).filter(|&it| it != ANY_SOURCE));
        if let Some(rank) = ranks.find(|&rank| rank >= size) {
            return invalid(format!(
                "rank {rank} is not in this job. Its ranks are 0 to {}",
                size - 1
            ));
        }
        let Some((rank, data)) = call.send else { return Ok(()) };
        let is_refused = |(refuser, refusal): &&(usize, TypeRefusal)| {
            (*refuser, refusal.tag, &*refusal.sent) == (rank, call.tag, type_name)
        };
        if let Some((_, TypeRefusal { sent, expected, .. })) =
            self.refusals.borrow().iter().find(is_refused)
        {
            let problem = format!("rank {rank} expects that type, and {call} gives it a {sent}");
            return Err(Error::undecodable(expected, problem));
        }
        let (bytes, limit) = (data.len, self.scope.local.config.max_message);
        if bytes > limit {
            let (rank, operation) = (self.scope.rank(), call.to_string());
            return Err(Error::TooLarge { rank, operation, bytes, limit });
        }
        self.scope.absence(rank, call).map_or(Ok(()), Err)
    }

    /// Starts a call that has been [checked](Self::check).
    pub fn start(&self, request: RequestId, call: P2pCall) {
        self.messages.start(request, call, None);
        let is_disconnected = |rank| self.scope.is_gone(rank) && self.scope.peer(rank).is_none();
        if let Some((rank, _)) = call.recv.filter(|it| it.0 != ANY_SOURCE && is_disconnected(it.0))
        {
            self.disconnect(rank);
        }
    }

    /// Keeps the messages with an [`EPHEMERAL`] tag for later receives.
    pub fn open_tag(&self, tag: u64) {
        self.scope.open_tags.borrow_mut().insert(tag);
    }

    /// Throws away what `rank` has sent with that tag, and what it will send.
    pub fn close_tag(&self, rank: usize, tag: u64) {
        self.scope.open_tags.borrow_mut().remove(&tag);
        self.messages.update(|matcher| matcher.discard_tag(rank, tag));
    }

    /// Tells `rank` that this rank's channel does not take the type that it sends.
    pub fn refuse_type(&self, rank: usize, refusal: TypeRefusal) {
        match self.scope.peer(rank) {
            Some(peer) => peer.tell(&JobNotice::WrongType(refusal)),
            None => self.note_refusal(rank, refusal),
        }
    }

    fn note_refusal(&self, rank: usize, refusal: TypeRefusal) {
        let (mut refusals, entry) = (self.refusals.borrow_mut(), (rank, refusal));
        if !refusals.contains(&entry) {
            refusals.push(entry);
        }
    }

    pub fn hear(self: &Rc<Self>, peer: &Peer, notice: JobNotice) {
        let Some(rank) = self.scope.members.borrow().rank_of(peer) else { return };
        match notice {
            JobNotice::Matcher(notice) => self.messages.hear(rank, notice),
            JobNotice::Leaving => self.depart(MembershipChange::Left { rank }),
            JobNotice::WrongType(refusal) => self.note_refusal(rank, refusal),
            JobNotice::Bulletin(bulletin) => self.hear_bulletin(bulletin),
        }
    }

    pub fn on_lost(self: &Rc<Self>, peer: &Peer, reason: &str) {
        let rank = self.scope.members.borrow().rank_of(peer);
        rank.inspect(|&rank| self.depart(MembershipChange::Lost { rank, reason: reason.into() }));
    }

    fn depart(self: &Rc<Self>, departure: MembershipChange) {
        let rank = departure.rank();
        // This also applies while this rank closes, as it may be waiting for that rank's transfers.
        let Some(peer) = self.scope.peer(rank).filter(|_| !self.scope.is_gone(rank)) else {
            return;
        };
        self.scope.members.borrow_mut().all[rank].departure = Some(departure.clone());
        let report = match &departure {
            MembershipChange::Lost { reason, .. } if peer.is_cut_off() => {
                Departure::Silent(reason.clone())
            }
            MembershipChange::Lost { .. } => Departure::Ended,
            _ => Departure::Left,
        };
        self.watch.borrow_mut().report(rank, peer.info.identity, report);
        self.announce(departure);
        // A rank that leaves says first whether it has sent anything. One that is lost cannot.
        let may_have_sent = !self.scope.has_left(rank) && peer.has_endpoint();
        if !may_have_sent && !self.messages.matcher.borrow().knows(rank) {
            return self.disconnect(rank);
        }
        self.messages.hear(rank, Notice::Drain);
        if peer.shm_peer().is_some() {
            // All that it has finished sending is in the ring, so its memory need not stay mapped.
            self.messages.update(|matcher| matcher.empty_ring(rank));
            return self.disconnect(rank);
        }
        let (this, executor) = (self.clone(), &self.scope.local.executor);
        executor.resume(executor.spawn(async move {
            let JobMessages { scope, messages, .. } = &*this;
            // Nothing says how much a lost rank had sent, so the matcher gets until the next tick.
            let limit = if scope.has_left(rank) { LAST_MESSAGES } else { Duration::ZERO };
            let is_replaced = || !scope.members.borrow().is_held_by(rank, peer.info.identity);
            let has_all =
                || scope.has_left(rank) && messages.matcher.borrow_mut().has_received_all(rank);
            select(until(|| is_replaced() || has_all()), scope.local.after(limit)).await;
            if !is_replaced() {
                this.disconnect(rank);
            }
        }));
    }

    /// Fails the calls that name `rank`, and forgets the state of the pair.
    fn disconnect(&self, rank: usize) {
        if self.scope.is_gone(rank) {
            self.scope.members.borrow_mut().all[rank].peer = None;
        }
        let error =
            |call: &P2pCall| self.scope.absence(rank, call).unwrap_or_else(Error::job_closed);
        self.messages.update(|matcher| matcher.disconnect(rank, &error));
        if self.is_closed.get() {
            // A receive from any rank that has just lost its message must not wait for another.
            self.messages.update(|matcher| matcher.fail_unmatched());
        }
    }

    /// The departures of the ranks that are absent now, and then the joiners that are known to wait.
    pub fn current_departures(&self) -> Changes {
        let members = self.scope.members.borrow();
        let departures = members.all.iter().filter_map(|member| member.departure.clone());
        let changes = departures.chain(self.waiting.borrow().current()).collect();
        Changes { changes, next: members.next_change() }
    }

    /// Completes `request` with the [`Changes`] from number `first` on, once there are any. While it
    /// waits and `probes` is set, all ranks are [watched](watching).
    pub fn watch(self: &Rc<Self>, request: RequestId, first: u64, probes: bool) {
        let executor = &self.scope.local.executor;
        executor.requests.set_owner(request, Rc::downgrade(self) as _);
        self.watchers.borrow_mut().insert(request, (first, probes));
        self.serve_watchers();
        if probes {
            self.call_round();
        }
    }

    /// Whether a stream waits, and has silent ranks looked for.
    fn is_awaited(&self) -> bool {
        self.watchers.borrow().values().any(|&(_, probes)| probes)
    }

    /// Adds a change to the log, and gives it to the requests that wait.
    pub fn announce(&self, change: MembershipChange) {
        self.scope.members.borrow_mut().record(change);
        self.serve_watchers();
    }

    fn serve_watchers(&self) {
        let (members, requests) =
            (self.scope.members.borrow(), &self.scope.local.executor.requests);
        let next = members.next_change();
        self.watchers.borrow_mut().retain(|&request, &mut (first, _)| {
            if first < next {
                let changes = Changes { changes: members.changes_since(first), next };
                requests.complete(request, Ok(Some(Box::new(changes))));
            } else if self.is_closed.get() {
                requests.complete(request, Err(Error::job_closed().into()));
            }
            first >= next && !self.is_closed.get()
        });
    }

    /// To be called at each tick of the watchdog. Returns the peers that must show signs of life, each
    /// with the reason for which another rank has given it up, if one has.
    pub fn tick(self: &Rc<Self>) -> Vec<(Rc<Peer>, Option<String>)> {
        self.messages.tick();
        let mut peers = self.keep_watch();
        let ranks = self.messages.matcher.borrow().awaited_ranks();
        let present = ranks.into_iter().filter(|&rank| !self.scope.is_gone(rank));
        peers.extend(present.filter_map(|rank| Some((self.scope.peer(rank)?, None))));
        peers
    }

    /// Fails the calls that wait for a peer's call, lets the data that is under way go, and tells the
    /// connected ranks that this one has left.
    pub async fn close(&self) {
        self.is_closed.set(true);
        self.serve_watchers();
        self.messages.update(|matcher| matcher.fail_unmatched());
        self.messages.close().await;
        let peers = (0..self.size()).filter_map(|rank| self.scope.peer(rank));
        peers.filter(|peer| peer.is_linked()).for_each(|peer| peer.tell(&JobNotice::Leaving));
        self.messages.discard_leftovers();
        // Tasks hold this value, and nothing polls them once the rank has shut down.
        self.scope.members.borrow_mut().all.iter_mut().for_each(|member| member.peer = None);
        self.scope.local.executor.yield_now().await;
    }

    /// Lets go of the peers. A `Job` may keep this value for much longer than they should last.
    pub fn shut_down(&self) {
        self.is_closed.set(true);
        self.messages.matcher.borrow_mut().forget_pairs();
    }
}

impl RequestOwner for JobMessages {
    fn set_deadline(&self, _: RequestId, _: Duration) {}

    fn detach(self: Rc<Self>, request: RequestId, _: AnyOutput) {
        if self.watchers.borrow_mut().remove(&request).is_some() {
            self.scope.local.executor.requests.complete(request, Ok(None));
        }
    }
}
