//! K-nomial tree gather, for short blocks.

use crate::coll::algo::prelude::*;

/// Each rank collects the blocks of its subtree, and sends them to its parent as one message.
///
/// `⌈log_k n⌉` steps. The root receives `(n - 1) B` bytes in all, and copies them into place.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let tree = Tree::new(lane.ring, call.root, lane.radix);
    let segments = lane.segments(call.input.whole.len, lane.ring.size);
    let scratch = lane.scratch(&segments, if tree.is_leaf() { 0 } else { tree.len })?;
    for segment in segments {
        let own = segment.of(call.input.whole);
        let run = |places| even_run(scratch, places, own.len);
        let receives = tree.children().map(|(child, hop)| lane.recv(child, run(hop.places())));
        Transfers::start(receives).finish().await?;
        match tree.parent {
            Some(parent) if tree.is_leaf() => lane.send(parent, own).await?,
            Some(parent) => {
                lane.copy(own, run(0..1)).await;
                lane.send(parent, run(0..tree.len)).await?;
            }
            None => {
                lane.copy(own, segment.of(call.output.get(call.root))).await;
                Packed { lane, blocks: &call.output, segment, scratch }.unpack_others().await;
            }
        }
    }
    Ok(())
}
