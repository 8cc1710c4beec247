//! Scans that are too long for every rank to fold all of its predecessors' vectors.

use super::exchange::ranks_folded_for;
use super::sizes::{Addressed, Delivery};
use super::sliced::{NO_LENGTHS, Slicing, publish_slices, read_slices};
use super::step::{ShmCollective, Step};
use crate::buffer::{Blocks, CallerBuffers, Memory, Regions, Span};
use crate::call::{Call, Collective, Resume};
use crate::error::Fallible;

impl<M> ShmCollective<'_, M> {
    /// The chain rounds at every rank. It also passes each result on within its step, and a user's
    /// operator gives its result only after the step.
    pub(super) fn may_scan_in_a_chain(&self) -> bool {
        !self.reducer.is_some_and(|it| it.keeps_more_bits() || it.is_user_defined())
    }
}

impl ShmCollective<'_, CallerBuffers> {
    /// The fast path of an inclusive [scan in a chain](ShmCollective::scan_in_a_chain).
    pub(super) fn try_scan_in_a_chain(self, vector: Span, width: usize) -> Result<(), Resume> {
        let piece = self.control_block.sizes.of(Collective::Scan).segment_of(width);
        let (rank, before) = (self.control_block.rank, self.control_block.rank.saturating_sub(1));
        for round in 0..vector.len.div_ceil(piece) {
            let mine = vector.piece(round, piece);
            // Nothing can fail once the fold has changed the vector.
            let work = |mut step: Step<_>| {
                step.spin(before..rank, Addressed::ToAll, vector.len)
                    && fold_and_pass_on(&mut step, mine, mine).is_ok()
                    && step.try_end()
            };
            let resume = Resume { has_published: false, steps: round as u16 };
            let published = if rank + 1 < self.control_block.size() { mine.len } else { 0 };
            self.try_whole_step(published, work).or(Err(resume))?;
        }
        Ok(())
    }
}

/// Folds `mine` into what the previous rank has published, and publishes the `result` for the next.
fn fold_and_pass_on(step: &mut Step<impl Regions>, mine: Span, result: Span) -> Fallible {
    let (rank, size) = (step.coll.control_block.rank, step.coll.control_block.size());
    step.fold(rank.saturating_sub(1)..rank + 1, Addressed::ToAll, mine, result)?;
    if rank + 1 < size {
        step.publish(rank, result, Delivery::Eager, NO_LENGTHS)?;
        step.prefetch_staging(1);
    }
    Ok(())
}

impl ShmCollective<'_, Memory> {
    /// A scan as a pipeline: each rank folds its piece into the result of the previous rank, and
    /// passes that on. This moves the least data, but it rounds at every rank.
    pub(super) async fn scan_in_a_chain(&self, call: &Call) -> Fallible {
        let rank = self.control_block.rank;
        let piece = self.control_block.sizes.of(call.collective).segment_of(call.width);
        let (vector, before) = (call.input.whole, rank.saturating_sub(1));
        let is_exclusive = call.collective == Collective::ExclusiveScan;
        let scratch = if is_exclusive { self.memory.scratch(piece)? } else { Span::EMPTY };
        for round in call.resume.steps.into()..vector.len.div_ceil(piece) {
            let mine = vector.piece(round, piece);
            let result = if is_exclusive { scratch.slice(0..mine.len) } else { mine };
            let mut step = self.step(mine.len).await;
            step.wait(before..rank, Addressed::ToAll).await;
            fold_and_pass_on(&mut step, mine, result)?;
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
