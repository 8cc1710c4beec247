//! Counts of what a team has done on this rank, and of how long it waited for each member.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::Duration;

use strum::{EnumCount, IntoEnumIterator};

use crate::call::{Collective, OperationKind};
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
    /// and on a GPU also `nccl`, `pods(..)` and `host_staging`, of which a rule can name the first.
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
    /// The rank that this one has waited for longest, if it has waited at all.
    ///
    /// Between hosts, data passes through other ranks, so the rank named may have been waiting too.
    /// The true straggler is then the rank whose own waits are the shortest.
    pub fn straggler(&self) -> Option<usize> {
        let waits = self.waited.iter().enumerate().filter(|(_, wait)| !wait.is_zero());
        waits.max_by_key(|&(_, wait)| wait).map(|(rank, _)| rank)
    }

    /// Adds the figures of an internal team, which is one that the library has derived from the
    /// user's team. `in_owner` translates a rank of the internal team into one of the user's.
    pub(crate) fn add(&mut self, other: &Stats, in_owner: impl Fn(usize) -> usize) {
        for (name, usage) in &other.calls {
            self.add_calls(name, *usage);
        }
        for (rule, count) in &other.algorithms {
            *self.algorithms.entry(rule.clone()).or_default() += count;
        }
        other.waited.iter().enumerate().for_each(|(rank, &it)| self.waited[in_owner(rank)] += it);
        self.network_bytes += other.network_bytes;
    }

    fn add_calls(&mut self, name: &'static str, usage: Usage) {
        let sum = self.calls.entry(name).or_default();
        *sum = Usage { count: sum.count + usage.count, bytes: sum.bytes + usage.bytes };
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
///
/// What the fast path counts lies in arrays that are indexed by the collective, so that counting
/// needs no search. [`stats`](Self::stats) joins those with the rest.
pub(crate) struct Counters {
    /// The calls of each collective.
    calls: [Cell<Usage>; Collective::COUNT],
    /// How often the engine has run each collective with each implementation.
    runs: RefCell<Vec<(Collective, Implementation, u64)>>,
    /// How often each collective has finished on the fast path, which is in shared memory.
    fast: [Cell<u64>; Collective::COUNT],
    /// All other figures, including those of the internal teams that this rank has left.
    rest: RefCell<Stats>,
}

impl Counters {
    pub fn new(size: usize) -> Counters {
        let (calls, runs, fast) = Default::default();
        let rest = Stats { waited: vec![Duration::ZERO; size], ..Stats::default() }.into();
        Counters { calls, runs, fast, rest }
    }

    #[inline(always)]
    pub fn count_fast(&self, collective: Collective) {
        self.fast[collective as usize].update(|count| count + 1);
    }

    pub fn count_run(&self, collective: Collective, implementation: Implementation) {
        let mut runs = self.runs.borrow_mut();
        match runs.iter_mut().find(|run| (run.0, run.1) == (collective, implementation)) {
            Some(run) => run.2 += 1,
            None => runs.push((collective, implementation, 1)),
        }
    }

    /// Counts a wait for a message. The control blocks count the waits in shared memory.
    pub fn add_wait(&self, rank: usize, wait: Duration) {
        self.rest.borrow_mut().waited[rank] += wait;
    }

    #[inline(always)]
    pub fn count_call(&self, kind: OperationKind, bytes: usize) {
        match kind {
            OperationKind::Collective(collective) => self.calls[collective as usize]
                .update(|sum| Usage { count: sum.count + 1, bytes: sum.bytes + bytes as u64 }),
            _ => self.count_named(kind, 1, bytes),
        }
    }

    /// Adds to a named call that was counted before its length was known.
    pub fn count_bytes(&self, kind: OperationKind, bytes: usize) {
        self.count_named(kind, 0, bytes);
    }

    fn count_named(&self, kind: OperationKind, count: u64, bytes: usize) {
        if let OperationKind::Named(name) = kind {
            self.rest.borrow_mut().add_calls(name, Usage { count, bytes: bytes as u64 });
        }
    }

    pub fn count_network_bytes(&self, bytes: usize) {
        self.rest.borrow_mut().network_bytes += bytes as u64;
    }

    /// Keeps the figures of an internal team that this rank has left. `in_owner` translates its ranks.
    pub fn retire(&self, internal: &Stats, in_owner: impl Fn(usize) -> usize) {
        self.rest.borrow_mut().add(internal, in_owner);
    }

    /// The figures so far, without the waits in shared memory, which the control blocks keep.
    pub fn stats(&self) -> Stats {
        let Counters { calls, runs, fast, rest } = self;
        let mut stats = rest.borrow().clone();
        for (collective, usage) in Collective::iter().zip(calls).filter(|it| it.1.get().count > 0) {
            stats.add_calls(collective.into(), usage.get());
        }
        let fast = Collective::iter()
            .zip(fast)
            .map(|(it, n)| (it, Implementation::SHARED_MEMORY, n.get()));
        for (collective, implementation, count) in runs.borrow().iter().copied().chain(fast) {
            if count > 0 {
                *stats.algorithms.entry(format!("{collective}={implementation}")).or_default() +=
                    count;
            }
        }
        stats
    }
}
