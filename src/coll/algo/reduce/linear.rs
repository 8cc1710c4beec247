//! Linear reduce: one fold, in rank order.

use crate::coll::algo::prelude::*;

/// Every rank sends its vector to the root, which folds them all at once.
///
/// One step, in which the root receives `(n - 1) S` bytes.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let (size, is_root) = (lane.ring.size, lane.ring.rank == call.root);
    let segments = lane.segments(call.input.whole.len, size - 1);
    let scratch = lane.scratch(&segments, if is_root { size - 1 } else { 0 })?;
    for segment in segments {
        let (input, output) = (segment.of(call.input.whole), segment.of(call.output.whole));
        if is_root {
            Inbox::open(lane, (0..size).map(Member::alone), input, output, scratch).fold().await?;
        } else {
            lane.send(call.root, input).await?;
        }
    }
    Ok(())
}
