//! What a buffer may hold, and the types that the built-in operators know.

use std::any::TypeId;
use std::fmt::{self, Debug, Display};

use bytemuck::{Pod, Zeroable};
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use num_complex::Complex;
use serde::{Deserialize, Serialize};

/// Plain data, which any collective can move. Derive [`bytemuck::Pod`] for a type of your own.
pub trait Element: Pod + Send + Sync {}

impl<T: Pod + Send + Sync> Element for T {}

/// A value and where it was found, for [`MinLoc`](crate::Reduce::MinLoc) and
/// [`MaxLoc`](crate::Reduce::MaxLoc).
///
/// ```
/// let best = unisono::Located { value: 0.25_f32, index: 7 };
/// assert_eq!(size_of_val(&best), 8);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Located<T: Locatable> {
    /// What is compared.
    pub value: T,
    /// A rank or a position, as wide as the value: `u32` or `u64`. The lower one wins a tie.
    pub index: T::Index,
}

// SAFETY: both fields are `Pod`, so zero is valid for each.
unsafe impl<T: Locatable> Zeroable for Located<T> {}
// SAFETY: both fields are `Pod`. `Locatable` is sealed, and each of its types has an index of its
// own size and alignment, so there is no padding.
unsafe impl<T: Locatable> Pod for Located<T> {}

/// The values that a [`Located`] can hold: floats and integers of 32 or 64 bits.
pub trait Locatable: Element + sealed::Sealed {
    /// The unsigned integer of the same width.
    type Index: Element + Debug + Default + Ord;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! locatable {
    ($index:ty: $($value:ty),*) => {$(
        impl sealed::Sealed for $value {}
        impl Locatable for $value {
            type Index = $index;
        }
    )*};
}

locatable!(u32: f32, i32, u32);
locatable!(u64: f64, i64, u64);

macro_rules! kinds {
    ($($kind:ident: $element:ty,)*) => {
        /// An element type that the built-in operators know. It displays as the type's name.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub(crate) enum Kind {
            $($kind,)*
        }

        impl Kind {
            /// Every kind, in the order of its discriminant.
            pub const ALL: &[Kind] = &[$(Kind::$kind,)*];

            /// The kind of `T`, if it has one. In an optimised build this folds to a constant.
            #[inline(always)]
            pub fn of<T: Element>() -> Option<Kind> {
                let id = TypeId::of::<T>();
                $(if id == TypeId::of::<$element>() {
                    return Some(Kind::$kind);
                })*
                None
            }

            #[cfg(test)]
            pub const fn width(self) -> usize {
                match self {
                    $(Kind::$kind => size_of::<$element>(),)*
                }
            }
        }

        impl Display for Kind {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.pad(match self {
                    $(Kind::$kind => stringify!($element),)*
                })
            }
        }
    };
}

kinds! {
    I8: i8,
    I16: i16,
    I32: i32,
    I64: i64,
    I128: i128,
    Isize: isize,
    U8: u8,
    U16: u16,
    U32: u32,
    U64: u64,
    U128: u128,
    Usize: usize,
    F8E4M3: F8E4M3,
    F8E5M2: F8E5M2,
    F16: f16,
    Bf16: bf16,
    F32: f32,
    F64: f64,
    ComplexF32: Complex<f32>,
    ComplexF64: Complex<f64>,
    LocatedI32: Located<i32>,
    LocatedI64: Located<i64>,
    LocatedU32: Located<u32>,
    LocatedU64: Located<u64>,
    LocatedF32: Located<f32>,
    LocatedF64: Located<f64>,
}

impl Kind {
    #[inline]
    pub(crate) fn is_integer(self) -> bool {
        use Kind::*;
        matches!(self, I8 | I16 | I32 | I64 | I128 | Isize | U8 | U16 | U32 | U64 | U128 | Usize)
    }

    /// Whether the type is a float of 8 or 16 bits, whose arithmetic is done in `f32`.
    #[inline]
    pub(crate) fn is_narrow_float(self) -> bool {
        matches!(self, Kind::F8E4M3 | Kind::F8E5M2 | Kind::F16 | Kind::Bf16)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn describe<T: Element>() -> Option<(String, usize)> {
        Kind::of::<T>().map(|kind| (kind.to_string(), kind.width()))
    }

    #[test]
    fn a_kind_has_the_name_and_width_of_its_type() {
        assert_eq!(describe::<bf16>(), Some(("bf16".into(), 2)));
        assert_eq!(describe::<u128>(), Some(("u128".into(), 16)));
        assert_eq!(describe::<Complex<f32>>(), Some(("Complex<f32>".into(), 8)));
        assert_eq!(describe::<Located<f32>>(), Some(("Located<f32>".into(), 8)));
        assert_eq!(describe::<Located<i64>>(), Some(("Located<i64>".into(), 16)));
        assert_eq!(describe::<[f32; 2]>(), None);
    }
}
