//! One step on a board: post, wait, read, end.
//!
//! All ranks count the same steps. A post says itself where its data lies (in the cell, on a
//! tray or the sender's stage, or in the sender's [`SharedBuf`](crate::SharedBuf)), so each sender chooses
//! alone and ranks may mix kinds of buffer.

use std::future::{pending, poll_fn};
use std::hint::cold_path;
use std::ops::Range;
use std::task::Poll;
use std::time::Instant;

use super::Meeting;
use super::board::{INLINE, LINE, Location, PostCell, Site};
use super::sizes::CLAIMED;
use super::stages::Stages;
use crate::buffer::{Regions, Span};
use crate::engine::BREATH;
use crate::error::{Fallible, Fault};
use crate::sys::{prefetch, prefetch_to_write};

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

    /// Waits until all ranks have ended `step`.
    #[inline]
    pub(super) fn until_past(self, step: u64) -> impl Future<Output = ()> {
        let board = self.board;
        let are_past = move || board.are_all_past(step);
        self.until(0..board.size(), are_past, move |rank| board.is_past(rank, step))
    }

    /// Waits until `are_ready`, and first wakes those who may be waiting for this rank.
    /// Once a short spin has not been enough, it times each of `ranks` that is not ready.
    #[inline]
    fn until(
        self,
        ranks: Range<usize>,
        are_ready: impl Fn() -> bool,
        is_ready: impl Fn(usize) -> bool,
    ) -> impl Future<Output = ()> {
        let (board, mut since) = (self.board, None::<Instant>);
        poll_fn(move |_| {
            let are_ready = are_ready() || {
                board.ring();
                board.host().executor.spin(&are_ready)
            };
            let mut awaited = board.awaited.borrow_mut();
            if let Some(since) = since {
                for rank in awaited.extract_if(.., |&mut rank| are_ready || is_ready(rank)) {
                    board.waited[rank].update(|sum| sum + since.elapsed());
                }
            } else if !are_ready {
                since = Some(Instant::now());
                awaited.clear();
                awaited.extend(board.peers_among(ranks.clone()).filter(|&rank| !is_ready(rank)));
            }
            if are_ready { Poll::Ready(()) } else { Poll::Pending }
        })
    }

    /// Ends a round of a long collective that moved `bytes`, and now and then lets the engine look up.
    pub(super) async fn breathe(self, bytes: usize) {
        let board = self.board;
        board.ring();
        board.since_breath.update(|sum| sum + bytes);
        if board.since_breath.get() >= BREATH {
            board.since_breath.set(0);
            board.host().executor.breathe().await;
        }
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
        let reader = if addressed == Addressed::ToAll { sender } else { board.rank };
        board.cell(sender, self.number, reader)
    }

    /// Whether all of `senders`, but for this rank, have posted.
    #[inline(always)]
    fn have_posted(&self, senders: Range<usize>, addressed: Addressed) -> bool {
        let board = self.meeting.board;
        let mut have_posted = true;
        // No early exit, so that the cache misses overlap.
        for sender in senders.clone().filter(|&sender| sender != board.rank) {
            let cell = self.cell(sender, addressed);
            prefetch(cell.body(INLINE));
            have_posted &= cell.stamp.shows(self.stamp);
        }
        if have_posted && senders.len() == board.size() {
            // A rank posts only after it has ended the step before.
            board.horizon.set(board.horizon.get().max(self.number - 1));
        }
        have_posted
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

    pub fn wait(&self, senders: Range<usize>, addressed: Addressed) -> impl Future<Output = ()> {
        self.wait_among(senders.clone(), senders, addressed)
    }

    /// Waits for some of `all` the step's senders. The time counts against each that has not posted.
    pub async fn wait_among(&self, senders: Range<usize>, all: Range<usize>, addressed: Addressed) {
        let executor = &self.meeting.board.host().executor;
        executor.note_progress();
        let have_posted = || self.have_posted(senders.clone(), addressed);
        let has_posted = |sender| self.cell(sender, addressed).stamp.shows(self.stamp);
        self.meeting.until(all, have_posted, has_posted).await;
        executor.note_progress();
    }

    /// As `wait`, but gives up after `spins` looks. Returns whether they have posted.
    #[inline(always)]
    pub fn spin(&self, senders: Range<usize>, addressed: Addressed, mut spins: u32) -> bool {
        while !self.have_posted(senders.clone(), addressed) {
            self.meeting.board.ring();
            if spins == 0 {
                cold_path();
                return false;
            }
            spins -= 1;
            std::hint::spin_loop();
        }
        true
    }

    /// The lengths that came with a post that has been seen.
    #[inline(always)]
    pub fn lengths(&self, sender: usize, addressed: Addressed) -> (usize, usize) {
        let post = self.cell(sender, addressed).post.get();
        // SAFETY: the sender leaves the cell alone until this rank ends the step.
        unsafe { ((*post).total, (*post).longest) }
    }

    /// The address of the `len` bytes of a post that has been seen, valid until the step ends.
    #[inline(always)]
    fn locate(&mut self, sender: usize, addressed: Addressed, len: usize) -> Fallible<*const u8> {
        let cell = self.cell(sender, addressed);
        if len <= INLINE {
            return Ok(cell.body(len));
        }
        // SAFETY: the sender leaves the cell alone until this rank ends the step.
        let location = unsafe { cell.location().read() };
        let board = self.meeting.board;
        let segment = board.headers[sender].segment();
        self.has_read_in_place |= location.site == Site::USERS_BUFFER;
        let address = match location.site {
            Site::SENDERS_TRAY | Site::READERS_TRAY => {
                board.trays.receive((sender, segment), self.number, location, len)
            }
            _ => segment.locate(location.offset, len).map(|it| it.as_ptr().cast_const()),
        };
        address.map_err(|error| unmappable(sender, error))
    }

    /// Whether a long post that has been seen lies in its sender's buffer.
    #[inline(always)]
    pub fn is_in_place(&self, sender: usize, addressed: Addressed) -> bool {
        // SAFETY: as in `locate`.
        unsafe { self.cell(sender, addressed).location().read() }.site == Site::USERS_BUFFER
    }

    /// Copies a post that has been seen.
    #[inline(always)]
    pub fn take(&mut self, sender: usize, addressed: Addressed, into: Span) -> Fallible {
        let memory = self.meeting.memory;
        // SAFETY: `read_with` checks the length, and the bytes are another rank's.
        self.read_with(sender, addressed, into.len, |from| unsafe { memory.fill(into, from) })
    }

    /// Gives `read` the address of a post of `len` bytes that has been seen.
    #[inline(always)]
    pub fn read_with(
        &mut self,
        sender: usize,
        addressed: Addressed,
        len: usize,
        read: impl FnOnce(*const u8),
    ) -> Fallible {
        read(self.locate(sender, addressed, len)?);
        self.check_owners(sender..sender + 1, addressed);
        Ok(())
    }

    /// Folds the posts of `ranks`, if there are any, with `mine` standing for this rank's.
    #[inline(always)]
    pub fn fold(
        &mut self,
        ranks: Range<usize>,
        addressed: Addressed,
        mine: Span,
        into: Span,
    ) -> Fallible {
        if ranks.is_empty() {
            return Ok(());
        }
        assert_eq!(mine.len, into.len);
        let Meeting { board, memory, reducer, .. } = self.meeting;
        let inputs = &mut board.addresses.borrow_mut()[..ranks.len()];
        for (input, rank) in inputs.iter_mut().zip(ranks.clone()) {
            *input = if rank == board.rank {
                memory.address(mine)
            } else {
                self.locate(rank, addressed, into.len)?
            };
        }
        let reducer = reducer.expect("a call that folds has an operator");
        // SAFETY: each address was checked for this length, and `into` overlaps only `mine`, exactly.
        unsafe { reducer.fold(inputs, None, memory.address(into), into.len) };
        self.check_owners(ranks, addressed);
        Ok(())
    }

    /// Notes whether one of the `senders` just read has taken its buffer back meanwhile.
    #[inline(always)]
    fn check_owners(&mut self, senders: Range<usize>, addressed: Addressed) {
        let board = self.meeting.board;
        if std::mem::take(&mut self.has_read_in_place) {
            for sender in board.peers_among(senders) {
                // Posts that are read together are of one length, so all are long.
                self.is_spoiled |= self.is_in_place(sender, addressed)
                    && !board.headers[sender].recalls.0.still(0);
            }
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
        let board = self.meeting.board;
        if !self.try_end() {
            // That rank is sending word of why it gave up, which will end this operation.
            board.ring();
            pending().await
        }
    }
}

#[cold]
fn unmappable(rank: usize, error: std::io::Error) -> Box<Fault> {
    Fault::system(format_args!("map rank {rank}'s memory"), error)
}
