//! Room for posts that fit no cell: a ring with one stage for each of a rank's latest steps.

use std::cell::OnceCell;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::control_block::LINE;
use crate::buffer::{Heap, Published};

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

    /// The offset and address of `range` on a step's stage. They must have been made.
    #[inline]
    pub fn locate(&self, step: u64, range: Range<usize>) -> (usize, *mut u8) {
        let block = self.block.get().expect("stages are made before their use");
        assert!(range.end <= self.stride, "a step overfills its stage");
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

    /// Lets the memory go when this is dropped. All readers must have left.
    pub fn retire(&self) {
        self.block.get().inspect(|block| block.retire());
    }
}
