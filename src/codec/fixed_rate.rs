//! [`FixedRate`]: the only codec that also runs on a GPU. kernels/codec.cu writes the same bytes.
//!
//! A group of 32 scalars is coded as its scale, followed by one 32-bit word for each bit of the
//! quantised numbers: word `b` has bit `b` of all 32. A warp makes such a word with one ballot.

use super::floats::sealed::Scalar;
use super::floats::{Floats, parts};
use super::{Codec, Corrupt, Length};
use crate::error::{Error, Result};

/// The number of scalars that share a scale, which is the number of threads in a warp.
const GROUP: usize = 32;
const WORD: usize = size_of::<u32>();

/// Lossy: a fixed number of bits for each scalar, on the host or on a GPU.
///
/// Each run of 32 scalars keeps its largest magnitude `m` exactly, and each of them becomes a
/// signed multiple of `m / (2^(bits - 1) - 1)`. So the error is half of that at most, besides the
/// rounding of the result. A run that holds a NaN or an infinity arrives as all NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FixedRate {
    pub(crate) bits: usize,
}

impl FixedRate {
    /// A codec with `bits` bits for each scalar, besides the scales.
    ///
    /// # Errors
    /// [`Error::InvalidPlan`] unless `bits` is from 2 to 32.
    pub fn new(bits: usize) -> Result<FixedRate> {
        match bits {
            2..=32 => Ok(FixedRate { bits }),
            _ => {
                Err(Error::plan(format_args!("FixedRate has no rate of {bits} bits. Use 2 to 32")))
            }
        }
    }

    /// The bytes in the code of one group.
    fn group_len<T: Floats>(self) -> usize {
        size_of::<T::Scalar>() + self.bits * WORD
    }

    /// The number of quantisation steps between zero and the scale.
    fn steps(self) -> f64 {
        f64::from(u32::MAX >> (33 - self.bits))
    }
}

impl<T: Floats> Codec<T> for FixedRate {
    fn length(&self, count: usize) -> Length {
        Length::Exactly((count * parts::<T>()).div_ceil(GROUP) * self.group_len::<T>())
    }

    fn encode(&self, values: &[T], code: &mut [u8]) -> usize {
        let len = Codec::<T>::length(self, values.len()).bound();
        let groups = bytemuck::cast_slice::<T, T::Scalar>(values).chunks(GROUP);
        for (group, code) in groups.zip(code[..len].chunks_mut(self.group_len::<T>())) {
            let values = || group.iter().map(|&value| Into::<f64>::into(value));
            let scale = match values().all(f64::is_finite) {
                true => values().map(f64::abs).fold(0.0, f64::max),
                false => f64::NAN,
            };
            let mut numbers = [0_u32; GROUP];
            for (number, value) in numbers.iter_mut().zip(values()) {
                // If the scale is zero or NaN, the quotient is NaN, which converts to zero.
                let signed = (value / scale * self.steps()).round_ties_even() as i64;
                *number = (signed + self.steps() as i64) as u32;
            }
            let (head, words) = code.split_at_mut(size_of::<T::Scalar>());
            head.copy_from_slice(bytemuck::bytes_of(&T::Scalar::rounded(scale)));
            for (bit, word) in words.as_chunks_mut::<WORD>().0.iter_mut().enumerate() {
                *word = column(&numbers, bit).to_ne_bytes();
            }
        }
        len
    }

    fn decode(&self, code: &[u8], values: &mut [T]) -> Result<(), Corrupt> {
        if code.len() != Codec::<T>::length(self, values.len()).bound() {
            return Err(Corrupt);
        }
        let groups = bytemuck::cast_slice_mut::<T, T::Scalar>(values).chunks_mut(GROUP);
        for (group, code) in groups.zip(code.chunks(self.group_len::<T>())) {
            let (head, bytes) = code.split_at(size_of::<T::Scalar>());
            let scale: f64 = bytemuck::pod_read_unaligned::<T::Scalar>(head).into();
            let mut words = [0_u32; GROUP];
            bytemuck::bytes_of_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
            for (index, value) in group.iter_mut().enumerate() {
                let signed = f64::from(column(&words, index)) - self.steps();
                *value = T::Scalar::rounded(signed / self.steps() * scale);
            }
        }
        Ok(())
    }
}

/// Gathers bit number `bit` of each word into one word, which transposes a 32 × 32 bit matrix one
/// column at a time.
fn column(words: &[u32; GROUP], bit: usize) -> u32 {
    (0..GROUP).fold(0, |column, index| column | (words[index] >> bit & 1) << index)
}
