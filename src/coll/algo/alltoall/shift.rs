//! Linear shift: an alltoall in place.

use crate::coll::algo::prelude::*;

/// In step `s` ranks `r` and `s - r` swap blocks: each receives the other's into scratch, and moves
/// it into place once its own has left.
///
/// `n` steps of `B` bytes, `window` of them at a time. A rank sits out at most one step.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let ring = lane.ring;
    let window = lane.window.min(ring.size);
    let segments = lane.segments(call.output.longest(), window);
    let scratch = lane.scratch(&segments, window)?;
    for segment in segments {
        for first in (0..ring.size).step_by(window) {
            let swaps = || {
                let partners =
                    (first..ring.size.min(first + window)).map(|step| ring.partner(step));
                partners.filter(|&peer| peer != ring.rank).enumerate().map(|(slot, peer)| {
                    let block = segment.of(call.output.get(peer));
                    (peer, block, scratch.piece(slot, block.len))
                })
            };
            let mut receives =
                Transfers::start(swaps().map(|(peer, _, slot)| lane.recv(peer, slot)));
            Transfers::start(swaps().map(|(peer, block, _)| lane.send(peer, block)))
                .finish()
                .await?;
            receives.finish().await?;
            lane.copy_all(swaps().map(|(_, block, slot)| (slot, block))).await;
        }
    }
    Ok(())
}
