//! Long folds. The vector is cut into chunks, and each chunk into a slice for each rank to fold.
//! A chunk takes two steps: one for the ranks' inputs, and one for the results.
//!
//! An element is still folded in one pass over all ranks' values, in rank order, so its bits do not
//! depend on the length of its buffer.

use std::ops::Range;

use super::ShmCollective;
use super::control_block::{ControlBlock, INLINE};
use super::sizes::unit;
use super::step::{Addressed, Exposure, Step};
use crate::buffer::{Blocks, CallerBuffers, Memory, Regions, Span};
use crate::call::{Call, Collective};
use crate::error::Fallible;

/// For posts whose lengths all ranks know.
pub(super) const UNSAID: (usize, usize) = (0, 0);

impl ShmCollective<'_, Memory> {
    pub(super) async fn allreduce_in_slices(&self, call: &Call) -> Fallible {
        let (control_block, output) = (self.control_block, call.output.whole);
        let cut = Cut::new(control_block, call);
        let (mut folded, mut lag) = (usize::from(control_block.is_halfway.take()), 0);
        for chunk in 0..cut.chunks {
            while folded < cut.chunks.min(chunk + 1 + lag) {
                let into = cut.slices(output, folded).get(control_block.rank);
                let are_in_place = self.fold_chunk(call, &cut, folded, into).await?;
                if folded == 0 && are_in_place {
                    lag = control_block.sizes.lag / (cut.chunk());
                }
                folded += 1;
                if cut.chunks > 1 {
                    self.yield_now(cut.chunk()).await;
                }
            }
            // A slice's folder has read this rank's part of it, so that may be overwritten.
            let (mut step, results) = (self.step(cut.posted()).await, cut.slices(output, chunk));
            post_result(&mut step, &cut, results.get(control_block.rank))?;
            // Bypassing the cache would only slow the writing of lines that have just been read.
            let is_cached = lag == 0 && call.input.whole == output;
            take_slices(&mut step, &results, cut.results, is_cached).await?;
            step.end().await;
            if chunk + 1 < cut.chunks {
                self.yield_now(cut.chunk()).await;
            }
        }
        Ok(())
    }

    pub(super) async fn reduce_in_slices(&self, call: &Call) -> Fallible {
        let (cut, is_root) =
            (Cut::new(self.control_block, call), self.control_block.rank == call.root);
        let spare = if is_root { Span::EMPTY } else { self.memory.scratch(cut.slice)? };
        for chunk in 0..cut.chunks {
            let [mine, results] = [&call.input, &call.output].map(|it| cut.slices(it.whole, chunk));
            let into = match is_root {
                true => results.get(call.root),
                false => spare.slice(0..mine.get(self.control_block.rank).len),
            };
            self.fold_chunk(call, &cut, chunk, into).await?;
            let mut step = self.step(cut.posted()).await;
            match is_root {
                true => {
                    take_slices(
                        &mut step,
                        &results,
                        Addressed::ToMe,
                        call.input.whole == call.output.whole,
                    )
                    .await?
                }
                false => step.post(call.root, into, Exposure::Copy, UNSAID)?,
            }
            step.end().await;
            if chunk + 1 < cut.chunks {
                self.yield_now(cut.chunk()).await;
            }
        }
        Ok(())
    }

    /// Folds this rank's slice. Returns whether all ranks offered their inputs in place, which all
    /// then know alike if no slice is short.
    async fn fold_chunk(&self, call: &Call, cut: &Cut, chunk: usize, into: Span) -> Fallible<bool> {
        let (control_block, all, input) =
            (self.control_block, 0..self.control_block.size(), call.input.whole);
        let (inputs, exposure) = (cut.slices(input, chunk), cut.exposure);
        let mut step = self.step(cut.posted()).await;
        let addressed = post_inputs(&mut step, cut, &inputs, exposure)?;
        step.wait(all.clone(), addressed).await;
        step.fold(all.clone(), addressed, inputs.get(control_block.rank), into)?;
        let are_in_place = exposure == Exposure::InPlace
            && cut.packed.is_none()
            && inputs.get(all.end - 1).len > INLINE
            && self.memory.shared_offset(input, &control_block.heap).is_some()
            && control_block.peers_among(all).all(|peer| step.is_in_place(peer, Addressed::ToMe));
        step.end().await;
        Ok(are_in_place)
    }
}

impl ShmCollective<'_, CallerBuffers> {
    /// An allreduce of one chunk, with no waiting but `spins` looks in each step.
    pub(super) fn attempt_in_slices(
        self,
        input: Span,
        output: Span,
        width: usize,
        spins: u32,
    ) -> bool {
        let (control_block, cut) = (
            self.control_block,
            Cut::of(self.control_block, Collective::Allreduce, input.len, width),
        );
        let (rank, all) = (control_block.rank, || 0..control_block.size());
        let [inputs, results] = [cut.slices(input, 0), cut.slices(output, 0)];
        let is_folded = cut.chunks == 1
            && self.attempt_step(cut.posted(), |mut step| {
                post_inputs(&mut step, &cut, &inputs, Exposure::Copy).is_ok_and(
                    #[inline(always)]
                    |addressed| {
                        step.spin(all(), addressed, spins)
                            && step
                                .fold(all(), addressed, inputs.get(rank), results.get(rank))
                                .is_ok()
                    },
                ) && step.try_end()
            });
        let is_done = is_folded
            && self.attempt_step(cut.posted(), |mut step| {
                post_result(&mut step, &cut, results.get(rank)).is_ok()
                    && step.spin(all(), cut.results, spins)
                    && (control_block.peers_among(all()))
                        .all(|peer| step.take(peer, cut.results, results.get(peer)).is_ok())
                    && step.try_end()
            });
        control_block.is_halfway.set(is_folded && !is_done);
        is_done
    }
}

#[inline(always)]
pub(super) fn post_slices(
    step: &mut Step<impl Regions>,
    readers: Range<usize>,
    slices: &Blocks,
    exposure: Exposure,
) -> Fallible {
    let mut readers = step.coll.control_block.peers_among(readers);
    readers.try_for_each(|reader| step.post(reader, slices.get(reader), exposure, UNSAID))
}

/// Returns where this rank finds its slice of each peer's input.
#[inline(always)]
fn post_inputs(
    step: &mut Step<impl Regions>,
    cut: &Cut,
    inputs: &Blocks,
    exposure: Exposure,
) -> Fallible<Addressed> {
    let (rank, whole) = (step.coll.control_block.rank, inputs.whole);
    if cut.packed.is_none() {
        return post_slices(step, 0..cut.ranks, inputs, exposure).map(|()| Addressed::ToMe);
    }
    step.post(rank, whole, Exposure::Copy, UNSAID)?;
    step.claim_stage(2);
    Ok(Addressed::Within { len: whole.len, at: inputs.get(rank).offset - whole.offset })
}

#[inline(always)]
fn post_result(step: &mut Step<impl Regions>, cut: &Cut, result: Span) -> Fallible {
    let control_block = step.coll.control_block;
    if cut.results == Addressed::ToMe {
        for reader in control_block.peers_among(0..cut.ranks) {
            step.post(reader, result, cut.exposure, UNSAID)?;
        }
    } else if cut.ranks > 1 {
        step.post(control_block.rank, result, cut.exposure, UNSAID)?;
        step.claim_stage(2);
    }
    Ok(())
}

pub(super) async fn take_slices(
    step: &mut Step<'_, Memory>,
    slices: &Blocks,
    addressed: Addressed,
    is_cached: bool,
) -> Fallible {
    let ShmCollective { control_block, memory, .. } = step.coll;
    for peer in control_block.peers_among(0..control_block.size()) {
        step.wait_among(peer..peer + 1, 0..control_block.size(), addressed).await;
        let into = slices.get(peer);
        match is_cached {
            // SAFETY: `read_with` and `address` check the length, and the bytes are another rank's.
            true => step.read_with(peer, addressed, into.len, |from| unsafe {
                from.copy_to_nonoverlapping(memory.address(into), into.len)
            })?,
            false => step.take(peer, addressed, into)?,
        }
    }
    Ok(())
}

pub(super) struct Cut {
    pub chunks: usize,
    pub slice: usize,
    pub exposure: Exposure,
    ranks: usize,
    /// The length of the input, if its slices go in one post.
    packed: Option<usize>,
    /// Where ranks find the folded slices.
    results: Addressed,
}

impl Cut {
    pub fn new(control_block: &ControlBlock, call: &Call) -> Cut {
        Cut::of(control_block, call.collective, call.input.whole.len, call.width)
    }

    #[inline(always)]
    fn of(control_block: &ControlBlock, collective: Collective, len: usize, width: usize) -> Cut {
        let (limits, ranks) = (control_block.sizes.of(collective), control_block.size());
        let chunks = len.div_ceil(limits.share_of(width) * ranks);
        let slice = len.div_ceil(chunks * ranks).next_multiple_of(unit(width));
        Cut {
            chunks,
            slice,
            exposure: limits.exposure(len),
            ranks,
            packed: (len <= control_block.sizes.packed).then_some(len),
            results: control_block.sizes.for_all(slice),
        }
    }

    #[inline(always)]
    pub fn chunk(&self) -> usize {
        self.slice * self.ranks
    }

    #[inline(always)]
    pub fn slices(&self, vector: Span, chunk: usize) -> Blocks {
        Blocks::even(vector.piece(chunk, self.chunk()), self.slice)
    }

    /// The most that a rank posts in a step, leaving out what fits in cells.
    #[inline(always)]
    fn posted(&self) -> usize {
        match (self.packed, self.slice > INLINE) {
            (Some(len), _) => len,
            (None, true) => self.chunk() - self.slice,
            (None, false) => 0,
        }
    }
}
