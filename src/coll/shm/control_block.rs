//! A team's shared state on one host: for each rank, a ring of rows of cells that it alone writes.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use super::sizes::{SHORT_STAGE, Sizes};
use super::stages::Stages;
use crate::buffer::{Heap, Published, Span};
use crate::engine::Executor;
use crate::error::{Error, Result};
use crate::group::{Group, LocalRank};
use crate::os::{Caches, prefetch_to_write};
use crate::transport::shm::doorbell::after_posting;
use crate::transport::shm::flags::{Counter, Recalls, Stamp};
use crate::transport::shm::host::{Apart, Mapped, ShmPeer};
pub(super) use crate::transport::shm::location::{LINE, Location, Site};
use crate::transport::shm::pair_buffers::PairBuffers;

/// How many steps a rank may be ahead of the slowest. Finding out where the others are takes a
/// cache line from each, so ranks that only send should seldom have to.
pub(super) const DEPTH: u64 = 32;
/// The same for steps that post much, whose stages take more memory.
const LONG_DEPTH: u64 = 8;
/// The longest post that travels in its cell.
pub(super) const INLINE: usize = LINE;

#[repr(C)]
pub(super) struct Header {
    pub counts: Apart<Counts>,
    pub recalls: Apart<Recalls<AtomicU64>>,
    /// Its [`Caches`], on which ranks must agree though containers differ in what they show.
    caches: [Counter<AtomicU64>; 2],
}

#[repr(C)]
pub(super) struct Counts {
    /// The last step whose posts this rank has finished reading.
    pub steps: Counter<AtomicU64>,
    /// Collectives finished, for peers to consult if this rank dies.
    operations: Counter<AtomicU64>,
}

/// Two cache lines. Readers spin on the second, which holds the stamp, and take it from the writer
/// each time, so it is written last, and a very short post needs no other.
#[repr(C, align(128))]
pub(super) struct PostCell {
    pub post: UnsafeCell<Post>,
    pub stamp: Stamp<AtomicU64>,
}

#[repr(C)]
pub(super) struct Post {
    /// The data, from the start. A store across two lines would need both at once.
    line: [u8; INLINE],
    /// The data if it is this short, or its [`Location`] if it is too long for the cell.
    word: [u8; BESIDE_STAMP],
    /// The length of the whole block that this is a piece of.
    pub total: usize,
    /// The length of the longest block that the sender knows of.
    pub longest: usize,
}

const BESIDE_STAMP: usize = LINE - 3 * size_of::<u64>();

impl PostCell {
    /// Where a post of `len` bytes starts in its cell, or where its location does.
    #[inline(always)]
    pub fn body(&self, len: usize) -> *mut u8 {
        let is_in_line = (BESIDE_STAMP + 1..=INLINE).contains(&len);
        self.post.get().cast::<u8>().wrapping_add(if is_in_line { 0 } else { INLINE })
    }

    #[inline(always)]
    pub fn location(&self) -> *mut Location {
        self.body(0).cast()
    }

    /// Starts taking the lines for a post of `len` bytes back from their last readers.
    #[inline(always)]
    pub fn claim(&self, len: usize) {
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

    /// Lets the memory go when the rank block is dropped. No peer may read it any more.
    pub fn retire(&self) {
        self.0.retire();
    }
}

fn rank_block_len(size: usize) -> usize {
    size_of::<Header>() + DEPTH as usize * size * size_of::<PostCell>()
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
    /// For short steps, and for long ones.
    stages: [Stages; 2],
    pub(super) pair_buffers: PairBuffers,
    /// The last step ended.
    pub(super) step: Cell<u64>,
    /// A step whose posts were made by an attempt that did not finish.
    pub(super) attempted: Cell<u64>,
    /// Whether an attempt has ended the first of an allreduce's two steps, but not the second.
    pub(super) is_halfway: Cell<bool>,
    /// A step that all ranks are known to have finished.
    pub(super) horizon: Cell<u64>,
    /// The last step in which peers were pointed at a user's buffer.
    pub(super) exposed: Cell<u64>,
    pub(super) has_news: Cell<bool>,
    /// The bytes moved since the engine last looked up.
    pub(super) since_yield: Cell<usize>,
    watched_steps: Cell<[Option<u64>; 2]>,
    /// For each rank, how long this one has waited for it.
    pub(super) waited: Vec<Cell<Duration>>,
    /// The ranks that keep this one waiting now.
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
        let sizes = Sizes::new(members.len(), Caches { level_2, victim }, &config.algorithms);
        let pair_buffer = if members.len() == 2 { sizes.stage } else { sizes.share };
        Ok(ControlBlock {
            rank,
            headers,
            shm_peers: team_ranks.iter().filter_map(|&rank| shm_peer(rank).cloned()).collect(),
            team_ranks,
            heap: heap.clone(),
            executor: executor.clone(),
            rank_block,
            stages: [(SHORT_STAGE, DEPTH), (sizes.stage, LONG_DEPTH)]
                .map(|(capacity, depth)| Stages::new(capacity, depth, members.len())),
            pair_buffers: PairBuffers::new(pair_buffer, rank, members.len()),
            sizes,
            step: Cell::new(0),
            is_halfway: Cell::new(false),
            attempted: Cell::new(0),
            horizon: Cell::new(0),
            exposed: Cell::new(0),
            has_news: Cell::new(false),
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

    /// In each step `rank` has a cell for each reader. The one for itself is read by all.
    #[inline(always)]
    pub(super) fn cell(&self, rank: usize, step: u64, reader: usize) -> &PostCell {
        assert!(reader < self.size());
        let index = (step % DEPTH) as usize * self.size() + reader;
        // SAFETY: `new` checked that the cells lie behind the header, and any bits are a cell.
        unsafe { self.headers[rank].address().add(1).cast::<PostCell>().add(index).as_ref() }
    }

    /// The stages for a step that posts at most `bytes`.
    #[inline(always)]
    pub(super) fn stages_for(&self, bytes: usize) -> &Stages {
        &self.stages[usize::from(bytes > self.stages[0].capacity)]
    }

    #[inline(always)]
    pub(super) fn are_all_past(&self, step: u64) -> bool {
        self.horizon.get() >= step || self.find_horizon() >= step
    }

    fn find_horizon(&self) -> u64 {
        let steps = self.headers.iter().map(|header| header.counts.0.steps.get());
        self.horizon.set(steps.min().expect("a team has a rank"));
        self.horizon.get()
    }

    pub(super) fn is_past(&self, rank: usize, step: u64) -> bool {
        self.headers[rank].counts.0.steps.get() >= step
    }

    /// How long this rank has waited for each member, which is given by its rank in the team.
    pub fn waits(&self) -> impl Iterator<Item = (usize, Duration)> {
        self.team_ranks.iter().copied().zip(self.waited.iter().map(Cell::get))
    }

    /// The other ranks of `ranks`, starting after this one, so that not all go to one rank at once.
    #[inline(always)]
    pub(super) fn peers_among(&self, ranks: Range<usize>) -> impl Iterator<Item = usize> + use<> {
        (ranks.start.max(self.rank + 1)..ranks.end).chain(ranks.start..ranks.end.min(self.rank))
    }

    /// Wakes sleeping peers if there is something new for them. A rank does this whenever it stops
    /// working on the control block, which keeps the fence off the way from a post to the first look.
    #[inline(always)]
    pub(super) fn ring(&self) {
        if self.has_news.take() {
            let posted = after_posting::<AtomicU64>();
            for shm_peer in &self.shm_peers {
                shm_peer.wake(&posted);
            }
        }
    }

    /// How much of each block a gatherv on the control block carries. Its senders cannot know how many
    /// rounds the others need, so there is one, and the rest of a longer block goes as a message.
    pub fn gatherv_head(&self) -> usize {
        self.sizes.stage
    }

    #[inline(always)]
    pub fn record_completed(&self, operations: u64) {
        self.headers[self.rank].counts.0.operations.advance_to(operations);
    }

    /// How many collectives `rank` has finished.
    pub fn completed_by(&self, rank: usize) -> u64 {
        self.headers[rank].counts.0.operations.get()
    }

    /// Whether no step has ended since the last time but one that this was asked.
    pub fn is_stuck(&self) -> bool {
        let [earlier, last] = self.watched_steps.get();
        self.watched_steps.set([last, Some(self.step.get())]);
        earlier == Some(self.step.get())
    }

    /// Disowns whatever user's buffer peers may still be reading. The control block is then of no more use.
    pub fn revoke_buffers(&self) {
        self.headers[self.rank].recalls.0.recall();
    }

    /// Lets the memory go when the control block is dropped. All peers must have left.
    pub fn retire(&self) {
        self.stages.iter().for_each(Stages::retire);
        self.pair_buffers.retire();
        self.rank_block.retire();
    }
}
