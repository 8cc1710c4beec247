//! Allreduce as a scatter-reduce and an allgather over k-nomial groups, for long vectors.

use crate::coll::algo::phases::{Origin, allgather, scatter_reduce};
use crate::coll::algo::prelude::*;

/// Each rank works out one piece of the result, and then all collect the pieces.
///
/// About `2 log_k n` steps and `2 S (n - 1) / n` bytes in all. Extras add two steps of `S` bytes.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let groups = Groups::new(lane.ring, 0, lane.radix);
    let segments = lane.stripes(call.input.whole.len, groups.core, groups.core);
    let scratch = lane.scratch(&segments, groups.core)?;
    for segment in segments {
        let (input, output) = (segment.of(call.input.whole), segment.of(call.output.whole));
        scatter_reduce(lane, &groups, input, output, scratch).await?;
        allgather(lane, &groups, output, Origin::Reduced).await?;
    }
    Ok(())
}
