//! What each operator does to a lane. The mean has a module of its own.

use std::marker::PhantomData;

use bytemuck::Pod;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use num_complex::Complex;

use super::float::{Float, Real};
use super::isa::{Isa, map};
use super::loops::RowOp;
use super::operands::Operands;
use crate::element::{Locatable, Located};

/// A [`RowOp`] that needs no special instruction, and so can be written for a single lane.
pub trait LaneOp {
    type Element: Pod;
    type Total: Pod;

    fn lift(element: Self::Element) -> Self::Total;
    fn combine(left: Self::Total, right: Self::Total) -> Self::Total;
    fn finish(total: Self::Total, inputs: usize) -> Self::Element;
}

impl<Op: LaneOp> RowOp for Op {
    type Element = Op::Element;
    type Total = Op::Total;

    #[inline(always)]
    fn lift<const N: usize>(
        _: impl Isa,
        row: [Op::Element; N],
        _: &Operands,
        _: usize,
    ) -> [Op::Total; N] {
        map(row, Op::lift)
    }

    #[inline(always)]
    fn combine(left: Op::Total, right: Op::Total) -> Op::Total {
        Op::combine(left, right)
    }

    #[inline(always)]
    fn finish<const N: usize>(
        _: impl Isa,
        totals: [Op::Total; N],
        operands: &Operands,
    ) -> Option<[Op::Element; N]> {
        let inputs = operands.input_count();
        Some(map(totals, |total| Op::finish(total, inputs)))
    }
}

/// Implements [`LaneOp`] from its three steps, each written as a closure.
macro_rules! lane_op {
    (
        $op:ty: $element:ty => $total:ty,
        |$value:ident| $lift:expr,
        |$left:pat_param, $right:pat_param| $combine:expr,
        |$result:pat_param, $inputs:pat_param| $finish:expr $(,)?
    ) => {
        impl LaneOp for $op {
            type Element = $element;
            type Total = $total;

            #[inline(always)]
            fn lift($value: $element) -> $total {
                $lift
            }

            #[inline(always)]
            fn combine($left: $total, $right: $total) -> $total {
                $combine
            }

            #[inline(always)]
            fn finish($result: $total, $inputs: usize) -> $element {
                $finish
            }
        }
    };
    ($op:ty: $element:ty, |$left:ident, $right:ident| $combine:expr) => {
        lane_op!($op: $element => $element, |value| value,
            |$left, $right| $combine, |total, _| total);
    };
}

pub(super) use lane_op;

pub struct Sum<T>(PhantomData<T>);
pub struct Product<T>(PhantomData<T>);
/// The maximum if `MAX`, else the minimum.
pub struct Extreme<T, const MAX: bool>(PhantomData<T>);
/// As [`Extreme`], of [`Located`] values.
pub struct LocatedExtreme<T, const MAX: bool>(PhantomData<T>);
pub struct BitAnd;
pub struct BitOr;
pub struct BitXor;
pub struct And<T>(PhantomData<T>);
pub struct Or<T>(PhantomData<T>);
pub struct Xor<T>(PhantomData<T>);

// Bitwise operators do not depend on where an element ends, so all integer types use those of
// bytes.
lane_op!(BitAnd: u8, |left, right| left & right);
lane_op!(BitOr: u8, |left, right| left | right);
lane_op!(BitXor: u8, |left, right| left ^ right);

/// These operators give the same bits for signed integers, which therefore use the same kernels.
macro_rules! unsigned_ops {
    ($($int:ty),*) => {$(
        lane_op!(Sum<$int>: $int, |left, right| left.wrapping_add(right));
        lane_op!(Product<$int>: $int, |left, right| left.wrapping_mul(right));
        lane_op!(And<$int>: $int => $int, |value| value,
            |left, right| if left < right { left } else { right }, |least, _| (least != 0) as $int);
        lane_op!(Or<$int>: $int => $int, |value| value,
            |left, right| left | right, |any, _| (any != 0) as $int);
        lane_op!(Xor<$int>: $int => $int, |value| (value != 0) as $int,
            |left, right| left.wrapping_add(right), |count, _| count & 1);
    )*};
}

unsigned_ops!(u8, u16, u32, u64, u128);

/// The product of floats if `PRODUCT`, else their sum.
pub struct Arithmetic<F, const PRODUCT: bool>(PhantomData<F>);

impl<F: Float, const PRODUCT: bool> RowOp for Arithmetic<F, PRODUCT> {
    type Element = F::Stored;
    type Total = F::Real;

    #[inline(always)]
    fn lift<const N: usize>(
        isa: impl Isa,
        row: [F::Stored; N],
        _: &Operands,
        _: usize,
    ) -> [F::Real; N] {
        F::widen(isa, row)
    }

    #[inline(always)]
    fn combine(left: F::Real, right: F::Real) -> F::Real {
        if PRODUCT { left * right } else { left + right }
    }

    #[inline(always)]
    fn finish<const N: usize>(
        isa: impl Isa,
        totals: [F::Real; N],
        _: &Operands,
    ) -> Option<[F::Stored; N]> {
        Some(F::narrow(isa, map(totals, Real::canonical)))
    }
}

macro_rules! complex_product {
    ($($real:ty),*) => {$(
        lane_op!(Product<Complex<$real>>: Complex<$real> => Complex<$real>, |value| value,
            |left, right| left * right,
            |product, _| Complex::new(product.re.canonical(), product.im.canonical()));
    )*};
}

complex_product!(f32, f64);

/// A type whose values are compared by way of integer keys, which is how `Min` and `Max` order
/// NaNs and zeros without a branch. The defaults are for integers, which are their own keys.
pub trait Ordered {
    /// An integer type that holds both the bits of a value and its key.
    type Bits: Pod + Ord;

    /// Keys sort as their values do, with NaNs last if `MAX`, and otherwise first.
    #[inline(always)]
    fn key<const MAX: bool>(bits: Self::Bits) -> Self::Bits {
        bits
    }

    /// The inverse of `key`.
    #[inline(always)]
    fn bits<const MAX: bool>(key: Self::Bits) -> Self::Bits {
        key
    }

    /// Replaces any NaN with the type's `NAN` constant.
    #[inline(always)]
    fn canonical(bits: Self::Bits) -> Self::Bits {
        bits
    }
}

macro_rules! ordered_integers {
    ($($int:ty),*) => {$(
        impl Ordered for $int {
            type Bits = Self;
        }
    )*};
}

ordered_integers!(i8, i16, i32, i64, i128, u8, u16, u32, u64, u128);

/// Once the magnitude of negative floats is inverted, their bits sort as signed integers do, with
/// NaNs at both ends. Shifting all keys by the number of NaNs of one sign wraps the NaNs at one end
/// round to the other. `greatest` is the bits of the greatest value that is not a NaN.
macro_rules! ordered_floats {
    ($($float:ty: $int:ty, greatest $greatest:expr;)*) => {$(
        impl Ordered for $float {
            type Bits = $int;

            #[inline(always)]
            fn key<const MAX: bool>(bits: $int) -> $int {
                let nans = <$int>::MAX - $greatest;
                let sorted = if bits < 0 { bits ^ <$int>::MAX } else { bits };
                if MAX { sorted.wrapping_sub(nans) } else { sorted.wrapping_add(nans) }
            }

            #[inline(always)]
            fn bits<const MAX: bool>(key: $int) -> $int {
                let nans = <$int>::MAX - $greatest;
                let sorted = if MAX { key.wrapping_add(nans) } else { key.wrapping_sub(nans) };
                if sorted < 0 { sorted ^ <$int>::MAX } else { sorted }
            }

            #[inline(always)]
            fn canonical(bits: $int) -> $int {
                let nan = const { <$float>::NAN.to_bits() as $int };
                if bits & <$int>::MAX > $greatest { nan } else { bits }
            }
        }
    )*};
}

ordered_floats! {
    F8E4M3: i8, greatest 0x7E;
    F8E5M2: i8, greatest 0x7C;
    f16: i16, greatest 0x7C00;
    bf16: i16, greatest 0x7F80;
    f32: i32, greatest 0x7F80_0000;
    f64: i64, greatest 0x7FF0_0000_0000_0000;
}

impl<T: Ordered, const MAX: bool> LaneOp for Extreme<T, MAX> {
    type Element = T::Bits;
    type Total = T::Bits;

    #[inline(always)]
    fn lift(bits: T::Bits) -> T::Bits {
        T::key::<MAX>(bits)
    }

    #[inline(always)]
    fn combine(left: T::Bits, right: T::Bits) -> T::Bits {
        if (left < right) == MAX { right } else { left }
    }

    #[inline(always)]
    fn finish(key: T::Bits, _: usize) -> T::Bits {
        T::canonical(T::bits::<MAX>(key))
    }
}

impl<T: Ordered<Bits: Locatable>, const MAX: bool> LaneOp for LocatedExtreme<T, MAX> {
    type Element = Located<T::Bits>;
    type Total = Located<T::Bits>;

    #[inline(always)]
    fn lift(Located { value, index }: Self::Element) -> Self::Total {
        // NaNs must tie, for the index to decide between them.
        Located { value: T::key::<MAX>(T::canonical(value)), index }
    }

    #[inline(always)]
    fn combine(left: Self::Total, right: Self::Total) -> Self::Total {
        let better = if MAX { right.value > left.value } else { right.value < left.value };
        let earlier = (right.value == left.value) & (right.index < left.index);
        std::hint::select_unpredictable(better | earlier, right, left)
    }

    #[inline(always)]
    fn finish(Located { value, index }: Self::Total, _: usize) -> Self::Element {
        Located { value: T::bits::<MAX>(value), index }
    }
}
