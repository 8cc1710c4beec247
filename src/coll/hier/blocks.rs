//! Multi-leader allgather and reduce_scatter, for long blocks. A rank's block travels in the leader
//! group of its own position, one piece at a time.
//!
//! A host with fewer ranks than the largest host must still take part in every leader group. It
//! takes the groups in *turns*, as many at a time as it has ranks.

use std::ops::Range;

use super::{Exchange, IntraHost, TwoLevel, pipeline};
use crate::buffer::{Blocks, Span};
use crate::call::Collective::*;
use crate::coll::CollectiveContext;
use crate::error::Fallible;

/// One piece of the blocks that belong to the leader groups of one turn.
struct Segment {
    index: usize,
    len: usize,
    turn: Range<usize>,
    /// The leader group in which this rank represents its host during the turn, if there is one.
    leader: Option<usize>,
}

impl Segment {
    fn of(&self, block: Span) -> Span {
        block.piece(self.index, self.len)
    }
}

impl<T: CollectiveContext, W: IntraHost> TwoLevel<'_, T, W> {
    /// Each leader group allgathers its ranks' blocks. Then each host shares what its ranks have
    /// got.
    pub(super) async fn allgather(&self) -> Fallible {
        let output = &self.call.output;
        let (len, pieces) = self.pieces(output.longest(), 1);
        let between = async |number| {
            let segment = self.segment(number, len);
            let Some(leader) = segment.leader else { return Ok(()) };
            let places = (0..self.hosts.count()).map(|host| (host, leader));
            let blocks = self.blocks_at(output, places, &segment);
            let mine = self.own(self.call.input.whole, &segment);
            self.inter_host(self.exchange_at(leader, &segment), Allgatherv, 0, mine, blocks).await
        };
        let after = async |number| {
            for (_, blocks) in self.blocks_by_host(output, &self.segment(number, len)) {
                let mine = Blocks::single(blocks.get(self.place().1));
                self.intra_host(Allgatherv, 0, mine, blocks).await?;
            }
            Ok(())
        };
        pipeline(self.shape(pieces), async |_| Ok(()), between, after).await
    }

    /// Each host folds every block onto its leader for that block. Then each leader group
    /// reduce-scatters its blocks.
    pub(super) async fn reduce_scatter(&self) -> Fallible {
        let (input, count) = (&self.call.input, self.hosts.count());
        let (len, pieces) = self.pieces(input.longest(), self.stages() * count);
        let (segments, depth) = self.shape(pieces);
        let stages = segments.min(depth + 1);
        let scratch = self.scratch(stages * count * len)?;
        let sums = |number: usize, segment: &Segment| {
            let places = (0..count).map(|host| (host, segment.leader.unwrap_or(usize::MAX)));
            let lengths = places.map(|place| self.block_at(input, place, segment).len);
            Blocks::consecutive(scratch.piece(number % stages, count * len), lengths)
        };
        let before = async |number| {
            let segment = self.segment(number, len);
            let sums = sums(number, &segment);
            for (host, blocks) in self.blocks_by_host(input, &segment) {
                self.intra_host(ReduceScatterv, 0, blocks, Blocks::single(sums.get(host))).await?;
            }
            Ok(())
        };
        let between = async |number| {
            let segment = self.segment(number, len);
            let Some(leader) = segment.leader else { return Ok(()) };
            let mine = self.own(self.call.output.whole, &segment);
            let exchange = self.exchange_at(leader, &segment);
            self.inter_host(exchange, ReduceScatterv, 0, sums(number, &segment), mine).await
        };
        pipeline((segments, depth), before, between, async |_| Ok(())).await
    }

    /// The number of segments in the pipeline, and how many of them are between hosts at a time.
    /// A host that takes turns meets the same ranks in several leader groups. Their messages could
    /// not be told apart, so that host has only one segment under way.
    fn shape(&self, pieces: usize) -> (usize, usize) {
        (pieces * self.turns(), if self.turns() == 1 { self.depth } else { 1 })
    }

    fn exchange_at(&self, position: usize, segment: &Segment) -> Exchange {
        Exchange { position, leaders: self.hosts.sizes().1, segment: segment.index }
    }

    fn turns(&self) -> usize {
        self.hosts.sizes().1.div_ceil(self.width())
    }

    fn segment(&self, number: usize, len: usize) -> Segment {
        let first = number % self.turns() * self.width();
        let leader = Some(first + self.place().1).filter(|&leader| leader < self.hosts.sizes().1);
        Segment { index: number / self.turns(), len, turn: first..first + self.width(), leader }
    }

    /// This rank's own block travels only in the leader group of its position.
    fn own(&self, block: Span, segment: &Segment) -> Blocks {
        let is_due = segment.leader == Some(self.place().1);
        Blocks::single(if is_due { segment.of(block) } else { Span::EMPTY })
    }

    /// For each host that has a rank at a position of the turn, the blocks of those ranks.
    fn blocks_by_host(
        &self,
        blocks: &Blocks,
        segment: &Segment,
    ) -> impl Iterator<Item = (usize, Blocks)> {
        let hosts = 0..self.hosts.count();
        hosts.filter(|&host| self.hosts.members(host).len() > segment.turn.start).map(|host| {
            let places = segment.turn.clone().map(|leader| (host, leader));
            (host, self.blocks_at(blocks, places, segment))
        })
    }

    fn blocks_at(
        &self,
        blocks: &Blocks,
        places: impl Iterator<Item = (usize, usize)>,
        segment: &Segment,
    ) -> Blocks {
        Blocks::of(blocks.whole, places.map(|place| self.block_at(blocks, place, segment)))
    }

    /// The piece of the block of the rank at a host and position. It is empty if there is no such
    /// rank.
    fn block_at(&self, blocks: &Blocks, (host, position): (usize, usize), of: &Segment) -> Span {
        let rank = self.hosts.members(host).get(position);
        rank.map_or(blocks.whole.slice(0..0), |&rank| of.of(blocks.get(rank)))
    }
}
