//! Bruck's allgather, for short blocks.

use crate::coll::algo::prelude::*;

/// Before the round at distance `d`, a rank holds the `d` blocks from its own on. It sends them to
/// the ranks `d`, `2d`, … behind it, and appends those of the ranks as far ahead.
///
/// `⌈log_k n⌉` steps and `(n - 1) B` bytes in all, which are then copied into place.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let ring = lane.ring;
    let segments = lane.segments(call.output.longest(), ring.size);
    let scratch = lane.scratch(&segments, ring.size)?;
    for segment in segments {
        let packed = Packed { lane, blocks: &call.output, segment, scratch };
        let own = segment.of(call.input.whole);
        lane.copy(own, packed.run(0..1)).await;
        for round in rounds(ring.size, lane.radix) {
            let mut receives = Transfers::start(
                round.hops().map(|hop| lane.recv(ring.ahead(hop.offset), packed.run(hop.places()))),
            );
            let sends =
                round.hops().map(|hop| lane.send(ring.behind(hop.offset), packed.run(0..hop.len)));
            Transfers::start(sends).finish().await?;
            receives.finish().await?;
        }
        lane.copy(own, segment.of(call.output.get(ring.rank))).await;
        packed.unpack_others().await;
    }
    Ok(())
}
