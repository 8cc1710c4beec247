//! Control over the processor's caches: prefetches, and streaming (non-temporal) stores.
//!
//! An ordinary store first reads its cache line, and then keeps it. A streaming store does neither,
//! which is faster for a destination that is too large to stay in the cache. Streaming stores are
//! weakly ordered, so a fence must follow them. On other processors than x86-64, prefetches do
//! nothing and stores are ordinary.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as x86;
use std::ptr;

const LINE: usize = 64;

/// Starts to load the cache line at `address`, which need not be valid.
#[inline]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint that never faults.
    unsafe {
        x86::_mm_prefetch::<{ x86::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// As [`prefetch`], but only into the level 2 cache, so that nothing is evicted from level 1.
#[inline]
pub(crate) fn prefetch_for_later(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint that never faults.
    unsafe {
        x86::_mm_prefetch::<{ x86::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// As [`prefetch`], and invalidates the copies that other cores hold, so that a later store need
/// not wait for that.
#[inline]
pub(crate) fn prefetch_to_write(address: *const u8) {
    // The intrinsic would prefetch only for reading, unless the crate is built with `prfchw`.
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint that never faults.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Copies with streaming stores, and fences them. `memcpy` streams too, but only if a single copy
/// is far longer than the chunks that collectives move.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
pub(crate) unsafe fn copy_past_cache(from: *const u8, into: *mut u8, len: usize) {
    // SAFETY: the caller promises that both ranges are valid, and the fence follows.
    unsafe { stream(from, into, len) };
    fence_streams();
}

/// # Safety
/// As for [`ptr::copy_nonoverlapping`], and [`fence_streams`] comes before any other access.
#[inline]
pub(crate) unsafe fn stream(from: *const u8, into: *mut u8, len: usize) {
    let start = into.align_offset(LINE).min(len);
    let end = start + (len - start) / LINE * LINE;
    // SAFETY: the three parts make up `len` bytes, and the middle one is aligned in `into`.
    unsafe {
        ptr::copy_nonoverlapping(from, into, start);
        for at in (start..end).step_by(LINE) {
            stream_line(from.add(at).cast::<[u8; LINE]>().read(), into.add(at));
        }
        ptr::copy_nonoverlapping(from.add(end), into.add(end), len - end);
    }
}

/// # Safety
/// `into` is the start of a writable line, and [`fence_streams`] comes before any other access.
#[inline(always)]
pub(crate) unsafe fn stream_line(line: [u8; LINE], into: *mut u8) {
    #[cfg(target_arch = "x86_64")]
    for (index, quarter) in bytemuck::cast::<_, [x86::__m128i; 4]>(line).into_iter().enumerate() {
        // SAFETY: the caller promises that the line is aligned and writable.
        unsafe { x86::_mm_stream_si128(into.cast::<x86::__m128i>().add(index), quarter) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: as above.
    unsafe {
        into.cast::<[u8; LINE]>().write(line)
    };
}

/// Orders this thread's streaming stores before all of its later stores.
#[inline(always)]
pub(crate) fn fence_streams() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is a part of x86-64.
    unsafe {
        x86::_mm_sfence()
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_streaming_copy_writes_exactly_its_range_at_any_alignment() {
        let source: Vec<u8> = (1..=255).cycle().take(400).collect();
        for (offset, len) in (0..70).flat_map(|offset| (0..260).map(move |len| (offset, len))) {
            let (mut actual, mut expected) = (vec![0; 400], vec![0; 400]);
            expected[offset..][..len].copy_from_slice(&source[3..][..len]);
            // SAFETY: both ranges lie within their vectors.
            unsafe { copy_past_cache(source[3..].as_ptr(), actual[offset..].as_mut_ptr(), len) };
            assert_eq!(actual, expected, "{len} bytes at {offset}");
        }
    }
}
