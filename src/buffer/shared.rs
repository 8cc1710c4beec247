//! [`SharedBuf`]: a buffer that same-host peers read in place.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use super::{Block, Heap, Ownership, RawBuffer};
use crate::element::Element;

/// A buffer that ranks on the same host read where it lies, which saves a copy.
///
/// Get one from [`Comm::alloc`](crate::Comm::alloc). It derefs to `[T]`, and stays valid after its
/// `Comm` is gone. Peers never write to it, and read it only during a call that it was moved into.
/// The writes of a child that was forked without `exec` stay in that child.
pub struct SharedBuf<T> {
    block: Arc<Block>,
    /// This handle's elements of the block. No two handles overlap.
    range: Range<usize>,
    element: PhantomData<T>,
}

impl<T: Element> SharedBuf<T> {
    pub(crate) fn zeroed(heap: &Arc<Heap>, len: usize) -> std::io::Result<SharedBuf<T>> {
        const { assert!(align_of::<T>() <= 4096, "a block is aligned only to a page") };
        let block = Arc::new(heap.allocate(len.saturating_mul(size_of::<T>()))?);
        Ok(SharedBuf { block, range: 0..len, element: PhantomData })
    }

    /// Keeps the elements before `at` and returns the rest, without copying.
    ///
    /// # Panics
    /// If `at` is greater than the length.
    #[must_use = "this is the only handle to those elements"]
    pub fn split_off(&mut self, at: usize) -> SharedBuf<T> {
        assert!(at <= self.len(), "cannot split {} elements at {at}", self.len());
        let rest = self.range.start + at..self.range.end;
        self.range.end = rest.start;
        SharedBuf { block: self.block.clone(), range: rest, element: PhantomData }
    }

    /// Returns the elements before `at` and keeps the rest, without copying.
    ///
    /// # Panics
    /// If `at` is greater than the length.
    #[must_use = "this is the only handle to those elements"]
    pub fn split_to(&mut self, at: usize) -> SharedBuf<T> {
        let rest = self.split_off(at);
        std::mem::replace(self, rest)
    }

    /// Appends the piece that was split off this buffer's end, without copying.
    ///
    /// # Errors
    /// Hands `next` back if it does not start where this buffer ends, and neither is empty.
    pub fn unsplit(&mut self, next: SharedBuf<T>) -> Result<(), SharedBuf<T>> {
        if Arc::ptr_eq(&self.block, &next.block) && self.range.end == next.range.start {
            self.range.end = next.range.end;
        } else if self.is_empty() {
            *self = next;
        } else if !next.is_empty() {
            return Err(next);
        }
        Ok(())
    }

    fn start(&self) -> *mut T {
        self.block.base().cast::<T>().as_ptr().wrapping_add(self.range.start)
    }

    pub(super) fn as_shared(&self) -> RawBuffer {
        let offset = self.block.offset() + self.range.start * size_of::<T>();
        let ownership = Ownership::Shared { heap: self.block.heap(), offset };
        RawBuffer::of(std::ptr::slice_from_raw_parts(self.start(), self.range.len()), ownership)
    }
}

impl<T: Element> Deref for SharedBuf<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the range lies in the block and is this handle's alone; any bits are a `T`.
        unsafe { std::slice::from_raw_parts(self.start(), self.range.len()) }
    }
}

impl<T: Element> DerefMut for SharedBuf<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`. A peer that still reads after a failure discards what it read.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.range.len()) }
    }
}

impl<T: Element> AsRef<[T]> for SharedBuf<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Element> AsMut<[T]> for SharedBuf<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for SharedBuf<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_and_rejoins_in_place() {
        let mut whole = SharedBuf::<u32>::zeroed(&Heap::new().unwrap(), 6).unwrap();
        whole.copy_from_slice(&[0, 1, 2, 3, 4, 5]);
        let address = whole.as_ptr();
        let last = whole.split_off(4);
        let mut first = whole.split_to(1);
        assert_eq!((&*first, &*whole, &*last), (&[0][..], &[1, 2, 3][..], &[4, 5][..]));
        let last = first.unsplit(last).unwrap_err();
        first.unsplit(whole).unwrap();
        first.unsplit(last).unwrap();
        assert_eq!((first.as_ptr(), &*first), (address, &[0, 1, 2, 3, 4, 5][..]));
    }

    #[test]
    fn reused_memory_is_zero_again() {
        let heap = Heap::new().unwrap();
        let mut first = SharedBuf::<u8>::zeroed(&heap, 5000).unwrap();
        first.fill(9);
        let address = first.as_ptr();
        drop(first);
        let second = SharedBuf::<u8>::zeroed(&heap, 5000).unwrap();
        assert_eq!((second.as_ptr(), &*second), (address, &[0; 5000][..]));
    }

    /// The kernel refuses to free pages that are locked.
    #[test]
    fn memory_that_cannot_be_freed_is_zeroed_and_reused() {
        let heap = Heap::new().unwrap();
        let mut first = SharedBuf::<u8>::zeroed(&heap, 5000).unwrap();
        first.fill(9);
        let address = first.as_ptr();
        crate::os::lock_pages(&mut first).unwrap();
        drop(first);
        let second = SharedBuf::<u8>::zeroed(&heap, 5000).unwrap();
        assert_eq!((second.as_ptr(), &*second), (address, &[0; 5000][..]));
    }

    #[test]
    fn an_absurd_length_is_an_error() {
        let error = SharedBuf::<u64>::zeroed(&Heap::new().unwrap(), usize::MAX).unwrap_err();
        assert!(error.to_string().contains("more memory than this machine has"), "{error}");
    }
}
