//! K-nomial tree scatter, for short blocks.

use crate::coll::algo::prelude::*;

/// Each rank gets the blocks of its subtree as one message, and deals them out to its children.
///
/// `⌈log_k n⌉` steps. The root sends `(n - 1) B` bytes in all, after a copy of its input.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let tree = Tree::new(lane.ring, call.root, lane.radix);
    let segments = lane.segments(call.output.whole.len, lane.ring.size);
    let scratch = lane.scratch(&segments, if tree.is_leaf() { 0 } else { tree.len })?;
    for segment in segments {
        let own = segment.of(call.output.whole);
        let run = |places| even_run(scratch, places, own.len);
        match tree.parent {
            Some(parent) if tree.is_leaf() => {
                lane.recv(parent, own).await?;
                continue;
            }
            Some(parent) => lane.recv(parent, run(0..tree.len)).await?,
            None => Packed { lane, blocks: &call.input, segment, scratch }.pack().await,
        }
        let sends = tree.children().rev().map(|(child, hop)| lane.send(child, run(hop.places())));
        let mut sends = Transfers::start(sends);
        lane.copy(run(0..1), own).await;
        sends.finish().await?;
    }
    Ok(())
}
