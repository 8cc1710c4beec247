//! The element types that lossy codecs know.

use num_complex::Complex;

use crate::element::Element;

/// `f32`, `f64`, or a [`Complex`] of either.
pub trait Floats: Element + sealed::Parts {}

pub(super) mod sealed {
    use crate::element::Element;

    pub trait Parts {
        type Scalar: Scalar;
    }

    pub trait Scalar: Element + Into<f64> + Compressible {
        fn rounded(value: f64) -> Self;
    }

    #[cfg(not(feature = "compression"))]
    pub use crate::element::Element as Compressible;
    #[cfg(feature = "compression")]
    pub use zfp_rs::ZfpScalar as Compressible;
}

macro_rules! floats {
    ($($scalar:ty),*) => {$(
        impl sealed::Scalar for $scalar {
            fn rounded(value: f64) -> Self {
                value as $scalar
            }
        }

        impl sealed::Parts for $scalar {
            type Scalar = $scalar;
        }

        impl sealed::Parts for Complex<$scalar> {
            type Scalar = $scalar;
        }

        impl Floats for $scalar {}
        impl Floats for Complex<$scalar> {}
    )*};
}

floats!(f32, f64);

/// The number of scalars in an element: two for a complex number, and otherwise one.
pub(super) const fn parts<T: Floats>() -> usize {
    size_of::<T>() / size_of::<T::Scalar>()
}
