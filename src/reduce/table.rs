//! The kernels for each element type and operator.
//!
//! The table is a static so that the kernels are compiled once, here, and not in each crate that
//! calls a generic collective.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use num_complex::Complex;
use strum::VariantArray;

use super::Reduce;
use super::float::Float;
use super::isa::{Kernel, Kernels, LEVELS, Level, vector};
use super::mean::{FloatMean, IntegerMean};
use super::rules::*;
use super::walk::Rule;
use crate::element::{Kind, Locatable};

/// An operator on one element type, for one instruction set.
#[derive(Clone, Copy)]
pub struct Compiled {
    pub plain: Kernel,
    /// For a job that has weights.
    pub weighted: Kernel,
    pub folds_once: bool,
    pub is_narrow: bool,
    pub is_mean: bool,
    /// Its place in the table.
    pub origin: Option<(Kind, Reduce)>,
}

type Entry = [Compiled; LEVELS];

/// `None` if the operator does not apply to the type.
#[inline]
pub fn find(kind: Kind, reduce: Reduce, level: Level) -> Option<&'static Compiled> {
    TABLE[kind as usize][reduce as usize].as_ref()?.get(level.index())
}

const OPERATORS: usize = Reduce::VARIANTS.len();

static TABLE: [[Option<Entry>; OPERATORS]; Kind::ALL.len()] = {
    let mut table = [[None; OPERATORS]; Kind::ALL.len()];
    let mut cell = 0;
    while cell < Kind::ALL.len() * OPERATORS {
        let (kind, reduce) = (Kind::ALL[cell / OPERATORS], Reduce::VARIANTS[cell % OPERATORS]);
        table[kind as usize][reduce as usize] = choose(kind, reduce);
        let is_narrow = matches!(kind, Kind::F8E4M3 | Kind::F8E5M2 | Kind::F16 | Kind::Bf16);
        let mut level = 0;
        while let (Some(entry), true) = (&mut table[kind as usize][reduce as usize], level < LEVELS)
        {
            (entry[level].is_narrow, entry[level].is_mean) =
                (is_narrow, matches!(reduce, Reduce::Avg));
            entry[level].origin = Some((kind, reduce));
            level += 1;
        }
        cell += 1;
    }
    table
};

const fn choose(kind: Kind, reduce: Reduce) -> Option<Entry> {
    match kind {
        Kind::I8 => integer::<i8, u8>(reduce),
        Kind::I16 => integer::<i16, u16>(reduce),
        Kind::I32 => integer::<i32, u32>(reduce),
        Kind::I64 => integer::<i64, u64>(reduce),
        Kind::I128 => integer::<i128, u128>(reduce),
        Kind::Isize => choose(if isize::BITS == 64 { Kind::I64 } else { Kind::I32 }, reduce),
        Kind::U8 => integer::<u8, u8>(reduce),
        Kind::U16 => integer::<u16, u16>(reduce),
        Kind::U32 => integer::<u32, u32>(reduce),
        Kind::U64 => integer::<u64, u64>(reduce),
        Kind::U128 => integer::<u128, u128>(reduce),
        Kind::Usize => choose(if usize::BITS == 64 { Kind::U64 } else { Kind::U32 }, reduce),
        Kind::F8E4M3 => float::<F8E4M3, 1>(reduce),
        Kind::F8E5M2 => float::<F8E5M2, 1>(reduce),
        Kind::F16 => float::<f16, 4>(reduce),
        Kind::Bf16 => float::<bf16, 4>(reduce),
        Kind::F32 => float::<f32, 4>(reduce),
        Kind::F64 => float::<f64, 4>(reduce),
        Kind::ComplexF32 => complex::<f32>(Kind::F32, reduce),
        Kind::ComplexF64 => complex::<f64>(Kind::F64, reduce),
        Kind::LocatedI32 => located::<i32>(reduce),
        Kind::LocatedI64 => located::<i64>(reduce),
        Kind::LocatedU32 => located::<u32>(reduce),
        Kind::LocatedU64 => located::<u64>(reduce),
        Kind::LocatedF32 => located::<f32>(reduce),
        Kind::LocatedF64 => located::<f64>(reduce),
    }
}

const fn entry(plain: Kernels, weighted: Kernels, folds_once: bool) -> Option<Entry> {
    let mut entry = [Compiled {
        plain: plain[0],
        weighted: weighted[0],
        folds_once,
        is_narrow: false,
        is_mean: false,
        origin: None,
    }; LEVELS];
    let mut level = 1;
    while level < LEVELS {
        entry[level] = Compiled {
            plain: plain[level],
            weighted: weighted[level],
            folds_once,
            is_narrow: false,
            is_mean: false,
            origin: None,
        };
        level += 1;
    }
    Some(entry)
}

/// An operator whose partial results can be folded again just as they are.
const fn combinable(kernels: Kernels) -> Option<Entry> {
    entry(kernels, kernels, false)
}

const fn integer<T: Ranked, Unsigned>(reduce: Reduce) -> Option<Entry>
where
    Sum<Unsigned>: Rule,
    Product<Unsigned>: Rule,
    And<Unsigned>: Rule,
    Or<Unsigned>: Rule,
    Xor<Unsigned>: Rule,
    IntegerMean<T>: Rule,
{
    combinable(match reduce {
        Reduce::Sum => vector::<Sum<Unsigned>, 1>(),
        Reduce::Prod => vector::<Product<Unsigned>, 1>(),
        Reduce::Min => vector::<Extreme<T, false>, 1>(),
        Reduce::Max => vector::<Extreme<T, true>, 1>(),
        Reduce::Avg => {
            let kernels = vector::<IntegerMean<T>, 1>();
            return entry(kernels, kernels, true);
        }
        Reduce::BitAnd => vector::<BitAnd, 1>(),
        Reduce::BitOr => vector::<BitOr, 1>(),
        Reduce::BitXor => vector::<BitXor, 1>(),
        Reduce::And => vector::<And<Unsigned>, 1>(),
        Reduce::Or => vector::<Or<Unsigned>, 1>(),
        Reduce::Xor => vector::<Xor<Unsigned>, 1>(),
        Reduce::MinLoc | Reduce::MaxLoc => return None,
    })
}

/// `ROWS` is for the sum and the mean, which nearly all traffic uses.
const fn float<F: Float + Ranked, const ROWS: usize>(reduce: Reduce) -> Option<Entry> {
    combinable(match reduce {
        Reduce::Sum => vector::<Arithmetic<F, false>, ROWS>(),
        Reduce::Prod => vector::<Arithmetic<F, true>, 1>(),
        Reduce::Min => vector::<Extreme<F, false>, 1>(),
        Reduce::Max => vector::<Extreme<F, true>, 1>(),
        Reduce::Avg => {
            let plain = vector::<FloatMean<F, false>, ROWS>();
            return entry(plain, vector::<FloatMean<F, true>, 1>(), false);
        }
        _ => return None,
    })
}

const fn complex<T>(part: Kind, reduce: Reduce) -> Option<Entry>
where
    Product<Complex<T>>: Rule,
{
    match reduce {
        Reduce::Sum | Reduce::Avg => choose(part, reduce),
        Reduce::Prod => combinable(vector::<Product<Complex<T>>, 1>()),
        _ => None,
    }
}

const fn located<T: Ranked<Bits: Locatable>>(reduce: Reduce) -> Option<Entry> {
    match reduce {
        Reduce::MinLoc => combinable(vector::<LocatedExtreme<T, false>, 1>()),
        Reduce::MaxLoc => combinable(vector::<LocatedExtreme<T, true>, 1>()),
        _ => None,
    }
}
