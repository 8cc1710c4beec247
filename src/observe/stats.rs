//! What a team has done on this rank, and whom it waited for.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::Duration;

use strum::{EnumCount, IntoEnumIterator};

use crate::call::Collective;
use crate::call::OperationKind;
use crate::select::Implementation;

/// One rank's figures for one team, since the team formed. See [`Comm::stats`](crate::Comm::stats).
///
/// It prints as a short table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The calls made, finished or not, by name: `"allreduce"`, `"send"` and so on.
    pub calls: BTreeMap<&'static str, Usage>,
    /// How often each algorithm has run, by the [rule](crate::Rules) that would choose
    /// it: `"allreduce=ring"`. It includes the collectives of which other calls are made,
    /// and leaves out those that NCCL or pods carry out.
    pub algorithms: BTreeMap<String, u64>,
    /// For each rank, how long collectives stood waiting for it. Time in which they waited for
    /// several ranks counts for each. Waits of a few microseconds are not timed.
    pub waited: Vec<Duration>,
    /// The bytes of data that this rank has sent through UCX.
    pub network_bytes: u64,
}

/// How much one kind of call was used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The number of calls.
    pub count: u64,
    /// The sum of their sizes, each being that of the longer of its buffers on this rank.
    pub bytes: u64,
}

impl Stats {
    /// The rank that this one has waited for longest, if for any.
    ///
    /// Between hosts, data passes through other ranks, so that one may have been waiting in turn.
    /// The true straggler is then the rank whose own waits are the shortest.
    pub fn straggler(&self) -> Option<usize> {
        let waits = self.waited.iter().enumerate().filter(|(_, wait)| !wait.is_zero());
        waits.max_by_key(|&(_, wait)| wait).map(|(rank, _)| rank)
    }
}

impl Stats {
    /// Adds the figures of an internal team, whose ranks `in_owner` translates.
    pub(crate) fn add(&mut self, other: &Stats, in_owner: impl Fn(usize) -> usize) {
        for (name, usage) in &other.calls {
            let sum = self.calls.entry(name).or_default();
            *sum = Usage { count: sum.count + usage.count, bytes: sum.bytes + usage.bytes };
        }
        for (rule, count) in &other.algorithms {
            *self.algorithms.entry(rule.clone()).or_default() += count;
        }
        other.waited.iter().enumerate().for_each(|(rank, &it)| self.waited[in_owner(rank)] += it);
        self.network_bytes += other.network_bytes;
    }
}

impl Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, Usage { count, bytes }) in &self.calls {
            writeln!(f, "{name:<18} {count:>10} calls {bytes:>15} bytes")?;
        }
        for (rank, wait) in self.waited.iter().enumerate().filter(|(_, wait)| !wait.is_zero()) {
            writeln!(f, "waited {wait:.1?} for rank {rank}")?;
        }
        write!(f, "sent {} bytes over the network", self.network_bytes)
    }
}

/// One rank's running figures for one team.
pub(crate) struct Counters {
    /// Each collective at its own number, so that the fast path need not search. Then other calls.
    calls: RefCell<Vec<(&'static str, Usage)>>,
    /// For messages. Boards keep their own.
    waited: Vec<Cell<Duration>>,
    network_bytes: Cell<u64>,
    /// How often the engine has run each collective in each way.
    runs: RefCell<Vec<(Collective, Implementation, u64)>>,
    /// How often each collective has finished on the fast path, which is in shared memory.
    fast: [Cell<u64>; Collective::COUNT],
    /// The figures of the internal teams that this rank has left.
    retired: RefCell<Stats>,
}

impl Counters {
    pub fn new(size: usize) -> Counters {
        let calls = Collective::iter().map(|collective| (collective.into(), Usage::default()));
        let (calls, waited) = (RefCell::new(calls.collect()), vec![Cell::default(); size]);
        let (network_bytes, runs, fast) = Default::default();
        let retired = Stats { waited: vec![Duration::ZERO; size], ..Stats::default() }.into();
        Counters { calls, waited, network_bytes, runs, fast, retired }
    }

    #[inline(always)]
    pub fn count_fast(&self, collective: Collective) {
        self.fast[collective as usize].update(|count| count + 1);
    }

    pub fn count_run(&self, collective: Collective, choice: Implementation) {
        let mut runs = self.runs.borrow_mut();
        match runs.iter_mut().find(|run| (run.0, run.1) == (collective, choice)) {
            Some(run) => run.2 += 1,
            None => runs.push((collective, choice, 1)),
        }
    }

    #[inline]
    pub fn add_wait(&self, rank: usize, wait: Duration) {
        self.waited[rank].update(|sum| sum + wait);
    }

    #[inline(always)]
    pub fn count_call(&self, kind: OperationKind, bytes: usize) {
        self.count(kind, 1, bytes);
    }

    /// Adds to a call that was counted before its length was known.
    pub fn count_bytes(&self, kind: OperationKind, bytes: usize) {
        self.count(kind, 0, bytes);
    }

    #[inline(always)]
    fn count(&self, kind: OperationKind, count: u64, bytes: usize) {
        let calls = &mut *self.calls.borrow_mut();
        let index = match kind {
            OperationKind::Collective(collective) => collective as usize,
            OperationKind::Named(name) => {
                calls.iter().position(|it| it.0 == name).unwrap_or_else(|| {
                    calls.push((name, Usage::default()));
                    calls.len() - 1
                })
            }
            OperationKind::Refused => return,
        };
        calls[index].1.count += count;
        calls[index].1.bytes += bytes as u64;
    }

    #[inline]
    pub fn count_network_bytes(&self, bytes: usize) {
        self.network_bytes.update(|sum| sum + bytes as u64);
    }

    /// Keeps the figures of an internal team that this rank has left. `in_owner` translates its ranks.
    pub fn retire(&self, internal: &Stats, in_owner: impl Fn(usize) -> usize) {
        self.retired.borrow_mut().add(internal, in_owner);
    }

    /// The figures so far, but for the waits in shared memory, which the control blocks keep.
    pub fn stats(&self) -> Stats {
        let Counters { calls, waited, network_bytes, runs, fast, retired } = self;
        let calls = calls.borrow().iter().copied().filter(|call| call.1.count > 0).collect();
        let fast = Collective::iter()
            .zip(fast)
            .map(|(it, n)| (it, Implementation::SHARED_MEMORY, n.get()));
        let mut algorithms = BTreeMap::new();
        for (collective, choice, count) in runs.borrow().iter().copied().chain(fast) {
            if count > 0 {
                *algorithms.entry(format!("{collective}={choice}")).or_default() += count;
            }
        }
        let waited = waited.iter().map(Cell::get).collect();
        let mut stats = Stats { calls, algorithms, waited, network_bytes: network_bytes.get() };
        stats.add(&retired.borrow(), |rank| rank);
        stats
    }
}
