//! Structures of flags in a shared segment.

use std::io;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::os::Segment;

/// Gives a flag the two cache lines that the processor fetches together, so that it shares neither.
#[repr(C, align(128))]
pub(crate) struct CachePadded<T>(pub T);

/// A `T` in this rank's segment or in a peer's.
pub(crate) struct Mapped<T> {
    address: NonNull<T>,
    segment: Arc<Segment>,
}

impl<T> Mapped<T> {
    /// The first `len` bytes at `offset`, which start with a `T`.
    ///
    /// # Safety
    /// `T` must be made of atomics and `UnsafeCell`s of plain data.
    pub unsafe fn new(segment: &Arc<Segment>, offset: usize, len: usize) -> io::Result<Mapped<T>> {
        let address = segment.locate(offset, len.max(size_of::<T>()))?.cast::<T>();
        if !address.is_aligned() {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "a shared offset is misaligned",
            ));
        }
        Ok(Mapped { address, segment: segment.clone() })
    }

    pub fn address(&self) -> NonNull<T> {
        self.address
    }

    pub fn segment(&self) -> &Segment {
        &self.segment
    }
}

impl<T> Deref for Mapped<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `new` checked bounds and alignment, any bits are a `T`, and we hold the segment.
        unsafe { self.address.as_ref() }
    }
}
