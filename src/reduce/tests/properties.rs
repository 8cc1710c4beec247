//! Each type and operator against a plain sequential fold.

use std::cmp::Ordering;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use num_complex::Complex;
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};
use strum::VariantArray;

use super::{Placement, check};
use crate::element::{Element, Located};
use crate::reduce::Operator;
use crate::reduce::Reduce::{self, *};

pub trait Reference: Element {
    const OPERATORS: &[Reduce];

    fn sample(random: &mut TestRng) -> Self;
    fn fold(reduce: Reduce, values: &[Self], weights: &[u32]) -> Self;

    fn fold_columns(reduce: Reduce, inputs: &[Vec<Self>], weights: Option<&[u32]>) -> Vec<Self> {
        let ones = vec![1; inputs.len()];
        let column = |at: usize| inputs.iter().map(|input| input[at]).collect::<Vec<_>>();
        let fold = |at| Self::fold(reduce, &column(at), weights.unwrap_or(&ones));
        (0..inputs[0].len()).map(fold).collect()
    }
}

fn any_bits<T: Element>(random: &mut TestRng) -> T {
    let mut value = T::zeroed();
    random.fill_bytes(bytemuck::bytes_of_mut(&mut value));
    value
}

macro_rules! integers {
    ($($int:ty),*) => {$(
        impl Reference for $int {
            const OPERATORS: &[Reduce] =
                &[Sum, Prod, Min, Max, Avg, BitAnd, BitOr, BitXor, And, Or, Xor];

            fn sample(random: &mut TestRng) -> Self {
                let common = [0, 1, 3, !0, Self::MIN, Self::MAX, 1 << (Self::BITS - 2)];
                common.get(random.random_range(0..14)).copied().unwrap_or(any_bits(random))
            }

            fn fold(reduce: Reduce, values: &[Self], _: &[u32]) -> Self {
                let fold = |step: fn(Self, Self) -> Self| {
                    values.iter().copied().reduce(step).unwrap()
                };
                let set = values.iter().filter(|&&value| value != 0).count();
                match reduce {
                    Sum => fold(Self::wrapping_add),
                    Prod => fold(Self::wrapping_mul),
                    Min => fold(Self::min),
                    Max => fold(Self::max),
                    BitAnd => fold(|left, right| left & right),
                    BitOr => fold(|left, right| left | right),
                    BitXor => fold(|left, right| left ^ right),
                    And => (set == values.len()).into(),
                    Or => (set > 0).into(),
                    Xor => (set % 2 == 1).into(),
                    _ if Self::MIN == 0 => {
                        floor_mean(values.iter().map(|&value| value as u128)).0 as Self
                    }
                    _ => {
                        let raise = |&value| (value as i128 ^ i128::MIN) as u128;
                        let (floor, exact) = floor_mean(values.iter().map(raise));
                        let floor = floor as i128 ^ i128::MIN;
                        (floor + i128::from(floor < 0 && !exact)) as Self
                    }
                }
            }
        }
    )*};
}

integers!(i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize);

/// The mean rounded down, and whether it is exact.
fn floor_mean(values: impl ExactSizeIterator<Item = u128> + Clone) -> (u128, bool) {
    let count = values.len() as u128;
    let quotients: u128 = values.clone().map(|value| value / count).sum();
    let remainders: u128 = values.map(|value| value % count).sum();
    (quotients + remainders / count, remainders.is_multiple_of(count))
}

macro_rules! floats {
    ($($float:ty: $real:ty, $largest:expr, $widen:expr, $narrow:expr;)*) => {$(
        impl Reference for $float {
            const OPERATORS: &[Reduce] = &[Sum, Prod, Min, Max, Avg];

            fn sample(random: &mut TestRng) -> Self {
                let special = [0.0, -0.0, $largest, -$largest, <$real>::INFINITY, -<$real>::NAN];
                match random.random_range(0..200) {
                    index @ 0..6 => $narrow(special[index]),
                    6..20 => any_bits(random),
                    _ => $narrow(random.random_range(-2.0..2.0)),
                }
            }

            fn fold(reduce: Reduce, values: &[Self], weights: &[u32]) -> Self {
                let values: Vec<$real> = values.iter().map($widen).collect();
                let all = || values.iter().copied();
                let least = all().min_by(<$real>::total_cmp).unwrap();
                let greatest = all().max_by(<$real>::total_cmp).unwrap();
                let ranks = weights.iter().sum::<u32>();
                let mean = |scale: $real| {
                    let terms = all().zip(weights).map(|(value, &by)| value / scale * by as $real);
                    terms.sum::<$real>() / ranks as $real * scale
                };
                let result = match reduce {
                    _ if all().any(<$real>::is_nan) => <$real>::NAN,
                    Sum => all().sum(),
                    Prod => all().product(),
                    Min => least,
                    Max => greatest,
                    _ if mean(1.0).abs() <= $largest => mean(1.0),
                    _ => mean(2.0 * ranks.next_power_of_two() as $real).clamp(least, greatest),
                };
                let chosen = matches!(reduce, Min | Max);
                match result {
                    _ if result.is_nan() => Self::NAN,
                    // An infinity is chosen and not rounded, so it does not saturate.
                    _ if result.is_infinite() && chosen && size_of::<Self>() == 1 => {
                        bytemuck::pod_read_unaligned(&[if result < 0.0 { 0xFC } else { 0x7C }])
                    }
                    _ => $narrow(result),
                }
            }
        }
    )*};
}

floats! {
    F8E4M3: f32, 448.0, F8E4M3::to_f32, F8E4M3::from_f32;
    F8E5M2: f32, 57344.0, F8E5M2::to_f32, F8E5M2::from_f32;
    f16: f32, 65504.0, |value| value.to_f32(), f16::from_f32;
    bf16: f32, bf16::MAX.to_f32(), |value| value.to_f32(), bf16::from_f32;
    f32: f32, f32::MAX, Clone::clone, std::convert::identity;
    f64: f64, f64::MAX, Clone::clone, std::convert::identity;
}

macro_rules! complex {
    ($($real:ty),*) => {$(
        impl Reference for Complex<$real> {
            const OPERATORS: &[Reduce] = &[Sum, Prod, Avg];

            fn sample(random: &mut TestRng) -> Self {
                Complex::new(<$real>::sample(random), <$real>::sample(random))
            }

            fn fold(reduce: Reduce, values: &[Self], weights: &[u32]) -> Self {
                let product = values.iter().copied().reduce(|left, right| left * right).unwrap();
                let factors = if reduce == Prod { &[product] } else { values };
                let (re, im): (Vec<_>, Vec<_>) = factors.iter().map(|z| (z.re, z.im)).unzip();
                let [re, im] = [re, im].map(|parts| <$real>::fold(reduce, &parts, weights));
                Complex::new(re, im)
            }
        }
    )*};
}

complex!(f32, f64);

macro_rules! located {
    ($($value:ty),*) => {$(
        impl Reference for Located<$value> {
            const OPERATORS: &[Reduce] = &[MinLoc, MaxLoc];

            fn sample(random: &mut TestRng) -> Self {
                let value = if random.random() { 1 as $value } else { <$value>::sample(random) };
                Located { value, index: Reference::sample(random) }
            }

            fn fold(reduce: Reduce, located: &[Self], _: &[u32]) -> Self {
                let values: Vec<_> = located.iter().map(|located| located.value).collect();
                let value = <$value>::fold(if reduce == MinLoc { Min } else { Max }, &values, &[]);
                let ties = located.iter().filter(|other| match other.value.partial_cmp(&value) {
                    Some(Ordering::Equal) => other.value.to_ne_bytes() == value.to_ne_bytes(),
                    Some(_) => false,
                    None => other.value.partial_cmp(&other.value).is_none(),
                });
                Located { value, index: ties.map(|tie| tie.index).min().unwrap() }
            }
        }
    )*};
}

located!(i32, i64, u32, u64, f32, f64);

fn check_random_fold<T: Reference>(random: &mut TestRng, count: usize, length: usize) {
    let input = |_| (0..length).map(|_| T::sample(random)).collect();
    let inputs: Vec<Vec<T>> = (0..count).map(input).collect();
    let weights: Vec<u32> = (0..count).map(|_| random.random_range(1..6)).collect();
    for &reduce in T::OPERATORS {
        let in_place = random.random::<bool>().then(|| random.random_range(0..count));
        let placement = Placement { skew: random.random_range(0..64), in_place };
        let expected = T::fold_columns(reduce, &inputs, None);
        check(reduce, &inputs, None, placement, &expected);
        if reduce == Avg {
            check(Avg, &inputs, Some(&vec![1; count]), placement, &expected);
            let weighted = T::fold_columns(Avg, &inputs, Some(&weights));
            check(Avg, &inputs, Some(&weights), placement, &weighted);
        }
    }
}

fn check_type<T: Reference>() {
    for &reduce in Reduce::VARIANTS {
        let accepted = Operator::<T>::from(reduce).reducer().is_ok();
        assert_eq!(accepted, T::OPERATORS.contains(&reduce), "{reduce}");
    }
    let random = &mut TestRng::from_seed(RngAlgorithm::XorShift, b"a seed for folds");
    for length in (0..=66).chain([127, 128, 129, 255, 256, 257, 1100]) {
        let count = random.random_range(1..10);
        check_random_fold::<T>(random, count, length);
    }
    for count in [1, 2, 3, 64, 1001] {
        check_random_fold::<T>(random, count, if count < 100 { 85 } else { 18 });
    }
}

macro_rules! tests {
    ($($name:ident: $($element:ty),*;)*) => {$(
        #[test]
        fn $name() {
            $(check_type::<$element>();)*
        }
    )*};
}

tests! {
    signed_integers_match_the_reference: i8, i16, i32, i64, i128, isize;
    unsigned_integers_match_the_reference: u8, u16, u32, u64, u128, usize;
    narrow_floats_match_the_reference: F8E4M3, F8E5M2, f16, bf16;
    wide_floats_match_the_reference: f32, f64;
    complex_numbers_match_the_reference: Complex<f32>, Complex<f64>;
    located_integers_match_the_reference: Located<i32>, Located<i64>, Located<u32>, Located<u64>;
    located_floats_match_the_reference: Located<f32>, Located<f64>;
}
