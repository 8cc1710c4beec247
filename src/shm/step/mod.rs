//! One step on a board: post, wait, read, end.
//!
//! All ranks count the same steps. A post says itself where its data lies (in the cell, on a
//! tray or the sender's stage, or in the sender's [`SharedBuf`](crate::SharedBuf)), so each sender chooses
//! alone and ranks may mix kinds of buffer.

mod reading;
mod waiting;

use std::future::pending;
use std::hint::cold_path;

use super::Meeting;
use super::board::{INLINE, LINE, Location, PostCell, Site};
use super::sizes::CLAIMED;
use super::stages::Stages;
use crate::buffer::{Regions, Span};
use crate::error::{Fallible, Fault};
use crate::sys::prefetch_to_write;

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
    pub meeting: Meeting<'a, M>,
    number: u64,
    stamp: u64,
    stages: &'a Stages,
    staged: usize,
    has_read_in_place: bool,
    is_spoiled: bool,
}

impl<'a, M: Regions> Meeting<'a, M> {
    /// Begins a step that posts at most `bytes`, if all are done with what it will overwrite.
    #[inline(always)]
    pub(super) fn try_step(self, bytes: usize) -> Option<Step<'a, M>> {
        let (number, stages) = (self.board.step.get() + 1, self.board.stages_for(bytes));
        // Never zero, which a fresh cell holds.
        let stamp = self.fingerprint.wrapping_add(number << 1) | 1;
        let step = Step {
            meeting: self,
            number,
            stamp,
            stages,
            staged: 0,
            has_read_in_place: false,
            is_spoiled: false,
        };
        self.board.are_all_past(number.saturating_sub(stages.depth)).then_some(step)
    }

    pub(super) async fn step(self, bytes: usize) -> Step<'a, M> {
        let depth = self.board.stages_for(bytes).depth;
        self.until_past((self.board.step.get() + 1).saturating_sub(depth)).await;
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
        let Meeting { board, memory, .. } = self.meeting;
        let exposed = match exposure {
            Exposure::InPlace => memory.shared_offset(piece, &board.host().heap),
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
        let board = self.meeting.board;
        if self.number == board.attempted.get() {
            cold_path();
            return Ok(());
        }
        let cell = board.cell(board.rank, self.number, reader);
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
        board.has_news.set(true);
        if reader != board.rank {
            // A row of cells is many lines to take back from their readers, so start early.
            board.cell(board.rank, self.number + 2, reader).claim(len);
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
        let board = self.meeting.board;
        if let Some(offset) = exposed {
            board.exposed.set(self.number);
            return Ok(Location { offset, site: Site::USERS_BUFFER });
        }
        if !self.stages.exist() {
            cold_path();
            let heap = &board.host().heap;
            let made = board.trays.make(heap).and_then(|()| self.stages.make(heap));
            made.map_err(|error| Fault::system("allocate shared memory", error))?;
        }
        let lone_reader = match reader == board.rank {
            true => (board.size() == 2).then(|| 1 - board.rank),
            false => Some(reader),
        };
        let tray = lone_reader.and_then(|reader| board.trays.hand_over(reader, self.number, len));
        let (location, room) = tray.unwrap_or_else(|| {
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
        let board = self.meeting.board;
        let reader = if addressed == Addressed::ToMe { board.rank } else { sender };
        board.cell(sender, self.number, reader)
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
        let board = self.meeting.board;
        if self.is_spoiled {
            cold_path();
            return false;
        }
        board.step.set(self.number);
        board.headers[board.rank].counts.0.steps.advance_to(self.number);
        board.has_news.set(true);
        true
    }

    pub async fn end(self) {
        let (meeting, board) = (self.meeting, self.meeting.board);
        if !self.try_end() {
            // That rank is sending word of why it gave up, which will end this operation.
            board.ring();
            pending().await
        }
        if !board.deferred_folds.borrow().is_empty() {
            Box::pin(meeting.run_deferred_folds()).await;
        }
    }
}
