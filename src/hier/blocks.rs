//! Allgather and reduce_scatter. A rank's block travels on the rail of its position. A host that is
//! smaller than the largest takes the rails in *turns*, as many at a time as it has ranks.

use std::ops::Range;

use super::{Levels, Within};
use crate::buffer::{Blocks, Span};
use crate::call::Collective::*;
use crate::error::Fallible;
use crate::transport::Transport;

impl<T: Transport, W: Within> Levels<'_, T, W> {
    /// Each rail gathers its ranks' blocks. Then each host shares what its ranks got.
    pub(super) async fn allgather(&self) -> Fallible {
        let (output, position) = (&self.call.output, self.place().1);
        let all = 0..output.longest();
        for (turn, rail) in self.turns() {
            if let Some(rail) = rail {
                let mine = if rail == position { self.call.input.whole } else { Span::EMPTY };
                let places = (0..self.hosts.count()).map(|host| (host, rail));
                self.along(
                    rail,
                    Allgatherv,
                    0,
                    Blocks::single(mine),
                    self.blocks_of(output, places, &all),
                )
                .await?;
            }
            for host in self.hosts_in(&turn) {
                let blocks = self.blocks_of(output, turn.clone().map(|rail| (host, rail)), &all);
                self.within(Allgatherv, 0, Blocks::single(blocks.get(position)), blocks).await?;
            }
        }
        Ok(())
    }

    /// Each host folds every block onto that block's rail. Then each rail folds its blocks onto
    /// their ranks.
    pub(super) async fn reduce_scatter(&self) -> Fallible {
        let (input, output, position) = (&self.call.input, self.call.output.whole, self.place().1);
        let (count, width) = (self.hosts.count(), self.call.width);
        let piece = width * (self.slice.min(T::SCRATCH / 4 / count).min(output.len) / width).max(1);
        let spare = self.transport.scratch(piece * count)?;
        for start in (0..output.len).step_by(piece) {
            let part = start..output.len.min(start + piece);
            for (turn, rail) in self.turns() {
                let is_wanted =
                    |host| rail.is_some_and(|rail| rail < self.hosts.members(host).len());
                let slot = |host| {
                    host * piece..host * piece + if is_wanted(host) { part.len() } else { 0 }
                };
                let sums = Blocks::listed(spare, (0..count).map(slot).collect());
                for host in self.hosts_in(&turn) {
                    let blocks =
                        self.blocks_of(input, turn.clone().map(|rail| (host, rail)), &part);
                    self.within(ReduceScatterv, 0, blocks, Blocks::single(sums.get(host))).await?;
                }
                if let Some(rail) = rail {
                    let mine =
                        if rail == position { output.slice(part.clone()) } else { Span::EMPTY };
                    self.along(rail, ReduceScatterv, 0, sums, Blocks::single(mine)).await?;
                }
            }
        }
        Ok(())
    }

    /// The rails of each turn, and the one that this rank then carries, if it exists.
    fn turns(&self) -> impl Iterator<Item = (Range<usize>, Option<usize>)> {
        let (rails, width, position) = (self.hosts.sizes().1, self.width(), self.place().1);
        let turn = move |first| {
            (first..first + width, Some(first + position).filter(|&rail| rail < rails))
        };
        (0..rails).step_by(width).map(turn)
    }

    /// The hosts that have a rank on one of `rails`.
    fn hosts_in(&self, rails: &Range<usize>) -> impl Iterator<Item = usize> {
        (0..self.hosts.count()).filter(|&host| self.hosts.members(host).len() > rails.start)
    }

    /// `part` of the block of the rank at each host and position. Empty where there is none.
    fn blocks_of(
        &self,
        blocks: &Blocks,
        places: impl Iterator<Item = (usize, usize)>,
        part: &Range<usize>,
    ) -> Blocks {
        let range = |(host, position): (usize, usize)| match self.hosts.members(host).get(position)
        {
            Some(rank) => rank * blocks.longest() + part.start..rank * blocks.longest() + part.end,
            None => 0..0,
        };
        Blocks::listed(blocks.whole, places.map(range).collect())
    }
}
