//! The innermost steps of the host's kernel, in SIMD vectors of 16 bytes. Every x86-64 and aarch64
//! processor has those. Wider vectors would not help, because memory bandwidth limits a permute.

use std::ptr::copy_nonoverlapping;

const VECTOR: usize = 16;

type Vector = [u8; VECTOR];

/// The number of elements along each side of the square that [`transpose`] takes. A row of the
/// square is one vector, except for elements as wide as a vector. For those it is a whole cache
/// line: the lines of a column tend to evict each other, so each line is finished at once.
pub const fn side(width: usize) -> usize {
    if width == VECTOR { 4 } else { VECTOR / width }
}

/// Transposes a square.
///
/// # Safety
/// The square's rows, which lie the given strides apart, can be read at `from` and written at
/// `into`.
#[inline(always)]
pub unsafe fn transpose<const WIDTH: usize>(
    from: *const u8,
    from_stride: usize,
    into: *mut u8,
    into_stride: usize,
) {
    let (side, mut rows) = (side(WIDTH), [[0; VECTOR]; VECTOR]);
    if WIDTH == VECTOR {
        for column in 0..side {
            for row in 0..side {
                let (read, written) = (row * from_stride, column * into_stride);
                // SAFETY: the caller promises that both rows are valid.
                unsafe {
                    copy_nonoverlapping(
                        from.add(read + column * WIDTH),
                        into.add(written + row * WIDTH),
                        WIDTH,
                    )
                };
            }
        }
        return;
    }
    for (index, row) in rows[..side].iter_mut().enumerate() {
        // SAFETY: the caller promises that the row is valid.
        *row = unsafe { from.add(index * from_stride).cast::<Vector>().read() };
    }
    // A perfect shuffle rotates the bits of each element's index by one. After as many shuffles as
    // a row number has bits, the row and the column have changed places.
    for _ in 0..side.ilog2() {
        let before = rows;
        for index in 0..side / 2 {
            [rows[2 * index], rows[2 * index + 1]] =
                interleave::<WIDTH>(before[index], before[index + side / 2]);
        }
    }
    for (index, row) in rows[..side].iter().enumerate() {
        // SAFETY: as above.
        unsafe { into.add(index * into_stride).cast::<Vector>().write(*row) };
    }
}

/// Gathers elements that lie `stride` apart, and writes them as one cache line with streaming
/// stores.
///
/// # Safety
/// The elements can be read, `into` is the start of a line that can be written, and
/// [`fence_streams`](crate::os::fence_streams) follows.
#[inline(always)]
pub unsafe fn stream_line<const WIDTH: usize>(from: *const u8, stride: usize, into: *mut u8) {
    let mut line = [0_u8; 64];
    // SAFETY: the caller promises that the elements and the line are valid.
    unsafe {
        for index in 0..line.len() / WIDTH {
            copy_nonoverlapping(
                from.add(index * stride),
                &raw mut line[index * WIDTH..] as _,
                WIDTH,
            );
        }
        crate::os::stream_line(line, into);
    }
}

/// The elements of `left` and `right` in turn.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn interleave<const WIDTH: usize>(left: Vector, right: Vector) -> [Vector; 2] {
    use std::arch::x86_64::*;
    let [left, right]: [__m128i; 2] = bytemuck::cast([left, right]);
    // SAFETY: SSE2 is a part of x86-64.
    bytemuck::cast(unsafe {
        match WIDTH {
            1 => [_mm_unpacklo_epi8(left, right), _mm_unpackhi_epi8(left, right)],
            2 => [_mm_unpacklo_epi16(left, right), _mm_unpackhi_epi16(left, right)],
            4 => [_mm_unpacklo_epi32(left, right), _mm_unpackhi_epi32(left, right)],
            _ => [_mm_unpacklo_epi64(left, right), _mm_unpackhi_epi64(left, right)],
        }
    })
}

#[cfg(not(target_arch = "x86_64"))]
use interleave_portably as interleave;

/// The elements of `left` and `right` in turn, in portable code that the compiler vectorises.
#[cfg(any(test, not(target_arch = "x86_64")))]
#[inline(always)]
fn interleave_portably<const WIDTH: usize>(left: Vector, right: Vector) -> [Vector; 2] {
    let byte = |at: usize| [left, right][at / WIDTH % 2][at / WIDTH / 2 * WIDTH + at % WIDTH];
    [std::array::from_fn(byte), std::array::from_fn(|at| byte(VECTOR + at))]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn portable_code_interleaves_as_the_processor_does() {
        let [left, right]: [Vector; 2] = [0, 100].map(|at| std::array::from_fn(|it| at + it as u8));
        assert_eq!(interleave::<1>(left, right), interleave_portably::<1>(left, right));
        assert_eq!(interleave::<2>(left, right), interleave_portably::<2>(left, right));
        assert_eq!(interleave::<4>(left, right), interleave_portably::<4>(left, right));
        assert_eq!(interleave::<8>(left, right), interleave_portably::<8>(left, right));
    }
}
