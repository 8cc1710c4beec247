//! The collectives in which every round is a single step: each rank publishes a piece of its data,
//! and reads a piece from each of its senders. Readers pull, so a byte crosses between cores once
//! for each reader, after at most one copy by its sender.
//!
//! The fast path inlines all of this into the user's call, where the kind of collective is a
//! constant and most of the branches fall away.

use std::ops::Range;

use super::control_block::{ControlBlock, INLINE};
use super::sizes::{Addressed, Delivery};
use super::step::{ShmCollective, Step};
use crate::buffer::{Blocks, CallerBuffers, Regions, Span};
use crate::call::{Call, Collective, Resume};
use crate::error::{Fallible, Fault};

/// A rank's data for, or from, each rank.
#[derive(Clone, Copy)]
enum Side<'a> {
    Each(&'a Blocks),
    /// The same span for every rank.
    All(Span),
    /// A span for one rank, and nothing for the others.
    Only(usize, Span),
}

impl Side<'_> {
    #[inline(always)]
    fn get(self, rank: usize) -> Span {
        match self {
            Side::Each(blocks) => blocks.get(rank),
            Side::All(span) => span,
            Side::Only(only, span) if only == rank => span,
            Side::Only(..) => Span::EMPTY,
        }
    }

    #[inline(always)]
    fn whole(self) -> Span {
        match self {
            Side::Each(blocks) => blocks.whole,
            Side::All(span) | Side::Only(_, span) => span,
        }
    }

    #[inline(always)]
    fn longest(self) -> usize {
        match self {
            Side::Each(blocks) => blocks.longest(),
            Side::All(span) | Side::Only(_, span) => span.len,
        }
    }
}

pub(super) struct PullExchange<'a> {
    /// The ranks that read this rank's data.
    readers: Range<usize>,
    outgoing: Side<'a>,
    addressed: Addressed,
    delivery: Delivery,
    /// The ranks whose data this rank reads, which may include itself.
    senders: Range<usize>,
    incoming: Side<'a>,
    /// Whether the senders' data is folded into one result, in rank order, and not copied.
    folds: bool,
    /// How much of each block goes in one round.
    piece: usize,
    /// The longest block of any rank, as far as this rank knows so far. It sets the number of
    /// rounds.
    longest: usize,
    /// Whether there is only one round, however long the blocks are. See
    /// [`ControlBlock::gatherv_head`].
    stops_early: bool,
}

impl<'a> PullExchange<'a> {
    /// This rank's part in `call`. `None` for a reduction that is long enough to be sliced.
    #[inline(always)]
    pub fn of(
        collective: Collective,
        call: &'a Call,
        control_block: &ControlBlock,
    ) -> Option<PullExchange<'a>> {
        use Collective::*;
        let Call { root, ref input, ref output, .. } = *call;
        let (rank, limits, all) =
            (control_block.rank, control_block.sizes.of(collective), 0..control_block.size());
        let from_root = matches!(collective, Fanout | Broadcast | Scatter | Scatterv);
        let to_root = matches!(collective, Fanin | Gather | Gatherv | Reduce);
        let folds_whole = matches!(collective, Allreduce | Reduce | Scan | ExclusiveScan);
        let folds = folds_whole || matches!(collective, ReduceScatter | ReduceScatterv);
        if folds_whole && input.whole.len >= limits.thresholds.slices {
            return None;
        }
        let width = if folds { call.width } else { 1 };
        let (outgoing, addressed, piece) = match collective {
            Alltoall | AlltoallInPlace | ReduceScatter
                if input.whole.len <= control_block.sizes.packed
                    && input.longest() <= limits.share_of(width) =>
            {
                let within = Addressed::Within { len: input.whole.len, at: rank * input.longest() };
                (Side::Each(input), within, limits.share_of(width))
            }
            Alltoall | AlltoallInPlace | Alltoallv | Scatter | Scatterv | ReduceScatter
            | ReduceScatterv => (Side::Each(input), Addressed::ToMe, limits.share_of(width)),
            Allgather if control_block.sizes.for_all(input.whole.len) == Addressed::ToMe => {
                (Side::All(input.whole), Addressed::ToMe, limits.share_of(width))
            }
            _ => (Side::All(input.whole), Addressed::ToAll, limits.segment_of(width)),
        };
        let incoming = match collective {
            Broadcast | Scatter | Scatterv => Side::Only(root, output.whole),
            _ if folds => Side::All(output.whole),
            _ => Side::Each(output),
        };
        let senders = match collective {
            _ if from_root => root..root + 1,
            _ if folds_whole => ranks_folded_for(rank, (collective, root), all.len()),
            _ if to_root && rank != root => 0..0,
            _ => all.clone(),
        };
        let readers = match (collective, rank == root) {
            (_, false) if from_root => 0..0,
            (_, true) if to_root => 0..0,
            (Scan | ExclusiveScan, _) => rank + 1..all.end,
            _ => all,
        };
        // Data that is overwritten in the same round must be copied out first. Ranks that only send
        // also copy, so that they can go on without waiting for their readers.
        let is_overwritten = folds_whole || collective == AlltoallInPlace;
        let is_staged = is_overwritten || to_root;
        Some(PullExchange {
            readers,
            outgoing,
            addressed,
            delivery: if is_staged {
                Delivery::Eager
            } else {
                limits.delivery(input.whole.len.max(output.whole.len))
            },
            senders,
            incoming,
            folds,
            piece,
            stops_early: collective == Gatherv,
            longest: outgoing.longest().max(incoming.longest()),
        })
    }

    /// The most that this rank publishes in a round, not counting what fits in slots.
    #[inline(always)]
    pub fn published_bytes(&self, control_block: &ControlBlock) -> usize {
        match (self.outgoing.longest().min(self.piece), self.addressed) {
            (_, Addressed::Within { len, .. }) if len > INLINE => len,
            (_, Addressed::Within { .. }) => 0,
            (piece, _) if piece <= INLINE || self.readers.is_empty() => 0,
            (piece, Addressed::ToAll) => piece,
            (piece, Addressed::ToMe) => piece * (control_block.size() - 1),
        }
    }

    fn blocks_a_round(&self) -> usize {
        let payloads = if self.addressed == Addressed::ToMe { self.readers.len() } else { 1 };
        payloads.max(self.senders.len())
    }

    /// Whether one round is enough, as far as this rank knows so far.
    #[inline(always)]
    pub fn is_one_round(&self) -> bool {
        self.longest <= self.piece
    }

    /// Runs the exchange from `round` on.
    pub async fn run(
        mut self,
        coll: &ShmCollective<'_, impl Regions>,
        mut round: usize,
    ) -> Fallible {
        loop {
            let mut step = coll.step(self.published_bytes(coll.control_block)).await;
            self.publish_round(&mut step, round)?;
            if self.waits_for_all_at_once() {
                step.wait(self.senders.clone(), self.addressed).await;
            }
            if self.folds {
                self.fold_round(&mut step, round)?;
            }
            for peer in self.copied_peers(coll.control_block) {
                if !self.waits_for_all_at_once() {
                    step.wait_among(peer..peer + 1, self.senders.clone(), self.addressed).await;
                }
                self.copy_round(&mut step, peer, round)?;
            }
            step.end().await;
            round += 1;
            if round * self.piece >= self.longest || self.stops_early {
                return Ok(());
            }
            coll.yield_now(self.piece * self.blocks_a_round()).await;
        }
    }

    /// Runs an exchange of [one round](Self::is_one_round) on the fast path.
    #[inline(always)]
    pub fn try_whole(self, coll: ShmCollective<'_, CallerBuffers>) -> Result<(), Resume> {
        // With a constant for a piece that holds any block, the compiler drops all of the cutting.
        let known = self.piece;
        PullExchange { piece: usize::MAX, ..self }.try_round(coll, 0, known)
    }

    /// Runs a round on the fast path. It fails if a sender is late, or if some rank turns out to have
    /// a block that is longer than `known`, so that the exchange needs more rounds.
    #[inline(always)]
    fn try_round(
        mut self,
        coll: ShmCollective<'_, CallerBuffers>,
        round: usize,
        known: usize,
    ) -> Result<(), Resume> {
        let bytes = self.longest * self.senders.len();
        coll.try_whole_step(
            self.published_bytes(coll.control_block),
            #[inline(always)]
            |mut step| {
                // `ok` consumes the result, where `is_err` would leave a call of its destructor.
                let (is_at_once, addressed) = (self.waits_for_all_at_once(), self.addressed);
                if self.publish_round(&mut step, round).ok().is_none()
                    || is_at_once && !step.spin(self.senders.clone(), addressed, bytes)
                    || self.folds && self.fold_round(&mut step, round).ok().is_none()
                {
                    return false;
                }
                for peer in self.copied_peers(coll.control_block) {
                    if !is_at_once && !step.spin(peer..peer + 1, addressed, bytes)
                        || self.copy_round(&mut step, peer, round).ok().is_none()
                    {
                        return false;
                    }
                }
                self.longest <= known && step.try_end()
            },
        )
    }

    /// Short blocks are awaited together, so that their cache misses overlap. Long blocks are copied
    /// one by one, while later ones are still being published.
    #[inline(always)]
    fn waits_for_all_at_once(&self) -> bool {
        self.folds || self.incoming.longest() <= INLINE
    }

    #[inline(always)]
    fn copied_peers(&self, control_block: &ControlBlock) -> impl Iterator<Item = usize> + use<> {
        control_block.peers_among(if self.folds { 0..0 } else { self.senders.clone() })
    }

    #[inline(always)]
    fn publish_round(&self, step: &mut Step<impl Regions>, round: usize) -> Fallible {
        let (ShmCollective { control_block, memory, .. }, rank) =
            (step.coll, step.coll.control_block.rank);
        match self.addressed {
            _ if self.readers.is_empty() => {}
            Addressed::ToAll => self.publish(step, rank, round)?,
            Addressed::Within { .. } => {
                let lengths = (self.longest, self.longest);
                step.publish(rank, self.outgoing.whole(), Delivery::Eager, lengths)?
            }
            Addressed::ToMe => {
                for reader in control_block.peers_among(self.readers.clone()) {
                    self.publish(step, reader, round)?;
                }
            }
        }
        step.prefetch_staging(1);
        if !self.folds && self.senders.contains(&rank) {
            let (from, into) = (self.outgoing.get(rank), self.incoming.get(rank));
            memory.copy(from.piece(round, self.piece), into.piece(round, self.piece));
        }
        Ok(())
    }

    #[inline(always)]
    fn publish(&self, step: &mut Step<impl Regions>, reader: usize, round: usize) -> Fallible {
        let block = self.outgoing.get(reader);
        step.publish(
            reader,
            block.piece(round, self.piece),
            self.delivery,
            (block.len, self.longest),
        )
    }

    #[inline(always)]
    fn fold_round(&self, step: &mut Step<impl Regions>, round: usize) -> Fallible {
        let rank = step.coll.control_block.rank;
        let mine = self.outgoing.get(rank).piece(round, self.piece);
        let into = self.incoming.get(rank).piece(round, self.piece);
        step.fold(self.senders.clone(), self.addressed, mine, into)
    }

    #[inline(always)]
    fn copy_round(&mut self, step: &mut Step<impl Regions>, peer: usize, round: usize) -> Fallible {
        // In some of the v-forms only a block's two ends know its length.
        let (block, (sent, longest)) =
            (self.incoming.get(peer), step.lengths(peer, self.addressed));
        if sent != block.len {
            return Err(Box::new(Fault::Length { peer, sent, expected: block.len }));
        }
        self.longest = self.longest.max(longest);
        step.read(peer, self.addressed, block.piece(round, self.piece))
    }
}

impl ShmCollective<'_, CallerBuffers> {
    /// The fast path of a broadcast, which has short rounds so that its readers can start early.
    #[inline(never)]
    pub(super) fn try_broadcast_in_rounds(self, vector: Span, root: usize) -> Result<(), Resume> {
        let block = || Blocks::single(vector);
        let call = Call::moving(Collective::Broadcast, root, block(), block());
        let exchange = || {
            PullExchange::of(Collective::Broadcast, &call, self.control_block)
                .expect("only reductions are sliced")
        };
        (0..vector.len.div_ceil(exchange().piece)).try_for_each(|round| {
            exchange()
                .try_round(self, round, vector.len)
                .map_err(|it| Resume { steps: round as u16, ..it })
        })
    }
}

/// The ranks whose vectors make up `reader`'s result.
#[inline(always)]
pub(super) fn ranks_folded_for(
    reader: usize,
    (collective, root): (Collective, usize),
    size: usize,
) -> Range<usize> {
    match collective {
        Collective::Scan => 0..reader + 1,
        Collective::ExclusiveScan => 0..reader,
        Collective::Reduce if reader != root => 0..0,
        _ => 0..size,
    }
}
