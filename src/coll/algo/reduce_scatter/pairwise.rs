//! Pairwise reduce-scatter: one fold, in rank order.

use crate::coll::algo::prelude::*;

/// Each rank sends every other rank that rank's block, and folds all it receives at once.
///
/// One step of `(n - 1) B` bytes.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let ring = lane.ring;
    let segments = lane.segments(call.input.longest(), ring.size - 1);
    let scratch = lane.scratch(&segments, ring.size - 1)?;
    for segment in segments {
        let block = |rank| segment.of(call.input.get(rank));
        let (everyone, output) = ((0..ring.size).map(Member::alone), segment.of(call.output.whole));
        let mut inbox = Inbox::open(lane, everyone, block(ring.rank), output, scratch);
        let mut sends = Transfers::start(ring.others().map(|peer| lane.send(peer, block(peer))));
        inbox.fold().await?;
        sends.finish().await?;
    }
    Ok(())
}
