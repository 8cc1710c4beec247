//! What lies between the simulated ranks: the network, and the record of what they have decided.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::Loss;
use crate::fault::Message;
use crate::fault::agreement::Decision;

pub const FIRST_TEAM: u64 = 1;
pub const TICK: Duration = Duration::from_millis(250);
pub const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub enum Packet {
    /// A dial, or the answer to one.
    Open,
    /// Follows the messages with which a channel begins.
    Ready,
    Message(Message),
    /// With the id and the members of the joiner's team.
    Admit(u64, Vec<usize>),
    Expel,
    End(Loss),
}

#[derive(Clone, Copy)]
pub enum Step {
    /// Delivers the oldest packet from the first process to the second.
    Deliver(usize, usize),
    Run(usize),
}

#[derive(Default)]
pub struct World {
    pub is_sparse: bool,
    /// Whether each program ends with its first `shrink`.
    pub stops_at_decision: bool,
    /// The packets in flight, by sender and receiver.
    pub channels: Vec<Vec<VecDeque<Packet>>>,
    /// The steps that are due, in no order.
    pub steps: Vec<Step>,
    /// Two processes reach each other only if they are on the same side.
    pub sides: Vec<usize>,
    /// How each process has ended, once it has.
    pub ends: Vec<Option<Loss>>,
    /// The joiners that no team has invited yet.
    pub lobby: Vec<usize>,
    /// By team and process, how many collectives the process had finished when it began to recover.
    pub completed: FxHashMap<(u64, usize), u64>,
    pub decisions: FxHashMap<u64, Decision>,
    /// The members of each team's successor, and the count of collectives that they agreed on.
    pub successors: FxHashMap<u64, (Vec<usize>, u64)>,
    invitations: FxHashMap<u64, Vec<usize>>,
    /// The fingerprints of the collectives that each process has begun.
    posted: FxHashSet<(u64, usize)>,
}

impl World {
    pub fn new(count: usize, is_sparse: bool) -> World {
        let channels = vec![vec![VecDeque::new(); count]; count];
        World {
            is_sparse,
            channels,
            sides: vec![0; count],
            ends: vec![None; count],
            ..World::default()
        }
    }

    pub fn transmit(&mut self, from: usize, to: usize, packet: Packet) {
        self.channels[from][to].push_back(packet);
        self.steps.push(Step::Deliver(from, to));
    }

    pub fn wake(&mut self, process: usize) {
        self.steps.push(Step::Run(process));
    }

    pub fn post(&mut self, fingerprint: u64, process: usize, members: &[usize]) {
        self.posted.insert((fingerprint, process));
        if members.iter().all(|&member| self.posted.contains(&(fingerprint, member))) {
            members.iter().for_each(|&member| self.wake(member));
        }
    }

    /// A process that is reset takes its data for every other receiver with it, so a collective
    /// may succeed on some ranks and fail on the rest.
    pub fn has_arrived(&self, fingerprint: u64, from: usize, to: usize) -> bool {
        self.posted.contains(&(fingerprint, from))
            && self.sides[from] == self.sides[to]
            && (self.ends[from] != Some(Loss::Reset) || to.is_multiple_of(2))
    }

    /// The joiners of a team's `grow`: those in the lobby when the first rank asks.
    pub fn invite(&mut self, team: u64) -> &[usize] {
        self.invitations.entry(team).or_insert_with(|| std::mem::take(&mut self.lobby))
    }

    /// Checks that all who decide, even if they die afterwards, decide alike and rightly.
    pub fn check_decision(&mut self, team: u64, members: &[usize], decision: &Decision) {
        let counts = decision.survivors.iter().map(|&rank| self.completed[&(team, members[rank])]);
        assert_eq!(Some(decision.completed), counts.min());
        // In a whole job, a living rank may also have left the team.
        for rank in
            (0..members.len()).filter(|&it| self.stops_at_decision && self.ends[it].is_none())
        {
            assert_ne!(decision.survivors.contains(&rank), decision.expelled.contains(&rank));
        }
        if let Some(earlier) =
            self.decisions.insert(team, decision.clone()).filter(|it| it != decision)
        {
            // The documented limit: the earlier survivors have all ended without being heard.
            let is_unheard = |&rank: &usize| {
                self.ends[members[rank]].is_some_and(|loss| loss == Loss::Reset || self.is_sparse)
            };
            let is_excused = !self.stops_at_decision && earlier.survivors.iter().all(is_unheard);
            assert!(is_excused, "two decisions: {earlier:?} and {decision:?}");
            self.successors.remove(&team);
        }
    }

    pub fn check_successor(&mut self, team: u64, members: &[usize], completed: u64) {
        let successor = (members.to_vec(), completed);
        assert_eq!(*self.successors.entry(team).or_insert(successor.clone()), successor);
    }
}
