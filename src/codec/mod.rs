//! Compression for data that leaves a host. Nothing is compressed unless a call is given a [`Codec`].

mod bfloat;
mod erased;
mod fixed_rate;
mod floats;
mod int8;
#[cfg(feature = "compression")]
mod lz4;
#[cfg(feature = "compression")]
mod zfp;

use std::fmt::Debug;

pub use self::bfloat::Bf16;
pub(crate) use self::erased::{ErasedCodec, erase};
pub use self::fixed_rate::FixedRate;
pub use self::floats::Floats;
pub use self::int8::Int8;
#[cfg(feature = "compression")]
pub use self::lz4::Lz4;
#[cfg(feature = "compression")]
pub use self::zfp::Zfp;
use crate::element::Element;

/// Turns a slice of `T` into bytes, its *code*, and back. A codec keeps no state between calls, and
/// should not allocate.
///
/// A codec's `Debug` text must name it and all of its parameters: ranks compare that text to check
/// that they use the same codec.
///
/// A codec of your own runs on a thread of the library's, on a copy of its data, so it may block.
pub trait Codec<T: Element>: Debug + Send + Sync {
    /// How many bytes `count` values become.
    fn length(&self, count: usize) -> Length;

    /// Writes the code of `values` to the start of `code`, and returns its length.
    ///
    /// # Panics
    /// May panic if `code` is shorter than the [bound](Length::bound) for so many values.
    fn encode(&self, values: &[T], code: &mut [u8]) -> usize;

    /// Fills `values` from exactly the bytes that `encode` wrote for as many.
    ///
    /// # Errors
    /// If `code` cannot be the code of that many values. The contents of `values` are then
    /// unspecified. Damage to a code may also go unnoticed.
    fn decode(&self, code: &[u8], values: &mut [T]) -> Result<(), Corrupt>;
}

/// The length of a code, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    /// The length is the same for all values, so a receiver knows it without being told.
    Exactly(usize),
    /// The length depends on the values, and this is its upper bound.
    AtMost(usize),
}

impl Length {
    /// The room that [`Codec::encode`] needs.
    pub fn bound(self) -> usize {
        let (Length::Exactly(bytes) | Length::AtMost(bytes)) = self;
        bytes
    }
}

/// The error for bytes that are not the code of the expected number of values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the bytes are not a code of that many values. Use the same codec on both sides")]
pub struct Corrupt;
