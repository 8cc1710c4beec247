//! The scheduler of a simulated job, and the faults that it can inflict.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use super::process::{Phase, Process};
use super::world::{FIRST_TEAM, Members, Packet, Step, TIMEOUT, World};
use crate::error::Loss;
use crate::fault::{Link, Origin};
use crate::random::Random;

/// A job that is not over after so many timeouts hangs. All passing faults end long before.
const MOST_TIMEOUTS: u32 = 100;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// A rank dies, perhaps halfway through sending a message to all.
    Kill,
    /// A rank dies, and some of what it has sent is lost.
    Reset,
    /// Up to eight ranks in a row die at once, as with their host.
    HostKill,
    /// Such ranks stop, for a while or for good.
    HostFreeze,
    /// Such ranks are cut off from all others.
    HostIsolation,
    /// All ranks that one is linked with die or stop for good.
    Encirclement,
    /// A rank stops, for a while or for good.
    Freeze,
    /// A rank's program stops for a while, but its progress thread still answers.
    Lateness,
    /// The packets from one rank to another are held up, perhaps beyond the timeout.
    Delay,
    /// A rank is cut off from all others.
    Isolation,
    /// The ranks are divided at random.
    Partition,
    /// All cuts end, and what they have held up is delivered.
    Healing,
    /// One rank gives up another for good, and no third knows of it.
    Expulsion,
    Abort,
    Mismatch,
    /// A new process asks to join.
    Join,
}

pub struct Job {
    pub world: World,
    pub processes: Vec<Process>,
    pub random: Random,
    /// The tick until which each process is frozen, and that until which its program is late.
    pub frozen_until: Vec<u32>,
    pub late_until: Vec<u32>,
    /// Channels, each with the tick until which it delivers nothing.
    delays: Vec<((usize, usize), u32)>,
    /// Steps that could not be taken, and are tried again after the next tick.
    held: Vec<Step>,
    /// The processes from here on have not started. They are for joins.
    started: usize,
    ticks: u32,
    /// The faults so far, each with its tick and its victim.
    log: Vec<(u32, Fault, usize)>,
    was_cut_short: bool,
}

impl Job {
    pub fn new(
        random: Random,
        size: usize,
        spares: usize,
        is_sparse: bool,
        deadline: Duration,
    ) -> Job {
        let count = size + spares;
        let mut world = World::new(size, count, is_sparse);
        let process = |id| {
            let near = (0..if is_sparse { 0 } else { count }).filter(|&to| to != id);
            let links = Rc::new(RefCell::new(near.map(|to| (to, Link::Ready)).collect()));
            Process::new(id, links, TIMEOUT / world.pace, deadline)
        };
        let (mut processes, members) =
            (Vec::from_iter((0..count).map(process)), Members::new(0..size));
        for process in &mut processes[..size] {
            process.form(&mut world, FIRST_TEAM, members.clone(), Origin::First);
            process.drain(&mut world);
        }
        // As in production, the programs begin when their ranks are connected with their neighbours.
        while !world.steps.is_empty() {
            for step in std::mem::take(&mut world.steps) {
                let Step::Deliver(from, to) = step else { continue };
                let packet = world.channels.get_mut(&(from, to)).and_then(|it| it.pop_front());
                processes[to].receive(&mut world, from, packet.expect("each step has a packet"));
            }
        }
        (0..size).for_each(|id| world.wake(id));
        let (frozen_until, late_until) = (vec![0; count], vec![0; count]);
        let (delays, held, ticks, log, was_cut_short) = Default::default();
        Job {
            world,
            processes,
            random,
            frozen_until,
            late_until,
            delays,
            held,
            started: size,
            ticks,
            log,
            was_cut_short,
        }
    }

    /// The processes that have started and not ended.
    pub fn living(&self) -> impl Iterator<Item = &Process> {
        self.processes[..self.started].iter().filter(|process| process.phase != Phase::Ended)
    }

    /// Takes one of the steps that are due, or lets a tick pass. Returns false once the job is over.
    pub fn step(&mut self) -> bool {
        // Now and then a tick overtakes the packets in flight, but never two ticks in a row.
        let is_cut_short = !self.was_cut_short && self.random.below(8 * self.started.pow(2)) == 0;
        if self.world.steps.is_empty() || is_cut_short {
            self.was_cut_short = is_cut_short;
            return self.tick();
        }
        let step = self.world.steps.swap_remove(self.random.below(self.world.steps.len()));
        let (Step::Deliver(_, id) | Step::Run(id)) = step;
        let is_held = match step {
            Step::Run(_) => self.late_until[id] > self.ticks,
            Step::Deliver(from, _) => {
                self.world.sides[from] != self.world.sides[id]
                    || self
                        .delays
                        .iter()
                        .any(|&(channel, until)| channel == (from, id) && until > self.ticks)
            }
        };
        let (world, process) = (&mut self.world, &mut self.processes[id]);
        match step {
            Step::Run(_) if is_held || self.frozen_until[id] > self.ticks => {}
            _ if is_held || self.frozen_until[id] > self.ticks && process.phase != Phase::Ended => {
                self.held.push(step)
            }
            Step::Run(_) => process.run(world),
            Step::Deliver(from, _) => {
                match (world.channels.entry((from, id)).or_default().pop_front(), process.phase) {
                    // The dial is refused.
                    (Some(Packet::Open), Phase::Ended) => {
                        world.transmit(id, from, Packet::End(Loss::Reset))
                    }
                    (_, Phase::Ended) | (None, _) => {}
                    (Some(packet), _) => process.receive(world, from, packet),
                }
            }
        }
        self.close_channels_if_ended(id, Loss::Ended);
        true
    }

    pub fn finish(&mut self) {
        while self.step() {}
    }

    fn tick(&mut self) -> bool {
        let is_waiting = |it: &&Process| {
            it.phase != Phase::Idle
                && self.frozen_until[it.id] < MOST_TIMEOUTS * self.world.pace
                && !self.world.lobby.contains(&it.id)
        };
        let Some(waiting) = self.living().find(is_waiting) else { return false };
        assert!(
            self.ticks < MOST_TIMEOUTS * self.world.pace,
            "rank {} hangs in {:?} after {:?}",
            waiting.id,
            waiting.phase,
            self.log
        );
        self.ticks += 1;
        self.world.steps.append(&mut self.held);
        for id in 0..self.started {
            if self.frozen_until[id] <= self.ticks && self.processes[id].phase != Phase::Ended {
                self.processes[id].tick(&mut self.world);
                self.world.wake(id);
                self.close_channels_if_ended(id, Loss::Ended);
            }
        }
        true
    }

    pub fn kill(&mut self, id: usize, loss: Loss) {
        self.processes[id].phase = Phase::Ended;
        self.close_channels_if_ended(id, loss);
    }

    fn close_channels_if_ended(&mut self, id: usize, loss: Loss) {
        if self.processes[id].phase == Phase::Ended && self.world.ends[id].is_none() {
            self.world.ends[id] = Some(loss);
            self.world.is_lossy |= loss == Loss::Reset;
            for &to in self.processes[id].links.borrow().keys() {
                if loss == Loss::Reset {
                    let channel = self.world.channels.entry((id, to)).or_default();
                    channel.truncate(self.random.below(channel.len() + 1));
                }
                self.world.transmit(id, to, Packet::End(loss));
            }
        }
    }

    /// The most peers with which any process has had a connection, or has begun to make one.
    pub fn most_connections(&self) -> usize {
        self.processes.iter().map(|process| process.links.borrow().len()).max().unwrap_or(0)
    }

    pub fn inflict(&mut self, fault: Fault) {
        // Half of the faults hit the likely leader, because that is where the danger is.
        let victim = match self.random.below(2) {
            0 => self.living().next().map_or(0, |process| process.id),
            _ => self.random.below(self.started),
        };
        let (until, other) = (
            self.ticks + self.random.below(6 * self.world.pace as usize) as u32,
            self.random.below(self.started),
        );
        self.log.push((self.ticks, fault, victim));
        let is_running = self.frozen_until[victim] <= self.ticks;
        self.world.is_lossy |=
            matches!(fault, Fault::Isolation | Fault::HostIsolation | Fault::Partition);
        let host = victim..self.started.min(victim + 1 + other % 8);
        match fault {
            Fault::HostKill => host.for_each(|id| self.kill(id, Loss::Ended)),
            Fault::HostFreeze => self.frozen_until[host].fill(self.random.pick(&[until, u32::MAX])),
            Fault::HostIsolation => self.world.sides[host].fill(2 + victim),
            Fault::Encirclement => {
                let links = self.processes[victim].links.borrow().clone();
                for id in links.into_keys() {
                    match self.random.below(2) {
                        0 => self.kill(id, Loss::Ended),
                        _ => self.frozen_until[id] = u32::MAX,
                    }
                }
            }
            Fault::Kill if self.random.below(2) == 0 => {
                self.processes[victim].sends_left = Some(1 + other)
            }
            Fault::Kill => self.kill(victim, Loss::Ended),
            Fault::Reset => self.kill(victim, Loss::Reset),
            Fault::Freeze => {
                self.frozen_until[victim] = self.random.pick(&[until, until, u32::MAX])
            }
            Fault::Lateness => self.late_until[victim] = until,
            Fault::Delay => self.delays.push(((victim, other), until)),
            Fault::Isolation => self.world.sides[victim] = 2 + victim,
            Fault::Partition => self.world.sides.fill_with(|| self.random.below(2)),
            Fault::Healing => self.world.sides.fill(0),
            Fault::Abort if is_running => self.processes[victim].abort(&mut self.world),
            Fault::Mismatch => self.processes[victim].deviates = true,
            Fault::Join if self.started < self.processes.len() => {
                self.world.lobby.push(self.started);
                self.started += 1;
            }
            Fault::Expulsion
                if is_running && victim != other && self.world.ends[victim].is_none() =>
            {
                self.processes[victim].expel(&mut self.world, other)
            }
            Fault::Abort | Fault::Expulsion | Fault::Join => {}
        }
        self.close_channels_if_ended(victim, Loss::Ended);
    }
}
