//! The kernels for each element type and operator.
//!
//! The table is a static so that the kernels are compiled once, here, and not in each crate that
//! calls a generic collective.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use num_complex::Complex;
use strum::VariantArray;

use super::Reduce;
use super::dispatch::{IsaLevel, Kernel, Kernels, LEVELS, vector};
use super::float::Float;
use super::loops::RowOp;
use super::mean::{FloatMean, IntegerMean};
use super::ops::*;
use crate::element::{Kind, Locatable};

/// The kernels of one operator on one element type, for one instruction set.
#[derive(Clone, Copy)]
pub struct Compiled {
    pub kind: Kind,
    pub reduce: Reduce,
    pub plain: Kernel,
    /// The kernel for inputs that have weights. Only a mean of floats has one of its own.
    pub weighted: Kernel,
}

/// The plain and the weighted kernels of an operator on an element type.
type Entry = [Kernels; 2];

/// Looks an operator up. The result is `None` if the operator does not apply to the type.
#[inline]
pub fn find(kind: Kind, reduce: Reduce, level: IsaLevel) -> Option<&'static Compiled> {
    TABLE[kind as usize][reduce as usize].get(level.index())?.as_ref()
}

const OPERATORS: usize = Reduce::VARIANTS.len();

static TABLE: [[[Option<Compiled>; LEVELS]; OPERATORS]; Kind::ALL.len()] = {
    let mut table = [[[None; LEVELS]; OPERATORS]; Kind::ALL.len()];
    let mut index = 0;
    while index < Kind::ALL.len() * OPERATORS * LEVELS {
        let (cell, level) = (index / LEVELS, index % LEVELS);
        let (kind, reduce) = (Kind::ALL[cell / OPERATORS], Reduce::VARIANTS[cell % OPERATORS]);
        if let Some([plain, weighted]) = choose(kind, reduce) {
            table[kind as usize][reduce as usize][level] =
                Some(Compiled { kind, reduce, plain: plain[level], weighted: weighted[level] });
        }
        index += 1;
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

/// The entry of an operator that ignores weights.
const fn unweighted(kernels: Kernels) -> Option<Entry> {
    Some([kernels; 2])
}

/// `Unsigned` is the unsigned type as wide as `T`. Most operators give the same bits for both, so
/// the two types share those kernels.
const fn integer<T: Ordered, Unsigned>(reduce: Reduce) -> Option<Entry>
where
    Sum<Unsigned>: RowOp,
    Product<Unsigned>: RowOp,
    And<Unsigned>: RowOp,
    Or<Unsigned>: RowOp,
    Xor<Unsigned>: RowOp,
    IntegerMean<T>: RowOp,
{
    unweighted(match reduce {
        Reduce::Sum => vector::<Sum<Unsigned>, 1>(),
        Reduce::Prod => vector::<Product<Unsigned>, 1>(),
        Reduce::Min => vector::<Extreme<T, false>, 1>(),
        Reduce::Max => vector::<Extreme<T, true>, 1>(),
        Reduce::Avg => vector::<IntegerMean<T>, 1>(),
        Reduce::BitAnd => vector::<BitAnd, 1>(),
        Reduce::BitOr => vector::<BitOr, 1>(),
        Reduce::BitXor => vector::<BitXor, 1>(),
        Reduce::And => vector::<And<Unsigned>, 1>(),
        Reduce::Or => vector::<Or<Unsigned>, 1>(),
        Reduce::Xor => vector::<Xor<Unsigned>, 1>(),
        Reduce::MinLoc | Reduce::MaxLoc => return None,
    })
}

/// `ROWS` applies only to the sum and the mean, which nearly all traffic uses.
const fn float<F: Float + Ordered, const ROWS: usize>(reduce: Reduce) -> Option<Entry> {
    unweighted(match reduce {
        Reduce::Sum => vector::<Arithmetic<F, false>, ROWS>(),
        Reduce::Prod => vector::<Arithmetic<F, true>, 1>(),
        Reduce::Min => vector::<Extreme<F, false>, 1>(),
        Reduce::Max => vector::<Extreme<F, true>, 1>(),
        Reduce::Avg => {
            let plain = vector::<FloatMean<F, false>, ROWS>();
            return Some([plain, vector::<FloatMean<F, true>, 1>()]);
        }
        _ => return None,
    })
}

/// The sum and the mean of complex numbers are those of their parts, which are of the kind `part`.
const fn complex<T>(part: Kind, reduce: Reduce) -> Option<Entry>
where
    Product<Complex<T>>: RowOp,
{
    match reduce {
        Reduce::Sum | Reduce::Avg => choose(part, reduce),
        Reduce::Prod => unweighted(vector::<Product<Complex<T>>, 1>()),
        _ => None,
    }
}

const fn located<T: Ordered<Bits: Locatable>>(reduce: Reduce) -> Option<Entry> {
    match reduce {
        Reduce::MinLoc => unweighted(vector::<LocatedExtreme<T, false>, 1>()),
        Reduce::MaxLoc => unweighted(vector::<LocatedExtreme<T, true>, 1>()),
        _ => None,
    }
}
