//! AVX2 and AVX-512: hardware conversion of `f16`, and masked loads and stores.

use std::arch::x86_64::*;
use std::mem::transmute_copy;

use bytemuck::Pod;

use super::isa::Isa;
use super::loops::{self, Access, RowOp};
use super::operands::Operands;

pub fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

pub fn has_avx512() -> bool {
    is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

#[target_feature(enable = "avx2,f16c")]
pub fn avx2<Op: RowOp, const N: usize, const SHORT: usize, const ROWS: usize>(operands: &Operands) {
    loops::in_shrinking_rows::<Op, N, SHORT, ROWS>(Avx2, operands);
}

#[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
pub fn avx512<Op: RowOp, const N: usize, const ROWS: usize>(operands: &Operands) {
    let at = loops::in_rows::<Op, N, ROWS>(Avx512, operands);
    if at < operands.bytes() {
        // SAFETY: the mask ends where the operands do.
        unsafe { loops::block::<Op, N, 1>(Avx512, Masked(operands.bytes() - at), operands, at) };
    }
}

#[derive(Clone, Copy)]
struct Avx2;

impl Isa for Avx2 {
    #[inline(always)]
    fn widen_f16<const N: usize>(self, row: [u16; N]) -> [f32; N] {
        if N == 4 {
            // SAFETY: `self` is proof of F16C.
            return recast(unsafe { _mm_cvtph_ps(recast([row; 2])) });
        }
        let [low, high] = recast(row);
        // SAFETY: `self` is proof of F16C.
        recast(unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] })
    }

    #[inline(always)]
    fn narrow_f16<const N: usize>(self, row: [f32; N]) -> [u16; N] {
        if N == 4 {
            // SAFETY: `self` is proof of F16C.
            return recast(unsafe { _mm_cvtps_ph::<NEAREST>(recast(row)) });
        }
        let [low, high] = recast(row);
        // SAFETY: `self` is proof of F16C.
        recast(unsafe { [_mm256_cvtps_ph::<NEAREST>(low), _mm256_cvtps_ph::<NEAREST>(high)] })
    }
}

/// An access to this many leading bytes of a row, fewer than all. The other lanes read as zero. A
/// value is proof that the processor has AVX-512.
#[derive(Clone, Copy)]
struct Masked(usize);

impl Access for Masked {
    #[inline(always)]
    fn bytes<Row>(self) -> usize {
        self.0
    }

    #[inline(always)]
    unsafe fn read<Row: Pod>(self, from: *const u8) -> Row {
        let (from, mask) = (from.cast(), (1_u64 << self.0) - 1);
        // SAFETY: `self` is proof of AVX-512, and bytes outside the mask are not touched.
        unsafe {
            match size_of::<Row>() {
                16 => recast(_mm_maskz_loadu_epi8(mask as u16, from)),
                32 => recast(_mm256_maskz_loadu_epi8(mask as u32, from)),
                _ => recast(_mm512_maskz_loadu_epi8(mask, from)),
            }
        }
    }

    #[inline(always)]
    unsafe fn write<Row: Pod>(self, row: Row, to: *mut u8) {
        let (to, mask) = (to.cast(), (1_u64 << self.0) - 1);
        // SAFETY: `self` is proof of AVX-512, and bytes outside the mask are not touched.
        unsafe {
            match size_of::<Row>() {
                16 => _mm_mask_storeu_epi8(to, mask as u16, recast(row)),
                32 => _mm256_mask_storeu_epi8(to, mask as u32, recast(row)),
                _ => _mm512_mask_storeu_epi8(to, mask, recast(row)),
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Avx512;

impl Isa for Avx512 {
    #[inline(always)]
    fn widen_f16<const N: usize>(self, row: [u16; N]) -> [f32; N] {
        // SAFETY: `self` is proof of AVX-512.
        recast(unsafe { _mm512_cvtph_ps(recast(row)) })
    }

    #[inline(always)]
    fn narrow_f16<const N: usize>(self, row: [f32; N]) -> [u16; N] {
        // SAFETY: `self` is proof of AVX-512.
        recast(unsafe { _mm512_cvtps_ph::<NEAREST>(recast(row)) })
    }
}

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;

/// The leading bytes of `from` as another type.
#[inline(always)]
fn recast<From: Pod, To: Pod>(from: From) -> To {
    // SAFETY: both types are plain data, and `transmute_copy` panics if `To` is the larger.
    unsafe { transmute_copy(&from) }
}
