//! Conversions between `f32` and the narrow float formats, in software.
//!
//! They have no branches and no tables, so that the compiler can vectorise them.

use half::f16;

const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;
const BIAS: u32 = 127;

#[inline(always)]
pub fn widen_f16(bits: u16) -> f32 {
    let (sign, magnitude) = (bits as u32 & 0x8000, bits as u32 & 0x7FFF);
    let aligned = magnitude << (FRACTION_BITS - 10);
    let normal = aligned + ((BIAS - 15) << FRACTION_BITS);
    let subnormal = magnitude as i32 as f32 * const { f16::MIN_POSITIVE_SUBNORMAL.to_f32_const() };
    let finite = if magnitude < 0x0400 { subnormal.to_bits() } else { normal };
    let widened = if magnitude < 0x7C00 { finite } else { aligned | f32::INFINITY.to_bits() };
    f32::from_bits(sign << 16 | widened)
}

#[inline(always)]
pub fn narrow_f16(value: f32) -> u16 {
    // The limit is the first power of two out of range, and so encodes as infinity.
    narrow::<5, 10>(value, 65536.0, 0x7E00) as u16
}

/// Rounds to nearest even in a format with `EXPONENT` and `FRACTION` bits, and returns the bits.
/// Magnitudes saturate at `limit`, and any NaN becomes `nan`.
#[inline(always)]
pub fn narrow<const EXPONENT: u32, const FRACTION: u32>(value: f32, limit: f32, nan: u32) -> u32 {
    let rebias = BIAS - ((1 << (EXPONENT - 1)) - 1);
    let dropped = FRACTION_BITS - FRACTION;
    let magnitude = if value.abs() < limit { value.abs() } else { limit };

    let normal = shift_rounding(magnitude.to_bits(), dropped).wrapping_sub(rebias << FRACTION);
    // The last bit of `anchor` is worth the format's least subnormal, so adding `anchor` makes the
    // processor round to a multiple of that.
    let anchor = (rebias + 1 + dropped) << FRACTION_BITS;
    let subnormal = (magnitude + f32::from_bits(anchor)).to_bits() - anchor;
    let least_normal = f32::from_bits((rebias + 1) << FRACTION_BITS);

    let rounded = if magnitude < least_normal { subnormal } else { normal };
    let sign = value.to_bits() >> 31 << (EXPONENT + FRACTION);
    if value.is_nan() { nan } else { sign | rounded }
}

/// Drops the low bits, rounding to nearest even.
#[inline(always)]
pub fn shift_rounding(bits: u32, dropped: u32) -> u32 {
    let odd = (bits >> dropped) & 1;
    (bits + ((1 << (dropped - 1)) - 1) + odd) >> dropped
}
