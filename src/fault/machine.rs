//! The machine's inputs, and what concerns several teams of a rank at once.
//!
//! **Forming.** The members of a new team form it at different moments, so a message may arrive for a
//! team that does not exist here yet. While this rank is forming any team, it keeps such *early*
//! messages, and it replays them whenever a team has formed.
//!
//! **Derived teams.** A team that a user derives, with `split` or the like, fails apart from its
//! parent. But `shrink` needs every live rank of the parent, and a rank that waits in a derived team
//! for the shrinker would never come. So shrinking a team fails all that derive from it, at any depth.
//!
//! **Internal teams.** The library derives some teams for its own calls, such as those on gradients.
//! The user cannot see such a team, so it stands for its *owner*, the user's team: when one of the two
//! aborts on a rank, so does the other.
//!
//! **Ending.** A team that this rank has left stays until all connected members have gone too, because
//! they may still query it or read its control block.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::context::{Context, LONGEST_PERIOD};
use super::cycles;
use super::departures::Departures;
use super::interface::{
    Activity, DataNetwork, NewTeam, Origin, Output, PeerAction, TeamEvent, TeamInput, View,
};
use super::members::{Members, QUERY_PERIOD, Scope, neighbours, position};
use super::message::{Message, TeamMessage};
use super::series::Series;
use super::team::TeamState;
use crate::bootstrap::PeerId;
use crate::error::Loss;

const EXPELLED: &str = "it was expelled as silent or late";

/// More teams than this take turns at the watchdog, so that a rank that waits in thousands stays idle.
const TEAMS_IN_A_TICK: usize = 256;

#[derive(Default)]
pub(crate) struct Machine {
    cx: Context,
    pub(super) teams: BTreeMap<u64, TeamRecord>,
    /// How many teams this rank is forming.
    forming: usize,
    early: Vec<(PeerId, Message)>,
    departures: Departures,
    ticks: u64,
    answers: u64,
}

pub(super) struct TeamRecord {
    members: Members,
    pub state: TeamState,
    series: Arc<Series>,
    /// The team's place in its series.
    generation: u64,
    owner: Option<u64>,
    /// The last tick at which the watchdog looked at the team.
    watched_at: Duration,
}

impl TeamRecord {
    /// Whether the team is being shrunk, and has not yet handed its derived teams to a successor.
    fn is_shrinking(&self) -> bool {
        self.state.recovery.shrinker().is_some()
            && !self.members.has_left()
            && self.generation == self.series.generation()
    }
}

impl Machine {
    /// The machine begins as forming its first team. `tick` is the usual time between ticks.
    pub fn new(id: PeerId, tick: Duration, timeout: Duration, deadline: Duration) -> Machine {
        let cx = Context { id, tick, timeout, deadline, ..Context::default() };
        Machine { cx, forming: 1, ..Machine::default() }
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.cx.outputs.pop_front()
    }

    /// Whether ticks must go on for a while, although the rank may have no unfinished operation.
    pub fn needs_ticks(&self) -> bool {
        self.cx.now < self.cx.ticks_until
    }

    /// Must be called before peers can know of a team that this rank is about to form.
    pub fn begin_forming(&mut self) {
        self.forming += 1;
    }

    /// Once no team is forming, the early messages that are left are for teams that never will.
    pub fn end_forming(&mut self) {
        self.forming = self.forming.saturating_sub(1);
        if self.forming == 0 {
            self.early.clear();
        }
    }

    pub fn is_forming(&self) -> bool {
        self.forming > 0
    }

    /// Returns the series to which the team belongs.
    pub fn add_team(&mut self, view: &dyn View, team: NewTeam) -> Arc<Series> {
        let NewTeam { id, rank, origin, owner, .. } = team;
        let size = team.roster.size();
        let series = match origin {
            Origin::First => Series::new(rank, size, None),
            Origin::DerivedFrom(parent) => {
                Series::new(rank, size, Some(self.teams[&parent].series.clone()))
            }
            Origin::Replaces(old) => {
                self.teams[&old].series.advance(rank, size);
                self.teams[&old].series.clone()
            }
        };
        let (members, state, generation) =
            (Members::new(&team), TeamState::new(rank, size), series.generation());
        self.teams.insert(
            id,
            TeamRecord {
                members,
                state,
                series: series.clone(),
                generation,
                owner,
                watched_at: self.cx.now,
            },
        );
        self.step(view, id, |_, scope| neighbours(rank, size).for_each(|it| scope.dial(it)));
        for (peer, message) in std::mem::take(&mut self.early) {
            self.dispatch(view, peer, message);
        }
        self.apply_losses(view, id);
        if let Origin::DerivedFrom(_) = origin {
            for ancestor in
                self.teams_where(|it| it.is_shrinking() && series.derives_from(&it.series))
            {
                self.stop_derived(view, ancestor, id);
            }
        }
        series
    }

    pub fn handle(&mut self, view: &dyn View, team: u64, input: TeamInput) {
        self.step(view, team, |state, scope| state.handle(scope, input));
    }

    /// Advances the clock. `awaits_callback` says whether an operation waits for the user's code.
    pub fn tick(&mut self, view: &dyn View, now: Duration, awaits_callback: bool) {
        let previous_tick = std::mem::replace(&mut self.cx.now, now);
        if awaits_callback {
            self.cx.callback_ran_at = Some(now);
        }
        self.ticks += 1;
        let period = self.period();
        for team in self.teams_where(|it| it.members.team % period == self.ticks % period) {
            if let Some(record) = self.teams.get_mut(&team) {
                self.cx.previous_tick = std::mem::replace(&mut record.watched_at, now);
                self.step(view, team, TeamState::tick);
            }
        }
        self.cx.previous_tick = previous_tick;
    }

    /// Checks on a peer that this rank waits for outside any team. To be called after each tick for
    /// as long as it does. No team can agree on giving up such a peer, so this rank expels it alone.
    /// It takes only a quarter of the timeout if another rank has done so, and given a `suspicion`.
    pub fn watch_peer(
        &mut self,
        peer: PeerId,
        suspicion: Option<String>,
        network: impl FnOnce() -> Option<DataNetwork>,
    ) {
        let cx = &mut self.cx;
        let (age, period) = (cx.age(Duration::ZERO), cx.timeout / 4);
        let confirmed = suspicion.filter(|_| cx.silence_of(peer) > period);
        if let Some(reason) = confirmed.or_else(|| cx.unresponsive(peer, network)) {
            return cx.emit(Output::Peer(peer, PeerAction::Expel(reason)));
        }
        if age.has_lasted_another(period) {
            cx.emit(Output::Peer(peer, PeerAction::Probe));
        }
        if age.has_lasted_another(QUERY_PERIOD.min(period)) && !cx.queried_at.contains_key(&peer) {
            cx.queried_at.insert(peer, cx.now);
            cx.send(peer, Message::Ping);
        }
    }

    pub fn receive(&mut self, view: &dyn View, peer: PeerId, message: Message) {
        if self.cx.can_reach(peer) {
            self.cx.queried_at.remove(&peer);
            self.dispatch(view, peer, message);
        }
    }

    /// Begins a new control channel with all that the peer would have been sent by now.
    pub fn channel_opened(&mut self, view: &dyn View, peer: PeerId) {
        for team in Vec::from_iter(self.teams.keys().copied()) {
            self.with_scope(view, team, |state, scope| {
                scope.members.roster.rank_of(peer).inspect(|&rank| state.greet(scope, rank))
            });
        }
        self.departures.inform(&mut self.cx, peer);
    }

    /// No more will be heard from a peer, in any team. The first reason stays.
    pub fn peer_lost(&mut self, view: &dyn View, peer: PeerId, loss: Loss, reason: &str) {
        if self.cx.can_reach(peer) {
            self.cx.losses.insert(peer, (loss, reason.into()));
            self.cx.queried_at.remove(&peer);
            self.cx.waits.remove(&peer);
            for team in Vec::from_iter(self.teams.keys().copied()) {
                self.step(view, team, |state, scope| {
                    scope
                        .members
                        .roster
                        .rank_of(peer)
                        .inspect(|&rank| state.lose(scope, rank, loss, reason));
                });
            }
        }
    }

    pub fn activity(&mut self, view: &dyn View, team: u64) -> Option<Activity> {
        self.with_scope(view, team, |state, scope| state.activity(scope))
    }

    fn dispatch(&mut self, view: &dyn View, peer: PeerId, message: Message) {
        match message {
            Message::Team { team, from, body } => {
                self.receive_in_team(view, peer, (team, from), body)
            }
            Message::Waits(waits) => drop(self.cx.waits.insert(peer, waits)),
            Message::Ping => self.cx.send(peer, Message::Alive),
            Message::Alive => {}
            Message::NoSuchTeam { team } => self.step(view, team, |state, scope| {
                if let Some(rank) =
                    scope.members.roster.rank_of(peer).filter(|&it| scope.members.is_present(it))
                {
                    state.lose(
                        scope,
                        rank,
                        Loss::Silent,
                        "it failed before it had joined the team, or left it long ago",
                    );
                }
            }),
        }
    }

    fn receive_in_team(
        &mut self,
        view: &dyn View,
        peer: PeerId,
        (team, from): (u64, usize),
        body: TeamMessage,
    ) {
        let is_query = matches!(body, TeamMessage::Position { is_query: true, .. });
        let sender = self.teams.get(&team).and_then(|it| it.members.roster.rank_of(peer));
        match (sender == Some(from), is_query, self.is_forming()) {
            (true, ..) => {
                self.step(view, team, |state, scope| state.receive(scope, from, body));
                if is_query {
                    self.answer(view, peer, (team, from));
                }
            }
            (false, true, true) => self.cx.send(peer, Message::Alive),
            (false, true, false) => self.cx.send(peer, Message::NoSuchTeam { team }),
            (false, false, true) => self.early.push((peer, Message::Team { team, from, body })),
            (false, false, false) => {}
        }
    }

    /// Work that concerns all teams is done once in so many times.
    fn period(&self) -> u64 {
        self.teams.len().div_ceil(TEAMS_IN_A_TICK).clamp(1, LONGEST_PERIOD as usize) as u64
    }

    fn answer(&mut self, view: &dyn View, asker: PeerId, (team, rank): (u64, usize)) {
        self.answers += 1;
        if self.answers.is_multiple_of(self.period()) {
            self.send_waits(view, asker);
        }
        self.with_scope(view, team, |_, scope| scope.send(rank, position(scope.view, false)));
    }

    fn send_waits(&mut self, view: &dyn View, asker: PeerId) {
        let mut waits = Vec::new();
        // Only a few waits are reported, so only a few of the teams that are in a call describe theirs.
        let mut room = cycles::OWN_WAITS;
        for team in self.teams_where(|_| true) {
            self.with_scope(view, team, |state, scope| {
                if room > 0 || state.is_recovering() {
                    room = room.saturating_sub(scope.view.running().is_some().into());
                    state.add_waits(scope, asker, &mut waits);
                }
            });
        }
        cycles::add_forwarded(&self.cx, &mut waits, asker);
        self.cx.send(asker, Message::Waits(waits));
    }

    /// Gives a new team the losses from before it formed.
    fn apply_losses(&mut self, view: &dyn View, team: u64) {
        self.step(view, team, |state, scope| {
            let rank_of = |peer| scope.members.roster.rank_of(peer);
            let lost =
                scope.cx.losses.iter().filter_map(|(&id, it)| Some((rank_of(id)?, it.clone())));
            for (rank, (loss, reason)) in BTreeMap::from_iter(lost) {
                state.lose(scope, rank, loss, &reason);
            }
        });
    }

    /// The ids of the teams that this rank has not left and that are wanted.
    fn teams_where(&self, is_wanted: impl Fn(&TeamRecord) -> bool) -> Vec<u64> {
        let teams = self.teams.iter().filter(|(_, it)| !it.members.has_left() && is_wanted(it));
        teams.map(|(&id, _)| id).collect()
    }

    fn with_scope<T>(
        &mut self,
        view: &dyn View,
        team: u64,
        work: impl FnOnce(&mut TeamState, &mut Scope) -> T,
    ) -> Option<T> {
        let TeamRecord { members, state, .. } = self.teams.get_mut(&team)?;
        Some(work(state, &mut Scope { members, cx: &mut self.cx, view: view.team(team) }))
    }

    /// Applies an input to a team, if that exists, and then draws all the consequences.
    fn step(&mut self, view: &dyn View, team: u64, input: impl FnOnce(&mut TeamState, &mut Scope)) {
        if let Some(TeamRecord { state, .. }) = self.teams.get(&team) {
            let (had_aborted, had_shrinker) =
                (state.health.has_aborted, state.recovery.shrinker().is_some());
            self.with_scope(view, team, input);
            self.settle(view, team, had_aborted, had_shrinker);
        }
    }

    /// Lets the team's unfinished `shrink`, `grow` or `close` go on, and passes on to related teams
    /// an abort or a shrinker that is new.
    fn settle(&mut self, view: &dyn View, team: u64, had_aborted: bool, had_shrinker: bool) {
        let Some(TeamRecord { members, state, .. }) = self.teams.get_mut(&team) else { return };
        let scope = &mut Scope { members, cx: &mut self.cx, view: view.team(team) };
        let expelled = state.recovery.advance(scope);
        if let Some(last_words) = state.try_to_leave(scope) {
            self.departures.keep(scope, last_words);
        }
        let has_just_aborted = state.health.has_aborted && !had_aborted;
        let error = has_just_aborted.then(|| state.health.error(scope, &"the team")).flatten();
        let is_deserted = scope.members.has_left()
            && !scope.present().into_iter().any(|rank| scope.is_connected(rank));

        let record = &self.teams[&team];
        let (users_team, series) = (record.owner.unwrap_or(team), record.series.clone());
        let has_new_shrinker = !had_shrinker && record.is_shrinking();
        if is_deserted {
            self.remove(team);
        }
        if let Some(error) = error {
            for relative in self.teams_where(|it| it.owner.unwrap_or(it.members.team) == users_team)
            {
                self.handle(view, relative, TeamInput::Fail(error.clone()));
            }
        }
        if has_new_shrinker {
            for derived in self.teams_where(|it| it.series.derives_from(&series)) {
                self.stop_derived(view, team, derived);
            }
        }
        for peer in expelled {
            self.cx.act(peer, PeerAction::Expel(EXPELLED.into()));
            self.peer_lost(view, peer, Loss::Silent, EXPELLED);
        }
    }

    fn stop_derived(&mut self, view: &dyn View, ancestor: u64, derived: u64) {
        let is_owner = self.teams.get(&derived).is_some_and(|it| it.owner == Some(ancestor));
        let cause = self.with_scope(view, ancestor, |state, scope| {
            (state.recovery.shrinker(), state.health.error(scope, &"it"))
        });
        if let Some((Some(shrinker), failure)) = cause {
            self.step(view, derived, |state, scope| {
                state.stop_for_ancestor(scope, shrinker, failure, is_owner)
            });
        }
    }

    fn remove(&mut self, team: u64) {
        let Some(TeamRecord { members, .. }) = self.teams.remove(&team) else { return };
        let unmatched = members
            .histories
            .iter()
            .flat_map(|(&rank, it)| it.fingerprints().map(move |it| (rank, it)))
            .collect();
        self.cx.emit(Output::Team(team, TeamEvent::Removed { unmatched }));
    }
}
