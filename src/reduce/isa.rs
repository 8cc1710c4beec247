//! Instruction sets: which this processor has, and the loop compiled for each.

use std::sync::LazyLock;

use super::float;
use super::job::Job;
use super::walk::{self, Rule, map};

/// The bytes in a row of totals: one AVX-512 register, two of AVX2 or four of NEON.
const ROW: usize = 64;

/// The few steps at which an instruction set does better than the compiler can with plain code.
/// A value is proof that the processor has the set.
pub trait Isa: Copy {
    #[inline(always)]
    fn widen_f16<const N: usize>(self, row: [u16; N]) -> [f32; N] {
        map(row, float::widen_f16)
    }

    /// Rounds to nearest even. A NaN stays one, and the canonical NaN stays canonical.
    #[inline(always)]
    fn narrow_f16<const N: usize>(self, row: [f32; N]) -> [u16; N] {
        map(row, float::narrow_f16)
    }
}

/// What every processor of the target has: NEON on aarch64, SSE2 on x86-64.
#[derive(Clone, Copy)]
pub struct Baseline;

impl Isa for Baseline {}

/// A compiled loop. Only a processor with its instruction set may call it.
pub type Kernel = unsafe fn(&Job);

/// A rule's kernel for each [`Level`].
pub type Kernels = [Kernel; LEVELS];

pub const LEVELS: usize = if cfg!(target_arch = "x86_64") { 3 } else { 1 };

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Level(u8);

impl Level {
    #[inline]
    pub fn best() -> Level {
        static BEST: LazyLock<Level> = LazyLock::new(|| Level::all().last().unwrap_or(Level(0)));
        *BEST
    }

    /// From the baseline upward.
    pub fn all() -> impl Iterator<Item = Level> {
        #[cfg(target_arch = "x86_64")]
        let present = [true, super::x86::has_avx2(), super::x86::has_avx512()];
        #[cfg(not(target_arch = "x86_64"))]
        let present = [true];
        (0..).zip(present).filter_map(|(index, present)| present.then_some(Level(index)))
    }

    /// Its place among [`Kernels`].
    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// The name of the instruction set that reductions use.
pub fn best_isa() -> &'static str {
    let baseline = if cfg!(target_arch = "aarch64") { "NEON" } else { "scalar code" };
    [baseline, "AVX2", "AVX-512"][Level::best().index()]
}

/// Kernels for a rule that vectors would not help.
pub const fn scalar<R: Rule>() -> Kernels {
    [|job| walk::in_single_lanes::<R>(job, 0); LEVELS]
}

/// Kernels that take `ROWS` rows at a time. More rows run faster and compile slower.
pub const fn vector<R: Rule, const ROWS: usize>() -> Kernels {
    match ROW / size_of::<R::Total>() {
        64 => with_lanes::<R, 64, 16, ROWS>(),
        32 => with_lanes::<R, 32, 8, ROWS>(),
        16 => with_lanes::<R, 16, 4, ROWS>(),
        8 => with_lanes::<R, 8, 2, ROWS>(),
        _ => scalar::<R>(),
    }
}

/// `SHORT` lanes are a quarter of a row: the narrowest vector register.
const fn with_lanes<R: Rule, const N: usize, const SHORT: usize, const ROWS: usize>() -> Kernels {
    let baseline: Kernel = |job| walk::in_shrinking_rows::<R, N, SHORT, ROWS>(Baseline, job);
    #[cfg(target_arch = "x86_64")]
    return [
        // Processors without AVX2 are too rare to compile rows for, except to test those rows.
        if cfg!(test) { baseline } else { scalar::<R>()[0] },
        super::x86::avx2::<R, N, SHORT, ROWS>,
        super::x86::avx512::<R, N, ROWS>,
    ];
    #[cfg(not(target_arch = "x86_64"))]
    [baseline]
}
