//! The memory of one operation, where a [`Span`] becomes an address.

use std::cell::RefCell;
use std::ptr;
use std::rc::Rc;

use bytes::Bytes;

use super::pool::{Lease, Pool};
use super::sealed::Sealed;
use super::{BufferLocation, KeepAlive, Ownership, RawBuffer, Region, Regions, Span};
use crate::error::{Fallible, Fault};

/// An operation's regions. A transfer that cannot be cancelled holds this through an `Rc`, and so
/// keeps every buffer alive.
pub(crate) struct Memory {
    areas: RefCell<Vec<Area>>,
    guards: RefCell<Vec<KeepAlive>>,
    pool: Rc<Pool>,
}

struct Area {
    base: *mut u8,
    len: usize,
    backing: Backing,
}

enum Backing {
    Caller(Ownership),
    /// A copy of a borrowed buffer, and where a writable one's result goes.
    Staged(Lease, Option<*mut u8>),
    Scratch(Lease),
    /// Made by the operation itself, to be its result.
    Adopted(Vec<u8>),
}

impl Memory {
    pub fn new(pool: Rc<Pool>) -> Memory {
        Memory { areas: RefCell::default(), guards: RefCell::default(), pool }
    }

    /// Adds a caller's buffer.
    ///
    /// # Safety
    /// An owned buffer must stay alive and untouched until [`clear`](Self::clear), or be given to
    /// [`keep`](Self::keep). A lent one must be [staged](Self::stage_all), or its operation have
    /// ended, before control returns to the caller.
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

    pub fn scratch(&self, len: usize) -> Fallible<Span> {
        let mut lease = self.pool.take(len)?;
        Ok(self.push(lease.base(), len, Backing::Scratch(lease)))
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
    pub fn hold(&self, mut bytes: Bytes) -> Span {
        let raw = bytes.as_raw();
        // SAFETY: the buffer has a guard.
        unsafe { self.add(RawBuffer { guard: bytes.into_guard(), ..raw }) }
    }

    /// Room for a result that outlives the operation.
    pub fn adopt(&self, len: usize) -> Fallible<Span> {
        let no_memory = |()| Fault::system(format_args!("allocate {len} bytes"), "out of memory");
        let mut bytes = bytemuck::allocation::try_zeroed_vec(len).map_err(no_memory)?;
        Ok(self.push(bytes.as_mut_ptr(), len, Backing::Adopted(bytes)))
    }

    /// Takes an adopted vector back. No transfer may be using it.
    pub fn disown(&self, span: Span) -> Vec<u8> {
        let area = &mut self.areas.borrow_mut()[span.region.0];
        let Backing::Adopted(bytes) = &mut area.backing else { panic!("{span:?} was not adopted") };
        area.len = 0;
        std::mem::take(bytes)
    }

    #[inline]
    fn push(&self, base: *mut u8, len: usize, backing: Backing) -> Span {
        let mut areas = self.areas.borrow_mut();
        areas.push(Area { base, len, backing });
        Span { region: Region(areas.len() - 1), offset: 0, len }
    }

    /// An address that stays valid as long as this `Memory` is held. Stages the region if it is lent.
    #[inline]
    pub fn fixed_address(&self, span: Span) -> Fallible<*mut u8> {
        if !span.is_empty()
            && matches!(self.ownership(span.region.0), Some(Ownership::Borrowed { .. }))
        {
            self.stage(&mut self.areas.borrow_mut()[span.region.0])?;
        }
        Ok(self.address(span))
    }

    /// The number of bytes that are still borrowed.
    #[inline]
    pub fn borrowed_bytes(&self) -> usize {
        let is_borrowed =
            |area: &&Area| matches!(area.backing, Backing::Caller(Ownership::Borrowed { .. }));
        self.areas.borrow().iter().filter(is_borrowed).map(|area| area.len).sum()
    }

    /// Moves the operation off all borrowed buffers. After an error it must not be polled again.
    pub fn stage_all(&self) -> Fallible {
        self.areas.borrow_mut().iter_mut().try_for_each(|area| self.stage(area))
    }

    fn stage(&self, area: &mut Area) -> Fallible {
        if let Backing::Caller(Ownership::Borrowed { writable }) = area.backing {
            let mut lease = self.pool.take(area.len)?;
            // SAFETY: a region is lent only while its borrow is alive, and the lease is long enough.
            unsafe { ptr::copy_nonoverlapping(area.base, lease.base(), area.len) };
            let home = std::mem::replace(&mut area.base, lease.base());
            area.backing = Backing::Staged(lease, writable.then_some(home));
        }
        Ok(())
    }

    /// Copies staged results to the buffers that they were borrowed from.
    ///
    /// # Safety
    /// Those borrows must still be alive.
    #[inline]
    pub unsafe fn copy_back(&self) {
        for area in self.areas.borrow().iter() {
            if let Backing::Staged(_, Some(home)) = area.backing {
                // SAFETY: the caller vouches for `home`, which is as long as its copy.
                unsafe { ptr::copy_nonoverlapping(area.base, home, area.len) };
            }
        }
    }

    /// Takes over buffers that their `Op` will not hand back.
    pub fn keep(&self, guards: impl IntoIterator<Item = KeepAlive>) {
        self.guards.borrow_mut().extend(guards);
    }

    /// Forgets all regions. Keep-alive guards go to the pool's discards.
    #[inline]
    pub fn clear(&self) {
        let mut areas = self.areas.borrow_mut();
        while let Some(area) = areas.pop() {
            if let Backing::Staged(lease, _) | Backing::Scratch(lease) = area.backing {
                self.pool.give_back(lease);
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
        let area = &self.areas.borrow()[index];
        (area.base, area.len)
    }

    #[inline]
    fn ownership(&self, index: usize) -> Option<Ownership> {
        let Backing::Caller(ownership) = self.areas.borrow().get(index)?.backing else {
            return None;
        };
        Some(ownership)
    }
}
