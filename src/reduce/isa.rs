//! Rows of lanes, and the operations on them that depend on the instruction set.

use bytemuck::Pod;

use super::convert;

/// An instruction set, with the few operations for which it has a better way than the compiler
/// finds in plain code. A value of the type is proof that the processor has the instruction set.
pub trait Isa: Copy {
    #[inline(always)]
    fn widen_f16<const N: usize>(self, row: [u16; N]) -> [f32; N] {
        map(row, convert::widen_f16)
    }

    /// Rounds to nearest even. A NaN stays one, and the canonical NaN stays canonical.
    #[inline(always)]
    fn narrow_f16<const N: usize>(self, row: [f32; N]) -> [u16; N] {
        map(row, convert::narrow_f16)
    }
}

/// What every processor of the target has: NEON on aarch64, SSE2 on x86-64.
#[derive(Clone, Copy)]
pub struct Baseline;

impl Isa for Baseline {}

/// Applies `change` to each lane. Unlike `array::map`, this function is sure to be inlined, and is
/// fast in an unoptimised build.
#[inline(always)]
pub fn map<A: Copy, B: Pod, const N: usize>(row: [A; N], change: impl Fn(A) -> B) -> [B; N] {
    let mut changed = [B::zeroed(); N];
    let mut lane = 0;
    while lane < N {
        changed[lane] = change(row[lane]);
        lane += 1;
    }
    changed
}
