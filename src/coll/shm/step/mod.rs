//! One step on a control block: post, wait, read, end.
//!
//! All ranks count the same steps. A post says itself where its data lies (in the cell, on a
//! pair buffer or the sender's stage, or in the sender's [`SharedBuf`](crate::SharedBuf)), so each sender chooses
//! alone and ranks may mix kinds of buffer.

mod reading;
mod waiting;

use std::future::pending;
use std::hint::cold_path;

use super::ShmCollective;
use super::control_block::{INLINE, LINE, Location, PostCell, Site};
use super::sizes::CLAIMED;
use super::stages::Stages;
use crate::buffer::{Regions, Span};
use crate::error::{Fallible, Fault};
use crate::os::prefetch_to_write;

/// Whose cell to read in a sender's row.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Addressed {
    ToAll,
    ToMe,
    /// This rank's part starts `at` this byte of a post of `len` bytes for all.
    Within {
        len: usize,
        at: usize,
    },
}

/// Whether readers may be pointed at the data where it lies. It must then stay unchanged until they
/// are known to be past the step.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Exposure {
    Copy,
    InPlace,
}

pub(super) struct Step<'a, M> {
    pub coll: ShmCollective<'a, M>,
    number: u64,
    stamp: u64,
    stages: &'a Stages,
    staged: usize,
    has_read_in_place: bool,
    is_spoiled: bool,
}

impl<'a, M: Regions> ShmCollective<'a, M> {
    /// Begins a step that posts at most `bytes`, if all are done with what it will overwrite.
    #[inline(always)]
    pub(super) fn try_step(self, bytes: usize) -> Option<Step<'a, M>> {
        let (number, stages) =
            (self.control_block.step.get() + 1, self.control_block.stages_for(bytes));
        // Never zero, which a fresh cell holds.
        let stamp = self.fingerprint.wrapping_add(number << 1) | 1;
        let step = Step {
            coll: self,
            number,
            stamp,
            stages,
            staged: 0,
            has_read_in_place: false,
            is_spoiled: false,
        };
        self.control_block.are_all_past(number.saturating_sub(stages.depth)).then_some(step)
    }

    pub(super) async fn step(self, bytes: usize) -> Step<'a, M> {
        let depth = self.control_block.stages_for(bytes).depth;
        self.until_past((self.control_block.step.get() + 1).saturating_sub(depth)).await;
        self.try_step(bytes).expect("ranks do not go back")
    }
}

impl<M: Regions> Step<'_, M> {
    /// Posts `piece` for `reader`, who must read it, or for all if that is this rank. With it go the lengths of its whole
    /// block and of the longest block that this rank knows of.
    #[inline(always)]
    pub fn post(
        &mut self,
        reader: usize,
        piece: Span,
        exposure: Exposure,
        lengths: (usize, usize),
    ) -> Fallible {
        let ShmCollective { control_block, memory, .. } = self.coll;
        let exposed = match exposure {
            Exposure::InPlace => memory.shared_offset(piece, &control_block.heap),
            Exposure::Copy => None,
        };
        // SAFETY: `post_with` gives room for the piece, outside the operation's regions.
        self.post_with(
            reader,
            piece.len,
            exposed,
            lengths,
            #[inline(always)]
            |room| unsafe { memory.drain(piece, room) },
        )
    }

    /// As `post`, for `len` bytes that lie at the offset `exposed` in this rank's heap, or else
    /// that `write` puts at the address that it is given. Short ones are always written.
    #[inline(always)]
    pub fn post_with(
        &mut self,
        reader: usize,
        len: usize,
        exposed: Option<usize>,
        (total, longest): (usize, usize),
        write: impl FnOnce(*mut u8),
    ) -> Fallible {
        let control_block = self.coll.control_block;
        if self.number == control_block.attempted.get() {
            cold_path();
            return Ok(());
        }
        let cell = control_block.cell(control_block.rank, self.number, reader);
        let post = cell.post.get();
        let elsewhere = match len > INLINE {
            true => Some(self.place(reader, len, exposed, write)?),
            false => {
                write(cell.body(len));
                None
            }
        };
        // SAFETY: only this rank writes the cell, and `try_step` saw all readers past its last use.
        unsafe {
            elsewhere.inspect(|&location| cell.location().write(location));
            ((*post).total, (*post).longest) = (total, longest);
        }
        cell.stamp.publish(self.stamp);
        control_block.has_news.set(true);
        if reader != control_block.rank {
            // A row of cells is many lines to take back from their readers, so start early.
            control_block.cell(control_block.rank, self.number + 2, reader).claim(len);
        }
        Ok(())
    }

    /// Puts a post where readers can reach it.
    #[inline(always)]
    fn place(
        &mut self,
        reader: usize,
        len: usize,
        exposed: Option<usize>,
        write: impl FnOnce(*mut u8),
    ) -> Fallible<Location> {
        let control_block = self.coll.control_block;
        if let Some(offset) = exposed {
            control_block.exposed.set(self.number);
            return Ok(Location { offset, site: Site::USERS_BUFFER });
        }
        if !self.stages.exist() {
            cold_path();
            let heap = &control_block.heap;
            let made = control_block.pair_buffers.make(heap).and_then(|()| self.stages.make(heap));
            made.map_err(|error| Fault::system("allocate shared memory", error))?;
        }
        let lone_reader = match reader == control_block.rank {
            true => (control_block.size() == 2).then(|| 1 - control_block.rank),
            false => Some(reader),
        };
        let pair_buffer = lone_reader
            .and_then(|reader| control_block.pair_buffers.hand_over(reader, self.number, len));
        let (location, room) = pair_buffer.unwrap_or_else(|| {
            // It fits the stage, whose last readers `try_step` saw finish.
            let (offset, stage) = self.stages.locate(self.number, self.staged..self.staged + len);
            self.staged += len.next_multiple_of(LINE);
            (Location { offset, site: Site::STAGE }, stage)
        });
        write(room);
        Ok(location)
    }

    #[inline(always)]
    fn cell(&self, sender: usize, addressed: Addressed) -> &PostCell {
        let control_block = self.coll.control_block;
        let reader = if addressed == Addressed::ToMe { control_block.rank } else { sender };
        control_block.cell(sender, self.number, reader)
    }

    /// Uses the wait to take a stage's lines back from their last readers, guessing that the step
    /// `ahead` of this one will be like it.
    #[inline(always)]
    pub fn claim_stage(&self, ahead: u64) {
        if (1..=CLAIMED).contains(&self.staged) {
            let (_, next) = self.stages.locate(self.number + ahead, 0..0);
            (0..self.staged).step_by(LINE).for_each(|at| prefetch_to_write(next.wrapping_add(at)));
        }
    }

    /// Ends the step. Only then may what was read in it be passed on or trusted. Returns false if a
    /// rank has given up, and may have written to a buffer while this one read it.
    #[inline(always)]
    pub fn try_end(self) -> bool {
        let control_block = self.coll.control_block;
        if self.is_spoiled {
            cold_path();
            return false;
        }
        control_block.step.set(self.number);
        control_block.headers[control_block.rank].counts.0.steps.advance_to(self.number);
        control_block.has_news.set(true);
        true
    }

    pub async fn end(self) {
        let (coll, control_block) = (self.coll, self.coll.control_block);
        if !self.try_end() {
            // That rank is sending word of why it gave up, which will end this operation.
            control_block.ring();
            pending().await
        }
        if !control_block.deferred_folds.borrow().is_empty() {
            Box::pin(coll.run_deferred_folds()).await;
        }
    }
}
