//! A team's control block: the flags and slots through which its ranks on one host take steps.
//!
//! The control block consists of one *rank block* for each rank, in that rank's own segment. A rank
//! block has a header of counters, followed by a ring of [`DEPTH`] rows. A step uses one row, which
//! has a [`Slot`] for each reader. A rank may reuse a row only once every rank has ended the step
//! that last used it.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use super::sizes::{SHORT_STAGING, Sizes};
use super::staging::StagingRing;
use crate::buffer::{Heap, Published, Span};
use crate::engine::Executor;
use crate::error::{Error, Result};
use crate::group::{Group, LocalRank};
use crate::os::{Caches, prefetch_to_write};
use crate::select::ShmHost;
use crate::transport::shm::ShmPeer;
use crate::transport::shm::doorbell::after_publishing;
use crate::transport::shm::flags::{Counter, Revocations, SequenceFlag};
pub(super) use crate::transport::shm::location::{BufferKind, LINE, Location};
use crate::transport::shm::mapped::{CachePadded, Mapped};
use crate::transport::shm::pair_buffers::PairBuffers;

/// How many steps a rank may be ahead of the slowest rank. Reading the others' step counters costs
/// a cache miss for each, so a deep ring lets a rank that only sends do that seldom.
pub(super) const DEPTH: u64 = 32;
/// The same limit for long steps, whose staging buffers take more memory.
const LONG_DEPTH: u64 = 8;
/// The longest payload that travels in its slot.
pub(super) const INLINE: usize = LINE;

#[repr(C)]
pub(super) struct Header {
    pub counts: CachePadded<Counts>,
    pub revocations: CachePadded<Revocations<AtomicU64>>,
    /// Where ranks share cores, the CPU on which this rank has last waited.
    pub cpu: CachePadded<Counter<AtomicU64>>,
    /// The sizes of this rank's [`Caches`]. All ranks use the first rank's, because they must agree
    /// on the thresholds even if their containers show different caches.
    caches: [Counter<AtomicU64>; 2],
}

#[repr(C)]
pub(super) struct Counts {
    /// The last step in which this rank has finished reading.
    pub steps: Counter<AtomicU64>,
    /// How many collectives this rank has finished. Its peers read this if the rank dies.
    operations: Counter<AtomicU64>,
    /// Where ranks share cores, the last step in which this rank has waited.
    pub waits_in: Counter<AtomicU64>,
}

/// Where a rank publishes for one reader in one step. It takes two cache lines. Readers spin on the
/// second, which holds the sequence flag, and each poll takes that line away from the writer. So
/// the second line is written last, and a very short payload needs only that line.
#[repr(C, align(128))]
pub(super) struct Slot {
    pub payload: UnsafeCell<Payload>,
    pub flag: SequenceFlag<AtomicU64>,
}

#[repr(C)]
pub(super) struct Payload {
    /// Data that is too long for `word`. It starts at the line's start, because a store across two
    /// lines would need both of them at once.
    line: [u8; INLINE],
    /// The data if it fits here, or its [`Location`] if it does not fit in the slot at all.
    word: [u8; BESIDE_FLAG],
    /// The length of the whole block of which this payload is a piece.
    pub total: usize,
    /// The length of the longest block that the sender knows of.
    pub longest: usize,
}

const BESIDE_FLAG: usize = LINE - 3 * size_of::<u64>();

impl Slot {
    /// The address in this slot of a payload of `len` bytes, or of its location if it is longer.
    #[inline(always)]
    pub fn body(&self, len: usize) -> *mut u8 {
        let is_in_line = (BESIDE_FLAG + 1..=INLINE).contains(&len);
        self.payload.get().cast::<u8>().wrapping_add(if is_in_line { 0 } else { INLINE })
    }

    #[inline(always)]
    pub fn location(&self) -> *mut Location {
        self.body(0).cast()
    }

    /// Starts taking the cache lines for a payload of `len` bytes back from their last readers.
    #[inline(always)]
    pub fn prefetch(&self, len: usize) {
        prefetch_to_write(self.body(len));
        prefetch_to_write(self.body(0));
    }
}

/// One rank's part of a control block. It is made first, so that the others can be told its offset.
pub(crate) struct RankBlock(Published);

impl RankBlock {
    /// A rank block for a team of at most `size` ranks.
    pub fn new(local: &LocalRank, size: usize) -> Result<Rc<RankBlock>> {
        let allocate = || {
            let block = Published::new(local.heap.allocate(rank_block_len(size))?);
            // SAFETY: a header is all atomics.
            let header = unsafe { Mapped::<Header>::new(local.heap.segment(), block.offset(), 0) }?;
            let Caches { level_2, victim } = Caches::here();
            header.caches[0].advance_to(level_2 as u64);
            header.caches[1].advance_to(victim as u64);
            Ok(Rc::new(RankBlock(block)))
        };
        allocate().map_err(|error: io::Error| {
            let rank = local.info.borrow().rank;
            Error::system(format_args!("sharing memory on rank {rank}"), error)
        })
    }

    pub fn offset(&self) -> usize {
        self.0.offset()
    }

    /// Lets the memory be freed when the rank block is dropped. No peer may read it any more.
    pub fn retire(&self) {
        self.0.retire();
    }
}

fn rank_block_len(size: usize) -> usize {
    size_of::<Header>() + DEPTH as usize * size * size_of::<Slot>()
}

pub(crate) struct ControlBlock {
    pub(super) rank: usize,
    pub(super) sizes: Sizes,
    pub(super) headers: Vec<Mapped<Header>>,
    shm_peers: Vec<Rc<ShmPeer>>,
    /// Each member's rank in the team. They differ from its own numbers for a subgroup.
    team_ranks: Vec<usize>,
    rank_block: Rc<RankBlock>,
    pub(super) heap: Arc<Heap>,
    pub(super) executor: Rc<Executor>,
    /// One ring for short steps, and one for long steps.
    staging: [StagingRing; 2],
    pub(super) pair_buffers: PairBuffers,
    /// The last step that this rank has ended.
    pub(super) step: Cell<u64>,
    /// The last step that all ranks are known to have ended.
    pub(super) ended_by_all: Cell<u64>,
    /// The last step in which this rank let its peers read a user's buffer in place.
    pub(super) last_zero_copy: Cell<u64>,
    /// Whether a sleeping peer may be waiting for something that this rank has done.
    pub(super) must_wake: Cell<bool>,
    /// The bytes moved since this rank last yielded to the engine.
    pub(super) since_yield: Cell<usize>,
    watched_steps: Cell<[Option<u64>; 2]>,
    /// For each rank, how long this one has waited for it.
    pub(super) waited: Vec<Cell<Duration>>,
    /// The ranks that this one is waiting for now.
    pub(super) awaited: RefCell<Vec<usize>>,
    /// Reused for the inputs of each fold.
    pub(super) addresses: RefCell<Vec<*const u8>>,
    /// The inputs and the output of each fold that a user's operator has yet to do in this step.
    pub(super) deferred_folds: RefCell<Vec<(Vec<Vec<u8>>, Span)>>,
}

impl ControlBlock {
    /// Maps the rank blocks of `members`, which are ranks of `group` with their offsets. The control
    /// block numbers them in this order.
    pub fn new(
        group: &Group,
        rank_block: Rc<RankBlock>,
        members: &[(usize, usize)],
    ) -> io::Result<ControlBlock> {
        let LocalRank { heap, executor, config, .. } = &*group.local;
        let team_ranks = Vec::from_iter(members.iter().map(|member| member.0));
        let rank = team_ranks.iter().position(|&it| it == group.rank).expect("it is a member");
        let shm_peer = |rank| group.peer(rank).and_then(|peer| peer.shm_peer());
        let header = |&(rank, offset): &(usize, usize)| {
            let segment = shm_peer(rank).map_or(heap.segment(), |it| &it.segment);
            // SAFETY: a header is all atomics.
            unsafe { Mapped::new(segment, offset, rank_block_len(members.len())) }
        };
        let headers: Vec<Mapped<Header>> = members.iter().map(header).collect::<io::Result<_>>()?;
        let [level_2, victim] = headers[0].caches.each_ref().map(|size| size.get() as usize);
        // Ranks must agree on the thresholds, so only the members count, as the first one sees them.
        let own = group.local.info.borrow();
        let info = |&rank: &usize| group.peer(rank).map_or(&*own, |peer| &peer.info);
        let is_crowded = info(&team_ranks[0]).is_crowded_by(team_ranks[1..].iter().map(info));
        let host = ShmHost { ranks: members.len(), caches: Caches { level_2, victim }, is_crowded };
        let sizes = Sizes::new(host, &config.algorithms);
        let pair_buffer = if members.len() == 2 { sizes.staging_buffer } else { sizes.share };
        Ok(ControlBlock {
            rank,
            headers,
            shm_peers: team_ranks.iter().filter_map(|&rank| shm_peer(rank).cloned()).collect(),
            team_ranks,
            heap: heap.clone(),
            executor: executor.clone(),
            rank_block,
            staging: [(SHORT_STAGING, DEPTH), (sizes.staging_buffer, LONG_DEPTH)]
                .map(|(capacity, depth)| StagingRing::new(capacity, depth, members.len())),
            pair_buffers: PairBuffers::new(pair_buffer, rank, members.len()),
            sizes,
            step: Cell::new(0),
            ended_by_all: Cell::new(0),
            last_zero_copy: Cell::new(0),
            must_wake: Cell::new(false),
            since_yield: Cell::new(0),
            watched_steps: Cell::default(),
            waited: vec![Cell::default(); members.len()],
            awaited: RefCell::new(Vec::with_capacity(members.len())),
            deferred_folds: RefCell::default(),
            addresses: RefCell::new(vec![std::ptr::null(); members.len()]),
        })
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        self.headers.len()
    }

    /// The slot in which `rank` publishes for `reader`. A rank's slot for itself is read by all.
    #[inline(always)]
    pub(super) fn slot(&self, rank: usize, step: u64, reader: usize) -> &Slot {
        assert!(reader < self.size());
        let index = (step % DEPTH) as usize * self.size() + reader;
        // SAFETY: `new` checked that the slots lie behind the header, and any bits are a slot.
        unsafe { self.headers[rank].address().add(1).cast::<Slot>().add(index).as_ref() }
    }

    /// The staging ring for a step that publishes at most `bytes`.
    #[inline(always)]
    pub(super) fn staging_for(&self, bytes: usize) -> &StagingRing {
        &self.staging[usize::from(bytes > self.staging[0].capacity)]
    }

    #[inline(always)]
    pub(super) fn are_all_past(&self, step: u64) -> bool {
        self.ended_by_all.get() >= step || self.refresh_ended_by_all() >= step
    }

    fn refresh_ended_by_all(&self) -> u64 {
        let steps = self.headers.iter().map(|header| header.counts.0.steps.get());
        self.ended_by_all.set(steps.min().expect("a team has a rank"));
        self.ended_by_all.get()
    }

    pub(super) fn is_past(&self, rank: usize, step: u64) -> bool {
        self.headers[rank].counts.0.steps.get() >= step
    }

    /// How long this rank has waited for each member, which is given by its rank in the team.
    pub fn waits(&self) -> impl Iterator<Item = (usize, Duration)> {
        self.team_ranks.iter().copied().zip(self.waited.iter().map(Cell::get))
    }

    /// The other ranks in `ranks`. The order starts after this rank, so that the ranks do not all
    /// read from the same peer at once.
    #[inline(always)]
    pub(super) fn peers_among(&self, ranks: Range<usize>) -> impl Iterator<Item = usize> + use<> {
        let (count, mut peer) = (ranks.len() - usize::from(ranks.contains(&self.rank)), self.rank);
        (0..count).map(move |_| {
            peer = if ranks.contains(&(peer + 1)) { peer + 1 } else { ranks.start };
            peer
        })
    }

    /// Wakes sleeping peers if this rank has published or ended a step since the last call. It
    /// needs a memory fence, so a rank calls it when it stops working on the control block, and not
    /// between publishing and its first poll.
    #[inline(always)]
    pub(super) fn wake_peers(&self) {
        if self.must_wake.take() {
            let fence = after_publishing::<AtomicU64>();
            for shm_peer in &self.shm_peers {
                shm_peer.wake(&fence);
            }
        }
    }

    /// How much of each block a gatherv carries on the control block. Its senders cannot know how
    /// many rounds the other senders need, so there is one round, and the rest of a longer block
    /// goes as a message.
    pub fn gatherv_head(&self) -> usize {
        self.sizes.staging_buffer
    }

    #[inline(always)]
    pub fn record_completed(&self, operations: u64) {
        self.headers[self.rank].counts.0.operations.advance_to(operations);
    }

    /// How many collectives `rank` has finished.
    pub fn completed_by(&self, rank: usize) -> u64 {
        self.headers[rank].counts.0.operations.get()
    }

    /// Takes a sample of the step counter, and returns whether it is the same as two samples ago.
    pub fn is_stuck(&self) -> bool {
        let [earlier, last] = self.watched_steps.get();
        self.watched_steps.set([last, Some(self.step.get())]);
        earlier == Some(self.step.get())
    }

    /// Tells peers to discard whatever they are reading from the user's buffers. The control block
    /// cannot be used afterwards.
    pub fn revoke_buffers(&self) {
        self.headers[self.rank].revocations.0.revoke();
    }

    /// Lets the memory be freed when the control block is dropped. All peers must have left.
    pub fn retire(&self) {
        self.staging.iter().for_each(StagingRing::retire);
        self.pair_buffers.retire();
        self.rank_block.retire();
    }
}
