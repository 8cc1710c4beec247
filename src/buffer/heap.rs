//! The allocator of a rank's shared segment, which the peers on its host map.

use std::io;
use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;
use range_alloc::RangeAllocator;

use crate::os::{self, ForkGeneration, Segment};

pub(crate) struct Heap {
    segment: Arc<Segment>,
    /// The free ranges of each arena that the file reaches so far.
    arenas: Mutex<Vec<RangeAllocator<usize>>>,
    /// A forked child shares the segment's file but not the record of what is free, so it must not allocate.
    generation: ForkGeneration,
}

impl Heap {
    pub fn new() -> io::Result<Arc<Heap>> {
        Ok(Arc::new(Heap {
            segment: Arc::new(Segment::create()?),
            arenas: Mutex::default(),
            generation: ForkGeneration::here(),
        }))
    }

    pub fn segment(&self) -> &Arc<Segment> {
        &self.segment
    }

    /// Allocates whole pages, which are zero.
    pub fn allocate(self: &Arc<Self>, len: usize) -> io::Result<Block> {
        if self.generation.is_inherited() {
            return Err(io::Error::other(crate::Error::forked()));
        }
        // The kernel would try to commit such a block, and call the out-of-memory killer.
        if len as u64 > os::total_memory() {
            return Err(io::Error::other("that is more memory than this machine has"));
        }
        let range = self.reserve(len.max(1).next_multiple_of(os::page_size()))?;
        let mut block = Block { heap: self.clone(), range, base: NonNull::dangling() };
        self.segment.commit(&block.range)?;
        block.base = self.segment.locate(block.range.start, block.range.len())?;
        Ok(block)
    }

    fn reserve(&self, len: usize) -> io::Result<Range<usize>> {
        let mut arenas = self.arenas.lock();
        for index in 0..Segment::ARENAS {
            if index == arenas.len() {
                self.segment.extend(index)?;
                // The first page is never allocated, because between ranks an offset of zero means none.
                let Range { start, end } = Segment::arena(index);
                arenas.push(RangeAllocator::new(start.max(os::page_size())..end));
            }
            if let Ok(range) = arenas[index].allocate_range(len) {
                return Ok(range);
            }
        }
        Err(io::ErrorKind::OutOfMemory.into())
    }
}

/// An allocation, which keeps its heap alive.
pub(crate) struct Block {
    heap: Arc<Heap>,
    range: Range<usize>,
    base: NonNull<u8>,
}

// SAFETY: a block only gives out its address. Those who use the address answer for that.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    pub fn heap(&self) -> &Heap {
        &self.heap
    }

    /// Where shared-memory peers find the block in the segment.
    pub fn offset(&self) -> usize {
        self.range.start
    }

    pub fn base(&self) -> NonNull<u8> {
        self.base
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if !self.range.is_empty() && !self.heap.generation.is_inherited() {
            let is_committed = self.base != NonNull::dangling();
            // SAFETY: this block was the range's only user, and it gave out no address before the
            // range was committed.
            unsafe { self.heap.segment.discard(&self.range, is_committed) };
            let arena = Segment::arena_of(self.range.start);
            self.heap.arenas.lock()[arena].free_range(self.range.clone());
        }
    }
}

/// A block that shared-memory peers may still read after this rank has gone. Unless it has been
/// retired, dropping it leaves its contents in place until the segment's last user closes the segment.
pub(crate) struct Published {
    block: Block,
    is_read: std::cell::Cell<bool>,
}

impl Published {
    pub fn new(block: Block) -> Published {
        Published { block, is_read: true.into() }
    }

    /// Notes that all readers have left, so that dropping the block frees it.
    pub fn retire(&self) {
        self.is_read.set(false);
    }
}

impl Deref for Published {
    type Target = Block;

    fn deref(&self) -> &Block {
        &self.block
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        if self.is_read.get() {
            self.block.range = 0..0;
        }
    }
}
