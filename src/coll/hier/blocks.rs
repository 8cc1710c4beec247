//! Allgather and reduce_scatter of long blocks. A rank's block travels on the rail of its position,
//! a piece at a time. A host that is smaller than the largest takes the rails in *turns*, as many at
//! a time as it has ranks.

use std::ops::Range;

use super::{IntraHost, TwoLevel, pipeline};
use crate::buffer::{Blocks, Span};
use crate::call::Collective::*;
use crate::coll::CollectiveContext;
use crate::error::Fallible;

/// One piece of the blocks on some of the rails.
struct Segment {
    index: usize,
    len: usize,
    turn: Range<usize>,
    /// The rail of the turn that this rank carries, if it exists.
    rail: Option<usize>,
}

impl Segment {
    fn of(&self, block: Span) -> Span {
        block.piece(self.index, self.len)
    }
}

impl<T: CollectiveContext, W: IntraHost> TwoLevel<'_, T, W> {
    /// Each rail gathers its ranks' blocks. Then each host shares what its ranks got.
    pub(super) async fn allgather(&self) -> Fallible {
        let output = &self.call.output;
        let (len, pieces) = self.pieces(output.longest(), 1);
        let between = async |number| {
            let segment = self.segment(number, len);
            let Some(rail) = segment.rail else { return Ok(()) };
            let places = (0..self.hosts.count()).map(|host| (host, rail));
            let blocks = self.blocks_at(output, places, &segment);
            let mine = self.own(self.call.input.whole, &segment);
            self.inter_host(rail, Allgatherv, 0, mine, blocks).await
        };
        let after = async |number| {
            for (_, blocks) in self.blocks_by_host(output, &self.segment(number, len)) {
                let mine = Blocks::single(blocks.get(self.place().1));
                self.intra_host(Allgatherv, 0, mine, blocks).await?;
            }
            Ok(())
        };
        pipeline(pieces * self.turns(), async |_| Ok(()), between, after).await
    }

    /// Each host folds every block onto that block's rail. Then each rail folds its blocks onto
    /// their ranks.
    pub(super) async fn reduce_scatter(&self) -> Fallible {
        let (input, count) = (&self.call.input, self.hosts.count());
        // One segment is being folded while the one before travels.
        let (len, pieces) = self.pieces(input.longest(), 2 * count);
        let scratch = self.scratch(2 * count * len)?;
        let sums = |number: usize, segment: &Segment| {
            let places = (0..count).map(|host| (host, segment.rail.unwrap_or(usize::MAX)));
            let lengths = places.map(|place| self.block_at(input, place, segment).len);
            Blocks::consecutive(scratch.piece(number % 2, count * len), lengths)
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
            let Some(rail) = segment.rail else { return Ok(()) };
            let mine = self.own(self.call.output.whole, &segment);
            self.inter_host(rail, ReduceScatterv, 0, sums(number, &segment), mine).await
        };
        pipeline(pieces * self.turns(), before, between, async |_| Ok(())).await
    }

    fn turns(&self) -> usize {
        self.hosts.sizes().1.div_ceil(self.width())
    }

    fn segment(&self, number: usize, len: usize) -> Segment {
        let first = number % self.turns() * self.width();
        let rail = Some(first + self.place().1).filter(|&rail| rail < self.hosts.sizes().1);
        Segment { index: number / self.turns(), len, turn: first..first + self.width(), rail }
    }

    /// This rank's own block travels only on the rail of its position.
    fn own(&self, block: Span, segment: &Segment) -> Blocks {
        let is_due = segment.rail == Some(self.place().1);
        Blocks::single(if is_due { segment.of(block) } else { Span::EMPTY })
    }

    /// For each host that has a rank on a rail of the turn, its blocks on those rails.
    fn blocks_by_host(
        &self,
        blocks: &Blocks,
        segment: &Segment,
    ) -> impl Iterator<Item = (usize, Blocks)> {
        let hosts = 0..self.hosts.count();
        hosts.filter(|&host| self.hosts.members(host).len() > segment.turn.start).map(|host| {
            (host, self.blocks_at(blocks, segment.turn.clone().map(|rail| (host, rail)), segment))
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

    /// The piece of the block of the rank at a host and position. Empty where there is none.
    fn block_at(&self, blocks: &Blocks, (host, position): (usize, usize), of: &Segment) -> Span {
        let rank = self.hosts.members(host).get(position);
        rank.map_or(blocks.whole.slice(0..0), |&rank| of.of(blocks.get(rank)))
    }
}
