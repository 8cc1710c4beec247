//! Long reductions, as a reduce-scatter followed by an allgather or a gather.
//!
//! The vector is cut into chunks, and each chunk into one slice for each rank. A chunk takes two
//! steps. In the first, every rank publishes its input and folds its own slice of all inputs. In
//! the second, the ranks collect the folded slices.
//!
//! Each element is still folded in one pass over all ranks' values, in rank order, so its bits do
//! not depend on the length of the buffer.

use std::ops::Range;

use super::control_block::{ControlBlock, INLINE};
use super::sizes::{Addressed, Delivery, unit};
use super::step::{ShmCollective, Step};
use crate::buffer::{Blocks, CallerBuffers, Memory, Regions, Span};
use crate::call::{Call, Collective, Resume};
use crate::error::Fallible;

/// The lengths to publish with a payload when all ranks know them already.
pub(super) const NO_LENGTHS: (usize, usize) = (0, 0);

impl ShmCollective<'_, Memory> {
    pub(super) async fn allreduce_in_slices(&self, call: &Call) -> Fallible {
        let (control_block, output) = (self.control_block, call.output.whole);
        let cut = Slicing::new(control_block, call);
        let (mut folded, mut lag) = (usize::from(call.resume.steps), 0);
        for chunk in 0..cut.chunks {
            while folded < cut.chunks.min(chunk + 1 + lag) {
                let into = cut.slices(output, folded).get(control_block.rank);
                let are_in_place = self.fold_chunk(call, &cut, folded, into).await?;
                if folded == 0 && are_in_place {
                    lag = control_block.sizes.lag / cut.chunk();
                }
                folded += 1;
                if cut.chunks > 1 {
                    self.yield_now(cut.chunk()).await;
                }
            }
            // Each peer has finished reading this rank's input for its slice, so its result may
            // overwrite that input.
            let (mut step, results) =
                (self.step(cut.published_bytes()).await, cut.slices(output, chunk));
            publish_result(&mut step, &cut, results.get(control_block.rank))?;
            // Bypassing the cache would only slow the writing of lines that have just been read.
            let is_cached = lag == 0 && call.input.whole == output;
            read_slices(&mut step, &results, cut.results, is_cached).await?;
            step.end().await;
            if chunk + 1 < cut.chunks {
                self.yield_now(cut.chunk()).await;
            }
        }
        Ok(())
    }

    pub(super) async fn reduce_in_slices(&self, call: &Call) -> Fallible {
        let (cut, is_root) =
            (Slicing::new(self.control_block, call), self.control_block.rank == call.root);
        let scratch = if is_root { Span::EMPTY } else { self.memory.scratch(cut.slice)? };
        for chunk in 0..cut.chunks {
            let [mine, results] = [&call.input, &call.output].map(|it| cut.slices(it.whole, chunk));
            let into = match is_root {
                true => results.get(call.root),
                false => scratch.slice(0..mine.get(self.control_block.rank).len),
            };
            self.fold_chunk(call, &cut, chunk, into).await?;
            let mut step = self.step(cut.published_bytes()).await;
            let is_cached = call.input.whole == call.output.whole;
            match is_root {
                true => read_slices(&mut step, &results, Addressed::ToMe, is_cached).await?,
                false => step.publish(call.root, into, Delivery::Eager, NO_LENGTHS)?,
            }
            step.end().await;
            if chunk + 1 < cut.chunks {
                self.yield_now(cut.chunk()).await;
            }
        }
        Ok(())
    }

    /// Takes the first step of a chunk. Returns whether all ranks published their inputs without a
    /// copy. All ranks get the same answer, because it is false whenever a slice is short.
    async fn fold_chunk(
        &self,
        call: &Call,
        cut: &Slicing,
        chunk: usize,
        into: Span,
    ) -> Fallible<bool> {
        let (control_block, all, input) =
            (self.control_block, 0..self.control_block.size(), call.input.whole);
        let (inputs, delivery) = (cut.slices(input, chunk), cut.delivery);
        let mut step = self.step(cut.published_bytes()).await;
        let addressed = publish_inputs(&mut step, cut, &inputs, delivery)?;
        step.wait(all.clone(), addressed).await;
        step.fold(all.clone(), addressed, inputs.get(control_block.rank), into)?;
        let are_in_place = delivery == Delivery::ZeroCopy
            && cut.packed.is_none()
            && inputs.get(all.end - 1).len > INLINE
            && self.memory.shared_offset(input, &control_block.heap).is_some()
            && control_block.peers_among(all).all(|peer| step.is_in_place(peer, Addressed::ToMe));
        step.end().await;
        Ok(are_in_place)
    }
}

impl ShmCollective<'_, CallerBuffers> {
    /// The fast path of an allreduce of one chunk. It takes the same two steps as the engine's loop,
    /// but needs no future.
    pub(super) fn try_allreduce_in_slices(
        self,
        input: Span,
        output: Span,
        width: usize,
    ) -> Result<(), Resume> {
        let control_block = self.control_block;
        let cut = Slicing::of(control_block, Collective::Allreduce, input.len, width);
        if cut.chunks != 1 {
            return Err(Resume::default());
        }
        let (rank, all) = (control_block.rank, || 0..control_block.size());
        let [inputs, results] = [cut.slices(input, 0), cut.slices(output, 0)];
        self.try_whole_step(cut.published_bytes(), |mut step| {
            let Ok(addressed) = publish_inputs(&mut step, &cut, &inputs, Delivery::Eager) else {
                return false;
            };
            step.spin(all(), addressed, input.len)
                && step.fold(all(), addressed, inputs.get(rank), results.get(rank)).is_ok()
                && step.try_end()
        })?;
        let gathered = self.try_whole_step(cut.published_bytes(), |mut step| {
            publish_result(&mut step, &cut, results.get(rank)).is_ok()
                && step.spin(all(), cut.results, input.len)
                && (control_block.peers_among(all()))
                    .all(|peer| step.read(peer, cut.results, results.get(peer)).is_ok())
                && step.try_end()
        });
        gathered.map_err(|resume| Resume { steps: 1, ..resume })
    }
}

#[inline(always)]
pub(super) fn publish_slices(
    step: &mut Step<impl Regions>,
    readers: Range<usize>,
    slices: &Blocks,
    delivery: Delivery,
) -> Fallible {
    let mut readers = step.coll.control_block.peers_among(readers);
    readers.try_for_each(|reader| step.publish(reader, slices.get(reader), delivery, NO_LENGTHS))
}

/// Publishes this rank's input. Returns where this rank will find its slice of each peer's input.
#[inline(always)]
fn publish_inputs(
    step: &mut Step<impl Regions>,
    cut: &Slicing,
    inputs: &Blocks,
    delivery: Delivery,
) -> Fallible<Addressed> {
    let (rank, whole) = (step.coll.control_block.rank, inputs.whole);
    if cut.packed.is_none() {
        return publish_slices(step, 0..cut.ranks, inputs, delivery).map(|()| Addressed::ToMe);
    }
    step.publish(rank, whole, Delivery::Eager, NO_LENGTHS)?;
    step.prefetch_staging(2);
    Ok(Addressed::Within { len: whole.len, at: inputs.get(rank).offset - whole.offset })
}

#[inline(always)]
fn publish_result(step: &mut Step<impl Regions>, cut: &Slicing, result: Span) -> Fallible {
    let control_block = step.coll.control_block;
    if cut.results == Addressed::ToMe {
        for reader in control_block.peers_among(0..cut.ranks) {
            step.publish(reader, result, cut.delivery, NO_LENGTHS)?;
        }
    } else if cut.ranks > 1 {
        step.publish(control_block.rank, result, cut.delivery, NO_LENGTHS)?;
        step.prefetch_staging(2);
    }
    Ok(())
}

/// Copies each peer's slice as it arrives. `is_cached` says that the destination is in the cache.
pub(super) async fn read_slices(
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
            false => step.read(peer, addressed, into)?,
        }
    }
    Ok(())
}

/// How a vector is cut into chunks and slices. All ranks cut it alike.
pub(super) struct Slicing {
    pub chunks: usize,
    pub slice: usize,
    pub delivery: Delivery,
    ranks: usize,
    /// The length of the input, if it is short enough for all its slices to go in one payload.
    packed: Option<usize>,
    /// Where ranks find the folded slices.
    results: Addressed,
}

impl Slicing {
    pub fn new(control_block: &ControlBlock, call: &Call) -> Slicing {
        Slicing::of(control_block, call.collective, call.input.whole.len, call.width)
    }

    #[inline(always)]
    fn of(
        control_block: &ControlBlock,
        collective: Collective,
        len: usize,
        width: usize,
    ) -> Slicing {
        let (limits, ranks) = (control_block.sizes.of(collective), control_block.size());
        let chunks = len.div_ceil(limits.share_of(width) * ranks);
        let slice = len.div_ceil(chunks * ranks).next_multiple_of(unit(width));
        Slicing {
            chunks,
            slice,
            delivery: limits.delivery(len),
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

    /// The most that a rank publishes in a step, not counting what fits in slots.
    #[inline(always)]
    fn published_bytes(&self) -> usize {
        match (self.packed, self.slice > INLINE) {
            (Some(len), _) => len,
            (None, true) => self.chunk() - self.slice,
            (None, false) => 0,
        }
    }
}
