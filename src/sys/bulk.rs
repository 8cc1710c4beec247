//! Copying into memory that is too large to stay in the cache.

use std::ptr;

/// Copies without reading the destination's lines first, and without keeping them. `memcpy` does so
/// too, but only for a single copy that is far longer than the pieces that collectives move.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[cfg(target_arch = "x86_64")]
pub(crate) unsafe fn copy_past_cache(from: *const u8, into: *mut u8, len: usize) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};
    const LINE: usize = 64;

    let start = into.align_offset(LINE).min(len);
    let end = start + (len - start) / LINE * LINE;
    // SAFETY: the three parts make up `len` bytes, and the middle one is aligned in `into`. The
    // fence orders the streaming stores before any other access to them.
    unsafe {
        ptr::copy_nonoverlapping(from, into, start);
        for at in (start..end).step_by(LINE) {
            let line = from.add(at).cast::<[__m128i; 4]>().read_unaligned();
            for (index, quarter) in line.into_iter().enumerate() {
                _mm_stream_si128(into.add(at).cast::<__m128i>().add(index), quarter);
            }
        }
        _mm_sfence();
        ptr::copy_nonoverlapping(from.add(end), into.add(end), len - end);
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) use ptr::copy_nonoverlapping as copy_past_cache;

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
