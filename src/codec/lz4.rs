//! LZ4's block format.

use lz4_flex::block;

use super::{Codec, Corrupt, Length};
use crate::element::Element;

/// Lossless, quick, and for any element type. It finds repeats, so it suits masks, labels and
/// sparse fields. For smooth floats there is [`Zfp::lossless`](super::Zfp::lossless).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lz4;

impl<T: Element> Codec<T> for Lz4 {
    fn length(&self, count: usize) -> Length {
        Length::AtMost(block::get_maximum_output_size(count * size_of::<T>()))
    }

    fn encode(&self, values: &[T], code: &mut [u8]) -> usize {
        block::compress_into(bytemuck::cast_slice(values), code).expect("the code has room")
    }

    fn decode(&self, code: &[u8], values: &mut [T]) -> Result<(), Corrupt> {
        match block::decompress_into(code, bytemuck::cast_slice_mut(values)) {
            Ok(len) if len == size_of_val(values) => Ok(()),
            _ => Err(Corrupt),
        }
    }
}
