//! Ring allgather: only neighbours talk.

use crate::coll::algo::prelude::*;

/// Each rank puts its own block in place, and the blocks go round the ring.
///
/// `n - 1` steps of `B` bytes.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    lane.keep(call.input.whole, call.output.get(lane.ring.rank)).await?;
    circulate(lane, &call.output).await
}

/// In each step a rank passes on the block that it got last, starting with its own.
pub async fn circulate(lane: &Lane<'_, impl CollectiveContext>, blocks: &Blocks) -> Fallible {
    let ring = lane.ring;
    for step in 1..ring.size {
        let receive = lane.recv(ring.behind(1), blocks.get(ring.behind(step)));
        lane.send(ring.ahead(1), blocks.get(ring.behind(step - 1))).await?;
        receive.await?;
    }
    Ok(())
}
