//! Copying and folding payloads. The caller must first have waited for their senders.

use std::hint::cold_path;
use std::ops::Range;

use super::{ShmCollective, Step};
use crate::buffer::{Regions, Span};
use crate::coll::shm::control_block::{BufferKind, ControlBlock, INLINE};
use crate::coll::shm::sizes::Addressed;
use crate::error::{Fallible, Fault};

impl<M: Regions> Step<'_, M> {
    /// The two lengths that were published with a payload.
    #[inline(always)]
    pub fn lengths(&self, sender: usize, addressed: Addressed) -> (usize, usize) {
        let payload = self.slot(sender, addressed).payload.get();
        // SAFETY: the sender leaves the slot alone until this rank ends the step.
        unsafe { ((*payload).total, (*payload).longest) }
    }

    /// The address of a payload of `len` bytes, which is valid until the step ends.
    #[inline(always)]
    fn locate(&mut self, sender: usize, addressed: Addressed, len: usize) -> Fallible<*const u8> {
        let slot = self.slot(sender, addressed);
        let (len, at) = match addressed {
            Addressed::Within { len: whole, at } => {
                assert!(at + len <= whole, "a part reaches past its payload");
                (whole, at)
            }
            _ => (len, 0),
        };
        if len <= INLINE {
            return Ok(slot.body(len).wrapping_add(at));
        }
        // SAFETY: the sender leaves the slot alone until this rank ends the step.
        let location = unsafe { slot.location().read() };
        let control_block = self.coll.control_block;
        let segment = control_block.headers[sender].segment();
        self.has_read_in_place |= location.kind == BufferKind::USERS_BUFFER;
        let address = match location.kind {
            BufferKind::SENDERS_PAIR_BUFFER | BufferKind::READERS_PAIR_BUFFER => {
                control_block.pair_buffers.receive((sender, segment), self.number, location, len)
            }
            _ => segment.locate(location.offset, len).map(|it| it.as_ptr().cast_const()),
        };
        address.map(|it| it.wrapping_add(at)).map_err(|error| unmappable(sender, error))
    }

    /// Whether a payload that is too long for its slot lies in its sender's own buffer.
    #[inline(always)]
    pub fn is_in_place(&self, sender: usize, addressed: Addressed) -> bool {
        // SAFETY: as in `locate`.
        unsafe { self.slot(sender, addressed).location().read() }.kind == BufferKind::USERS_BUFFER
    }

    /// Copies a payload into one of the operation's buffers.
    #[inline(always)]
    pub fn read(&mut self, sender: usize, addressed: Addressed, into: Span) -> Fallible {
        let memory = self.coll.memory;
        self.read_with(
            sender,
            addressed,
            into.len,
            #[inline(always)]
            |from| {
                // SAFETY: `read_with` checks the length, and the bytes are another rank's.
                unsafe { memory.fill(into, from) }
            },
        )
    }

    /// Gives `read` the address of a payload of `len` bytes.
    #[inline(always)]
    pub fn read_with(
        &mut self,
        sender: usize,
        addressed: Addressed,
        len: usize,
        read: impl FnOnce(*const u8),
    ) -> Fallible {
        read(self.locate(sender, addressed, len)?);
        self.check_revocations(sender..sender + 1, addressed);
        Ok(())
    }

    /// Folds the payloads of `ranks` in rank order, with `mine` as this rank's part. It does
    /// nothing if `ranks` is empty. A user's operator gives its result only when the step
    /// [ends](Self::end).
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
        let ShmCollective { control_block, memory, reducer, .. } = self.coll;
        let inputs = &mut control_block.addresses.borrow_mut()[..ranks.len()];
        for (input, rank) in inputs.iter_mut().zip(ranks.clone()) {
            *input = if rank == control_block.rank {
                memory.address(mine)
            } else {
                self.locate(rank, addressed, into.len)?
            };
        }
        let reducer = reducer.expect("a call that folds has an operator");
        if reducer.is_user_defined() {
            cold_path();
            // SAFETY: each address was checked for this length.
            unsafe { control_block.defer_fold(inputs, into) };
        } else {
            // SAFETY: each address was checked for this length, and `into` overlaps only `mine`, exactly.
            unsafe { reducer.fold(inputs, None, memory.address(into), into.len) };
        }
        self.check_revocations(ranks, addressed);
        Ok(())
    }

    /// Marks the step as invalid if one of `senders` revoked its buffer while this rank read it.
    #[inline(always)]
    fn check_revocations(&mut self, senders: Range<usize>, addressed: Addressed) {
        let control_block = self.coll.control_block;
        if std::mem::take(&mut self.has_read_in_place) {
            for sender in control_block.peers_among(senders) {
                // Payloads that are read together have one length, so each of them has a location.
                self.is_invalid |= self.is_in_place(sender, addressed)
                    && !control_block.headers[sender].revocations.0.still(0);
            }
        }
    }
}

impl ControlBlock {
    /// Copies the inputs of a user's operator, which cannot run under the engine's lock.
    ///
    /// # Safety
    /// Each of `inputs` must be readable for as many bytes as `into` has.
    #[inline(never)]
    unsafe fn defer_fold(&self, inputs: &[*const u8], into: Span) {
        let copies = inputs.iter().map(|&input| {
            let mut copy = vec![0; into.len];
            // SAFETY: the caller vouches for the input, and the copy is as long.
            unsafe { input.copy_to_nonoverlapping(copy.as_mut_ptr(), into.len) };
            copy
        });
        self.deferred_folds.borrow_mut().push((copies.collect(), into));
    }
}

impl<M: Regions> ShmCollective<'_, M> {
    pub(super) async fn run_deferred_folds(self) {
        let reducer = self.reducer.expect("a call that folds has an operator");
        let folds = self.control_block.deferred_folds.take();
        let (folds, spans): (Vec<_>, Vec<_>) =
            folds.into_iter().map(|(inputs, into)| (reducer.on_copies(inputs), into)).unzip();
        let fold_all = move || Vec::from_iter(folds.into_iter().map(|fold| fold()));
        self.control_block.wake_peers();
        let results = self.control_block.executor.callbacks.run(fold_all).await;
        for (result, into) in results.iter().zip(spans) {
            // SAFETY: a result is as long as its inputs, and lies in none of the regions.
            unsafe { self.memory.fill(into, result.as_ptr()) };
        }
    }
}

#[cold]
fn unmappable(rank: usize, error: std::io::Error) -> Box<Fault> {
    Fault::system(format_args!("map rank {rank}'s memory"), error)
}
