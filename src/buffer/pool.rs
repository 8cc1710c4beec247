//! Private scratch and staging memory, reused so that a steady stream of calls allocates nothing.

use std::cell::{Cell, RefCell};
use std::mem::MaybeUninit;

use super::KeepAlive;
use crate::error::{Fallible, Fault};

/// The most that a rank keeps for later.
const KEPT: usize = 256 << 20;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line(MaybeUninit<[u8; 64]>);

/// Uninitialised memory, a power of two long and aligned to a cache line.
pub(super) struct Lease(Vec<Line>);

impl Lease {
    pub fn base(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }

    fn bytes(&self) -> usize {
        self.0.capacity() * size_of::<Line>()
    }
}

#[derive(Default)]
pub(crate) struct Pool {
    /// Indexed by the logarithm of the length in lines.
    free: RefCell<Vec<Vec<Lease>>>,
    kept: Cell<usize>,
    /// What is to be dropped once the engine is unlocked, as that may run a user's code.
    pub discards: RefCell<Vec<KeepAlive>>,
}

impl Pool {
    pub(super) fn take(&self, len: usize) -> Fallible<Lease> {
        let lines = len.div_ceil(size_of::<Line>()).next_power_of_two();
        if let Some(lease) =
            self.free.borrow_mut().get_mut(lines.ilog2() as usize).and_then(Vec::pop)
        {
            self.kept.set(self.kept.get() - lease.bytes());
            return Ok(lease);
        }
        let mut memory = Vec::new();
        memory
            .try_reserve_exact(lines)
            .map_err(|error| Fault::system(format_args!("allocate {len} bytes"), error))?;
        Ok(Lease(memory))
    }

    pub(super) fn give_back(&self, lease: Lease) {
        if self.kept.get() + lease.bytes() > KEPT {
            return;
        }
        self.kept.set(self.kept.get() + lease.bytes());
        let class = lease.0.capacity().ilog2() as usize;
        let mut free = self.free.borrow_mut();
        if free.len() <= class {
            free.resize_with(class + 1, Vec::new);
        }
        free[class].push(lease);
    }
}
