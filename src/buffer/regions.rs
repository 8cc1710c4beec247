//! Turning a [`Span`] into an address, and copying by it.

use std::ptr::{self, NonNull};

use super::{BufferLocation, Heap, Ownership, RawBuffer, Span};
use crate::os;

/// A buffer this large would leave the cache before its owner reads it, so copies into it bypass the cache.
const BULK_REGION: usize = 16 << 20;
/// Shorter copies do not pay for the fence that bypassing the cache needs.
const BULK_PIECE: usize = 4 << 10;

/// An operation's buffers.
///
/// # Safety
/// Each region's address must be valid for its length until the next await, and writable if the
/// operation writes it.
pub(crate) unsafe trait Regions {
    /// A region's address and length.
    fn region(&self, index: usize) -> (*mut u8, usize);

    /// The ownership of a region, if it is one of the caller's and has not been staged.
    fn ownership(&self, index: usize) -> Option<Ownership>;

    /// Where `span` lies now. Staging may move it, so the address must not be held across an await.
    #[inline(always)]
    fn address(&self, span: Span) -> *mut u8 {
        if span.is_empty() {
            return NonNull::dangling().as_ptr();
        }
        let (base, len) = self.region(span.region.0);
        assert!(span.offset + span.len <= len, "a span reaches past its region");
        base.wrapping_add(span.offset)
    }

    /// # Safety
    /// The bytes must have been written, and stay where and as they are while the result lives.
    #[inline(always)]
    unsafe fn bytes(&self, span: Span) -> &[u8] {
        // SAFETY: `address` checks the length, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts(self.address(span), span.len) }
    }

    /// Where shared-memory peers find `span`, if it lies in the heap `own`.
    #[inline(always)]
    fn shared_offset(&self, span: Span, own: &Heap) -> Option<usize> {
        match self.ownership(span.region.0)? {
            Ownership::Shared { heap, offset } if ptr::eq(heap, own) => Some(offset + span.offset),
            _ => None,
        }
    }

    /// Copies between spans of one length that are disjoint or the same.
    #[inline(always)]
    fn copy(&self, from: Span, into: Span) {
        assert_eq!(from.len, into.len);
        if from != into {
            assert!(from.region != into.region || from.offset.abs_diff(into.offset) >= into.len);
            // SAFETY: `address` checks `from` against its region, and the spans are disjoint.
            unsafe { self.fill(into, self.address(from)) };
        }
    }

    /// # Safety
    /// `from` must be readable for `into.len` bytes, and not overlap `into`.
    #[inline(always)]
    unsafe fn fill(&self, into: Span, from: *const u8) {
        let is_bulk = into.len >= BULK_PIECE && self.region(into.region.0).1 >= BULK_REGION;
        // SAFETY: the caller vouches for `from`, and `address` for `into`.
        unsafe {
            if is_bulk {
                os::copy_past_cache(from, self.address(into), into.len);
            } else {
                ptr::copy_nonoverlapping(from, self.address(into), into.len);
            }
        }
    }

    /// # Safety
    /// `into` must be writable for `from.len` bytes, and lie outside these regions.
    #[inline(always)]
    unsafe fn drain(&self, from: Span, into: *mut u8) {
        // SAFETY: the caller vouches for `into`, and `address` for `from`.
        unsafe { ptr::copy_nonoverlapping(self.address(from), into, from.len) };
    }
}

/// The buffers of a call on the fast path. Peers never read them in place, even those in the heap.
pub(crate) struct CallerBuffers([(*mut u8, usize); 2]);

impl CallerBuffers {
    /// Also returns the spans of the send and the receive buffer, which are the same if there is only
    /// one. Gives `None` if a buffer is on a GPU.
    ///
    /// # Safety
    /// The buffers must stay alive and untouched as long as the result.
    #[inline(always)]
    pub unsafe fn new(buffers: &[Option<RawBuffer>; 2]) -> Option<(CallerBuffers, [Span; 2])> {
        let region = |buffer: &Option<RawBuffer>| match buffer {
            None => Some((ptr::null_mut(), 0)),
            Some(RawBuffer { location: BufferLocation::Device(_), .. }) => None,
            Some(RawBuffer { address, len, .. }) => Some((*address, *len)),
        };
        let regions = [region(&buffers[0])?, region(&buffers[1])?];
        let span =
            |index: usize| Span { region: super::Region(index), offset: 0, len: regions[index].1 };
        Some((CallerBuffers(regions), [span(0), span(usize::from(buffers[1].is_some()))]))
    }
}

// SAFETY: the value only gives out addresses, and those who use one answer for that.
unsafe impl Sync for CallerBuffers {}

// SAFETY: `new` asks for just that.
unsafe impl Regions for CallerBuffers {
    #[inline(always)]
    fn region(&self, index: usize) -> (*mut u8, usize) {
        self.0[index]
    }

    #[inline(always)]
    fn ownership(&self, _: usize) -> Option<Ownership> {
        None
    }
}
