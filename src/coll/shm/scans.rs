//! Scans that are too long for every rank to fold all of its predecessors' vectors.

use super::exchange::ranks_folded_for;
use super::sizes::{Addressed, Delivery};
use super::sliced::{NO_LENGTHS, Slicing, publish_slices, read_slices};
use super::step::ShmCollective;
use crate::buffer::{Blocks, Memory, Regions, Span};
use crate::call::{Call, Collective};
use crate::error::Fallible;

impl ShmCollective<'_, Memory> {
    /// A scan as a pipeline: each rank folds its piece into the result of the previous rank, and
    /// passes that on. This moves the least data, but it rounds at every rank.
    pub(super) async fn scan_in_a_chain(&self, call: &Call) -> Fallible {
        let rank = self.control_block.rank;
        let piece = self.control_block.sizes.of(call.collective).segment_of(call.width);
        let (vector, before) = (call.input.whole, rank.saturating_sub(1));
        let is_exclusive = call.collective == Collective::ExclusiveScan;
        let scratch = if is_exclusive { self.memory.scratch(piece)? } else { Span::EMPTY };
        for round in 0..vector.len.div_ceil(piece) {
            let mine = vector.piece(round, piece);
            let result = if is_exclusive { scratch.slice(0..mine.len) } else { mine };
            let mut step = self.step(mine.len).await;
            step.wait(before..rank, Addressed::ToAll).await;
            step.fold(before..rank + 1, Addressed::ToAll, mine, result)?;
            if rank + 1 < self.control_block.size() {
                step.publish(rank, result, Delivery::Eager, NO_LENGTHS)?;
                step.prefetch_staging(1);
            }
            if is_exclusive && rank > 0 {
                step.read(before, Addressed::ToAll, mine)?;
            }
            step.end().await;
            self.yield_now(piece).await;
        }
        Ok(())
    }

    /// Each rank computes every rank's result for its own slice of a chunk, and then the ranks
    /// exchange those results. A chunk takes two steps, and each element is rounded once.
    pub(super) async fn scan_in_slices(&self, call: &Call) -> Fallible {
        let (rank, all) = (self.control_block.rank, 0..self.control_block.size());
        let cut = Slicing::new(self.control_block, call);
        let inputs_of = |reader| ranks_folded_for(reader, (call.collective, call.root), all.len());
        let scratch = self.memory.scratch(cut.slice * all.len())?;
        for chunk in 0..cut.chunks {
            let slices = cut.slices(call.input.whole, chunk);
            let mine = slices.get(rank);
            let results = Blocks::even(scratch, mine.len);
            let mut step = self.step(scratch.len).await;
            publish_slices(&mut step, all.clone(), &slices, cut.delivery)?;
            step.wait(all.clone(), Addressed::ToMe).await;
            for reader in all.clone() {
                step.fold(inputs_of(reader), Addressed::ToMe, mine, results.get(reader))?;
            }
            step.end().await;

            let mut step = self.step(scratch.len).await;
            let first = usize::from(call.collective == Collective::ExclusiveScan);
            publish_slices(&mut step, first..all.end, &results, Delivery::Eager)?;
            if !inputs_of(rank).is_empty() {
                self.memory.copy(results.get(rank), mine);
                read_slices(&mut step, &slices, Addressed::ToMe, true).await?;
            }
            step.end().await;
            self.yield_now(cut.chunk()).await;
        }
        Ok(())
    }
}
