//! Buffers that go back and forth between two ranks, for data that has a single reader.
//!
//! To write a staging buffer again, a rank must first fetch its cache lines back from their last reader,
//! which costs about as much as the reading did. So the reader of a *pair buffer* keeps the buffer, and
//! writes its own next data for that peer into the lines that it has just read.
//!
//! Two ranks have two pair buffers, one in the segment of each. The sequence flag that publishes the data
//! also hands the buffer over, and only the holder touches a buffer, so it needs no flag of its own. A
//! rank that holds neither buffer uses its staging buffer.

use std::cell::{Cell, OnceCell};
use std::io;
use std::sync::Arc;

use super::location::{BufferKind, LINE, Location};
use crate::buffer::{Heap, Published};
use crate::os::{Mapping, Segment};

pub(crate) struct PairBuffers {
    capacity: usize,
    /// This rank's pair buffer for each other rank. Made when first needed.
    block: OnceCell<Published>,
    rank: usize,
    pairs: Vec<Pair>,
}

struct Pair {
    /// For this rank's pair buffer and for the other's: the first step in which this rank may write it.
    free_from: [Cell<u64>; 2],
    /// The only part of the other's memory that this rank maps for writing, and its offset.
    theirs: OnceCell<(Mapping, usize)>,
}

/// The value of `free_from` while the other rank holds the buffer.
const AWAY: u64 = u64::MAX;

impl PairBuffers {
    pub fn new(capacity: usize, rank: usize, size: usize) -> PairBuffers {
        let pair = |_| Pair { free_from: [0, AWAY].map(Cell::new), theirs: OnceCell::new() };
        PairBuffers { capacity, block: OnceCell::new(), rank, pairs: (0..size).map(pair).collect() }
    }

    /// The buffers are staggered, so that the inputs of a fold fall in different sets of the cache.
    #[inline(always)]
    fn stride(&self) -> usize {
        self.capacity + 3 * LINE
    }

    #[inline(always)]
    pub fn make(&self, heap: &Arc<Heap>) -> io::Result<()> {
        if self.block.get().is_none() {
            let block = heap.allocate((self.pairs.len() - 1).max(1) * self.stride())?;
            let _ = self.block.set(Published::new(block));
        }
        Ok(())
    }

    /// The offset and address of this rank's pair buffer for `peer`.
    #[inline(always)]
    fn own(&self, peer: usize) -> Option<(usize, *mut u8)> {
        let (block, at) =
            (self.block.get()?, (peer - usize::from(peer > self.rank)) * self.stride());
        Some((block.offset() + at, block.base().as_ptr().wrapping_add(at)))
    }

    /// Whether [`hand_over`](Self::hand_over) would have a pair buffer, once they are made.
    #[inline]
    pub fn holds_one(&self, reader: usize, step: u64) -> bool {
        self.pairs[reader].free_from.iter().any(|from| from.get() <= step)
    }

    /// Gives up a pair buffer, to publish `len` bytes in it. If this rank holds both, it takes the one
    /// that it read last, whose lines are most likely in its cache.
    #[inline(always)]
    pub fn hand_over(&self, reader: usize, step: u64, len: usize) -> Option<(Location, *mut u8)> {
        let Pair { free_from, theirs } = &self.pairs[reader];
        let [ours_since, theirs_since] =
            free_from.each_ref().map(|it| Some(it.get()).filter(|&from| from <= step));
        if len > self.capacity || ours_since.or(theirs_since).is_none() {
            return None;
        }
        let is_theirs = theirs_since > ours_since;
        let (offset, address) = match is_theirs {
            true => theirs.get().map(|(mapping, offset)| (*offset, mapping.address()))?,
            false => self.own(reader)?,
        };
        free_from[usize::from(is_theirs)].set(AWAY);
        let kind = if is_theirs {
            BufferKind::READERS_PAIR_BUFFER
        } else {
            BufferKind::SENDERS_PAIR_BUFFER
        };
        Some((Location { offset, kind }, address))
    }

    /// The address of data that came in a pair buffer. This rank may write the buffer after `step`.
    #[inline(always)]
    pub fn receive(
        &self,
        (sender, segment): (usize, &Segment),
        step: u64,
        Location { offset, kind }: Location,
        len: usize,
    ) -> io::Result<*const u8> {
        let Pair { free_from, theirs } = &self.pairs[sender];
        let is_theirs = kind == BufferKind::SENDERS_PAIR_BUFFER;
        if is_theirs && theirs.get().is_none() {
            let _ = theirs.set((segment.map_to_write(offset, self.capacity)?, offset));
        }
        let address = match is_theirs {
            true => theirs.get().map(|(mapping, _)| mapping.address()),
            false => self.own(sender).map(|(_, address)| address),
        };
        free_from[usize::from(is_theirs)].set(step + 1);
        let address = address.filter(|_| len <= self.capacity);
        Ok(address.ok_or(io::ErrorKind::InvalidData)?)
    }

    /// Lets the memory go when this is dropped. All peers must have left.
    pub fn retire(&self) {
        self.block.get().inspect(|block| block.retire());
    }
}
