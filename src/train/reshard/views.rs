//! [`Source`] and [`Target`]: a part of a tensor with its memory, without the element's type.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::train::Part;
use crate::{Element, F8E4M3, F8E5M2, bf16, f16};

/// The element of a named tensor: a float of 8 to 64 bits, or an integer of 8 to 64 bits.
pub trait Scalar: Element + sealed::Typed {}

mod sealed {
    pub trait Typed {
        const DTYPE: super::Dtype;
    }
}

macro_rules! scalars {
    ($($scalar:ty: $name:ident,)*) => {
        /// The type of a [`Scalar`], under the name that safetensors gives it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        pub enum Dtype {
            $($name,)*
        }

        impl Dtype {
            pub fn width(self) -> usize {
                match self {
                    $(Dtype::$name => size_of::<$scalar>(),)*
                }
            }
        }

        $(impl Scalar for $scalar {}

        impl sealed::Typed for $scalar {
            const DTYPE: Dtype = Dtype::$name;
        })*
    };
}

scalars! {
    u8: U8, u16: U16, u32: U32, u64: U64, i8: I8, i16: I16, i32: I32, i64: I64,
    F8E4M3: F8_E4M3, F8E5M2: F8_E5M2, f16: F16, bf16: BF16, f32: F32, f64: F64,
}

/// What other ranks need to know of a source or a target.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::train) struct TypedPart {
    pub part: Part,
    pub dtype: Dtype,
}

impl TypedPart {
    /// Fails unless the part takes this many `bytes`. A deserialized part has not been checked yet.
    pub fn check_len(&self, bytes: usize) -> Result<(), String> {
        let (part, given) = (&self.part, bytes / self.dtype.width());
        part.check()?;
        if given == part.len() {
            return Ok(());
        }
        Err(format!(
            "its part of {:?} has the shape {:?}, but got {given} values. Give {}",
            part.name,
            part.extents(),
            part.len()
        ))
    }
}

/// A part of a tensor with the values that this rank has of it. See [`Part::source`].
#[derive(Clone)]
pub struct Source<'a> {
    pub(in crate::train) typed: TypedPart,
    pub(in crate::train) bytes: &'a [u8],
}

/// A part of a tensor with the memory that is to be filled. See [`Part::target`].
pub struct Target<'a> {
    pub(in crate::train) typed: TypedPart,
    pub(in crate::train) bytes: &'a mut [u8],
}

impl Part {
    /// This part with its `values`, to be sent or saved. The call that gets it checks their number.
    pub fn source<'a, T: Scalar>(&self, values: &'a [T]) -> Source<'a> {
        let typed = TypedPart { part: self.clone(), dtype: T::DTYPE };
        Source { typed, bytes: bytemuck::cast_slice(values) }
    }

    /// This part with room for its `values`, to be received or loaded. The call that gets it checks
    /// their number.
    pub fn target<'a, T: Scalar>(&self, values: &'a mut [T]) -> Target<'a> {
        let typed = TypedPart { part: self.clone(), dtype: T::DTYPE };
        Target { typed, bytes: bytemuck::cast_slice_mut(values) }
    }
}

impl Target<'_> {
    /// The same part and memory, to be read.
    pub fn as_source(&self) -> Source<'_> {
        Source { typed: self.typed.clone(), bytes: self.bytes }
    }
}

impl fmt::Debug for Source<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Source").field(&self.typed.part).field(&self.typed.dtype).finish()
    }
}

impl fmt::Debug for Target<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Target").field(&self.typed.part).field(&self.typed.dtype).finish()
    }
}
