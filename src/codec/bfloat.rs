//! [`Bf16`]: the upper half of each `f32`.

use half::bf16;

use super::{Codec, Corrupt, Length};

/// Rounds each value to the nearest [`bf16`], which has the range of an `f32` and eight
/// significant bits. Two bytes a value.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bf16;

impl Codec<f32> for Bf16 {
    fn length(&self, count: usize) -> Length {
        Length::Exactly(2 * count)
    }

    fn encode(&self, values: &[f32], code: &mut [u8]) -> usize {
        let (code, largest) = (&mut code[..2 * values.len()], bf16::MAX.to_f32());
        for (bytes, &value) in code.as_chunks_mut().0.iter_mut().zip(values) {
            // The largest floats would round to infinity.
            let value = if value.is_finite() { value.clamp(-largest, largest) } else { value };
            *bytes = bf16::from_f32(value).to_le_bytes();
        }
        code.len()
    }

    fn decode(&self, code: &[u8], values: &mut [f32]) -> Result<(), Corrupt> {
        if code.len() != 2 * values.len() {
            return Err(Corrupt);
        }
        for (value, &bytes) in values.iter_mut().zip(code.as_chunks().0) {
            *value = bf16::from_le_bytes(bytes).to_f32();
        }
        Ok(())
    }
}
