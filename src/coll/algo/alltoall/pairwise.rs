//! Pairwise alltoall: every block goes straight to its rank, whole, even if it is empty.

use crate::coll::algo::prelude::*;

/// In step `s` a rank sends to the rank `s` above it and receives from the rank `s` below it, or
/// the other way round.
///
/// `n - 1` steps of `B` bytes, `window` of them at a time.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    exchange(lane, |rank| call.input.get(rank), &call.output).await
}

/// Sends `block_for(rank)` to each rank, and receives each rank's block of `output`.
pub async fn exchange(
    lane: &Lane<'_, impl CollectiveContext>,
    block_for: impl Fn(usize) -> Span,
    output: &Blocks,
) -> Fallible {
    let ring = lane.ring;
    let steps = (1..ring.size).map(|step| {
        let (to, from) = match lane.direction {
            Direction::Up => (ring.ahead(step), ring.behind(step)),
            Direction::Down => (ring.behind(step), ring.ahead(step)),
        };
        [lane.send(to, block_for(to)), lane.recv(from, output.get(from))]
    });
    windowed(lane.window, steps, lane.keep(block_for(ring.rank), output.get(ring.rank))).await
}
