//! One step on a board: post, wait, read, end.
//!
//! All ranks count the same steps. A post says itself where its data lies (in the cell, on the
//! sender's stage, or in the sender's [`SharedBuf`](crate::SharedBuf)), so each sender chooses
//! alone and ranks may mix kinds of buffer.

use std::future::{pending, poll_fn};
use std::ops::Range;
use std::task::Poll;

use super::Meeting;
use super::board::{DEPTH, INLINE, LINE, Post, PostCell};
use crate::buffer::Span;
use crate::error::{Fallible, Fault};
use crate::sys::prefetch;

/// Whose cell to read in a sender's row.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Addressed {
    ToAll,
    ToMe,
}

/// Whether readers may be pointed at the data where it lies. It must then stay unchanged until they
/// are known to be past the step.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Exposure {
    Copy,
    InPlace,
}

/// The numbers of the pieces that make up `len` bytes. There is at least one.
#[inline]
pub(super) fn rounds(len: usize, piece: usize) -> impl Iterator<Item = usize> {
    (0..).take_while(move |&round| round == 0 || round * piece < len)
}

pub(super) struct Step<'a> {
    meeting: &'a Meeting<'a>,
    number: u64,
    stamp: u64,
    staged: usize,
    has_read_in_place: bool,
}

impl<'a> Meeting<'a> {
    /// Begins the next step, once every rank is done with what it will overwrite.
    #[inline]
    pub(super) async fn step(&'a self) -> Step<'a> {
        let number = self.board.step.get() + 1;
        self.board.step.set(number);
        self.all_past(number.saturating_sub(DEPTH)).await;
        // Never zero, which a fresh cell holds.
        let stamp = self.fingerprint.wrapping_add(number << 1) | 1;
        Step { meeting: self, number, stamp, staged: 0, has_read_in_place: false }
    }

    #[inline]
    pub(super) fn all_past(&self, step: u64) -> impl Future<Output = ()> {
        self.until(move || self.board.are_all_past(step))
    }

    #[inline]
    fn until(&self, is_ready: impl Fn() -> bool) -> impl Future<Output = ()> {
        poll_fn(move |_| {
            if is_ready() {
                return Poll::Ready(());
            }
            self.board.ring();
            for _ in 0..self.spins {
                std::hint::spin_loop();
                if is_ready() {
                    return Poll::Ready(());
                }
            }
            Poll::Pending
        })
    }

    /// How to offer `whole`. Reading in place saves a copy but costs a closing round.
    #[inline]
    pub(super) fn exposure(&self, whole: Span) -> Exposure {
        if whole.len >= self.board.sizes.in_place { Exposure::InPlace } else { Exposure::Copy }
    }

    /// Lets the engine look up between the rounds of a long collective.
    pub(super) async fn breathe(&self) {
        self.board.ring();
        self.board.host().executor.breathe().await;
    }
}

impl Step<'_> {
    /// Posts `piece` for `reader`, or for all if that is this rank.
    #[inline]
    pub fn post(&mut self, reader: usize, piece: Span, exposure: Exposure) -> Fallible {
        self.post_with_lengths(reader, piece, exposure, (0, 0))
    }

    /// As `post`, with the lengths of the piece's block and of this rank's longest one.
    #[inline]
    pub fn post_with_lengths(
        &mut self,
        reader: usize,
        piece: Span,
        exposure: Exposure,
        (total, longest): (usize, usize),
    ) -> Fallible {
        let Meeting { board, memory, .. } = self.meeting;
        let cell = board.cell(board.rank, self.number, reader);
        if self.number == board.attempted.get() {
            return Ok(());
        }
        let post = cell.post.get();
        // Readers spin on the cell, so it is written last and in one go.
        let elsewhere = (piece.len > INLINE).then(|| self.place(piece, exposure)).transpose()?;
        // SAFETY: only this rank writes the cell, and `step` saw all readers past its last use.
        unsafe {
            let body = &raw mut (*post).body;
            match elsewhere {
                Some(location) => body.cast::<[usize; 2]>().write(location),
                None => memory.drain(piece, body.cast()),
            }
            ((*post).total, (*post).longest) = (total, longest);
        }
        cell.stamp.publish(self.stamp);
        board.has_news.set(true);
        board.host().executor.note_progress();
        Ok(())
    }

    /// Puts `piece` where readers can reach it. Returns its offset, and 1 if that is in place.
    #[inline]
    fn place(&mut self, piece: Span, exposure: Exposure) -> Fallible<[usize; 2]> {
        let Meeting { board, memory, .. } = self.meeting;
        if exposure == Exposure::InPlace
            && let Some(offset) = memory.shared_offset(piece, &board.host().heap)
        {
            board.exposed.set(self.number);
            return Ok([offset, 1]);
        }
        let (offset, stage) = board.stage(self.number)?;
        let at = self.staged;
        assert!(
            at + piece.len <= board.sizes.stage + board.size() * LINE,
            "a step overfills its stage"
        );
        self.staged += piece.len.next_multiple_of(LINE);
        // SAFETY: it fits the stage, whose last readers `step` saw finish.
        unsafe { memory.drain(piece, stage.as_ptr().add(at)) };
        Ok([offset + at, 0])
    }

    #[inline]
    fn cell(&self, sender: usize, addressed: Addressed) -> &PostCell {
        let board = self.meeting.board;
        let reader = if addressed == Addressed::ToAll { sender } else { board.rank };
        board.cell(sender, self.number, reader)
    }

    /// Waits for the posts of `senders` other than this rank.
    #[inline]
    pub async fn wait(&self, senders: Range<usize>, addressed: Addressed) {
        let board = self.meeting.board;
        let have_all_posted = || {
            // No early exit, so that the cache misses overlap.
            senders.clone().filter(|&sender| sender != board.rank).fold(true, |so_far, sender| {
                let cell = self.cell(sender, addressed);
                if board.sizes.prefetch == 1 {
                    prefetch(std::ptr::from_ref(cell).cast::<u8>().wrapping_add(LINE));
                }
                so_far & cell.stamp.shows(self.stamp)
            })
        };
        self.meeting.until(have_all_posted).await;
        board.host().executor.note_progress();
        if senders.len() == board.size() {
            // A rank posts only after it has ended the step before.
            board.horizon.set(board.horizon.get().max(self.number - 1));
        }
    }

    /// The lengths that came with a post that `wait` has seen.
    pub fn lengths(&self, sender: usize) -> (usize, usize) {
        let post = self.cell(sender, Addressed::ToMe).post.get();
        // SAFETY: the sender leaves the cell alone until this rank ends the step.
        unsafe { ((*post).total, (*post).longest) }
    }

    /// The address of the `len` bytes of a post that `wait` has seen, valid until the step ends.
    #[inline]
    pub fn locate(
        &mut self,
        sender: usize,
        addressed: Addressed,
        len: usize,
    ) -> Fallible<*const u8> {
        let post: *const Post = self.cell(sender, addressed).post.get();
        // SAFETY: this only takes the address of a field of the cell.
        let body = unsafe { &raw const (*post).body };
        if len <= INLINE {
            return Ok(body.cast());
        }
        // SAFETY: the sender leaves the cell alone until this rank ends the step.
        let [offset, is_in_place] = unsafe { body.cast::<[usize; 2]>().read() };
        self.has_read_in_place |= is_in_place == 1;
        match self.meeting.board.headers[sender].segment().locate(offset, len) {
            Ok(address) => Ok(address.as_ptr()),
            Err(error) => Err(Fault::system(format_args!("map rank {sender}'s memory"), error)),
        }
    }

    /// Copies a post that `wait` has seen.
    #[inline]
    pub fn take(&mut self, sender: usize, addressed: Addressed, into: Span) -> Fallible {
        let from = self.locate(sender, addressed, into.len)?;
        // SAFETY: `locate` checked the length, and the bytes are another rank's.
        unsafe { self.meeting.memory.fill(into, from) };
        Ok(())
    }

    /// Ends the step. Only then may what was read in it be passed on or trusted.
    #[inline]
    pub async fn end(self) {
        let board = self.meeting.board;
        if self.has_read_in_place && !board.headers.iter().all(|header| header.recalls.0.still(0)) {
            // That rank is sending word of why it gave up, which will end this operation.
            board.ring();
            return pending().await;
        }
        board.headers[board.rank].counts.0.steps.advance_to(self.number);
        board.has_news.set(true);
    }
}
