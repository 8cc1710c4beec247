//! The predicted time of a message algorithm on a [`Link`].
//!
//! The model is LogGP's. An algorithm is a chain of steps, each of which waits for the link's
//! latency. Each message keeps its rank busy for the link's overhead, and each byte takes its time
//! on the link of the busiest host. A long call is cut into segments, of which the first pays for
//! the whole chain, and each later one only for the resource that it uses most.
//!
//! All ranks must compute the same times. So this file uses only the four basic operations on
//! floats, which every processor rounds alike.

use super::algorithm::{Algorithm, Method, SEGMENT};
use super::link::Link;
use crate::call::Collective;
use crate::pattern::{Groups, Ring, rounds};

/// The seconds that a copy or a fold takes for each byte that it reads.
pub(super) const MEMORY: f64 = 1.0 / 10e9;
/// By how much work on a segment slows down if it is too long for the cache.
const UNCACHED: f64 = 1.5;
/// By how much a fold speeds up if two ranks swap a single segment, which then stays in the cache.
const CACHED: f64 = 4.0;
/// Sending so many more bytes keeps a rank as busy as sending one more message does.
const BYTES_PER_OVERHEAD: f64 = 16_384.0;

/// For how many seconds of its link's traffic a switch is taken to have room. TCP loses packets
/// beyond that, and among many flows some then stand still for 200 ms.
const QUEUE: f64 = 8e-3;

/// The ranks that run a message algorithm, and what their messages cost, in seconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Network {
    pub size: usize,
    latency: f64,
    per_message: f64,
    /// A byte's time on this rank's share of its host's link, and on its processor.
    on_link: f64,
    on_processor: f64,
}

pub(crate) struct Prediction {
    pub seconds: f64,
    /// The steps of all segments together.
    pub steps: usize,
}

/// What the busiest rank does for a whole call. Bytes are in units of the call's size.
#[derive(Clone, Copy, Default)]
struct Work {
    /// The steps and messages of each segment.
    steps: usize,
    messages: usize,
    /// The bytes that pass through its link in one direction.
    bytes: f64,
    /// The bytes that other ranks pass on afterwards, before the call ends.
    forwarded: f64,
    /// The bytes that it copies or folds.
    read: f64,
    /// Into how many pieces or blocks the call is cut, before those are cut into segments.
    pieces: usize,
    /// How many ranks it exchanges messages with.
    peers: usize,
}

impl Network {
    /// A team of `size` ranks, each on a host of its own.
    pub fn new(link: Link, size: usize) -> Network {
        let per_message = link.overhead.as_secs_f64();
        Network {
            size,
            latency: link.latency.as_secs_f64(),
            per_message,
            on_link: 8.0 / link.bandwidth as f64,
            on_processor: per_message / BYTES_PER_OVERHEAD,
        }
    }

    /// The same, where so many `ranks` of each host send at once. They divide its bandwidth. About
    /// half of a message's cost lies in the kernel and the card, which they share too.
    pub fn shared_by(self, ranks: usize) -> Network {
        let ranks = ranks as f64;
        let per_message = self.per_message * (1.0 + ranks) / 2.0;
        Network { per_message, on_link: self.on_link * ranks, ..self }
    }

    /// The same for a flat algorithm over hosts of `width` ranks each. What a rank sends within its
    /// host costs next to nothing.
    pub fn flat(self, width: usize) -> Network {
        let shared = self.shared_by(width);
        let crossing =
            self.size.saturating_sub(width).max(1) as f64 / (self.size.max(2) - 1) as f64;
        let (per_message, on_link) = (shared.per_message * crossing, shared.on_link * crossing);
        Network { per_message, on_link, on_processor: self.on_processor * crossing, ..self }
    }

    /// The seconds for one step in which each rank sends `messages` with `bytes` in all.
    pub(super) fn step(&self, messages: usize, bytes: f64) -> f64 {
        self.latency + messages as f64 * self.per_message + bytes * self.per_byte()
    }

    /// How `algorithm` fares in a call of `bytes`.
    pub fn predict(
        &self,
        collective: Collective,
        algorithm: Algorithm,
        bytes: usize,
    ) -> Prediction {
        let work = Work::of(collective, algorithm, self.size);
        let piece = bytes.div_ceil(work.pieces);
        let is_segmented = algorithm.method.is_segmented(collective);
        let segments = work.segments(collective, algorithm, bytes);
        let len = bytes as f64 / segments as f64;
        let slowdown = if is_segmented && piece / segments > SEGMENT { UNCACHED } else { 1.0 };

        // The root of a tree only sends, or only receives.
        let is_tree = matches!(algorithm.method, Method::Knomial | Method::Linear);
        let per_message =
            self.per_message / if is_tree && collective.has_root() { 2.0 } else { 1.0 };
        let (waiting, messages) =
            (work.steps as f64 * self.latency, work.messages as f64 * per_message);
        let on_link = len * work.bytes * self.on_link;
        let on_processor = len * work.bytes * self.on_processor * slowdown;
        let speedup = if self.size == 2 && bytes <= SEGMENT { CACHED } else { 1.0 };
        let reading = len * work.read * MEMORY * slowdown / speedup;
        let forwarding = len * work.forwarded * self.per_byte();
        let first = waiting + on_link.max(on_processor) + forwarding + reading;
        // Two segments are under way at a time, so each can hide only as much as the other takes.
        let later = on_link.max(on_processor + reading).max((waiting + on_link) / 2.0);
        let seconds = first + (segments - 1) as f64 * later + segments as f64 * messages;
        Prediction { seconds, steps: segments * work.steps }
    }

    /// Whether a host sends more at once than the link and the switch's queue hold.
    pub(super) fn overflows(
        &self,
        collective: Collective,
        algorithm: Algorithm,
        bytes: usize,
    ) -> bool {
        let work = Work::of(collective, algorithm, self.size);
        let segments = work.segments(collective, algorithm, bytes);
        let in_a_step = bytes as f64 * work.bytes / (segments * work.steps) as f64;
        segments.min(2) as f64 * in_a_step * self.on_link > QUEUE + 8.0 * self.latency
    }

    /// How many ranks the busiest rank exchanges messages with.
    pub(super) fn peers(&self, collective: Collective, algorithm: Algorithm) -> usize {
        Work::of(collective, algorithm, self.size).peers
    }

    /// How many bytes the link carries during its latency.
    pub(super) fn in_flight(&self) -> usize {
        (self.latency / self.on_link) as usize
    }

    fn per_byte(&self) -> f64 {
        self.on_link.max(self.on_processor)
    }
}

impl Work {
    fn segments(&self, collective: Collective, algorithm: Algorithm, bytes: usize) -> usize {
        match algorithm.method.is_segmented(collective) {
            true => bytes.div_ceil(self.pieces).div_ceil(algorithm.segment).max(1),
            false => 1,
        }
    }

    /// These are the costs that each algorithm's comment states.
    fn of(collective: Collective, algorithm: Algorithm, size: usize) -> Work {
        use {Collective::*, Method::*};
        let (size, folds) = (size.max(2), f64::from(u8::from(collective.folds())));
        let (others, share) = (size - 1, (size - 1) as f64 / size as f64);
        let widths = || rounds(size, algorithm.radix).map(|round| round.hops().count());
        let in_rounds = |bytes: &dyn Fn(usize) -> f64, read: &dyn Fn(f64) -> f64, pieces| {
            let (messages, bytes) = (widths().sum(), bytes(widths().sum()));
            let (steps, read) = (widths().count(), read(bytes));
            // In all but the trees a rank receives from other ranks than it sends to.
            let is_tree =
                algorithm.method == Knomial && !matches!(collective, Scan | ExclusiveScan);
            let peers = if is_tree { messages } else { others.min(2 * messages) };
            Work { steps, messages, bytes, forwarded: 0.0, read, pieces, peers }
        };
        let direct =
            Work { steps: 1, messages: others, pieces: 1, peers: others, ..Work::default() };
        match (collective, algorithm.method) {
            (Barrier | Allreduce, Knomial) | (_, ScatterAllgather | ScatterGather) => {
                Work::in_groups(collective, algorithm, size)
            }
            (Allreduce, _) => {
                let (steps, bytes) = (2 * others, 2.0 * share);
                Work {
                    steps,
                    messages: steps,
                    bytes,
                    read: bytes,
                    pieces: size,
                    peers: 2,
                    ..direct
                }
            }
            (_, Relay) => {
                let forwarded = (others - 1) as f64 / others as f64;
                Work {
                    steps: 2,
                    bytes: 1.0,
                    forwarded,
                    read: 2.0 * folds,
                    pieces: others,
                    ..direct
                }
            }
            (Scan | ExclusiveScan, Linear) => {
                let (steps, forwarded) = (others, (others - 1) as f64);
                Work { steps, messages: 1, bytes: 1.0, forwarded, read: 2.0, peers: 2, pieces: 1 }
            }
            (Fanin | Fanout | Broadcast | Reduce, Linear) => {
                Work { bytes: others as f64, read: folds * size as f64, ..direct }
            }
            (Gather | Scatter, Knomial) => {
                let forwarded = share - widths().next_back().unwrap_or(1) as f64 / size as f64;
                let forwarded = forwarded / algorithm.radix.min(size) as f64;
                Work { forwarded, ..in_rounds(&|_| share, &|_| 1.0, size) }
            }
            (_, Knomial) => in_rounds(&|hops| hops as f64, &|bytes| folds * (bytes + 1.0), 1),
            (Alltoall, Bruck) => {
                let moving = widths().map(|hops| hops as f64 / (hops + 1) as f64).sum();
                in_rounds(&|_| moving, &|bytes| 2.0 * bytes, size)
            }
            (_, Bruck) => in_rounds(&|_| share, &|_| 1.0 + 2.0 * folds, size),
            (_, Method::Ring) => Work { steps: others, bytes: share, peers: 2, ..direct },
            (_, Linear | Pairwise | Shift) => {
                let steps = if collective.folds() { 1 } else { others.div_ceil(algorithm.window) };
                Work { steps, bytes: share, read: folds, pieces: size, ..direct }
            }
        }
    }

    /// The algorithms over k-nomial [`Groups`].
    fn in_groups(collective: Collective, algorithm: Algorithm, size: usize) -> Work {
        let groups = Groups::new(Ring { rank: 0, size }, 0, algorithm.radix);
        let is_scattered = algorithm.method != Method::Knomial;
        let (phases, pieces) = if is_scattered { (2, groups.core) } else { (1, 1) };
        let (mut work, mut held) = (Work { pieces, ..Work::default() }, 1.0);
        for group in groups.rounds() {
            held /= if is_scattered { group.size as f64 } else { 1.0 };
            work.steps += phases;
            work.messages += phases * (group.size - 1);
            work.bytes += held * (phases * (group.size - 1)) as f64;
            work.read += if collective.folds() { held * group.size as f64 } else { 0.0 };
            work.peers += group.size - 1;
        }
        if groups.extra().is_some() {
            let is_both_ways = matches!(collective, Collective::Allreduce | Collective::Barrier);
            work.steps += 1 + usize::from(is_both_ways);
            work.forwarded += f64::from(u8::from(is_both_ways));
            work.messages += 1;
            work.bytes += 1.0;
            work.peers += 1;
        }
        work
    }
}
