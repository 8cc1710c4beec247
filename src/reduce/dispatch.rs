//! Run-time dispatch: which instruction sets this processor has, and the loop compiled for each.

use std::sync::LazyLock;

use super::isa::Baseline;
use super::loops::{self, RowOp};
use super::operands::Operands;

/// The bytes in a row of totals: one AVX-512 register, two of AVX2 or four of NEON.
const ROW: usize = 64;

/// The loop, compiled for one operator and instruction set. A caller must make sure that the
/// processor has that instruction set.
pub type Kernel = unsafe fn(&Operands);

/// An operator's kernel for each [`IsaLevel`].
pub type Kernels = [Kernel; LEVELS];

pub const LEVELS: usize = if cfg!(target_arch = "x86_64") { 3 } else { 1 };

/// An instruction set that this processor has. Only [`IsaLevel::all`] makes values, so a value is
/// proof that its kernels can run.
#[derive(Clone, Copy, Debug)]
pub struct IsaLevel(u8);

impl IsaLevel {
    #[inline]
    pub fn best() -> IsaLevel {
        static BEST: LazyLock<IsaLevel> =
            LazyLock::new(|| IsaLevel::all().last().unwrap_or(IsaLevel(0)));
        *BEST
    }

    /// The instruction sets of this processor, from the baseline upward.
    pub fn all() -> impl Iterator<Item = IsaLevel> {
        #[cfg(target_arch = "x86_64")]
        let present = [true, super::x86::has_avx2(), super::x86::has_avx512()];
        #[cfg(not(target_arch = "x86_64"))]
        let present = [true];
        (0..).zip(present).filter_map(|(index, present)| present.then_some(IsaLevel(index)))
    }

    /// The level's index in [`Kernels`].
    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// The name of the instruction set that reductions use.
pub fn best_isa() -> &'static str {
    let baseline = if cfg!(target_arch = "aarch64") { "NEON" } else { "scalar code" };
    [baseline, "AVX2", "AVX-512"][IsaLevel::best().index()]
}

/// The kernels for an operator whose totals are too wide for SIMD to help.
pub const fn scalar<Op: RowOp>() -> Kernels {
    [|operands| loops::in_single_lanes::<Op>(operands, 0); LEVELS]
}

/// Kernels that take `ROWS` rows at a time. More rows run faster and compile slower.
pub const fn vector<Op: RowOp, const ROWS: usize>() -> Kernels {
    match ROW / size_of::<Op::Total>() {
        64 => with_lanes::<Op, 64, 16, ROWS>(),
        32 => with_lanes::<Op, 32, 8, ROWS>(),
        16 => with_lanes::<Op, 16, 4, ROWS>(),
        8 => with_lanes::<Op, 8, 2, ROWS>(),
        _ => scalar::<Op>(),
    }
}

/// The kernels for rows of `N` lanes. `SHORT` lanes are a quarter of a row, which is the narrowest
/// SIMD register.
const fn with_lanes<Op: RowOp, const N: usize, const SHORT: usize, const ROWS: usize>() -> Kernels {
    let baseline: Kernel =
        |operands| loops::in_shrinking_rows::<Op, N, SHORT, ROWS>(Baseline, operands);
    #[cfg(target_arch = "x86_64")]
    return [
        // x86 processors without AVX2 are too rare to be worth the compile time of SIMD kernels.
        // Tests do compile the baseline kernels, because they are the ones that aarch64 runs.
        if cfg!(test) { baseline } else { scalar::<Op>()[0] },
        super::x86::avx2::<Op, N, SHORT, ROWS>,
        super::x86::avx512::<Op, N, ROWS>,
    ];
    #[cfg(not(target_arch = "x86_64"))]
    [baseline]
}
