//! Private scratch and staging memory, reused so that a steady stream of calls allocates nothing.

use std::cell::{Cell, RefCell};
use std::mem::MaybeUninit;

use super::KeepAlive;
use crate::error::{Fallible, Fault};

/// The most bytes that a rank keeps for reuse.
const KEPT: usize = 256 << 20;
/// How many more allocations as long as its longest a rank keeps if its memory is registered for RDMA.
const LONG_ONES_KEPT: usize = 3;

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
    /// If long allocations are kept too, the bytes in the longest so far.
    longest: Cell<Option<usize>>,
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

    /// Makes the pool keep the staging buffers of the longest calls too. UCX registers memory with an
    /// RDMA device page by page, and forgets the registration when the memory is freed.
    pub fn keep_long(&self) {
        self.longest.update(|longest| longest.or(Some(0)));
    }

    pub(super) fn give_back(&self, allocation: Allocation) {
        self.longest.update(|longest| longest.map(|it| it.max(allocation.bytes())));
        let limit = KEPT + LONG_ONES_KEPT * self.longest.get().unwrap_or(0);
        if self.kept.get() + allocation.bytes() > limit {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_allocations_are_kept_only_on_request_and_only_a_few() {
        let pool = Pool::default();
        let kept_of = |count| {
            let taken = Vec::from_iter((0..count).map(|_| pool.take(2 * KEPT).ok().unwrap()));
            taken.into_iter().for_each(|allocation| pool.give_back(allocation));
            pool.kept.get() / (2 * KEPT)
        };
        assert_eq!(kept_of(2), 0);
        pool.keep_long();
        assert_eq!([2, 2, 5].map(kept_of), [2, 2, LONG_ONES_KEPT]);
    }
}
