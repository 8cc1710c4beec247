//! Reduce as a scatter-reduce and a gather over k-nomial groups, for long vectors.

use crate::coll::algo::phases::scatter_reduce;
use crate::coll::algo::prelude::*;

/// Each rank works out one piece of the result, and then the root collects the pieces.
///
/// About `2 log_k n` steps and `2 S (n - 1) / n` bytes in all. Extras add one step of `S` bytes.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let groups = Groups::new(lane.ring, call.root, lane.radix);
    let segments = lane.stripes(call.input.whole.len, groups.core, 2 * groups.core);
    let scratch = lane.scratch(&segments, 2 * groups.core)?;
    for segment in segments {
        let (input, mut scratch) = (segment.of(call.input.whole), scratch);
        let work = if lane.ring.rank == call.root {
            segment.of(call.output.whole)
        } else {
            scratch.take(input.len)
        };
        scatter_reduce(lane, &groups, input, work, scratch).await?;
        for (group, cut) in groups.cuts(work.len, lane.grain).rev() {
            let piece = |position| work.slice(cut.piece(position));
            match (group.is_rooted(), group.position) {
                (true, 0) => {
                    let receives = group.others().map(|at| lane.recv(group.rank(at), piece(at)));
                    Transfers::start(receives).finish().await?;
                }
                (true, position) => lane.send(group.rank(0), piece(position)).await?,
                (false, _) => {}
            }
        }
    }
    Ok(())
}
