//! Long folds. The vector is cut into chunks, and each chunk into a slice for each rank to fold.
//! An element is still folded in one pass over all ranks' values, in rank order, so its bits do not
//! depend on the length of its buffer.

use super::Meeting;
use super::exchange::ranks_folded_for;
use super::step::{Addressed, Exposure, Step};
use crate::buffer::{Blocks, Memory, Regions, Span};
use crate::call::{Call, Collective};
use crate::error::Fallible;

/// For posts whose lengths all ranks know.
const UNSAID: (usize, usize) = (0, 0);

impl Meeting<'_, Memory> {
    /// Allreduce or reduce. One step carries both a chunk's inputs and the results of the chunk
    /// before, so `n` chunks take `n + 1` steps.
    pub(super) async fn fold_in_slices(&self, call: &Call) -> Fallible {
        let (rank, all) = (self.board.rank, 0..self.board.size());
        let (input, output) = (call.input.whole, call.output.whole);
        let cut = Cut::new(self, call);
        let exposure = self.board.sizes.exposure(input.len);
        let is_reader = !ranks_folded_for(rank, (call.collective, call.root), all.len()).is_empty();
        let spare = if is_reader { Span::EMPTY } else { self.memory.scratch(cut.slice)? };
        let mut result = None;
        for chunk in 0..=cut.chunks {
            let mut step = self.step(cut.slice * all.len()).await;
            let previous = result.take().map(|result| (result, cut.slices(output, chunk - 1)));
            let inputs = (chunk < cut.chunks).then(|| cut.slices(input, chunk));
            if let Some((result, _)) = previous {
                step.post(rank, result, exposure, UNSAID)?;
            }
            if let Some(inputs) = &inputs {
                post_slices(&mut step, inputs, exposure)?;
            }
            step.claim_next_stage();
            if is_reader && let Some((_, results)) = &previous {
                // A slice's folder has read this rank's part of it, so that may be overwritten.
                take_slices(&mut step, results, Addressed::ToAll).await?;
            }
            if let Some(inputs) = &inputs {
                let mine = inputs.get(rank);
                let into = if is_reader {
                    cut.slices(output, chunk).get(rank)
                } else {
                    spare.slice(0..mine.len)
                };
                step.wait(all.clone(), Addressed::ToMe).await;
                step.fold(all.clone(), Addressed::ToMe, mine, into)?;
                result = Some(into);
            }
            step.end().await;
            if chunk + 1 < cut.chunks {
                self.breathe().await;
            }
        }
        Ok(())
    }

    /// A scan as a pipeline: each rank adds its piece to the result of the rank before, and passes
    /// that on. It moves the least data, but rounds at every rank.
    pub(super) async fn scan_in_a_chain(&self, call: &Call) -> Fallible {
        let (rank, sizes) = (self.board.rank, &self.board.sizes);
        let piece = sizes.lone_piece - sizes.lone_piece % super::sizes::unit(call.width);
        let (vector, before) = (call.input.whole, rank.saturating_sub(1));
        let is_exclusive = call.collective == Collective::ExclusiveScan;
        let spare = if is_exclusive { self.memory.scratch(piece)? } else { Span::EMPTY };
        for round in 0..vector.len.div_ceil(piece) {
            let mine = vector.piece(round, piece);
            let result = if is_exclusive { spare.slice(0..mine.len) } else { mine };
            let mut step = self.step(mine.len).await;
            step.wait(before..rank, Addressed::ToAll).await;
            step.fold(before..rank + 1, Addressed::ToAll, mine, result)?;
            if rank + 1 < self.board.size() {
                step.post(rank, result, Exposure::Copy, UNSAID)?;
                step.claim_next_stage();
            }
            if is_exclusive && rank > 0 {
                step.take(before, Addressed::ToAll, mine)?;
            }
            step.end().await;
            self.breathe().await;
        }
        Ok(())
    }

    /// Each rank works out every rank's result for its own slice of a chunk. Two steps a chunk.
    pub(super) async fn scan_in_slices(&self, call: &Call) -> Fallible {
        let (rank, all) = (self.board.rank, 0..self.board.size());
        let cut = Cut::new(self, call);
        let spare = self.memory.scratch(cut.slice * all.len())?;
        for chunk in 0..cut.chunks {
            let slices = cut.slices(call.input.whole, chunk);
            let mine = slices.get(rank);
            let results = Blocks::even(spare, mine.len);
            let mut step = self.step(spare.len).await;
            post_slices(&mut step, &slices, self.board.sizes.exposure(call.input.whole.len))?;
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
            post_slices(&mut step, &results, Exposure::Copy)?;
            if !ranks_folded_for(rank, (call.collective, call.root), all.len()).is_empty() {
                self.memory.copy(results.get(rank), mine);
                take_slices(&mut step, &slices, Addressed::ToMe).await?;
            }
            step.end().await;
            self.breathe().await;
        }
        Ok(())
    }
}

fn post_slices(step: &mut Step<Memory>, slices: &Blocks, exposure: Exposure) -> Fallible {
    let board = step.meeting.board;
    board
        .peers_among(0..board.size())
        .try_for_each(|reader| step.post(reader, slices.get(reader), exposure, UNSAID))
}

async fn take_slices(
    step: &mut Step<'_, Memory>,
    slices: &Blocks,
    addressed: Addressed,
) -> Fallible {
    let board = step.meeting.board;
    for peer in board.peers_among(0..board.size()) {
        step.wait(peer..peer + 1, addressed).await;
        step.take(peer, addressed, slices.get(peer))?;
    }
    Ok(())
}

struct Cut {
    chunks: usize,
    slice: usize,
    ranks: usize,
}

impl Cut {
    fn new(meeting: &Meeting<Memory>, call: &Call) -> Cut {
        let (len, ranks) = (call.input.whole.len, meeting.board.size());
        let chunks = len.div_ceil(meeting.board.sizes.share_of(call.width) * ranks);
        let slice = len.div_ceil(chunks * ranks).next_multiple_of(super::sizes::unit(call.width));
        Cut { chunks, slice, ranks }
    }

    fn slices(&self, vector: Span, chunk: usize) -> Blocks {
        Blocks::even(vector.piece(chunk, self.slice * self.ranks), self.slice)
    }
}
