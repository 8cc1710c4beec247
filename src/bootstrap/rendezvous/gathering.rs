//! What a starting rank 0 does while it holds the rendezvous: it forms the job, or relays for its team.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, interval};

use super::findings::{Findings, Holding};
use super::holder::{Arrival, Holder, LONGEST_SILENCE, Presence};
use super::messages::{Answer, Registration, TeamRequest, WaitingList};
use crate::bootstrap::info::{MemberList, PeerInfo};
use crate::bootstrap::launch::Role;
use crate::bootstrap::launch_id::LaunchId;
use crate::bootstrap::requests::runs_on_this_machine;
use crate::control::timer::timeout;
use crate::control::{PeerId, Socket};
use crate::error::{Error, Result};
use crate::os::process::descriptor_limit;

/// How often the holder checks on the ranks that have come.
const REVIEW_PERIOD: Duration = Duration::from_millis(100);
/// For how long at a time a process that can only join holds the rendezvous, unless it is relaying.
const JOINERS_TURN: Duration = Duration::from_secs(1);
/// The most connections that the holder keeps while a job starts, if it has four times the descriptors.
const MOST_CONNECTIONS: usize = 256;

pub(super) struct Gathering<'a> {
    holder: Holder,
    own: &'a Registration,
    findings: &'a Findings<'a>,
    /// For how long a peer may be silent.
    limit: Duration,
    /// Whether a running team has called. All connections are then kept, as it answers through them.
    has_seen_team: bool,
    /// Since when two processes have claimed one rank.
    disputed_since: Option<Instant>,
}

pub(super) enum Gathered {
    AllRanks(MemberList),
    /// The running team's answer to the holder itself.
    Answered(Answer),
}

impl<'a> Gathering<'a> {
    pub fn new(
        holder: Holder,
        own: &'a Registration,
        findings: &'a Findings,
        limit: Duration,
    ) -> Self {
        Gathering { holder, own, findings, limit, has_seen_team: false, disputed_since: None }
    }

    /// Returns `None` if the holder is a joiner that should now leave the rendezvous to others: to a
    /// rank 0 that starts the job, or to a team on this machine that cannot use it as a relay.
    pub async fn run(&mut self) -> Result<Option<Gathered>> {
        let (mut reviews, start) = (interval(REVIEW_PERIOD), Instant::now());
        loop {
            let is_rank_0_here = || {
                let mut claimants = self.holder.clients.0.range(..(1, 0)).map(|(_, it)| it);
                claimants.any(|it| {
                    it.registration.role == Role::Member && it.registration.info.ip.is_none()
                })
            };
            let is_turn_over = !self.own.role.may_form() && start.elapsed() > JOINERS_TURN;
            if is_turn_over || self.own.role != Role::Member && is_rank_0_here() {
                return Ok(None);
            }
            let arrival = tokio::select! {
                arrival = self.accept() => Some(arrival?),
                _ = reviews.tick() => None,
            };
            match arrival {
                Some(Arrival::Team(launch, team)) if self.own.check_launch(&launch).is_ok() => {
                    if let Some(answer) = self.relay(team).await? {
                        return Ok(Some(Gathered::Answered(answer)));
                    }
                }
                Some(Arrival::Rank(key)) => {
                    self.note(key).await?;
                    if self.holder.clients.0.len() + 1 < self.own.info.size {
                        continue;
                    }
                }
                _ => {}
            }
            if let Some(infos) = self.review().await? {
                return Ok(Some(Gathered::AllRanks(MemberList::first(infos))));
            }
        }
    }

    async fn accept(&mut self) -> Result<Arrival> {
        // A joiner cannot speak for the job. The team checks the launch of those whom it is told of.
        let any = LaunchId::default();
        let launch = if self.own.role.owns_rank() { &self.own.launch } else { &any };
        let arrival = self.holder.accept(launch).await?;
        if let Arrival::Itself = arrival {
            self.findings.note_reached_itself();
        }
        Ok(arrival)
    }

    /// Checks a rank that has just registered, and ends its connection if the holder has too many.
    async fn note(&mut self, key: (usize, PeerId)) -> Result<()> {
        let is_crowded = self.holder.clients.0.len() > MOST_CONNECTIONS.min(descriptor_limit() / 4);
        let client = self.holder.clients.0.get_mut(&key).expect("the rank has just registered");
        let (own, theirs) = (self.own, &client.registration);
        if (own.role, theirs.role) != (Role::Member, Role::Member) {
            return Ok(());
        }
        let PeerInfo { rank, size, .. } = theirs.info;
        if size != own.info.size || rank >= size {
            let problem = format!("it is {} on rank 0 but {size} on rank {rank}", own.info.size);
            return Err(Error::config("WORLD_SIZE", problem));
        }
        if theirs.info.machine == own.info.machine && theirs.user != own.user {
            let cause = format!(
                "it belongs to user {}, and rank 0 to user {}. Run the ranks of a machine as one user",
                theirs.user, own.user
            );
            return Err(Error::system(format_args!("connecting rank {rank}"), cause));
        }
        if let Some(socket) = client.socket().filter(|_| is_crowded && !self.has_seen_team) {
            let period = return_period(size);
            _ = socket.send(&Answer::Noted(period)).await;
            client.presence = Presence::ExpectedBy(Instant::now() + period + LONGEST_SILENCE);
        }
        Ok(())
    }

    /// Returns the peer infos of all ranks, if they can form the job now.
    async fn review(&mut self) -> Result<Option<Vec<PeerInfo>>> {
        let (own, size) = (self.own, self.own.info.size);
        let mut claims = self.claims();
        let is_disputed = claims.values().any(|claimants| claimants.len() > 1);
        if is_disputed || claims.len() == size {
            // A rank that has died while it waited counts only if nobody will take its place. The
            // others then fail at once, and do not wait for it.
            let is_awaited =
                |it: &Registration| it.is_restartable || claims[&it.info.rank].len() > 1;
            self.holder.clients.0.retain(|_, client| {
                !(forms_with(own, &client.registration)
                    && is_awaited(&client.registration)
                    && client.is_gone())
            });
            claims = self.claims();
        }
        self.findings.note_holding(Some(Holding {
            missing: (0..size).filter(|rank| !claims.contains_key(rank)).collect(),
            has_remote_client: self
                .holder
                .clients
                .0
                .values()
                .any(|it| it.registration.info.ip.is_some()),
            last_denial: self.holder.last_denial(),
        }));
        let mut disputes = claims.iter().filter(|(_, claimants)| claimants.len() > 1);
        if let Some((rank, claimants)) = disputes.next() {
            return self.check_dispute(*rank, claimants).map(|()| None);
        }
        self.disputed_since = None;
        let is_joiner = own.role != Role::Member;
        if claims.len() < size
            || !own.role.may_form()
            || is_joiner && runs_on_this_machine(&own.info.job).await
        {
            return Ok(None);
        }
        let info = |rank, identity| match self.holder.clients.0.get(&(rank, identity)) {
            Some(client) => client.registration.info.clone(),
            None => own.info.clone(),
        };
        let infos =
            Vec::from_iter(claims.iter().map(|(&rank, claimants)| info(rank, claimants[0])));
        PeerInfo::check_settings(&infos).map(|()| Some(infos))
    }

    /// For each rank, the processes that claim it among those that the job could form from.
    fn claims(&self) -> BTreeMap<usize, Vec<PeerId>> {
        let mut claims = BTreeMap::from([(0, vec![self.own.info.identity])]);
        for (&(rank, identity), client) in &self.holder.clients.0 {
            if forms_with(self.own, &client.registration) {
                claims.entry(rank).or_default().push(identity);
            }
        }
        claims
    }

    /// Fails if two live processes claim `rank`. One on another machine may have died unnoticed.
    fn check_dispute(&mut self, rank: usize, claimants: &[PeerId]) -> Result<()> {
        let [one, other] = [claimants[0], claimants[1]].map(|identity| {
            &self
                .holder
                .clients
                .0
                .get(&(rank, identity))
                .map_or(self.own, |it| &it.registration)
                .info
        });
        let doubt = 2 * LONGEST_SILENCE + return_period(one.size);
        let since = *self.disputed_since.get_or_insert_with(Instant::now);
        // Joiners may have inherited any rank.
        if self.own.role != Role::Member || one.machine != other.machine && since.elapsed() < doubt
        {
            return Ok(());
        }
        let [one, other] = [one, other].map(|it| format!("process {} on {}", it.pid, it.hostname));
        Err(Error::config(
            "RANK",
            format!("both {one} and {other} claim rank {rank}. Give each its own"),
        ))
    }

    /// Serves a running team until it hangs up or falls silent. Returns its answer to the holder, if any.
    async fn relay(&mut self, team: Socket) -> Result<Option<Answer>> {
        self.has_seen_team = true;
        self.findings.note_team();
        let (mut request, mut listed) = (TeamRequest::WhoWaits, Vec::new());
        loop {
            match request {
                TeamRequest::WhoWaits => {
                    let waiting = [vec![self.own.clone()], self.holder.waiting()].concat();
                    let identities = Vec::from_iter(waiting.iter().map(|it| it.info.identity));
                    let list: WaitingList = (identities != listed).then_some(waiting);
                    listed = identities;
                    _ = timeout(self.limit, team.send(&list)).await;
                }
                TeamRequest::Answer(identities, answer) => {
                    self.holder.answer(&identities, &answer, self.limit).await;
                    if identities.contains(&self.own.info.identity) {
                        return Ok(Some(answer));
                    }
                }
            }
            let mut next = pin!(timeout(self.limit, team.receive()));
            request = loop {
                tokio::select! {
                    next = &mut next => match next {
                        Ok(Ok(request)) => break request,
                        _ => return Ok(None),
                    },
                    // Another team is dropped, and dials again.
                    arrival = self.accept() => drop(arrival?),
                }
            };
        }
    }

    /// Closes the rendezvous, and tells the ranks that were forming the job with this one how that has
    /// ended. All other clients dial again.
    pub async fn finish(mut self, answer: &Answer) {
        let (own, clients) = (self.own, &self.holder.clients.0);
        let is_concerned = |it: &Registration| match answer {
            Answer::Formed => forms_with(own, it),
            _ => (own.role, it.role) == (Role::Member, Role::Member),
        };
        let concerned = clients.iter().filter(|(_, client)| is_concerned(&client.registration));
        let identities = Vec::from_iter(concerned.map(|(key, _)| key.1));
        if matches!(answer, Answer::Formed) || clients.values().all(|it| it.socket().is_some()) {
            return self.holder.close().answer(&identities, answer, self.limit).await;
        }
        // The ranks that have no connection hear of a failure when they come back.
        let limit = self.limit;
        self.holder.answer(&identities, answer, limit).await;
        let telling = async {
            while let Ok(arrival) = self.accept().await {
                if let Arrival::Rank(key) = arrival
                    && is_concerned(&self.holder.clients.0[&key].registration)
                {
                    self.holder.answer(&[key.1], answer, limit).await;
                }
            }
        };
        _ = timeout(2 * return_period(own.info.size), telling).await;
    }
}

/// Whether the holder `own` may form a job with `other`. A joiner may have inherited its rank from a
/// member, so the two kinds never mix.
fn forms_with(own: &Registration, other: &Registration) -> bool {
    own.role == other.role
        && own.info.size == other.info.size
        && (own.role == Role::Member || own.launch.check(&other.launch).is_ok())
}

/// How often a rank that has no connection registers. The holder gets at most 500 a second.
pub(super) fn return_period(size: usize) -> Duration {
    Duration::from_millis(2 * size as u64).max(Duration::from_secs(1))
}
