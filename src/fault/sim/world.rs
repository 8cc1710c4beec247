//! What lies between the simulated ranks: the network, and the record of what they have decided.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::{Loss, Rank};
use crate::fault::agreement::Decision;
use crate::fault::message::TeamMessage;
use crate::fault::table::RankSet;
use crate::fault::{Message, Roster, Successor};

pub const FIRST_TEAM: u64 = 1;
pub const TIMEOUT: Duration = Duration::from_secs(1);

/// The old ranks that survive, whether joiners are admitted, and the count of completed collectives.
type Agreed = (RankSet, bool, u64);

/// The processes of a team. All its ranks share this, or a large job would not fit in memory.
pub struct Members {
    pub processes: Vec<usize>,
    pub roster: Arc<Roster>,
}

impl Members {
    pub fn new(processes: impl IntoIterator<Item = usize>) -> Rc<Members> {
        let processes = Vec::from_iter(processes);
        let name = |(in_team, &in_job): (usize, &usize)| (in_job as u64, Rank { in_team, in_job });
        let roster = Roster::new(processes.iter().enumerate().map(name).collect());
        Rc::new(Members { processes, roster })
    }
}

#[derive(Clone)]
pub enum Packet {
    /// A dial, or the answer to one.
    Open,
    /// Follows the messages with which a channel begins.
    Ready,
    Message(Message),
    /// With the id and the members of the joiner's team.
    Admit(u64, Rc<Members>),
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
    /// So many ticks make a timeout. A large job needs more, as gossip goes one hop in a tick.
    pub pace: u32,
    /// Whether each program ends with its first `shrink`.
    pub stops_at_decision: bool,
    /// The packets in flight, by sender and receiver.
    pub channels: FxHashMap<(usize, usize), VecDeque<Packet>>,
    /// How many messages of the machine each process has sent, and their bytes.
    pub sent: Vec<(usize, usize)>,
    pub has_had_roll_call: bool,
    /// The steps that are due, in no order.
    pub steps: Vec<Step>,
    /// Two processes reach each other only if they are on the same side.
    pub sides: Vec<usize>,
    /// How each process has ended, once it has.
    pub ends: Vec<Option<Loss>>,
    /// The processes from here on are for joins.
    pub first_joiner: usize,
    /// The joiners that no team has invited yet.
    pub lobby: Vec<usize>,
    /// By team and process, how many collectives the process had finished when it began to recover.
    pub completed: FxHashMap<(u64, usize), u64>,
    pub decisions: FxHashMap<u64, Decision>,
    /// Each team's successor, with what was agreed on.
    successors: FxHashMap<u64, (Agreed, Rc<Members>)>,
    derived: FxHashMap<u64, Rc<Members>>,
    invitations: FxHashMap<u64, Vec<usize>>,
    /// By fingerprint, the processes that have begun each collective.
    posted: FxHashMap<u64, FxHashSet<usize>>,
    /// Whether any collective's data may have been held up or lost.
    pub is_lossy: bool,
}

impl World {
    pub fn new(size: usize, count: usize, is_sparse: bool) -> World {
        let (sides, ends, sent) = (vec![0; count], vec![None; count], vec![(0, 0); count]);
        let pace = if count < 10 { 4 } else { 32 };
        World { is_sparse, pace, first_joiner: size, sides, ends, sent, ..World::default() }
    }

    pub fn transmit(&mut self, from: usize, to: usize, packet: Packet) {
        if let Packet::Message(message) = &packet {
            let bytes =
                postcard::experimental::serialized_size(message).expect("it can be encoded");
            self.sent[from] = (self.sent[from].0 + 1, self.sent[from].1 + bytes);
            self.has_had_roll_call |=
                matches!(message, Message::Team { body: TeamMessage::RollCall(_), .. });
        }
        self.channels.entry((from, to)).or_default().push_back(packet);
        self.steps.push(Step::Deliver(from, to));
    }

    pub fn wake(&mut self, process: usize) {
        self.steps.push(Step::Run(process));
    }

    pub fn post(&mut self, fingerprint: u64, process: usize, members: &[usize]) {
        let posted = self.posted.entry(fingerprint).or_default();
        posted.insert(process);
        if posted.len() == members.len() {
            members.iter().for_each(|&member| self.wake(member));
        }
    }

    pub fn have_all_posted(&self, fingerprint: u64, members: &[usize]) -> bool {
        self.posted[&fingerprint].len() == members.len()
    }

    /// A member whose data does not reach the process `to`. A process that is reset takes its data for
    /// every other receiver with it, so a collective may succeed on some ranks and fail on the rest.
    pub fn missing(&self, members: &[usize], to: usize) -> Option<usize> {
        let is_missing = |&from: &usize| {
            self.sides[from] != self.sides[to]
                || self.ends[from] == Some(Loss::Reset) && !to.is_multiple_of(2)
        };
        self.is_lossy.then(|| members.iter().copied().find(is_missing))?
    }

    /// The members of a team from `split`: those of `parent` that are even or odd as `process` is.
    pub fn split(&mut self, team: u64, parent: &[usize], process: usize) -> Rc<Members> {
        let half = || Members::new(parent.iter().copied().filter(|it| it % 2 == process % 2));
        self.derived.entry(team).or_insert_with(half).clone()
    }

    /// The joiners of a team's `grow`: those in the lobby when the first rank asks.
    pub fn invite(&mut self, team: u64) -> &[usize] {
        self.invitations.entry(team).or_insert_with(|| std::mem::take(&mut self.lobby))
    }

    /// Checks that all who decide, even if they die afterwards, decide alike and rightly.
    pub fn check_decision(&mut self, team: u64, members: &[usize], decision: &Decision) {
        if self.decisions.get(&team) == Some(decision) {
            return;
        }
        let survivors = |it: &Decision| Vec::from_iter(it.survivors.find(0..members.len(), true));
        let counts = survivors(decision).into_iter().map(|it| self.completed[&(team, members[it])]);
        assert_eq!(Some(decision.completed), counts.min());
        for (rank, &process) in members.iter().enumerate() {
            let is_alive = self.ends[process].is_none();
            assert!(!is_alive || !decision.ended.get(rank));
            // In a whole job, a living rank may also have left the team.
            if self.stops_at_decision && is_alive {
                assert_ne!(decision.survivors.get(rank), decision.expelled.get(rank));
            }
        }
        if let Some(earlier) = self.decisions.insert(team, decision.clone()) {
            // The documented limit: the earlier survivors have all ended without being heard.
            let is_unheard = |&rank: &usize| {
                self.ends[members[rank]].is_some_and(|loss| loss == Loss::Reset || self.is_sparse)
            };
            let is_excused = !self.stops_at_decision && survivors(&earlier).iter().all(is_unheard);
            assert!(is_excused, "two decisions: {earlier:?} and {decision:?}");
            self.successors.remove(&team);
        }
    }

    /// Checks that all ranks get the same successor of the team of `old`, and returns its members.
    pub fn check_successor(
        &mut self,
        team: u64,
        old: &[usize],
        successor: Successor,
    ) -> Rc<Members> {
        let Successor { old_ranks, admits_joiners, completed } = successor;
        let joiners = if admits_joiners { &self.invitations[&team][..] } else { &[] };
        let (first, members) = self.successors.entry(team).or_insert_with(|| {
            let survivors = old_ranks.find(0..old.len(), true).map(|rank| old[rank]);
            let members = Members::new(survivors.chain(joiners.iter().copied()));
            ((old_ranks.clone(), admits_joiners, completed), members)
        });
        assert_eq!(*first, (old_ranks, admits_joiners, completed));
        members.clone()
    }
}
