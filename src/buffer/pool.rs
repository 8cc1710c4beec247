//! Private scratch and staging memory, reused so that a steady stream of calls allocates nothing.

use std::cell::{Cell, RefCell};
use std::mem::MaybeUninit;

use super::KeepAlive;
use crate::error::{Fallible, Fault};

/// The most bytes that a rank keeps for reuse.
const KEPT: usize = 256 << 20;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine(MaybeUninit<[u8; 64]>);

/// Uninitialised memory, a power of two long and aligned to a cache line.
pub(super) struct Allocation(Vec<CacheLine>);

impl Allocation {
    pub fn base(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }

    fn bytes(&self) -> usize {
        self.0.capacity() * size_of::<CacheLine>()
    }
}

#[derive(Default)]
pub(crate) struct Pool {
    /// The free allocations, indexed by the logarithm of their length in cache lines.
    free: RefCell<Vec<Vec<Allocation>>>,
    /// The bytes in `free`.
    kept: Cell<usize>,
    /// Guards to drop once the engine is unlocked, because their destructors are the user's code.
    pub discards: RefCell<Vec<KeepAlive>>,
}

impl Pool {
    pub(super) fn take(&self, len: usize) -> Fallible<Allocation> {
        let lines = len.div_ceil(size_of::<CacheLine>()).next_power_of_two();
        if let Some(allocation) =
            self.free.borrow_mut().get_mut(lines.ilog2() as usize).and_then(Vec::pop)
        {
            self.kept.set(self.kept.get() - allocation.bytes());
            return Ok(allocation);
        }
        let mut memory = Vec::new();
        memory
            .try_reserve_exact(lines)
            .map_err(|error| Fault::system(format_args!("allocate {len} bytes"), error))?;
        Ok(Allocation(memory))
    }

    pub(super) fn give_back(&self, allocation: Allocation) {
        if self.kept.get() + allocation.bytes() > KEPT {
            return;
        }
        self.kept.set(self.kept.get() + allocation.bytes());
        let class = allocation.0.capacity().ilog2() as usize;
        let mut free = self.free.borrow_mut();
        if free.len() <= class {
            free.resize_with(class + 1, Vec::new);
        }
        free[class].push(allocation);
    }
}
