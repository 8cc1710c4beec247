//! The types that a gradient may have.

use std::ops::AddAssign;

use half::{bf16, f16};

use crate::Element;

/// The element of a gradient: `f32`, `f64`, [`bf16`] or [`f16`](struct@f16).
pub trait Float: Element + AddAssign + sealed::Convert {}

mod sealed {
    pub trait Convert {
        const NAME: &str;
        fn widen(self) -> f64;
        fn nearest(value: f64) -> Self;
    }
}

macro_rules! floats {
    ($($float:ident: $nearest:expr,)*) => {$(
        impl Float for $float {}

        impl sealed::Convert for $float {
            const NAME: &str = stringify!($float);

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
    bf16: bf16::from_f64,
    f16: f16::from_f64,
}
