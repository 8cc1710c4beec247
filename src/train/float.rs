//! The types that a gradient may have.

use std::ops::AddAssign;

use half::{bf16, f16};

use crate::Element;

/// The element of a gradient: `f32`, `f64`, [`bf16`] or [`f16`](struct@f16).
pub trait Float: Element + AddAssign + sealed::Convert {}

mod sealed {
    pub trait Convert {
        const NAME: &str;
        /// Whether the type is narrower than `f32`, in which it is then added up.
        const IS_NARROW: bool;
        fn widen(self) -> f64;
        fn nearest(value: f64) -> Self;
    }
}

macro_rules! floats {
    ($($float:ident: $nearest:expr,)*) => {$(
        impl Float for $float {}

        impl sealed::Convert for $float {
            const NAME: &str = stringify!($float);
            const IS_NARROW: bool = size_of::<$float>() < size_of::<f32>();

            #[inline]
            fn widen(self) -> f64 {
                self.into()
            }

            #[inline]
            fn nearest(value: f64) -> Self {
                $nearest(value)
            }
        }
    )*};
}

floats! {
    f32: |value| value as f32,
    f64: |value| value,
    // `from_f64` ignores the low bits of the mantissa, so it rounds some `f32`s the wrong way.
    bf16: |value| bf16::from_f32(value as f32),
    f16: |value| f16::from_f32(value as f32),
}

/// Adds `terms` to `sums`. For narrow floats the running totals are kept in `wide`, and `sums` gets
/// them rounded. `wide` must be empty before the first addition to these sums.
pub(super) fn accumulate<T: Float>(sums: &mut [T], wide: &mut Vec<f32>, terms: &[T]) {
    if !T::IS_NARROW {
        return sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term);
    }
    wide.resize(sums.len(), 0.0);
    follow(wide, sums);
    wide.iter_mut().zip(terms).for_each(|(wide, term)| *wide += term.widen() as f32);
    convert(wide, sums);
}

/// Keeps an `f32` copy of narrow `values` true. A value that is not its rounded copy has been written
/// since, so the copy starts again from it.
pub(super) fn follow<T: Float>(copies: &mut [f32], values: &[T]) {
    for (copy, value) in copies.iter_mut().zip(values) {
        if T::nearest((*copy).into()).widen() != value.widen() {
            *copy = value.widen() as f32;
        }
    }
}

/// Copies `values` into another type, rounding to the nearest.
pub(super) fn convert<T: Float, U: Float>(values: &[U], into: &mut [T]) {
    into.iter_mut().zip(values).for_each(|(it, value)| *it = T::nearest(value.widen()));
}

pub(super) fn widened<T: Float>(values: &[T]) -> Vec<f32> {
    values.iter().map(|value| value.widen() as f32).collect()
}
