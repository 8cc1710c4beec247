//! The float formats, and how each passes to and from the type that its arithmetic is done in.
//!
//! The conversions have no branches or tables, so that the compiler can vectorise them.

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::Pod;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use super::isa::Isa;
use super::walk::map;

/// A type to do arithmetic in: `f32` or `f64`.
pub trait Real:
    Pod + PartialOrd + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn from_count(count: u64) -> Self;
    fn abs(self) -> Self;
    /// Makes all NaNs the same. Which one an operation yields varies with the instruction.
    fn canonical(self) -> Self;
}

/// A float as it is stored.
pub trait Float {
    /// The format's bits. A plain number, because wrappers keep the compiler from vectorising.
    type Stored: Pod;
    type Real: Real;
    /// The largest finite value.
    const LARGEST: Self::Real;

    /// Exact.
    fn widen<const N: usize>(isa: impl Isa, row: [Self::Stored; N]) -> [Self::Real; N];
    /// Rounds to nearest even. Any NaN must be canonical, and stays so.
    fn narrow<const N: usize>(isa: impl Isa, row: [Self::Real; N]) -> [Self::Stored; N];
}

macro_rules! real {
    ($($real:ty),*) => {$(
        impl Real for $real {
            #[inline(always)]
            fn from_count(count: u64) -> Self {
                // Signed, since that conversion is a single instruction everywhere.
                count as i64 as Self
            }

            #[inline(always)]
            fn abs(self) -> Self {
                self.abs()
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                if self.is_nan() { Self::NAN } else { self }
            }
        }

        impl Float for $real {
            type Stored = Self;
            type Real = Self;
            const LARGEST: Self = Self::MAX;

            #[inline(always)]
            fn widen<const N: usize>(_: impl Isa, row: [Self; N]) -> [Self; N] {
                row
            }

            #[inline(always)]
            fn narrow<const N: usize>(_: impl Isa, row: [Self; N]) -> [Self; N] {
                row
            }
        }
    )*};
}

real!(f32, f64);

impl Float for f16 {
    type Stored = u16;
    type Real = f32;
    const LARGEST: f32 = f16::MAX.to_f32_const();

    #[inline(always)]
    fn widen<const N: usize>(isa: impl Isa, row: [u16; N]) -> [f32; N] {
        isa.widen_f16(row)
    }

    #[inline(always)]
    fn narrow<const N: usize>(isa: impl Isa, row: [f32; N]) -> [u16; N] {
        isa.narrow_f16(row)
    }
}

/// The upper half of an `f32`.
impl Float for bf16 {
    type Stored = u16;
    type Real = f32;
    const LARGEST: f32 = bf16::MAX.to_f32_const();

    #[inline(always)]
    fn widen<const N: usize>(_: impl Isa, row: [u16; N]) -> [f32; N] {
        map(row, |bits| f32::from_bits((bits as u32) << 16))
    }

    #[inline(always)]
    fn narrow<const N: usize>(_: impl Isa, row: [f32; N]) -> [u16; N] {
        map(row, |value| shift_rounding(value.to_bits(), 16) as u16)
    }
}

/// The upper half of an `f16`.
impl Float for F8E5M2 {
    type Stored = u8;
    type Real = f32;
    const LARGEST: f32 = 57344.0;

    #[inline(always)]
    fn widen<const N: usize>(isa: impl Isa, row: [u8; N]) -> [f32; N] {
        isa.widen_f16(map(row, |bits| (bits as u16) << 8))
    }

    #[inline(always)]
    fn narrow<const N: usize>(_: impl Isa, row: [f32; N]) -> [u8; N] {
        map(row, |value| narrow::<5, 2>(value, Self::LARGEST, 0x7E) as u8)
    }
}

/// Has no infinities: the top exponent holds numbers, but for one NaN of each sign.
impl Float for F8E4M3 {
    type Stored = u8;
    type Real = f32;
    const LARGEST: f32 = 448.0;

    #[inline(always)]
    fn widen<const N: usize>(isa: impl Isa, row: [u8; N]) -> [f32; N] {
        // With a zero put in as the exponent's top bit, it is an `f16` that is 256 times too small.
        // Only a NaN carries into that bit when one is added.
        let halves = map(row, |bits| {
            let half = ((bits as i8 as u16) << 7) & 0xBFFF;
            half | ((half + 0x80) & 0x4000)
        });
        map(isa.widen_f16(halves), |value| value * 256.0)
    }

    #[inline(always)]
    fn narrow<const N: usize>(_: impl Isa, row: [f32; N]) -> [u8; N] {
        map(row, |value| narrow::<4, 3>(value, Self::LARGEST, 0x7F) as u8)
    }
}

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

/// Rounds to a format with so many bits of exponent and of fraction, saturating at `limit`.
#[inline(always)]
fn narrow<const EXPONENT: u32, const FRACTION: u32>(value: f32, limit: f32, nan: u32) -> u32 {
    let rebias = BIAS - ((1 << (EXPONENT - 1)) - 1);
    let dropped = FRACTION_BITS - FRACTION;
    let magnitude = if value.abs() < limit { value.abs() } else { limit };

    let normal = shift_rounding(magnitude.to_bits(), dropped).wrapping_sub(rebias << FRACTION);
    // The last place of `anchor` is worth the format's least subnormal, so the addition rounds.
    let anchor = (rebias + 1 + dropped) << FRACTION_BITS;
    let subnormal = (magnitude + f32::from_bits(anchor)).to_bits() - anchor;
    let least_normal = f32::from_bits((rebias + 1) << FRACTION_BITS);

    let rounded = if magnitude < least_normal { subnormal } else { normal };
    let sign = value.to_bits() >> 31 << (EXPONENT + FRACTION);
    if value.is_nan() { nan } else { sign | rounded }
}

/// Drops the low bits, rounding to nearest even.
#[inline(always)]
fn shift_rounding(bits: u32, dropped: u32) -> u32 {
    let odd = (bits >> dropped) & 1;
    (bits + ((1 << (dropped - 1)) - 1) + odd) >> dropped
}
