//! The memory of one operation, where a [`Span`] becomes an address.

use std::cell::RefCell;
use std::ptr;
use std::rc::Rc;

use bytes::Bytes;

use super::pool::{Allocation, Pool};
use super::sealed::Sealed;
use super::{BufferLocation, KeepAlive, Ownership, RawBuffer, Region, Regions, Span};
use crate::error::{Fallible, Fault};

/// An operation's regions. A transfer that cannot be cancelled holds this through an `Rc`, and so
/// keeps every buffer alive.
pub(crate) struct Memory {
    regions: RefCell<Vec<Entry>>,
    guards: RefCell<Vec<KeepAlive>>,
    pool: Rc<Pool>,
}

struct Entry {
    base: *mut u8,
    len: usize,
    backing: Backing,
}

enum Backing {
    Caller(Ownership),
    /// The staging buffer of a borrowed buffer, and that buffer's address if it is writable.
    Staged(Allocation, Option<*mut u8>),
    Scratch(Allocation),
    /// Allocated by the operation itself, to become its result.
    Output(Vec<u8>),
}

impl Memory {
    pub fn new(pool: Rc<Pool>) -> Memory {
        Memory { regions: RefCell::default(), guards: RefCell::default(), pool }
    }

    /// Adds a caller's buffer.
    ///
    /// # Safety
    /// An owned buffer without a guard must stay alive and untouched until [`clear`](Self::clear), or
    /// be given to [`keep`](Self::keep). A borrowed one must be [staged](Self::stage_all), or its
    /// operation have ended, before control returns to the caller.
    #[inline]
    pub unsafe fn add(&self, buffer: RawBuffer) -> Span {
        let RawBuffer { address, len, location, guard } = buffer;
        if guard.is_some() {
            self.keep(guard);
        }
        match location {
            BufferLocation::Host(ownership) => self.push(address, len, Backing::Caller(ownership)),
            // The region is empty, so host code that tried to reach the bytes would panic.
            BufferLocation::Device(_) => {
                Span { len, ..self.push(ptr::dangling_mut(), 0, Backing::Caller(Ownership::Owned)) }
            }
        }
    }

    /// Adds uninitialised scratch, which lasts until the operation ends.
    pub fn scratch(&self, len: usize) -> Fallible<Span> {
        let mut allocation = self.pool.take(len)?;
        Ok(self.push(allocation.base(), len, Backing::Scratch(allocation)))
    }

    /// Scratch that starts as a copy of `bytes`.
    pub fn scratch_from(&self, bytes: &[u8]) -> Fallible<Span> {
        let span = self.scratch(bytes.len())?;
        self.write(span, bytes);
        Ok(span)
    }

    /// A copy of bytes that have been written.
    pub fn read(&self, span: Span) -> Vec<u8> {
        let mut bytes = vec![0; span.len];
        self.read_into(span, &mut bytes);
        bytes
    }

    pub fn read_into(&self, span: Span, bytes: &mut [u8]) {
        assert_eq!(span.len, bytes.len());
        // SAFETY: the lengths agree, and no reference to an operation's memory exists while it runs.
        unsafe { self.drain(span, bytes.as_mut_ptr()) };
    }

    pub fn write(&self, span: Span, bytes: &[u8]) {
        assert_eq!(span.len, bytes.len());
        // SAFETY: as in `read_into`.
        unsafe { self.fill(span, bytes.as_ptr()) };
    }

    /// Adds bytes that are only read.
    pub fn hold(&self, bytes: Bytes) -> Span {
        // SAFETY: the buffer has a guard.
        unsafe { self.add(bytes.into_raw()) }
    }

    /// Adds zeroed room for a result that outlives the operation.
    pub fn adopt(&self, len: usize) -> Fallible<Span> {
        let no_memory = |()| Fault::system(format_args!("allocate {len} bytes"), "out of memory");
        let mut bytes = bytemuck::allocation::try_zeroed_vec(len).map_err(no_memory)?;
        Ok(self.push(bytes.as_mut_ptr(), len, Backing::Output(bytes)))
    }

    /// Takes such a result out. No transfer may be using it.
    pub fn disown(&self, span: Span) -> Vec<u8> {
        let entry = &mut self.regions.borrow_mut()[span.region.0];
        let Backing::Output(bytes) = &mut entry.backing else {
            panic!("{span:?} is not an output")
        };
        entry.len = 0;
        std::mem::take(bytes)
    }

    #[inline]
    fn push(&self, base: *mut u8, len: usize, backing: Backing) -> Span {
        let mut regions = self.regions.borrow_mut();
        regions.push(Entry { base, len, backing });
        Span { region: Region(regions.len() - 1), offset: 0, len }
    }

    /// An address that stays valid as long as this `Memory` is held. A borrowed region is staged first.
    #[inline]
    pub fn fixed_address(&self, span: Span) -> Fallible<*mut u8> {
        if !span.is_empty()
            && matches!(self.ownership(span.region.0), Some(Ownership::Borrowed { .. }))
        {
            self.stage(&mut self.regions.borrow_mut()[span.region.0])?;
        }
        Ok(self.address(span))
    }

    /// The number of bytes that are still borrowed.
    #[inline]
    pub fn borrowed_bytes(&self) -> usize {
        let is_borrowed =
            |entry: &&Entry| matches!(entry.backing, Backing::Caller(Ownership::Borrowed { .. }));
        self.regions.borrow().iter().filter(is_borrowed).map(|entry| entry.len).sum()
    }

    /// Copies each borrowed buffer to a staging buffer, which takes its place. After an error the
    /// operation must not be polled again.
    pub fn stage_all(&self) -> Fallible {
        self.regions.borrow_mut().iter_mut().try_for_each(|entry| self.stage(entry))
    }

    fn stage(&self, entry: &mut Entry) -> Fallible {
        if let Backing::Caller(Ownership::Borrowed { writable }) = entry.backing {
            let mut allocation = self.pool.take(entry.len)?;
            // SAFETY: a region is borrowed only while its borrow is alive, and the allocation is long enough.
            unsafe { ptr::copy_nonoverlapping(entry.base, allocation.base(), entry.len) };
            let origin = std::mem::replace(&mut entry.base, allocation.base());
            entry.backing = Backing::Staged(allocation, writable.then_some(origin));
        }
        Ok(())
    }

    /// Copies staged results to the buffers that they were borrowed from.
    ///
    /// # Safety
    /// Those borrows must still be alive.
    #[inline]
    pub unsafe fn copy_back(&self) {
        for entry in self.regions.borrow().iter() {
            if let Backing::Staged(_, Some(origin)) = entry.backing {
                // SAFETY: the caller vouches for `origin`, which is as long as its copy.
                unsafe { ptr::copy_nonoverlapping(entry.base, origin, entry.len) };
            }
        }
    }

    /// Takes over buffers that their `Op` will not hand back.
    pub fn keep(&self, guards: impl IntoIterator<Item = KeepAlive>) {
        self.guards.borrow_mut().extend(guards);
    }

    /// Forgets all regions. The guards are dropped once the engine is unlocked.
    #[inline]
    pub fn clear(&self) {
        let mut regions = self.regions.borrow_mut();
        while let Some(entry) = regions.pop() {
            if let Backing::Staged(allocation, _) | Backing::Scratch(allocation) = entry.backing {
                self.pool.give_back(allocation);
            }
        }
        let mut guards = self.guards.borrow_mut();
        if !guards.is_empty() {
            self.pool.discards.borrow_mut().append(&mut guards);
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.clear();
    }
}

// SAFETY: `add` has callers keep their buffers, and the other regions are this memory's own.
unsafe impl Regions for Memory {
    #[inline]
    fn region(&self, index: usize) -> (*mut u8, usize) {
        let entry = &self.regions.borrow()[index];
        (entry.base, entry.len)
    }

    #[inline]
    fn ownership(&self, index: usize) -> Option<Ownership> {
        let Backing::Caller(ownership) = self.regions.borrow().get(index)?.backing else {
            return None;
        };
        Some(ownership)
    }
}
