//! The agreement in a simulated network, with seeded faults at every step.

use std::collections::VecDeque;

use super::*;
use crate::sim::Random;

const SEEDS: u64 = 30;

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// A rank dies, perhaps halfway through telling the others something.
    Crash,
    /// As a crash, and what it sent but was not yet delivered is lost.
    Reset,
    /// A rank is cut off from all others.
    Isolation,
    /// The ranks are divided at random.
    Partition,
    /// One rank wrongly finds another silent.
    Suspicion,
    /// What was held up by cuts is delivered after all.
    Healing,
}

#[derive(Clone)]
enum Word {
    Stand(Stand),
    End(Loss),
}

#[derive(Clone, Copy)]
enum Step {
    /// A rank changes its stand, or tells one more rank of it.
    Act(usize),
    Deliver(usize, usize),
    /// The second rank's timeout runs out on the first.
    Suspect(usize, usize),
}

struct Rank {
    agreement: Agreement,
    completed: u64,
    untold: Vec<usize>,
    is_dead: bool,
    /// What it returned to its caller, even if it died afterwards.
    outcome: Option<Ending>,
}

struct Network {
    ranks: Vec<Rank>,
    /// By sender and receiver.
    links: Vec<Vec<VecDeque<Word>>>,
    /// Ranks hear each other only if they are on the same side.
    sides: Vec<usize>,
    random: Random,
}

impl Network {
    fn new(size: usize, seed: u64) -> Network {
        let mut random = Random::new(seed);
        let rank = |rank| Rank {
            agreement: Agreement::new(rank, size),
            completed: random.below(3) as u64,
            untold: Vec::new(),
            is_dead: false,
            outcome: None,
        };
        let ranks = (0..size).map(rank).collect();
        let links = vec![vec![VecDeque::new(); size]; size];
        Network { ranks, links, sides: vec![0; size], random }
    }

    /// Takes one of the steps that are possible. Returns whether there was any.
    fn step(&mut self) -> bool {
        let size = self.ranks.len();
        let mut steps = Vec::new();
        for to in (0..size).filter(|&rank| !self.ranks[rank].is_dead) {
            steps.push(Step::Act(to));
            for from in 0..size {
                if self.sides[from] != self.sides[to] {
                    let is_trusted = self.ranks[to].agreement.losses[from].is_none();
                    steps.extend(is_trusted.then_some(Step::Suspect(from, to)));
                } else if !self.links[from][to].is_empty() {
                    steps.push(Step::Deliver(from, to));
                }
            }
        }
        while !steps.is_empty() {
            match steps.swap_remove(self.random.below(steps.len())) {
                Step::Act(rank) if !self.act(rank) => continue,
                Step::Act(_) => {}
                Step::Suspect(from, to) => self.ranks[to].agreement.lose(from, Loss::Silent),
                Step::Deliver(from, to) => match self.links[from][to].pop_front().unwrap() {
                    Word::Stand(stand) => self.ranks[to].agreement.hear(from, stand),
                    Word::End(loss) => self.ranks[to].agreement.lose(from, loss),
                },
            }
            return true;
        }
        false
    }

    fn act(&mut self, from: usize) -> bool {
        let rank = &mut self.ranks[from];
        if !rank.untold.is_empty() {
            let to = rank.untold.swap_remove(self.random.below(rank.untold.len()));
            self.links[from][to].push_back(Word::Stand(rank.agreement.stand().unwrap().clone()));
        } else if rank.agreement.advance(rank.completed).is_some() {
            rank.untold = rank.agreement.ranks().filter(|&to| to != from).collect();
        } else {
            return false;
        }
        if rank.untold.is_empty() {
            rank.outcome = rank.agreement.stand().unwrap().ending.clone();
        }
        true
    }

    fn inflict(&mut self, fault: Fault) {
        let size = self.ranks.len();
        // Leaders are where the danger is.
        let victim = match self.random.below(2) {
            0 => self.ranks.iter().position(|rank| !rank.is_dead).unwrap_or(0),
            _ => self.random.below(size),
        };
        match fault {
            Fault::Crash => self.kill(victim, Loss::Ended),
            Fault::Reset => self.kill(victim, Loss::Reset),
            Fault::Isolation => self.sides[victim] = size + victim,
            Fault::Partition => self.sides.fill_with(|| self.random.below(2)),
            Fault::Healing => self.sides.fill(0),
            Fault::Suspicion => {
                let accuser = (victim + 1 + self.random.below(size - 1)) % size;
                self.ranks[accuser].agreement.lose(victim, Loss::Silent);
            }
        }
    }

    fn kill(&mut self, rank: usize, loss: Loss) {
        if !std::mem::replace(&mut self.ranks[rank].is_dead, true) {
            for link in &mut self.links[rank] {
                if loss == Loss::Reset {
                    link.truncate(self.random.below(link.len() + 1));
                }
                link.push_back(Word::End(loss));
            }
        }
    }

    fn settle(&mut self) {
        while self.step() {}
    }

    fn living(&self) -> impl Iterator<Item = (usize, &Rank)> {
        self.ranks.iter().enumerate().filter(|(_, rank)| !rank.is_dead)
    }

    /// Checks that all who live have ended, and that all who decided, dead or not, decided alike.
    fn verdict(&self) -> Option<&Verdict> {
        assert!(self.living().all(|(_, rank)| rank.outcome.is_some()), "a rank hangs");
        let mut verdicts = self.ranks.iter().filter_map(|rank| match &rank.outcome {
            Some(Ending::Decided(verdict)) => Some(verdict),
            _ => None,
        });
        let verdict = verdicts.next()?;
        verdicts.for_each(|other| assert_eq!(other, verdict));
        let completed = verdict.survivors.iter().map(|&rank| self.ranks[rank].completed);
        assert_eq!(Some(verdict.completed), completed.min());
        for (rank, _) in self.living() {
            assert_ne!(verdict.survivors.contains(&rank), verdict.expelled.contains(&rank));
        }
        Some(verdict)
    }
}

/// Inflicts one of `faults` before each step of a run in turn, and up to three more soon after.
fn at_every_step(faults: &[Fault], check: impl Fn(&Network)) {
    for (size, seed) in (2..=5).flat_map(|size| (0..SEEDS).map(move |seed| (size, seed))) {
        for first in 0.. {
            let mut network = Network::new(size, seed);
            let is_running = (0..first).all(|_| network.step());
            network.random = Random::new(seed << 32 | first);
            for _ in 0..=network.random.below(4) {
                let fault = network.random.pick(faults);
                network.inflict(fault);
                let pause = network.random.below(4 * size * size);
                (0..pause).all(|_| network.step());
            }
            network.settle();
            let checked =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| check(&network)));
            assert!(checked.is_ok(), "{size} ranks, seed {seed}, first fault at step {first}");
            if !is_running {
                break;
            }
        }
    }
}

#[test]
fn the_living_all_survive_however_many_die() {
    at_every_step(&[Fault::Crash, Fault::Reset], |network| {
        let verdict = network.verdict();
        for (number, rank) in network.living() {
            assert_eq!(rank.outcome, verdict.cloned().map(Ending::Decided));
            assert!(verdict.unwrap().survivors.contains(&number));
        }
    });
}

#[test]
fn no_mix_of_faults_gives_two_verdicts_or_a_hang() {
    use Fault::*;
    at_every_step(&[Crash, Reset, Isolation, Partition, Suspicion, Healing], |network| {
        network.verdict();
    });
}

#[test]
fn only_the_larger_side_of_a_partition_goes_on() {
    for (seed, size) in (0..SEEDS).flat_map(|seed| (2..=6).map(move |size| (seed, size))) {
        let mut network = Network::new(size, seed);
        network.inflict(Fault::Partition);
        network.settle();
        let side = |side| Vec::from_iter((0..size).filter(|&rank| network.sides[rank] == side));
        let majority = [side(0), side(1)].into_iter().find(|side| 2 * side.len() > size);
        assert_eq!(network.verdict().map(|verdict| verdict.survivors.clone()), majority);
    }
}

#[test]
fn ranks_that_died_before_it_began_need_not_be_outvoted() {
    for seed in 0..SEEDS {
        let mut network = Network::new(5, seed);
        network.kill(0, Loss::Ended);
        network.kill(1, Loss::Ended);
        network.sides[2] = 1;
        network.settle();
        let verdict = network.verdict().unwrap();
        assert_eq!((&verdict.survivors[..], &verdict.expelled[..]), (&[3, 4][..], &[2][..]));
    }
}

/// Ranks 0 and 1 see two dead ranks and one silent one, which is running in a team of its own.
#[test]
fn a_minority_does_not_go_on_when_the_majority_has_dwindled() {
    for seed in 0..SEEDS {
        let mut network = Network::new(5, seed);
        network.sides = vec![0, 0, 1, 1, 1];
        (network.ranks[0].is_dead, network.ranks[1].is_dead) = (true, true);
        network.settle();
        (network.ranks[0].is_dead, network.ranks[1].is_dead) = (false, false);
        network.kill(2, Loss::Reset);
        network.kill(3, Loss::Reset);
        network.sides = vec![0, 0, 0, 0, 1];
        network.settle();
        assert_eq!(network.verdict().unwrap().survivors, [2, 3, 4]);
    }
}
