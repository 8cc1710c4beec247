//! K-nomial allreduce: recursive doubling at any radix, for short vectors.

use crate::coll::algo::phases::{absorb_extras, serve_extras};
use crate::coll::algo::prelude::*;

/// In each round the members of a group swap their whole vectors, and all fold them alike.
///
/// About `log_k n` steps of `(k - 1) S` bytes, and two more of `S` bytes if there are extras.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let groups = Groups::new(lane.ring, 0, lane.radix);
    let peers = groups.widest() - 1;
    let segments = lane.segments(call.input.whole.len, peers);
    let scratch = lane.scratch(&segments, peers)?;
    for segment in segments {
        let (input, output) = (segment.of(call.input.whole), segment.of(call.output.whole));
        let mut value = absorb_extras(lane, &groups, input, output, scratch).await?;
        for group in groups.rounds() {
            let sends = group.others().map(|other| lane.send(group.rank(other), value));
            let mut sends = Transfers::start(sends);
            let mut inbox = Inbox::open(lane, group.members(), value, output, scratch);
            // The fold may overwrite what is being sent.
            sends.finish().await?;
            inbox.fold().await?;
            value = output;
        }
        serve_extras(lane, &groups, output).await?;
    }
    Ok(())
}
