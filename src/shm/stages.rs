//! Room for posts that fit no cell: a ring with one stage for each of a rank's latest steps.

use std::cell::OnceCell;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::board::LINE;
use crate::buffer::{Heap, Published};
use crate::error::{Fallible, Fault};

pub(super) struct Stages {
    /// How many bytes a step may post.
    pub capacity: usize,
    /// How many steps a rank that uses these may be ahead of the slowest. A power of two.
    pub depth: u64,
    /// With room to start each post on a new line.
    stride: usize,
    /// Made when first needed.
    block: OnceCell<Published>,
}

impl Stages {
    pub fn new(capacity: usize, depth: u64, readers: usize) -> Stages {
        Stages { capacity, depth, stride: capacity + readers * LINE, block: OnceCell::new() }
    }

    #[inline]
    pub fn exist(&self) -> bool {
        self.block.get().is_some()
    }

    /// The offset and address of `range` on a step's stage.
    #[inline]
    pub fn locate(
        &self,
        heap: &Arc<Heap>,
        step: u64,
        range: Range<usize>,
    ) -> Fallible<(usize, NonNull<u8>)> {
        let block = self.block.get().map_or_else(|| self.make(heap), Ok)?;
        assert!(range.end <= self.stride, "a step overfills its stage");
        let at = (step & (self.depth - 1)) as usize * self.stride + range.start;
        // SAFETY: `at` lies in the block.
        Ok((block.offset() + at, unsafe { block.base().add(at) }))
    }

    #[cold]
    fn make(&self, heap: &Arc<Heap>) -> Fallible<&Published> {
        let block = heap.allocate(self.depth as usize * self.stride);
        let block = block.map_err(|error| Fault::system("allocate shared memory", error))?;
        Ok(self.block.get_or_init(|| Published::new(block)))
    }

    /// Lets the memory go when this is dropped. All readers must have left.
    pub fn retire(&self) {
        self.block.get().inspect(|block| block.retire());
    }
}
