//! Pairwise allgather: every block goes straight to every rank.

use crate::coll::algo::alltoall::pairwise::exchange;
use crate::coll::algo::prelude::*;

/// A pairwise alltoall in which a rank has the same block for everyone.
///
/// `n - 1` steps of `B` bytes, `window` of them at a time.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    exchange(lane, |_| call.input.whole, &call.output).await
}
