//! Broadcast as a scatter and an allgather over k-nomial groups, for long vectors.

use crate::coll::algo::phases::{Origin, allgather};
use crate::coll::algo::prelude::*;

/// The root deals out one piece to each rank, and then all collect the pieces they lack.
///
/// About `2 log_k n` steps and `2 S (n - 1) / n` bytes in all. Extras add one step of `S` bytes.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let groups = Groups::new(lane.ring, call.root, lane.radix);
    for segment in lane.stripes(call.output.whole.len, groups.core, 0) {
        let data = segment.of(call.output.whole);
        for (group, cut) in groups.cuts(data.len, lane.grain) {
            let piece = |position| data.slice(cut.piece(position));
            match (group.is_rooted(), group.position) {
                (true, 0) => {
                    let sends = group.others().map(|to| lane.send(group.rank(to), piece(to)));
                    Transfers::start(sends).finish().await?;
                }
                (true, position) => lane.recv(group.rank(0), piece(position)).await?,
                (false, _) => {}
            }
        }
        allgather(lane, &groups, data, Origin::Scattered).await?;
    }
    Ok(())
}
