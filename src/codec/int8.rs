//! [`Int8`]: a byte for each value, and a scale for each block.

use super::{Codec, Corrupt, Length};

const BLOCK: usize = 256;
const SCALE_BYTES: usize = size_of::<f32>();
const LEVELS: f32 = 127.0;
/// Adding this constant rounds a small number to an integer and leaves that in the low bits. Unlike
/// `round`, an addition is one instruction on every SIMD unit.
const ROUNDER: f32 = (3 << 22) as f32;

/// Rounds each block of 256 values to multiples of 1/127 of its largest magnitude. That makes 1.016
/// bytes a value.
///
/// A block with an infinity or a NaN comes back as all NaN, so an overflow stays visible.
#[derive(Clone, Copy, Debug, Default)]
pub struct Int8;

impl Int8 {
    /// For error feedback: zeroes the rounding errors of an earlier step in each block where they
    /// would distort `values`. An error is at most half a quantisation level of its own step. So an
    /// error above two levels of this step comes from a step that was over four times as large. The
    /// caller may have skipped or clipped that step, and its errors could exceed all of `values`.
    pub(crate) fn discard_outsized(errors: &mut [f32], values: &[f32]) {
        for (errors, values) in errors.chunks_mut(BLOCK).zip(values.chunks(BLOCK)) {
            if largest_magnitude(errors) > largest_magnitude(values) * (2.0 / LEVELS) {
                errors.fill(0.0);
            }
        }
    }
}

fn largest_magnitude(block: &[f32]) -> f32 {
    // The bits of magnitudes order as the magnitudes do, with NaN above infinity.
    f32::from_bits(block.iter().fold(0, |it, x| it.max(x.abs().to_bits())))
}

impl Codec<f32> for Int8 {
    fn length(&self, count: usize) -> Length {
        Length::Exactly(count + SCALE_BYTES * count.div_ceil(BLOCK))
    }

    fn encode(&self, values: &[f32], code: &mut [u8]) -> usize {
        let code = &mut code[..self.length(values.len()).bound()];
        for (block, code) in values.chunks(BLOCK).zip(code.chunks_mut(SCALE_BYTES + BLOCK)) {
            let largest = largest_magnitude(block);
            let scale = if largest.is_finite() { largest / LEVELS } else { f32::NAN };
            let (head, levels) = code.split_at_mut(SCALE_BYTES);
            head.copy_from_slice(&scale.to_le_bytes());
            for (level, value) in levels.iter_mut().zip(block) {
                *level = ((value / scale).clamp(-LEVELS, LEVELS) + ROUNDER).to_bits() as u8;
            }
        }
        code.len()
    }

    fn decode(&self, code: &[u8], values: &mut [f32]) -> Result<(), Corrupt> {
        if code.len() != self.length(values.len()).bound() {
            return Err(Corrupt);
        }
        for (block, code) in values.chunks_mut(BLOCK).zip(code.chunks(SCALE_BYTES + BLOCK)) {
            let (&scale, levels) = code.split_first_chunk().ok_or(Corrupt)?;
            let scale = f32::from_le_bytes(scale);
            for (value, &level) in block.iter_mut().zip(levels) {
                // A scale that was rounded up could take the largest floats to infinity.
                *value = (f32::from(level as i8) * scale).clamp(f32::MIN, f32::MAX);
            }
        }
        Ok(())
    }
}
