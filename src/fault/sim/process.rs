//! One simulated rank: the real machine, a driver for it, and a small program that uses it.
//!
//! The program makes [`COLLECTIVES`] collectives in its main team and closes it. The first of them is
//! a `split`, and each later one is preceded by a collective in the derived team. The second is a
//! `grow`. After any error the program shrinks the main team, and starts anew in the successor.

use std::cell::{Ref, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use super::world::{FIRST_TEAM, Members, Packet, TIMEOUT, World};
use crate::call::{Caller, OperationKind, Signature};
use crate::digest;
use crate::error::{Error, Loss, Rank};
use crate::fault::*;

const SPLIT: u64 = 1;
const GROW: u64 = 2;
const COLLECTIVES: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// A joiner, which has been invited for so many ticks.
    Joining(u32),
    BetweenCalls,
    InCollective(u64),
    Recovering,
    /// The rank has asked to leave all its teams, and has been out of them for so many ticks.
    Leaving(u32),
    /// The program is over, but the process stays.
    Idle,
    Ended,
}

/// The state of this end of the control channel to each process, unless that is unused.
pub type Links = Rc<RefCell<BTreeMap<usize, Link>>>;

fn link(links: &Links, process: usize) -> Link {
    links.borrow().get(&process).copied().unwrap_or(Link::Unused)
}

pub struct Team {
    id: u64,
    pub members: Rc<Members>,
    recorder: RefCell<FlightRecorder>,
    pub limit: u64,
    error: Option<Error>,
    running_since: Option<Duration>,
    has_left: bool,
    /// How many members have yet to announce their rank blocks, without which no collective ends.
    unannounced: usize,
    links: Links,
}

impl View for Vec<Team> {
    fn team(&self, id: u64) -> &dyn TeamView {
        self.iter().find(|team| team.id == id).expect("the machine views only teams that exist")
    }
}

impl TeamView for Team {
    fn recorder(&self) -> Ref<'_, FlightRecorder> {
        self.recorder.borrow()
    }

    fn link(&self, rank: usize) -> Link {
        link(&self.links, self.members.processes[rank])
    }

    fn linked(&self) -> Vec<usize> {
        let rank_of = |&process: &usize| self.members.roster.rank_of(process as u64);
        let mut ranks = Vec::from_iter(self.links.borrow().keys().filter_map(rank_of));
        ranks.sort();
        ranks
    }

    fn running(&self) -> Option<Running> {
        let started_at = self.running_since?;
        Some(Running { started_at, ..Running::default() })
    }
}

pub struct Process {
    pub id: usize,
    pub phase: Phase,
    pub links: Links,
    /// The process dies, in the midst of its outputs, once it has sent so many more packets.
    pub sends_left: Option<usize>,
    /// Makes the next collective differ from the others'.
    pub deviates: bool,
    /// The errors that the program has had, oldest first.
    pub errors: Vec<Error>,
    machine: Machine,
    now: Duration,
    teams: Vec<Team>,
    main: u64,
    derived: Option<u64>,
    /// Packets that wait for their channel to open.
    queued: Vec<(usize, Packet)>,
    cut_off: BTreeSet<usize>,
    /// The joiners that the machine has just admitted.
    joiners: Vec<usize>,
    /// The processes that must be told of this team, as their first, if they connect.
    admitted: BTreeMap<usize, (u64, Rc<Members>)>,
}

impl Process {
    pub fn new(id: usize, links: Links, tick: Duration, deadline: Duration) -> Process {
        let (phase, machine) =
            (Phase::Joining(0), Machine::new(id as u64, tick, TIMEOUT, deadline));
        let (sends_left, deviates, errors, now, teams, main, derived) = Default::default();
        let (queued, cut_off, joiners, admitted) = Default::default();
        Process {
            id,
            phase,
            links,
            sends_left,
            deviates,
            errors,
            machine,
            now,
            teams,
            main,
            derived,
            queued,
            cut_off,
            joiners,
            admitted,
        }
    }

    pub fn form(&mut self, world: &mut World, id: u64, members: Rc<Members>, origin: Origin) {
        let roster = members.roster.clone();
        let rank = roster.rank_of(self.id as u64).expect("a rank is in its own team");
        let (recorder, links) = (FlightRecorder::new(id).into(), self.links.clone());
        let announcers = if world.is_sparse || id == FIRST_TEAM { 0 } else { roster.size() };
        self.teams.push(Team {
            unannounced: announcers.saturating_sub(1),
            id,
            members,
            recorder,
            limit: u64::MAX,
            error: None,
            running_since: None,
            has_left: false,
            links,
        });
        let team = NewTeam { id, rank, roster, is_sparse: world.is_sparse, origin, owner: None };
        self.machine.add_team(&self.teams, team);
        self.machine.end_forming();
        for rank in 0..announcers {
            self.machine.handle(&self.teams, id, TeamInput::Send(rank, Layer::Coll, Vec::new()));
        }
        match origin {
            Origin::DerivedFrom(_) => self.derived = Some(id),
            _ => (self.main, self.derived) = (id, None),
        }
        self.phase = Phase::BetweenCalls;
    }

    pub fn tick(&mut self, world: &mut World) {
        // As in production, the machine's clock stands still while nothing is unfinished.
        if self.machine.needs_ticks() || self.teams.iter().any(|it| it.running_since.is_some()) {
            self.now += TIMEOUT / world.pace;
            self.machine.tick(&self.teams, self.now, false);
        }
        match &mut self.phase {
            Phase::Joining(ticks) if !world.lobby.contains(&self.id) => *ticks += 1,
            Phase::Leaving(ticks) if self.teams.iter().all(|team| team.has_left) => *ticks += 1,
            _ => {}
        }
        self.drain(world);
    }

    pub fn receive(&mut self, world: &mut World, from: usize, packet: Packet) {
        match packet {
            Packet::Open => {
                self.dial(world, from);
                self.links.borrow_mut().insert(from, Link::Open);
                if self.cut_off.contains(&from) {
                    return self.send(world, from, Packet::Expel);
                }
                let queued = Vec::from_iter(self.queued.extract_if(.., |it| it.0 == from));
                queued.into_iter().for_each(|(_, packet)| self.send(world, from, packet));
                self.machine.channel_opened(&self.teams, from as u64);
                self.drain(world);
                if let Some((id, members)) = self.admitted.remove(&from) {
                    self.admit(world, from, id, &members);
                }
                self.send(world, from, Packet::Ready);
            }
            _ if self.cut_off.contains(&from) => {}
            Packet::Ready => _ = self.links.borrow_mut().insert(from, Link::Ready),
            Packet::Message(message) => self.machine.receive(&self.teams, from as u64, message),
            Packet::Admit(id, members) if matches!(self.phase, Phase::Joining(_)) => {
                // Only joiners need to be told, and those come last.
                let joiners =
                    members.processes.iter().rev().take_while(|&&it| it >= world.first_joiner);
                for joiner in Vec::from_iter(joiners.copied()) {
                    self.admit(world, joiner, id, &members);
                }
                self.form(world, id, members, Origin::First);
            }
            Packet::Admit(..) => {}
            Packet::Expel => self.lose(from, Loss::Silent),
            Packet::End(loss) => self.lose(from, loss),
        }
        self.drain(world);
    }

    /// Takes the program one step further, if it can go on.
    pub fn run(&mut self, world: &mut World) {
        let is_connecting =
            |(peer, &link): (&usize, &Link)| link != Link::Ready && !self.cut_off.contains(peer);
        match self.phase {
            Phase::BetweenCalls => self.begin_call(world),
            Phase::InCollective(team) => self.poll_collective(world, team),
            // As in production, a rank's last messages get some time to find their channels.
            Phase::Leaving(1..) if !self.links.borrow().iter().any(is_connecting) => {
                self.phase = Phase::Ended
            }
            Phase::Joining(ticks) | Phase::Leaving(ticks) if ticks >= 5 * world.pace => {
                self.phase = Phase::Ended
            }
            _ => {}
        }
        self.drain(world);
    }

    pub fn abort(&mut self, world: &mut World) {
        let error = Error::aborted(Rank { in_team: 0, in_job: self.id }, "the schedule says so");
        self.machine.handle(&self.teams, self.main, TeamInput::Fail(error));
        self.drain(world);
    }

    /// Gives a peer up for good, as a rank does whose remote call has had no sign of life.
    pub fn expel(&mut self, world: &mut World, peer: usize) {
        self.send(world, peer, Packet::Expel);
        self.lose(peer, Loss::Silent);
        self.drain(world);
    }

    /// Calls `shrink` after `completed` collectives that needed no other rank.
    pub fn shrink_after(&mut self, world: &mut World, completed: u64) {
        self.team(self.main).recorder.get_mut().completed = completed;
        self.recover(world, Vec::new());
        self.drain(world);
    }

    pub fn main_team(&self) -> &Team {
        self.teams.iter().find(|team| team.id == self.main).expect("the program is in the team")
    }

    pub fn is_in_last_collective(&self) -> bool {
        self.main_team().recorder().started == COLLECTIVES
    }

    fn team(&mut self, id: u64) -> &mut Team {
        self.teams.iter_mut().find(|team| team.id == id).expect("the program is in the team")
    }

    fn completed(&mut self, team: u64) -> u64 {
        self.team(team).recorder.get_mut().completed
    }

    fn begin_call(&mut self, world: &mut World) {
        let (main, now) = (self.main, self.now);
        let done = self.completed(main);
        if done == COLLECTIVES {
            return self.leave(true);
        }
        let id = self.derived.filter(|&it| self.completed(it) < done).unwrap_or(main);
        if id == main && done + 1 == SPLIT {
            self.machine.begin_forming();
        }
        let name = if std::mem::take(&mut self.deviates) { "deviation" } else { "collective" };
        let (signature, process) = (Signature::new(OperationKind::Named(name)), self.id);
        let team = self.team(id);
        let recorder = team.recorder.get_mut();
        if recorder.completed < team.limit {
            let fingerprint = recorder.next(&signature).0;
            recorder.begin(fingerprint, &signature, Caller::here());
            world.post(fingerprint, process, &team.members.processes);
        }
        team.running_since = Some(now);
        self.phase = Phase::InCollective(id);
        world.wake(self.id);
    }

    fn poll_collective(&mut self, world: &mut World, id: u64) {
        let (number, main, process) = (self.completed(id) + 1, self.main, self.id);
        let team = self.teams.iter_mut().find(|team| team.id == id).expect("the team is running");
        if number > team.limit {
            team.running_since = None;
            self.machine.handle(&self.teams, id, TeamInput::Abort(&"a collective"));
            self.drain(world);
            if self.phase == Phase::Ended {
                return;
            }
            let error = self.team(id).error.clone();
            self.errors.push(error.expect("an abort gives an error"));
            if (id, number) == (main, SPLIT) {
                self.machine.end_forming();
            }
            return self.recover(world, Vec::new());
        }
        let fingerprint = team.recorder.get_mut().get(number).expect("it has begun").fingerprint;
        let members = team.members.clone();
        if team.unannounced > 0 || !world.have_all_posted(fingerprint, &members.processes) {
            return;
        }
        if let Some(sender) = world.missing(&members.processes, process) {
            // As in production, a rank is linked with the peer whose data it waits for.
            return self.dial(world, sender);
        }
        // The last collective is left unconfirmed, as a broadcast is on its root.
        team.recorder.get_mut().complete(number < COLLECTIVES);
        (team.running_since, self.phase) = (None, Phase::BetweenCalls);
        world.wake(process);
        if (id, number) == (main, SPLIT) {
            let half = digest::chain(fingerprint, process % 2);
            let members = world.split(half, &members.processes, process);
            self.form(world, half, members, Origin::DerivedFrom(id));
        } else if (id, number) == (main, GROW) && !world.invite(id).is_empty() {
            let joiners = world.invite(id).to_vec();
            let (rank, size) = (members.roster.rank_of(process as u64), members.processes.len());
            let wanted =
                adjacent_joiners(rank.expect("it is a member"), size, size + joiners.len());
            wanted.for_each(|rank| self.dial(world, joiners[rank - size]));
            self.recover(world, joiners);
        }
    }

    fn recover(&mut self, world: &mut World, joiners: Vec<usize>) {
        let completed = self.completed(self.main);
        world.completed.insert((self.main, self.id), completed);
        self.team(self.main).running_since = Some(self.now);
        self.phase = Phase::Recovering;
        self.machine.begin_forming();
        let joiners = joiners.into_iter().map(|it| it as u64).collect();
        let input = TeamInput::Recover { operation: "shrink".into(), joiners };
        self.machine.handle(&self.teams, self.main, input);
    }

    fn leave(&mut self, confirms: bool) {
        self.phase = Phase::Leaving(0);
        self.leave_teams([Some(self.main), self.derived], confirms);
    }

    fn leave_teams(&mut self, teams: [Option<u64>; 2], confirms: bool) {
        for id in teams.into_iter().flatten() {
            self.team(id).running_since = Some(self.now);
            self.machine.handle(
                &self.teams,
                id,
                TeamInput::Leave { confirms, has_panicked: false },
            );
        }
    }

    fn conclude(&mut self, world: &mut World, id: u64, result: Result<Successor, Error>) {
        let members = self.team(id).members.clone();
        if let Some(decision) = &self.machine.teams[&id].state.recovery.agreement.known.decision {
            world.check_decision(id, &members.processes, decision);
        }
        self.team(id).running_since = None;
        self.errors.extend(result.clone().err());
        match result {
            _ if world.stops_at_decision => self.phase = Phase::Idle,
            Ok(successor) => {
                let new = world.check_successor(id, &members.processes, successor);
                for joiner in std::mem::take(&mut self.joiners) {
                    self.admit(world, joiner, successor_id(id), &new);
                }
                let old_teams = [Some(id), self.derived];
                self.form(world, successor_id(id), new, Origin::Replaces(id));
                self.leave_teams(old_teams, false);
            }
            Err(_) => {
                self.machine.end_forming();
                self.leave(false);
            }
        }
    }

    /// Carries out the machine's outputs, as the driver does in production.
    pub fn drain(&mut self, world: &mut World) {
        while self.phase != Phase::Ended
            && let Some(output) = self.machine.poll_output()
        {
            match output {
                Output::Peer(to, PeerAction::Send(message)) => {
                    self.send(world, to as usize, Packet::Message(message))
                }
                Output::Peer(peer, PeerAction::Dial) => self.dial(world, peer as usize),
                Output::Peer(peer, PeerAction::Expel(_)) => {
                    if link(&self.links, peer as usize) >= Link::Open {
                        self.send(world, peer as usize, Packet::Expel);
                    }
                    self.cut_off.insert(peer as usize);
                }
                Output::Peer(peer, PeerAction::NoteEnded) => self.lose(peer as usize, Loss::Reset),
                Output::Peer(joiner, PeerAction::Admit) => self.joiners.push(joiner as usize),
                Output::Team(id, event) => {
                    match event {
                        TeamEvent::Limited { limit, .. } => self.team(id).limit = limit,
                        TeamEvent::Aborted(error) => self.team(id).error = Some(error),
                        TeamEvent::Received(..) => self.team(id).unannounced -= 1,
                        TeamEvent::Decided(result) => self.conclude(world, id, result),
                        TeamEvent::Left(result) => {
                            self.errors.extend(result.err());
                            (self.team(id).has_left, self.team(id).running_since) = (true, None);
                        }
                        TeamEvent::Removed { .. } => self.teams.retain(|team| team.id != id),
                        _ => continue,
                    }
                    world.wake(self.id);
                }
                Output::Peer(_, PeerAction::Probe) | Output::Warn(_) => {}
            }
        }
    }

    fn admit(&mut self, world: &mut World, joiner: usize, team: u64, members: &Rc<Members>) {
        match link(&self.links, joiner) >= Link::Open {
            true => self.send(world, joiner, Packet::Admit(team, members.clone())),
            false => _ = self.admitted.insert(joiner, (team, members.clone())),
        }
    }

    fn lose(&mut self, peer: usize, loss: Loss) {
        self.cut_off.insert(peer);
        self.machine.peer_lost(&self.teams, peer as u64, loss, "its channel ended");
    }

    fn dial(&mut self, world: &mut World, peer: usize) {
        if link(&self.links, peer) == Link::Unused {
            self.links.borrow_mut().insert(peer, Link::Dialing);
            world.transmit(self.id, peer, Packet::Open);
        }
    }

    fn send(&mut self, world: &mut World, to: usize, packet: Packet) {
        self.sends_left = self.sends_left.map(|count| count.saturating_sub(1));
        if self.sends_left == Some(0) {
            self.phase = Phase::Ended;
        } else if link(&self.links, to) >= Link::Open {
            world.transmit(self.id, to, packet);
        } else {
            self.dial(world, to);
            self.queued.push((to, packet));
        }
    }
}
