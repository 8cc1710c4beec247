//! [`Reduce`]: the built-in operators.

use serde::{Deserialize, Serialize};
use strum::VariantArray;

/// The built-in ways to combine the ranks' elements.
///
/// | Elements | Operators |
/// |---|---|
/// | integers | all but `MinLoc` and `MaxLoc` |
/// | floats | `Sum`, `Prod`, `Min`, `Max`, `Avg` |
/// | [`Complex`](crate::Complex) | `Sum`, `Prod`, `Avg` |
/// | [`Located`](crate::Located) | `MinLoc`, `MaxLoc` |
///
/// Floats of 16 and 8 bits are combined in `f32` and then rounded to nearest even. Rounding to
/// 8 bits saturates at the largest finite value, as `float8` does. A NaN in the result is always
/// the type's `NAN` constant. Where NCCL does a reduction, the arithmetic is NCCL's, whose `Min` and
/// `Max` pass over a NaN.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, VariantArray,
)]
pub enum Reduce {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Prod,
    /// The least value. Any NaN wins, and -0.0 is less than 0.0.
    Min,
    /// The greatest value. Any NaN wins, and 0.0 is greater than -0.0.
    Max,
    /// The mean, even where the sum would overflow. Integers round toward zero.
    Avg,
    /// The bits that are set on all ranks.
    BitAnd,
    /// The bits that are set on any rank.
    BitOr,
    /// The bits that are set on an odd number of ranks.
    BitXor,
    /// 1 if no value is zero, else 0.
    And,
    /// 1 if any value is not zero, else 0.
    Or,
    /// 1 if an odd number of values are not zero, else 0.
    Xor,
    /// As `Min`, with the lowest index at which that value occurs.
    MinLoc,
    /// As `Max`, with the lowest index at which that value occurs.
    MaxLoc,
}
