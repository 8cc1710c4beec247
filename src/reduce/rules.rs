//! What each operator but the mean does to a lane.

use std::marker::PhantomData;

use bytemuck::Pod;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use num_complex::Complex;

use super::float::{Float, Real};
use super::isa::Isa;
use super::job::Job;
use super::walk::{Rule, map};
use crate::element::{Locatable, Located};

/// A [`Rule`] that needs nothing of the instruction set, and so is stated for a single lane.
pub trait LaneRule {
    type Element: Pod;
    type Total: Pod;

    fn enter(element: Self::Element) -> Self::Total;
    fn combine(left: Self::Total, right: Self::Total) -> Self::Total;
    fn leave(total: Self::Total, inputs: usize) -> Self::Element;
}

impl<R: LaneRule> Rule for R {
    type Element = R::Element;
    type Total = R::Total;

    #[inline(always)]
    fn enter<const N: usize>(
        _: impl Isa,
        row: [R::Element; N],
        _: &Job,
        _: usize,
    ) -> [R::Total; N] {
        map(row, R::enter)
    }

    #[inline(always)]
    fn combine(left: R::Total, right: R::Total) -> R::Total {
        R::combine(left, right)
    }

    #[inline(always)]
    fn leave<const N: usize>(
        _: impl Isa,
        totals: [R::Total; N],
        job: &Job,
    ) -> Option<[R::Element; N]> {
        let inputs = job.inputs();
        Some(map(totals, |total| R::leave(total, inputs)))
    }
}

/// Implements [`LaneRule`] from its three steps, each written as a closure.
macro_rules! lane_rule {
    (
        $rule:ty: $element:ty => $total:ty,
        |$value:ident| $enter:expr,
        |$left:pat_param, $right:pat_param| $combine:expr,
        |$result:pat_param, $inputs:pat_param| $leave:expr $(,)?
    ) => {
        impl LaneRule for $rule {
            type Element = $element;
            type Total = $total;

            #[inline(always)]
            fn enter($value: $element) -> $total {
                $enter
            }

            #[inline(always)]
            fn combine($left: $total, $right: $total) -> $total {
                $combine
            }

            #[inline(always)]
            fn leave($result: $total, $inputs: usize) -> $element {
                $leave
            }
        }
    };
    ($rule:ty: $element:ty, |$left:ident, $right:ident| $combine:expr) => {
        lane_rule!($rule: $element => $element, |value| value,
            |$left, $right| $combine, |total, _| total);
    };
}

pub(super) use lane_rule;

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

// These do not care where one element ends and the next begins.
lane_rule!(BitAnd: u8, |left, right| left & right);
lane_rule!(BitOr: u8, |left, right| left | right);
lane_rule!(BitXor: u8, |left, right| left ^ right);

/// These give the same bits for signed integers.
macro_rules! unsigned_rules {
    ($($int:ty),*) => {$(
        lane_rule!(Sum<$int>: $int, |left, right| left.wrapping_add(right));
        lane_rule!(Product<$int>: $int, |left, right| left.wrapping_mul(right));
        lane_rule!(And<$int>: $int => $int, |value| value,
            |left, right| if left < right { left } else { right }, |least, _| (least != 0) as $int);
        lane_rule!(Or<$int>: $int => $int, |value| value,
            |left, right| left | right, |any, _| (any != 0) as $int);
        lane_rule!(Xor<$int>: $int => $int, |value| (value != 0) as $int,
            |left, right| left.wrapping_add(right), |count, _| count & 1);
    )*};
}

unsigned_rules!(u8, u16, u32, u64, u128);

/// The product of floats if `PRODUCT`, else their sum.
pub struct Arithmetic<F, const PRODUCT: bool>(PhantomData<F>);

impl<F: Float, const PRODUCT: bool> Rule for Arithmetic<F, PRODUCT> {
    type Element = F::Stored;
    type Total = F::Real;

    #[inline(always)]
    fn enter<const N: usize>(
        isa: impl Isa,
        row: [F::Stored; N],
        _: &Job,
        _: usize,
    ) -> [F::Real; N] {
        F::widen(isa, row)
    }

    #[inline(always)]
    fn combine(left: F::Real, right: F::Real) -> F::Real {
        if PRODUCT { left * right } else { left + right }
    }

    #[inline(always)]
    fn leave<const N: usize>(
        isa: impl Isa,
        totals: [F::Real; N],
        _: &Job,
    ) -> Option<[F::Stored; N]> {
        Some(F::narrow(isa, map(totals, Real::canonical)))
    }
}

macro_rules! complex_product {
    ($($real:ty),*) => {$(
        lane_rule!(Product<Complex<$real>>: Complex<$real> => Complex<$real>, |value| value,
            |left, right| left * right,
            |product, _| Complex::new(product.re.canonical(), product.im.canonical()));
    )*};
}

complex_product!(f32, f64);

/// A type whose values can be ranked by integer keys.
pub trait Ranked {
    /// An integer that holds both the bits of a value and its key.
    type Bits: Pod + Ord;

    /// Keys are in the order of their values, with NaNs last if `MAX` and else first.
    fn key<const MAX: bool>(bits: Self::Bits) -> Self::Bits;
    /// Undoes `key`.
    fn bits<const MAX: bool>(key: Self::Bits) -> Self::Bits;
    /// Makes all NaNs the same.
    fn canonical(bits: Self::Bits) -> Self::Bits;
}

macro_rules! ranked_integers {
    ($($int:ty),*) => {$(
        impl Ranked for $int {
            type Bits = Self;

            #[inline(always)]
            fn key<const MAX: bool>(bits: Self) -> Self {
                bits
            }

            #[inline(always)]
            fn bits<const MAX: bool>(key: Self) -> Self {
                key
            }

            #[inline(always)]
            fn canonical(bits: Self) -> Self {
                bits
            }
        }
    )*};
}

ranked_integers!(i8, i16, i32, i64, i128, u8, u16, u32, u64, u128);

/// With the magnitude of negative floats inverted, their bits sort as signed integers do, with NaNs
/// at both ends. Shifting all keys by the number of NaNs wraps those at one end round to the other.
macro_rules! ranked_floats {
    ($($float:ty: $int:ty, greatest $greatest:expr;)*) => {$(
        impl Ranked for $float {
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

ranked_floats! {
    F8E4M3: i8, greatest 0x7E;
    F8E5M2: i8, greatest 0x7C;
    f16: i16, greatest 0x7C00;
    bf16: i16, greatest 0x7F80;
    f32: i32, greatest 0x7F80_0000;
    f64: i64, greatest 0x7FF0_0000_0000_0000;
}

impl<T: Ranked, const MAX: bool> LaneRule for Extreme<T, MAX> {
    type Element = T::Bits;
    type Total = T::Bits;

    #[inline(always)]
    fn enter(bits: T::Bits) -> T::Bits {
        T::key::<MAX>(bits)
    }

    #[inline(always)]
    fn combine(left: T::Bits, right: T::Bits) -> T::Bits {
        if (left < right) == MAX { right } else { left }
    }

    #[inline(always)]
    fn leave(key: T::Bits, _: usize) -> T::Bits {
        T::canonical(T::bits::<MAX>(key))
    }
}

impl<T: Ranked<Bits: Locatable>, const MAX: bool> LaneRule for LocatedExtreme<T, MAX> {
    type Element = Located<T::Bits>;
    type Total = Located<T::Bits>;

    #[inline(always)]
    fn enter(Located { value, index }: Self::Element) -> Self::Total {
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
    fn leave(Located { value, index }: Self::Total, _: usize) -> Self::Element {
        Located { value: T::bits::<MAX>(value), index }
    }
}
