//! Means that do not overflow where the result fits.

use std::marker::PhantomData;
use std::ops::Range;

use super::float::{Float, Real};
use super::isa::{Baseline, Isa, map};
use super::loops::RowOp;
use super::operands::Operands;
use super::ops::{LaneOp, lane_op};

/// The mean of floats. It adds first and divides last, because dividing each term would flush
/// subnormals to zero. A row whose sum overflows is redone with scaled terms.
pub struct FloatMean<F, const WEIGHTED: bool>(PhantomData<F>);

impl<F: Float, const WEIGHTED: bool> RowOp for FloatMean<F, WEIGHTED> {
    type Element = F::Stored;
    type Total = F::Real;

    #[inline(always)]
    fn lift<const N: usize>(
        isa: impl Isa,
        row: [F::Stored; N],
        operands: &Operands,
        input: usize,
    ) -> [F::Real; N] {
        let row = F::widen(isa, row);
        if !WEIGHTED {
            return row;
        }
        let weight = F::Real::from_count(operands.weight(input));
        map(row, |value| value * weight)
    }

    #[inline(always)]
    fn combine(left: F::Real, right: F::Real) -> F::Real {
        left + right
    }

    #[inline(always)]
    fn finish<const N: usize>(
        isa: impl Isa,
        sums: [F::Real; N],
        operands: &Operands,
    ) -> Option<[F::Stored; N]> {
        let divisor = F::Real::from_count(operands.ranks());
        // Floats of 8 bits always divide: with a branch here, the compiler fails to vectorise their
        // rounding.
        let means = if size_of::<F::Stored>() > 1 && operands.ranks().is_power_of_two() {
            // The reciprocal is exact, so this gives the same bits several times faster.
            let reciprocal = F::Real::from_count(1) / divisor;
            map(sums, |sum| sum * reciprocal)
        } else {
            map(sums, |sum| sum / divisor)
        };
        if all_within(means, F::LARGEST) { Some(F::narrow(isa, means)) } else { None }
    }

    #[inline(always)]
    fn redo(operands: &Operands, range: Range<usize>) {
        fold_with_rescaling::<F>(operands, range);
    }
}

#[inline(always)]
fn all_within<T: Real, const N: usize>(row: [T; N], largest: T) -> bool {
    let (mut within, mut lane) = (true, 0);
    while lane < N {
        within &= row[lane].abs() <= largest;
        lane += 1;
    }
    within
}

#[cold]
#[inline(never)]
fn fold_with_rescaling<F: Float>(operands: &Operands, range: Range<usize>) {
    operands
        .fill(range, |at| F::narrow(Baseline, [rescaled_mean::<F>(operands, at).canonical()])[0]);
}

/// The mean of the elements at byte `at`. Where the fast loop's result is in range, this has the
/// same bits, so a lane is not affected by an overflow elsewhere in its row.
fn rescaled_mean<F: Float>(operands: &Operands, at: usize) -> F::Real {
    let ranks = operands.ranks();
    let count = F::Real::from_count;
    let values = || operands.column(at).map(|stored| F::widen(Baseline, [stored])[0]);
    let weight = |input: usize| count(operands.weight(input));
    let mean_scaled_by = |scale: F::Real| {
        let terms = values().enumerate().map(|(input, value)| value * scale * weight(input));
        terms.reduce(|sum, term| sum + term).expect("a fold has an input") / count(ranks) / scale
    };

    let mean = mean_scaled_by(count(1));
    if mean.abs() <= F::LARGEST {
        return mean;
    }
    // A power of two scales exactly, and this one leaves room for the rounding of the sum.
    let mean = mean_scaled_by(count(1) / count(2 * ranks.next_power_of_two()));
    // Rounding can carry the mean past all of its inputs, and so out of range. The nearest input is
    // then the answer.
    let nearest = |nearest: F::Real, value| {
        if (value < nearest) == (mean < nearest) { value } else { nearest }
    };
    let beyond = values().all(|value| mean > value) || values().all(|value| mean < value);
    if beyond { values().reduce(nearest).expect("a fold has an input") } else { mean }
}

/// The mean of integers. It adds exactly in a wider type, and rounds the quotient toward zero.
pub struct IntegerMean<T>(PhantomData<T>);

/// An `f64` holds the sum of 2^21 integers of up to 32 bits exactly, and the quotient finely enough
/// to truncate. SIMD can divide floats, but not integers. Integers of 8 bits add up faster in an
/// `i32`.
macro_rules! mean_in_f64 {
    ($total:ty: $($int:ty),*) => {$(
        lane_op!(IntegerMean<$int>: $int => $total, |value| value as $total,
            |left, right| left + right,
            // SAFETY: the mean of integers lies within their type's range.
            |sum, inputs| unsafe {
                (sum as f64 / f64::from_count(inputs as u64)).to_int_unchecked()
            });
    )*};
}

mean_in_f64!(i32: i8, u8);
mean_in_f64!(f64: i16, i32, u16, u32);

lane_op!(IntegerMean<i64>: i64 => i128, |value| value as i128,
    |left, right| left + right, |sum, inputs| (sum / inputs as i128) as i64);
lane_op!(IntegerMean<u64>: u64 => u128, |value| value as u128,
    |left, right| left + right, |sum, inputs| (sum / inputs as u128) as u64);

/// No type is wider than 128 bits, so the upper and the lower 64 bits are added separately.
macro_rules! mean_in_halves {
    ($($int:ty),*) => {$(
        lane_op!(IntegerMean<$int>: $int => [i128; 2],
            |value| [(value >> 64) as i128, value as u64 as i128],
            |left, right| [left[0] + right[0], left[1] + right[1]],
            |[upper, lower], inputs| divide_halves(upper, lower, inputs as i128) as $int);
    )*};
}

mean_in_halves!(i128, u128);

/// The low 128 bits of `(upper * 2^64 + lower) / divisor`, for a `lower` that is not negative.
fn divide_halves(upper: i128, lower: i128, divisor: i128) -> i128 {
    let rest = (upper.rem_euclid(divisor) << 64) + lower;
    let floor = (upper.div_euclid(divisor) << 64).wrapping_add(rest / divisor);
    let negative = upper + (lower >> 64) < 0;
    floor + i128::from(negative && rest % divisor != 0)
}
