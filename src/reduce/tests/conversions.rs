//! The narrow floats against the `half` and `float8` crates, through the conversions that each
//! instruction set really uses.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use super::properties::Reference;
use super::{Placement, check};
use crate::element::Element;
use crate::reduce::float::{Float, Real};
use crate::reduce::isa::Baseline;

fn every_value<T: Element>() -> Vec<T> {
    let value = |bits: u32| bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<T>()]);
    (0..1 << (8 * size_of::<T>())).map(value).collect()
}

/// Every pattern of the 16 high bits, and every place where 16-bit floats round, with the values
/// just to either side.
fn every_rounding_boundary() -> impl Iterator<Item = f32> {
    (0..1_u32 << 20).flat_map(|high| [0, 1, 0xFFF].map(|low| f32::from_bits(high << 12 | low)))
}

fn check_conversions<T: Element + Float<Real = f32>>(widen: fn(T) -> f32, narrow: fn(f32) -> T) {
    for value in every_value::<T>() {
        let [found] = T::widen(Baseline, [bytemuck::cast(value)]);
        assert_eq!(found.canonical().to_bits(), widen(value).canonical().to_bits());
    }
    for value in every_rounding_boundary().map(Real::canonical) {
        let found = T::narrow(Baseline, [value]);
        assert_eq!(bytemuck::bytes_of(&found), bytemuck::bytes_of(&narrow(value)), "{value:e}");
    }
}

#[test]
fn f16_converts_as_half_does() {
    check_conversions(f16::to_f32, f16::from_f32);
}

#[test]
fn bf16_converts_as_half_does() {
    check_conversions(bf16::to_f32, bf16::from_f32);
}

#[test]
fn e4m3_converts_as_float8_does() {
    check_conversions(|value: F8E4M3| value.to_f32(), F8E4M3::from_f32);
}

#[test]
fn e5m2_converts_as_float8_does() {
    check_conversions(|value: F8E5M2| value.to_f32(), F8E5M2::from_f32);
}

fn check_all<T: Reference>(inputs: &[Vec<T>]) {
    for &reduce in T::OPERATORS {
        let expected = T::fold_columns(reduce, inputs, None);
        check(reduce, inputs, None, Placement::default(), &expected);
    }
}

fn check_every_pair<T: Reference>() {
    let values = every_value::<T>();
    let left = values.iter().flat_map(|&value| vec![value; values.len()]).collect();
    check_all(&[left, values.repeat(values.len())]);
}

/// The mean of a value and its neighbour is a tie, wherever both are finite.
fn check_every_value_with_its_neighbour<T: Reference>() {
    let values = every_value::<T>();
    let mut neighbours = values.clone();
    neighbours.rotate_left(1);
    check_all(std::slice::from_ref(&values));
    check_all(&[values, neighbours]);
}

#[test]
fn kernels_fold_every_pair_of_8_bit_floats() {
    check_every_pair::<F8E4M3>();
    check_every_pair::<F8E5M2>();
}

#[test]
fn kernels_fold_every_16_bit_float() {
    check_every_value_with_its_neighbour::<f16>();
    check_every_value_with_its_neighbour::<bf16>();
}
