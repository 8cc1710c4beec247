//! [`Zfp`]: one-dimensional ZFP.
//!
//! The ZFP library needs aligned 64-bit words, and a code may lie anywhere. So the values are coded
//! in segments, each in a buffer on the stack. A segment's code is two bytes with its length in
//! words, followed by those words. Complex numbers have one such code for each of their two parts.

use zfp_rs::{
    ZfpBitStreamRef, ZfpBitStreamRefMut, ZfpConfig, ZfpDimensionality, ZfpField, ZfpFieldMut,
    ZfpScalar, ZfpStreamAlignment,
};

use super::floats::sealed::Scalar;
use super::floats::{Floats, parts};
use super::{Codec, Corrupt, Length};
use crate::error::{Error, Result};

/// The elements in a segment.
const SEGMENT: usize = 1024;
/// More words than any segment's code has.
const WORDS: usize = 2 * SEGMENT;
/// The bit that is set in a segment's length if the segment was coded without loss.
const IS_EXACT: u16 = 1 << 15;

/// [ZFP](https://zfp.readthedocs.io), for smooth floats. Real and imaginary parts go separately.
///
/// Its lossy modes cannot code a NaN, an infinity or a value that is nearly one, so 1,024 values
/// among which there is one go without loss.
///
/// It sees a chunk of an array as one run in the output's order, so it gains only from smoothness along
/// that layout's fastest axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Zfp(Mode);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Lossless,
    Rate(f64),
    Precision(u32),
    Accuracy(f64),
}

impl Zfp {
    /// Lossless: every bit is kept.
    pub fn lossless() -> Zfp {
        Zfp(Mode::Lossless)
    }

    /// Lossy: `bits` bits for each scalar.
    ///
    /// # Errors
    /// [`Error::InvalidPlan`] unless `bits` is from 4 to 64. Fewer would hardly hold the exponents.
    pub fn rate(bits: f64) -> Result<Zfp> {
        Zfp::checked(Mode::Rate(bits), (4.0..=64.0).contains(&bits), "4 to 64 bits")
    }

    /// Lossy: keeps `bits` leading bits, relative to the largest of four neighbours.
    ///
    /// # Errors
    /// [`Error::InvalidPlan`] unless `bits` is from 2 to 64.
    pub fn precision(bits: u32) -> Result<Zfp> {
        Zfp::checked(Mode::Precision(bits), (2..=64).contains(&bits), "2 to 64 bits")
    }

    /// Lossy: each scalar is off by at most `tolerance`, or by the last few bits of the largest of
    /// four neighbours if that is more.
    ///
    /// # Errors
    /// [`Error::InvalidPlan`] unless `tolerance` is finite and above zero.
    pub fn accuracy(tolerance: f64) -> Result<Zfp> {
        let is_valid = tolerance.is_finite() && tolerance > 0.0;
        Zfp::checked(Mode::Accuracy(tolerance), is_valid, "a finite tolerance above zero")
    }

    fn checked(mode: Mode, is_valid: bool, valid: &str) -> Result<Zfp> {
        match is_valid {
            true => Ok(Zfp(mode)),
            false => Err(Error::plan(format_args!("Zfp has no mode {mode:?}. Use {valid}"))),
        }
    }

    fn config<T: Floats>(self, is_exact: bool) -> ZfpConfig {
        match if is_exact { Mode::Lossless } else { self.0 } {
            Mode::Lossless => ZfpConfig::reversible(),
            Mode::Rate(bits) => {
                let (scalar, packing) = (T::Scalar::SCALAR_TYPE, ZfpStreamAlignment::Unaligned);
                ZfpConfig::fixed_rate(bits, scalar, ZfpDimensionality::D1, packing)
                    .expect("the rate was checked")
            }
            Mode::Precision(bits) => ZfpConfig::fixed_precision(bits),
            Mode::Accuracy(tolerance) => ZfpConfig::fixed_accuracy(tolerance),
        }
    }
}

impl<T: Floats> Codec<T> for Zfp {
    fn length(&self, count: usize) -> Length {
        let most = |count: usize| {
            let sizes = [false, true].map(|is_exact| {
                self.config::<T>(is_exact).maximum_size(T::Scalar::SCALAR_TYPE, [count])
            });
            sizes.into_iter().flatten().max().map_or(0, |bytes| size_of::<u16>() + bytes)
        };
        Length::AtMost((count / SEGMENT * most(SEGMENT) + most(count % SEGMENT)) * parts::<T>())
    }

    fn encode(&self, values: &[T], code: &mut [u8]) -> usize {
        let (mut words, mut len) = ([0_u64; WORDS], 0);
        for segment in values.chunks(SEGMENT) {
            for part in 0..parts::<T>() {
                let scalars = &bytemuck::cast_slice::<T, T::Scalar>(segment)[part..];
                let is_exact = !scalars.iter().step_by(parts::<T>()).all(stays_finite);
                let field =
                    ZfpField::new_strided(scalars, [segment.len()], [parts::<T>() as isize]);
                let bytes = ZfpBitStreamRefMut::from_words(&mut words)
                    .compress(&self.config::<T>(is_exact), &field.expect("it is not empty"))
                    .expect("a segment's code fits");
                let head = (bytes / size_of::<u64>()) as u16 | if is_exact { IS_EXACT } else { 0 };
                for piece in [&head.to_le_bytes(), &bytemuck::bytes_of(&words)[..bytes]] {
                    code[len..][..piece.len()].copy_from_slice(piece);
                    len += piece.len();
                }
            }
        }
        len
    }

    fn decode(&self, mut code: &[u8], values: &mut [T]) -> Result<(), Corrupt> {
        let mut words = [0_u64; WORDS];
        for segment in values.chunks_mut(SEGMENT) {
            for part in 0..parts::<T>() {
                let (head, rest) = code.split_first_chunk().ok_or(Corrupt)?;
                let head = u16::from_le_bytes(*head);
                let words = words.get_mut(..usize::from(head & !IS_EXACT)).ok_or(Corrupt)?;
                let (own, rest) = rest.split_at_checked(size_of_val(words)).ok_or(Corrupt)?;
                bytemuck::cast_slice_mut(words).copy_from_slice(own);
                code = rest;

                let count = segment.len();
                let scalars = &mut bytemuck::cast_slice_mut::<T, T::Scalar>(segment)[part..];
                let field = ZfpFieldMut::new_strided(scalars, [count], [parts::<T>() as isize]);
                let config = self.config::<T>(head & IS_EXACT != 0);
                ZfpBitStreamRef::from_words(words)
                    .decompress(&config, &mut field.expect("it is not empty"))
                    .map_err(|_| Corrupt)?;
            }
        }
        if code.is_empty() { Ok(()) } else { Err(Corrupt) }
    }
}

/// Whether a scalar is safe for the lossy modes, which can decode a value as up to four times the
/// largest of its neighbours.
fn stays_finite<S: Scalar>(&scalar: &S) -> bool {
    Into::<f64>::into(S::rounded(4.0 * Into::<f64>::into(scalar))).is_finite()
}
