//! The norm of a gradient that is spread over the ranks, and the factor that limits it.

use super::Float;
use super::checks::refuse;
use crate::{Comm, Result};

/// The sum of the squares, in `f64`, where no square of a narrower float overflows.
pub(super) fn sum_of_squares<T: Float>(values: &[T]) -> f64 {
    // The compiler may not reorder one sum of floats, so it takes several sums to vectorise.
    let mut sums = [0.0; 8];
    for group in values.chunks(sums.len()) {
        sums.iter_mut().zip(group).for_each(|(sum, value)| *sum += value.widen() * value.widen());
    }
    sums.iter().sum()
}

/// Multiplies each value by `factor`, and rounds once.
pub(super) fn scale<T: Float>(values: &mut [T], factor: f64) {
    if factor != 1.0 {
        values.iter_mut().for_each(|value| *value = T::nearest(value.widen() * factor));
    }
}

pub(super) fn check_limit(comm: &mut Comm, call: &str, limit: f64) -> Result<()> {
    let problem = || format!("the limit is {limit}. Give one above zero, or infinity for none");
    if limit > 0.0 { Ok(()) } else { Err(refuse(comm, call, problem())) }
}

/// Combines the ranks' sums of `squares` into the norm. Also returns the factor that brings the
/// norm down to `limit`, if scaling is needed. Collective. Each rank adds the gathered sums in rank
/// order, so all get the same bits.
pub(super) async fn clipping(
    comm: &mut Comm,
    squares: f64,
    limit: f64,
) -> Result<(f64, Option<f64>)> {
    let (_, all) = comm.allgather(vec![[squares, limit]], vec![[0.0; 2]; comm.size()]).await?;
    if let Some(other) = all.iter().position(|it| it[1] != all[0][1]) {
        let calls = [0, other].map(|rank| format!("clip with a limit of {}", all[rank][1]));
        return Err(comm.mismatch([0, other], calls));
    }
    let norm = all.iter().map(|it| it[0]).sum::<f64>().sqrt();
    Ok((norm, (norm.is_finite() && norm > limit).then(|| limit / norm)))
}
