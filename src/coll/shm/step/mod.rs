//! One step on a control block: publish, wait, read, end.
//!
//! A slot says where its data lies: in the slot itself, in a pair buffer, in the sender's staging
//! buffer, or in the sender's [`SharedBuf`](crate::SharedBuf). Each sender therefore chooses for
//! itself, and the ranks of one call may use different kinds of buffer.

mod reading;
mod waiting;

use std::future::pending;
use std::hint::cold_path;

use super::control_block::{BufferKind, ControlBlock, INLINE, LINE, Location, Slot};
use super::sizes::{Addressed, Delivery, PREFETCHED};
use super::staging::StagingRing;
use crate::buffer::{Regions, Span};
use crate::call::Resume;
use crate::error::{Fallible, Fault};
use crate::os::prefetch_to_write;
use crate::reduce::Reducer;

/// One collective on a control block. `M` is the engine's `Memory`, or the caller's own buffers on
/// the fast path.
pub(crate) struct ShmCollective<'a, M> {
    pub(super) control_block: &'a ControlBlock,
    pub(super) memory: &'a M,
    pub(super) reducer: Option<&'a Reducer>,
    fingerprint: u64,
    /// A step in which the fast path has already published, so that the engine must not.
    pub(super) published_step: Option<u64>,
}

impl<M> Clone for ShmCollective<'_, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M> Copy for ShmCollective<'_, M> {}

pub(super) struct Step<'a, M> {
    pub coll: ShmCollective<'a, M>,
    number: u64,
    flag: u64,
    staging: &'a StagingRing,
    staged: usize,
    has_read_in_place: bool,
    is_invalid: bool,
}

impl<'a, M: Regions> ShmCollective<'a, M> {
    /// Ranks see only payloads that carry the same `fingerprint` as their own call.
    #[inline(always)]
    pub fn new(
        control_block: &'a ControlBlock,
        memory: &'a M,
        reducer: Option<&'a Reducer>,
        fingerprint: u64,
    ) -> Self {
        ShmCollective { control_block, memory, reducer, fingerprint, published_step: None }
    }

    /// Runs a step of the fast path that publishes at most `bytes`. `work` must publish everything
    /// before it waits, and returns whether it has ended the step.
    #[inline(always)]
    pub(super) fn try_whole_step(
        self,
        bytes: usize,
        work: impl FnOnce(Step<M>) -> bool,
    ) -> Result<(), Resume> {
        let control_block = self.control_block;
        // Publishing cannot fail once the staging buffers exist.
        if bytes > 0 && !control_block.staging_for(bytes).is_allocated() {
            cold_path();
            return Err(Resume::default());
        }
        let last_use = self.last_use(bytes);
        if control_block.ended_by_all.get() < last_use && !control_block.spin_until_past(last_use) {
            cold_path();
            return Err(Resume::default());
        }
        if work(self.begin_step(bytes)) {
            return Ok(());
        }
        cold_path();
        Err(Resume { has_published: true, steps: 0 })
    }

    /// The step that last used the slots and the staging buffer which the next one overwrites, if that
    /// publishes at most `bytes`.
    #[inline(always)]
    fn last_use(self, bytes: usize) -> u64 {
        let depth = self.control_block.staging_for(bytes).depth;
        (self.control_block.step.get() + 1).saturating_sub(depth)
    }

    /// All ranks must be past the [last use](Self::last_use).
    #[inline(always)]
    fn begin_step(self, bytes: usize) -> Step<'a, M> {
        let number = self.control_block.step.get() + 1;
        Step {
            coll: self,
            number,
            // The flag is never zero, which is what a fresh slot holds.
            flag: self.fingerprint.wrapping_add(number << 1) | 1,
            staging: self.control_block.staging_for(bytes),
            staged: 0,
            has_read_in_place: false,
            is_invalid: false,
        }
    }

    /// Begins a step that publishes at most `bytes`.
    pub(super) async fn step(self, bytes: usize) -> Step<'a, M> {
        self.until_past(self.last_use(bytes)).await;
        self.begin_step(bytes)
    }
}

impl<M: Regions> Step<'_, M> {
    /// Publishes `piece` for `reader`, which must then read it. If `reader` is this rank, the piece
    /// is for all. `lengths` are those of the piece's whole block, and of the longest block that
    /// this rank knows of.
    #[inline(always)]
    pub fn publish(
        &mut self,
        reader: usize,
        piece: Span,
        delivery: Delivery,
        lengths: (usize, usize),
    ) -> Fallible {
        let ShmCollective { control_block, memory, .. } = self.coll;
        let shared_at = match delivery {
            Delivery::ZeroCopy => memory.shared_offset(piece, &control_block.heap),
            Delivery::Eager => None,
        };
        // SAFETY: `publish_with` gives room for the piece, outside the operation's regions.
        self.publish_with(
            reader,
            piece.len,
            shared_at,
            lengths,
            #[inline(always)]
            |room| unsafe { memory.drain(piece, room) },
        )
    }

    /// As `publish`, for `len` bytes. If `shared_at` is given they lie at that offset in this rank's
    /// heap. Otherwise, and always if they fit in the slot, `write` is given an address to put them
    /// at.
    #[inline(always)]
    pub fn publish_with(
        &mut self,
        reader: usize,
        len: usize,
        shared_at: Option<usize>,
        (total, longest): (usize, usize),
        write: impl FnOnce(*mut u8),
    ) -> Fallible {
        let control_block = self.coll.control_block;
        if self.coll.published_step == Some(self.number) {
            cold_path();
            return Ok(());
        }
        let slot = control_block.slot(control_block.rank, self.number, reader);
        let payload = slot.payload.get();
        let elsewhere = match len > INLINE {
            true => Some(self.place(reader, len, shared_at, write)?),
            false => {
                write(slot.body(len));
                None
            }
        };
        // SAFETY: only this rank writes the slot, and all readers are past its last use.
        unsafe {
            elsewhere.inspect(|&location| slot.location().write(location));
            ((*payload).total, (*payload).longest) = (total, longest);
        }
        slot.flag.publish(self.flag);
        control_block.must_wake.set(true);
        if reader != control_block.rank || control_block.size() == 2 {
            // Taking a row of slots back from its readers costs many cache misses, so start early.
            control_block.slot(control_block.rank, self.number + 2, reader).prefetch(len);
        }
        Ok(())
    }

    /// Puts a payload that does not fit in its slot where its readers can reach it.
    #[inline(always)]
    fn place(
        &mut self,
        reader: usize,
        len: usize,
        shared_at: Option<usize>,
        write: impl FnOnce(*mut u8),
    ) -> Fallible<Location> {
        let control_block = self.coll.control_block;
        if let Some(offset) = shared_at {
            control_block.last_zero_copy.set(self.number);
            return Ok(Location { offset, kind: BufferKind::USERS_BUFFER });
        }
        if !self.staging.is_allocated() {
            cold_path();
            let heap = &control_block.heap;
            let made = control_block.pair_buffers.make(heap).and_then(|()| self.staging.make(heap));
            made.map_err(|error| Fault::system("allocate shared memory", error))?;
        }
        let lone_reader = match reader == control_block.rank {
            true => (control_block.size() == 2).then(|| 1 - control_block.rank),
            false => Some(reader),
        };
        let pair_buffer = lone_reader
            .and_then(|reader| control_block.pair_buffers.hand_over(reader, self.number, len));
        let (location, room) = pair_buffer.unwrap_or_else(|| {
            // The last readers of this staging buffer finished before the step began.
            let (offset, staging_buffer) =
                self.staging.locate(self.number, self.staged..self.staged + len);
            self.staged += len.next_multiple_of(LINE);
            (Location { offset, kind: BufferKind::STAGING_BUFFER }, staging_buffer)
        });
        write(room);
        Ok(location)
    }

    #[inline(always)]
    fn slot(&self, sender: usize, addressed: Addressed) -> &Slot {
        let control_block = self.coll.control_block;
        let reader = if addressed == Addressed::ToMe { control_block.rank } else { sender };
        control_block.slot(sender, self.number, reader)
    }

    /// Uses the coming wait to take a staging buffer's cache lines back from their last readers. It
    /// guesses that the step `ahead` of this one will publish as much as this one.
    #[inline(always)]
    pub fn prefetch_staging(&self, ahead: u64) {
        if (1..=PREFETCHED).contains(&self.staged) {
            let (_, next) = self.staging.locate(self.number + ahead, 0..0);
            (0..self.staged).step_by(LINE).for_each(|at| prefetch_to_write(next.wrapping_add(at)));
        }
    }

    /// Ends the step. Only then may the data read in it be trusted or passed on. Returns false if a
    /// sender has aborted, in which case its user may have written to a buffer while this rank read
    /// it.
    #[inline(always)]
    pub fn try_end(self) -> bool {
        let control_block = self.coll.control_block;
        if self.is_invalid {
            cold_path();
            return false;
        }
        control_block.step.set(self.number);
        control_block.headers[control_block.rank].counts.0.steps.advance_to(self.number);
        control_block.must_wake.set(true);
        true
    }

    pub async fn end(self) {
        let (coll, control_block) = (self.coll, self.coll.control_block);
        if !self.try_end() {
            // The sender that aborted is reporting why, and that report will end this operation.
            control_block.wake_peers();
            pending().await
        }
        if !control_block.deferred_folds.borrow().is_empty() {
            Box::pin(coll.run_deferred_folds()).await;
        }
    }
}
