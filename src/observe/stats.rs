//! Counts of what a team has done on this rank, and of how long it waited for each member.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{EnumCount, IntoEnumIterator};

use crate::call::{Collective, OperationKind};
use crate::select::Implementation;

/// One rank's figures for one team, since the team formed. See [`Comm::stats`](crate::Comm::stats).
///
/// It prints as a short table, and is serialisable.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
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
    /// Neither are waits for tagged messages, or inside NCCL.
    pub waited: Vec<Duration>,
    /// The bytes of data that this rank has sent through TCP or UCX, but not through UCC.
    pub network_bytes: u64,
    /// The messages that this rank has sent. A send that waits for its receiver counts once it has ended.
    pub sent: Usage,
    /// The messages that have reached a receive. Each counts once, even if that receive is dropped.
    pub received: Usage,
    /// What is waiting at this moment.
    pub queues: Queues,
    /// How many teams the library has at this moment for its own calls, such as those on gradients. All
    /// other figures include theirs.
    pub internal_teams: u64,
}

/// The lengths of a rank's queues at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Queues {
    /// The collectives that have been called and have not ended, not counting those of keyed teams.
    pub collectives: u64,
    /// The receives that have no message yet.
    pub posted_receives: u64,
    /// The sends that wait for credit from their receivers.
    pub blocked_sends: u64,
    /// The messages that this rank has taken in from the transport, and that have no receive yet.
    pub unexpected_messages: u64,
    /// The sum of their lengths. The data of a long message stays with its sender meanwhile.
    pub unexpected_bytes: u64,
}

impl Queues {
    fn add(&mut self, other: Queues) {
        self.collectives += other.collectives;
        self.posted_receives += other.posted_receives;
        self.blocked_sends += other.blocked_sends;
        self.unexpected_messages += other.unexpected_messages;
        self.unexpected_bytes += other.unexpected_bytes;
    }
}

/// How many calls or messages of one kind there were, and how large.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// Their number.
    pub count: u64,
    /// The sum of their sizes. A call's size is that of the longer of its buffers on this rank.
    pub bytes: u64,
}

impl Usage {
    #[inline(always)]
    fn one(bytes: usize) -> Usage {
        Usage { count: 1, bytes: bytes as u64 }
    }

    #[inline(always)]
    fn plus(self, other: Usage) -> Usage {
        Usage { count: self.count + other.count, bytes: self.bytes + other.bytes }
    }

    #[inline(always)]
    fn minus(self, other: Usage) -> Usage {
        Usage { count: self.count - other.count, bytes: self.bytes - other.bytes }
    }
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

    /// Adds the figures of another team, whose ranks `translate` turns into those of these figures.
    pub(crate) fn add(&mut self, other: &Stats, translate: impl Fn(usize) -> usize) {
        for (name, usage) in &other.calls {
            self.add_calls(name, *usage);
        }
        for (rule, count) in &other.algorithms {
            *self.algorithms.entry(rule.clone()).or_default() += count;
        }
        for (rank, &wait) in (0..).map(translate).take(other.waited.len()).zip(&other.waited) {
            self.waited.resize(self.waited.len().max(rank + 1), Duration::ZERO);
            self.waited[rank] += wait;
        }
        self.network_bytes += other.network_bytes;
        self.sent = self.sent.plus(other.sent);
        self.received = self.received.plus(other.received);
        self.queues.add(other.queues);
        self.internal_teams += other.internal_teams;
    }

    fn add_calls(&mut self, name: &'static str, usage: Usage) {
        let sum = self.calls.entry(name).or_default();
        *sum = sum.plus(usage);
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
        for (name, Usage { count, bytes }) in [("sent", self.sent), ("received", self.received)] {
            if count > 0 {
                writeln!(f, "{name} {count} messages of {bytes} bytes in all")?;
            }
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
    /// The other calls. A team makes few kinds of them, so they are found by the address of their name.
    named: RefCell<Vec<(&'static str, Usage)>>,
    sent: Cell<Usage>,
    received: Cell<Usage>,
    /// The messages that dropped receives have put back, after they were counted as received.
    returned: Cell<Usage>,
    /// All other figures, including those of the internal teams that this rank has left.
    rest: RefCell<Stats>,
}

impl Counters {
    pub fn new(size: usize) -> Counters {
        let (calls, runs, fast, named, sent, received, returned) = Default::default();
        let rest = Stats { waited: vec![Duration::ZERO; size], ..Stats::default() }.into();
        Counters { calls, runs, fast, named, sent, received, returned, rest }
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
            OperationKind::Collective(collective) => {
                self.calls[collective as usize].update(|sum| sum.plus(Usage::one(bytes)))
            }
            _ => self.count_named(kind, 1, bytes),
        }
    }

    /// Adds to a named call that was counted before its length was known.
    pub fn count_bytes(&self, kind: OperationKind, bytes: usize) {
        self.count_named(kind, 0, bytes);
    }

    #[inline]
    fn count_named(&self, kind: OperationKind, count: u64, bytes: usize) {
        let OperationKind::Named(name) = kind else { return };
        let (mut named, usage) = (self.named.borrow_mut(), Usage { count, bytes: bytes as u64 });
        match named.iter_mut().find(|it| std::ptr::eq(it.0, name)) {
            Some((_, sum)) => *sum = sum.plus(usage),
            None => named.push((name, usage)),
        }
    }

    #[inline]
    pub fn count_sent(&self, bytes: usize) {
        self.sent.update(|sum| sum.plus(Usage::one(bytes)));
    }

    /// A message that has been put back was counted the first time. Prometheus takes a counter that
    /// falls for a restart, so the surplus is set off against later messages.
    #[inline]
    pub fn count_received(&self, bytes: usize) {
        let (one, surplus) = (Usage::one(bytes), self.returned.get());
        let offset = Usage { count: surplus.count.min(1), bytes: surplus.bytes.min(one.bytes) };
        self.returned.set(surplus.minus(offset));
        self.received.update(|sum| sum.plus(one.minus(offset)));
    }

    pub fn count_returned(&self, bytes: usize) {
        self.returned.update(|sum| sum.plus(Usage::one(bytes)));
    }

    pub fn count_network_bytes(&self, bytes: usize) {
        self.rest.borrow_mut().network_bytes += bytes as u64;
    }

    /// Keeps the figures of a team that this rank has left, but not its queues. `translate` maps its ranks.
    pub fn retire(&self, team: Stats, translate: impl Fn(usize) -> usize) {
        let team = Stats { queues: Queues::default(), internal_teams: 0, ..team };
        self.rest.borrow_mut().add(&team, translate);
    }

    /// The figures so far, without the waits in shared memory, which the control blocks keep.
    pub fn stats(&self) -> Stats {
        let Counters { calls, runs, fast, named, sent, received, rest, .. } = self;
        let mut stats = rest.borrow().clone();
        stats.sent = stats.sent.plus(sent.get());
        stats.received = stats.received.plus(received.get());
        named.borrow().iter().for_each(|&(name, usage)| stats.add_calls(name, usage));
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
