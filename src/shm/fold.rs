//! Collectives that combine data. Each element is folded in one pass over all ranks' values, in
//! rank order, so its bits never depend on the length of the buffer or on who folds it.

use std::ops::Range;

use super::Meeting;
use super::board::LINE;
use super::step::{Addressed, Exposure, Step, rounds};
use crate::buffer::{Blocks, Span};
use crate::call::{Call, Collective};
use crate::error::Fallible;

impl Meeting<'_> {
    /// Every rank posts its vector, and whoever wants a result folds it. One step.
    #[inline]
    pub(super) async fn fold_whole(&self, call: &Call) -> Fallible {
        let (rank, input) = (self.board.rank, call.input.whole);
        let mut step = self.step().await;
        step.post(rank, input, Exposure::Copy)?;
        let ranks = self.ranks_folded_for(rank, call);
        if !ranks.is_empty() {
            step.wait(ranks.clone(), Addressed::ToAll).await;
            self.fold(&mut step, ranks, Addressed::ToAll, input, call.output.whole)?;
        }
        step.end().await;
        Ok(())
    }

    /// Each rank folds its own block, a piece a step.
    #[inline]
    pub(super) async fn reduce_scatter(&self, call: &Call) -> Fallible {
        let (rank, all) = (self.board.rank, 0..self.board.size());
        let piece = self.piece_for_each(call.width);
        let exposure = self.exposure(call.input.whole);
        for round in rounds(call.input.longest(), piece) {
            if round > 0 {
                self.breathe().await;
            }
            let mut step = self.step().await;
            for reader in self.peers_among(&all) {
                step.post(reader, call.input.get(reader).piece(round, piece), exposure)?;
            }
            step.wait(all.clone(), Addressed::ToMe).await;
            let [mine, into] =
                [call.input.get(rank), call.output.whole].map(|it| it.piece(round, piece));
            self.fold(&mut step, all.clone(), Addressed::ToMe, mine, into)?;
            step.end().await;
        }
        Ok(())
    }

    /// Allreduce or reduce. The vector is cut into chunks and each chunk into a slice for each rank,
    /// which folds it and posts the result. One step carries both a chunk's inputs and the results
    /// of the chunk before, so `n` chunks take `n + 1` steps.
    pub(super) async fn fold_in_slices(&self, call: &Call) -> Fallible {
        let (rank, all) = (self.board.rank, 0..self.board.size());
        let (input, output) = (call.input.whole, call.output.whole);
        let cut = Cut::new(self, call);
        let exposure = self.exposure(input);
        let is_reader = !self.ranks_folded_for(rank, call).is_empty();
        let spare = if is_reader { Span::EMPTY } else { self.memory.scratch(cut.slice)? };
        let mut result = None;
        for chunk in 0..=cut.chunks {
            let mut step = self.step().await;
            let previous = result.take().map(|result| (result, cut.slices(output, chunk - 1)));
            let inputs = (chunk < cut.chunks).then(|| cut.slices(input, chunk));
            if let Some((result, _)) = previous {
                step.post(rank, result, exposure)?;
            }
            if let Some(inputs) = &inputs {
                self.post_slices(&mut step, inputs, exposure)?;
            }
            if is_reader && let Some((_, results)) = &previous {
                // A slice's folder has read this rank's part of it, so that may be overwritten.
                step.wait(all.clone(), Addressed::ToAll).await;
                for peer in self.peers_among(&all) {
                    step.take(peer, Addressed::ToAll, results.get(peer))?;
                }
            }
            if let Some(inputs) = &inputs {
                let mine = inputs.get(rank);
                let into = match is_reader {
                    true => cut.slices(output, chunk).get(rank),
                    false => spare.slice(0..mine.len),
                };
                step.wait(all.clone(), Addressed::ToMe).await;
                self.fold(&mut step, all.clone(), Addressed::ToMe, mine, into)?;
                result = Some(into);
            }
            step.end().await;
            if chunk + 1 < cut.chunks {
                self.breathe().await;
            }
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
            let mut step = self.step().await;
            self.post_slices(&mut step, &slices, self.exposure(call.input.whole))?;
            step.wait(all.clone(), Addressed::ToMe).await;
            for reader in all.clone() {
                let ranks = self.ranks_folded_for(reader, call);
                if !ranks.is_empty() {
                    self.fold(&mut step, ranks, Addressed::ToMe, mine, results.get(reader))?;
                }
            }
            step.end().await;

            let mut step = self.step().await;
            self.post_slices(&mut step, &results, Exposure::Copy)?;
            if !self.ranks_folded_for(rank, call).is_empty() {
                self.memory.copy(results.get(rank), mine);
                step.wait(all.clone(), Addressed::ToMe).await;
                for peer in self.peers_among(&all) {
                    step.take(peer, Addressed::ToMe, slices.get(peer))?;
                }
            }
            step.end().await;
            self.breathe().await;
        }
        Ok(())
    }

    /// The ranks whose values make up `reader`'s result.
    #[inline]
    fn ranks_folded_for(&self, reader: usize, call: &Call) -> Range<usize> {
        match call.collective {
            Collective::Scan => 0..reader + 1,
            Collective::ExclusiveScan => 0..reader,
            Collective::Reduce if reader != call.root => 0..0,
            _ => 0..self.board.size(),
        }
    }

    #[inline]
    fn post_slices(&self, step: &mut Step, slices: &Blocks, exposure: Exposure) -> Fallible {
        self.peers_among(&(0..self.board.size()))
            .try_for_each(|reader| step.post(reader, slices.get(reader), exposure))
    }

    /// Folds the posts of `ranks`, with `mine` standing for this rank's.
    #[inline]
    fn fold(
        &self,
        step: &mut Step,
        ranks: Range<usize>,
        addressed: Addressed,
        mine: Span,
        into: Span,
    ) -> Fallible {
        assert_eq!(mine.len, into.len);
        let mut inputs = self.board.addresses.borrow_mut();
        inputs.clear();
        for rank in ranks {
            inputs.push(match rank == self.board.rank {
                true => self.memory.address(mine),
                false => step.locate(rank, addressed, into.len)?,
            });
        }
        let reducer = self.reducer.expect("a call that folds has an operator");
        // SAFETY: each address was checked for this length, and `into` overlaps only `mine`, exactly.
        unsafe { reducer.fold(&inputs, None, self.memory.address(into), into.len) };
        Ok(())
    }

    /// The longest piece of whole elements that can be posted to each rank in one step.
    #[inline]
    pub(super) fn piece_for_each(&self, width: usize) -> usize {
        let share = self.board.sizes.share;
        if width.is_power_of_two() && width <= LINE { share } else { share - share % unit(width) }
    }
}

/// Data is cut at whole elements, and at whole cache lines where that is possible too.
#[inline]
fn unit(width: usize) -> usize {
    if width.is_power_of_two() { width.max(LINE) } else { width }
}

/// A vector as chunks that each fill a step, and a chunk as one slice for each rank.
struct Cut {
    chunks: usize,
    slice: usize,
    ranks: usize,
}

impl Cut {
    fn new(meeting: &Meeting, call: &Call) -> Cut {
        let (len, ranks) = (call.input.whole.len, meeting.board.size());
        let chunks = len.div_ceil(meeting.piece_for_each(call.width) * ranks);
        Cut {
            chunks,
            slice: len.div_ceil(chunks * ranks).next_multiple_of(unit(call.width)),
            ranks,
        }
    }

    fn slices(&self, vector: Span, chunk: usize) -> Blocks {
        Blocks::even(vector.piece(chunk, self.slice * self.ranks), self.slice)
    }
}
