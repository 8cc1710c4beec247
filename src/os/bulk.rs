//! Copying into memory that is too large to stay in the cache.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as x86;
use std::ptr;

const LINE: usize = 64;

/// Copies without reading the destination's lines first, and without keeping them. `memcpy` does so
/// too, but only for a single copy that is far longer than the pieces that collectives move.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
pub(crate) unsafe fn copy_past_cache(from: *const u8, into: *mut u8, len: usize) {
    // SAFETY: the caller vouches for both, and the fence follows.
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
        // SAFETY: the caller vouches for the line.
        unsafe { x86::_mm_stream_si128(into.cast::<x86::__m128i>().add(index), quarter) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: as above.
    unsafe {
        into.cast::<[u8; LINE]>().write(line)
    };
}

/// Orders this thread's streaming stores before all that follows.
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
    fn it_writes_exactly_its_range_at_any_alignment() {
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
