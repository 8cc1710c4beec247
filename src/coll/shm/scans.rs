//! Long scans.

use super::ShmCollective;
use super::exchange::ranks_folded_for;
use super::sliced::{Cut, UNSAID, post_slices, take_slices};
use super::step::{Addressed, Exposure};
use crate::buffer::{Blocks, Memory, Regions, Span};
use crate::call::{Call, Collective};
use crate::error::Fallible;

impl ShmCollective<'_, Memory> {
    /// A scan as a pipeline: each rank adds its piece to the result of the rank before, and passes
    /// that on. It moves the least data, but rounds at every rank.
    pub(super) async fn scan_in_a_chain(&self, call: &Call) -> Fallible {
        let rank = self.control_block.rank;
        let piece = self.control_block.sizes.of(call.collective).segment_of(call.width);
        let (vector, before) = (call.input.whole, rank.saturating_sub(1));
        let is_exclusive = call.collective == Collective::ExclusiveScan;
        let spare = if is_exclusive { self.memory.scratch(piece)? } else { Span::EMPTY };
        for round in 0..vector.len.div_ceil(piece) {
            let mine = vector.piece(round, piece);
            let result = if is_exclusive { spare.slice(0..mine.len) } else { mine };
            let mut step = self.step(mine.len).await;
            step.wait(before..rank, Addressed::ToAll).await;
            step.fold(before..rank + 1, Addressed::ToAll, mine, result)?;
            if rank + 1 < self.control_block.size() {
                step.post(rank, result, Exposure::Copy, UNSAID)?;
                step.claim_stage(1);
            }
            if is_exclusive && rank > 0 {
                step.take(before, Addressed::ToAll, mine)?;
            }
            step.end().await;
            self.yield_now(piece).await;
        }
        Ok(())
    }

    /// Each rank works out every rank's result for its own slice of a chunk. Two steps a chunk.
    pub(super) async fn scan_in_slices(&self, call: &Call) -> Fallible {
        let (rank, all) = (self.control_block.rank, 0..self.control_block.size());
        let cut = Cut::new(self.control_block, call);
        let spare = self.memory.scratch(cut.slice * all.len())?;
        for chunk in 0..cut.chunks {
            let slices = cut.slices(call.input.whole, chunk);
            let mine = slices.get(rank);
            let results = Blocks::even(spare, mine.len);
            let mut step = self.step(spare.len).await;
            post_slices(&mut step, all.clone(), &slices, cut.exposure)?;
            step.wait(all.clone(), Addressed::ToMe).await;
            for reader in all.clone() {
                step.fold(
                    ranks_folded_for(reader, (call.collective, call.root), all.len()),
                    Addressed::ToMe,
                    mine,
                    results.get(reader),
                )?;
            }
            step.end().await;

            let mut step = self.step(spare.len).await;
            let first = usize::from(call.collective == Collective::ExclusiveScan);
            post_slices(&mut step, first..all.end, &results, Exposure::Copy)?;
            if !ranks_folded_for(rank, (call.collective, call.root), all.len()).is_empty() {
                self.memory.copy(results.get(rank), mine);
                take_slices(&mut step, &slices, Addressed::ToMe, true).await?;
            }
            step.end().await;
            self.yield_now(cut.chunk()).await;
        }
        Ok(())
    }
}
