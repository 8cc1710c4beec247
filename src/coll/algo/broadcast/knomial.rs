//! K-nomial tree broadcast. With the whole team as its radix it is the linear broadcast.

use crate::coll::algo::prelude::*;

/// Each rank receives from its parent and sends to its children, the largest subtree first.
///
/// `⌈log_k n⌉` steps. The root sends `S` bytes to each of about `(k - 1) log_k n` children.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let tree = Tree::new(lane.ring, call.root, lane.radix);
    for segment in lane.segments(call.output.whole.len, 0) {
        let data = segment.of(call.output.whole);
        if let Some(parent) = tree.parent {
            lane.recv(parent, data).await?;
        }
        let sends = tree.largest_first().map(|child| lane.send(child, data));
        Transfers::start(sends).finish().await?;
    }
    Ok(())
}
