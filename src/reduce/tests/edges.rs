//! The promises of each operator, with the results written out.

use std::iter::repeat;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use num_complex::Complex;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use strum::VariantArray;

use super::{Placement, check, fold_with};
use crate::element::{Element, Kind, Located};
use crate::reduce::Reduce::{self, *};
use crate::reduce::dispatch::IsaLevel;
use crate::reduce::{Operator, Reducer};

/// Checks one column of values, repeated through blocks, rows and a tail.
#[track_caller]
fn weighted<T: Element>(reduce: Reduce, values: &[T], weights: Option<&[u32]>, expected: T) {
    const LENGTH: usize = 83;
    let inputs: Vec<_> = values.iter().map(|&value| vec![value; LENGTH]).collect();
    let placement = Placement { skew: 1, in_place: Some(values.len() - 1) };
    check(reduce, &inputs, weights, placement, &[expected; LENGTH]);
}

#[track_caller]
fn folds<T: Element>(reduce: Reduce, values: &[T], expected: T) {
    weighted(reduce, values, None, expected);
}

#[test]
fn floats_add_from_left_to_right() {
    folds(Sum, &[1e8_f32, 1.0, -1e8, 1.0], 1.0);
    folds(Sum, &[-0.0_f32, -0.0], -0.0);
}

#[test]
fn narrow_floats_round_once() {
    folds(Sum, &[2048.0, 1.0, 1.0].map(f16::from_f32), f16::from_f32(2050.0));
    folds(Sum, &[256.0, 1.0, 1.0].map(bf16::from_f32), bf16::from_f32(258.0));
    folds(Sum, &[16.0, 1.0, 1.0].map(F8E4M3::from_f32), F8E4M3::from_f32(18.0));
    folds(Sum, &[8.0, 1.0, 1.0].map(F8E5M2::from_f32), F8E5M2::from_f32(10.0));
    folds(Sum, &[f16::MAX, f16::MAX, f16::MIN], f16::MAX);
}

#[test]
fn sums_of_16_bits_overflow_and_sums_of_8_bits_saturate() {
    folds(Sum, &[f16::MAX; 2], f16::INFINITY);
    folds(Sum, &[bf16::MIN; 2], bf16::NEG_INFINITY);
    folds(Sum, &[F8E4M3::from_f32(448.0); 2], F8E4M3::from_f32(448.0));
    folds(Sum, &[F8E5M2::from_f32(-57344.0); 2], F8E5M2::from_f32(-57344.0));
}

#[test]
fn the_mean_of_extremes_is_that_extreme() {
    macro_rules! extremes {
        ($($number:ty),*) => {$(
            for count in [1, 2, 3, 7, 300] {
                folds(Avg, &vec![<$number>::MAX; count], <$number>::MAX);
                folds(Avg, &vec![<$number>::MIN; count], <$number>::MIN);
            }
        )*};
    }
    extremes!(i8, i16, i32, i64, i128, u8, u16, u32, u64, u128);
    extremes!(F8E4M3, F8E5M2, f16, bf16, f32, f64);
    weighted(Avg, &[f64::MAX; 3], Some(&[u32::MAX, 7, u32::MAX]), f64::MAX);
    folds(Avg, &[Complex::new(f32::MAX, 1.0); 3], Complex::new(f32::MAX, 1.0));
}

#[test]
fn a_mean_survives_an_overflow_on_the_way() {
    folds(Avg, &[f32::MAX, f32::MAX, f32::MIN, f32::MIN, 5.0], 1.0);
    folds(Avg, &[f64::MAX, f64::MAX, f64::NEG_INFINITY], f64::NEG_INFINITY);
    folds(Avg, &[f32::INFINITY, f32::NEG_INFINITY], f32::NAN);
}

#[test]
fn a_mean_keeps_subnormals_even_beside_an_overflow() {
    let least = f32::from_bits(1);
    folds(Avg, &[least; 3], least);
    folds(Avg, &[f64::from_bits(1); 4], f64::from_bits(1));
    let mixed = [least, f32::MAX].repeat(50);
    check(Avg, &vec![mixed.clone(); 3], None, Placement::default(), &mixed);
}

#[test]
fn a_mean_weighs_its_inputs() {
    weighted(Avg, &[1.0_f32, 5.0], Some(&[3, 1]), 2.0);
    weighted(Sum, &[1.0_f32, 5.0], Some(&[3, 1]), 6.0);
}

#[test]
fn integer_means_round_toward_zero() {
    folds(Avg, &[-3_i8, -4], -3);
    folds(Avg, &[3_u32, 4], 3);
    folds(Avg, &[i64::MIN, i64::MAX], 0);
    folds(Avg, &[i128::MIN, i128::MAX], 0);
    folds(Avg, &[i128::MIN, i128::MIN + 1], i128::MIN + 1);
    folds(Avg, &[u128::MAX, u128::MAX - 1], u128::MAX - 1);
}

#[test]
fn integers_wrap() {
    folds(Sum, &[i32::MAX, 1], i32::MIN);
    folds(Prod, &[16_u8, 17], 16);
    folds(Prod, &[-3_i128, 5], -15);
}

#[test]
fn a_nan_anywhere_gives_the_canonical_nan() {
    for nan in [0x7F80_0001, 0xFFC0_1234, u32::MAX].map(f32::from_bits) {
        for reduce in [Sum, Prod, Min, Max, Avg] {
            folds(reduce, &[nan], f32::NAN);
            for position in 0..3 {
                let mut values = [f32::INFINITY, 1.0, f32::NEG_INFINITY];
                values[position] = nan;
                folds(reduce, &values, f32::NAN);
            }
        }
    }
}

#[test]
fn negative_zero_is_less_than_zero() {
    for zeros in [[0.0_f64, -0.0], [-0.0, 0.0]] {
        folds(Min, &zeros, -0.0);
        folds(Max, &zeros, 0.0);
    }
}

#[test]
fn logical_operators_give_zero_or_one() {
    for reduce in [And, Or, Xor] {
        folds(reduce, &[-256_i16], 1);
        folds(reduce, &[0_i16], 0);
    }
    folds(And, &[1_u8, 2], 1);
    folds(Xor, &[1_u8, 2], 0);
}

#[test]
fn the_lower_index_wins_a_tie_and_nan_wins_outright() {
    let at = |value: f32, index| Located { value, index };
    let values = [at(2.0, 9), at(1.0, 8), at(2.0, 3), at(1.0, 4)];
    folds(MinLoc, &values, at(1.0, 4));
    folds(MaxLoc, &values, at(2.0, 3));
    for reduce in [MinLoc, MaxLoc] {
        folds(reduce, &[at(1.0, 0), at(f32::NAN, 7), at(-f32::NAN, 5)], at(f32::NAN, 5));
    }
}

#[test]
fn a_user_function_runs_in_rank_order_on_any_type() {
    let append = |left: [u8; 3], right: [u8; 3]| [left[1], left[2], right[2]];
    let operator = Operator::new("append", append);
    assert_eq!(operator.erased.name().to_string(), "\"append\"");
    let reducer = operator.reducer().unwrap();
    let inputs = [1_u8, 2, 3].map(|rank| vec![[0, 0, rank], [0, 0, 10 * rank]]);
    for in_place in [None, Some(0), Some(2)] {
        let result = fold_with(&reducer, &inputs, None, Placement { skew: 1, in_place });
        assert_eq!(result, [1, 2, 3, 10, 20, 30]);
    }
}

#[test]
fn no_kernel_reads_past_the_end_of_a_mapping() {
    let page = rustix::param::page_size();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new and private, and each fold lies within its first page.
    unsafe {
        let start = mm::mmap_anonymous(std::ptr::null_mut(), 2 * page, access, MapFlags::PRIVATE);
        let start = start.unwrap();
        mm::mprotect(start.add(page), page, MprotectFlags::empty()).unwrap();
        for (&kind, &reduce) in Kind::ALL.iter().flat_map(|kind| repeat(kind).zip(Reduce::VARIANTS))
        {
            for reducer in
                IsaLevel::all().filter_map(|level| Reducer::built_in(kind, reduce, level))
            {
                for bytes in [0, 1, 3, 17, 67].map(|length| length * kind.width()) {
                    let zeros = start.add(page - bytes).cast::<u8>();
                    reducer.fold(&[zeros.cast_const(); 2], None, zeros, bytes);
                }
            }
        }
        assert_eq!(std::slice::from_raw_parts(start.cast::<u8>(), page), vec![0; page]);
        mm::munmap(start, 2 * page).unwrap();
    }
}

#[test]
fn only_integer_means_and_user_functions_fold_once() {
    let once = |operator: Operator<i32>| operator.reducer().unwrap().folds_once();
    assert!(once(Avg.into()));
    assert!(once(Operator::new("first", |first, _| first)));
    assert!(!once(Sum.into()));
    assert!(!Operator::<f32>::from(Avg).reducer().unwrap().folds_once());
}

#[test]
fn the_error_for_a_wrong_operator_lists_the_right_ones() {
    fn refusal<T: Element>(reduce: Reduce) -> String {
        Operator::<T>::from(reduce).reducer().unwrap_err()
    }
    assert_eq!(
        refusal::<f32>(BitAnd),
        "BitAnd is for integers, not f32. \
         Use one of Sum, Prod, Min, Max, Avg, or give your own function to Operator::new"
    );
    assert!(refusal::<Complex<f64>>(Min).contains("not Complex<f64>. Use one of Sum, Prod, Avg,"));
    assert!(refusal::<u8>(MinLoc).starts_with("MinLoc is for Located values, not u8"));
    assert!(refusal::<[f32; 3]>(Sum).starts_with("Sum is not defined for [f32; 3]"));
}
