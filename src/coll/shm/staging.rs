//! Room for payloads that do not fit in a slot: a ring with one staging buffer for each of a rank's
//! latest steps.

use std::cell::OnceCell;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::buffer::{Heap, Published};
use crate::transport::shm::location::LINE;

pub(super) struct StagingRing {
    /// How many bytes a step may publish.
    pub capacity: usize,
    /// How many steps a rank that uses this ring may be ahead of the slowest. It is a power of two.
    pub depth: u64,
    /// The distance between buffers, which leaves room to start each payload on a new cache line.
    stride: usize,
    /// The memory, which is allocated when first needed.
    block: OnceCell<Published>,
}

impl StagingRing {
    pub fn new(capacity: usize, depth: u64, readers: usize) -> StagingRing {
        StagingRing { capacity, depth, stride: capacity + readers * LINE, block: OnceCell::new() }
    }

    #[inline]
    pub fn is_allocated(&self) -> bool {
        self.block.get().is_some()
    }

    /// The offset and address of `range` in a step's buffer. The ring must have been allocated.
    #[inline]
    pub fn locate(&self, step: u64, range: Range<usize>) -> (usize, *mut u8) {
        let block = self.block.get().expect("a staging ring is allocated before its use");
        assert!(range.end <= self.stride, "a step overfills its staging buffer");
        let at = (step & (self.depth - 1)) as usize * self.stride + range.start;
        (block.offset() + at, block.base().as_ptr().wrapping_add(at))
    }

    #[inline(always)]
    pub fn make(&self, heap: &Arc<Heap>) -> io::Result<&Published> {
        if let Some(block) = self.block.get() {
            return Ok(block);
        }
        let block = heap.allocate(self.depth as usize * self.stride)?;
        Ok(self.block.get_or_init(|| Published::new(block)))
    }

    /// Lets the memory be freed when the ring is dropped. All readers must have left.
    pub fn retire(&self) {
        self.block.get().inspect(|block| block.retire());
    }
}
