//! The float formats, and how each is converted to and from the type of its arithmetic.
//!
//! Formats of 8 and 16 bits are widened to `f32`, combined there, and rounded once at the end.

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::Pod;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use super::convert::{narrow, shift_rounding};
use super::isa::{Isa, map};

/// A type to do arithmetic in: `f32` or `f64`.
pub trait Real:
    Pod + PartialOrd + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn from_count(count: u64) -> Self;
    fn abs(self) -> Self;
    /// Replaces any NaN with the type's `NAN` constant. Which NaN an operation yields depends on
    /// the instruction set, and all ranks must get the same bits.
    fn canonical(self) -> Self;
}

/// A float format, as it is stored in a buffer.
pub trait Float {
    /// The format's bits, as a primitive type: wrappers keep the compiler from vectorising.
    type Stored: Pod;
    type Real: Real;
    /// The largest finite value.
    const LARGEST: Self::Real;

    /// Converts a row for arithmetic, without rounding.
    fn widen<const N: usize>(isa: impl Isa, row: [Self::Stored; N]) -> [Self::Real; N];
    /// Rounds to nearest even. Any NaN must be canonical, and stays so.
    fn narrow<const N: usize>(isa: impl Isa, row: [Self::Real; N]) -> [Self::Stored; N];
}

macro_rules! real {
    ($($real:ty),*) => {$(
        impl Real for $real {
            #[inline(always)]
            fn from_count(count: u64) -> Self {
                // The conversion from a signed integer is a single instruction everywhere.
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

/// A `bf16` is the upper half of an `f32`.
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

/// An `F8E5M2` is the upper half of an `f16`.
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

/// An `F8E4M3` has no infinities: its top exponent holds numbers, except for one NaN of each sign.
impl Float for F8E4M3 {
    type Stored = u8;
    type Real = f32;
    const LARGEST: f32 = 448.0;

    #[inline(always)]
    fn widen<const N: usize>(isa: impl Isa, row: [u8; N]) -> [f32; N] {
        // With a zero inserted as the exponent's top bit, the value reads as an `f16` that is 256
        // times too small. Adding one to the last bit carries into that zero only for a NaN, which
        // makes it an `f16` NaN.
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
