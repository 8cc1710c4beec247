//! K-nomial tree reduce.

use crate::coll::algo::prelude::*;

/// Each rank folds its own vector with those of all its children, and sends that to its parent.
///
/// `⌈log_k n⌉` steps. The root receives `S` bytes from each of about `(k - 1) log_k n` children.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let tree = Tree::new(lane.ring, call.root, lane.radix);
    let segments = lane.segments(call.input.whole.len, tree.most_children());
    let scratch = lane.scratch(&segments, tree.children().count())?;
    for segment in segments {
        let mut value = segment.of(call.input.whole);
        if !tree.is_leaf() {
            let mut scratch = scratch;
            let into = match tree.parent {
                Some(_) => scratch.take(value.len),
                None => segment.of(call.output.whole),
            };
            let children = tree.children().map(|(rank, hop)| Member { rank, weight: hop.len });
            let members = [Member::alone(lane.ring.rank)].into_iter().chain(children);
            Inbox::open(lane, members, value, into, scratch).fold().await?;
            value = into;
        }
        if let Some(parent) = tree.parent {
            lane.send(parent, value).await?;
        }
    }
    Ok(())
}
