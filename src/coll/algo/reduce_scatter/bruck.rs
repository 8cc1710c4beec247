//! Reduce-scatter as Bruck's allgather run backwards, for short blocks or large teams.

use crate::coll::algo::prelude::*;

/// A rank lines up the blocks from its own on. In the round at distance `d` it keeps the first `d`,
/// and sends the following runs of `d` to the ranks whose own blocks they start with. What it gets
/// from the ranks as far behind, it folds into those it keeps.
///
/// `⌈log_k n⌉` steps and `(n - 1) B` bytes in all, after a copy of the input.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let ring = lane.ring;
    let segments = lane.segments(call.input.longest(), 2 * ring.size);
    let (scratch, inbox) =
        (lane.scratch(&segments, ring.size)?, lane.scratch(&segments, ring.size)?);
    for segment in segments {
        let packed = Packed { lane, blocks: &call.input, segment, scratch };
        packed.pack().await;
        for round in rounds(ring.size, lane.radix).rev() {
            let arrivals = || {
                let (mut free, packed) = (inbox, &packed);
                round.hops().map(move |hop| (hop, free.take(packed.run(0..hop.len).len)))
            };
            {
                let mut receives = Transfers::start(
                    arrivals().map(|(hop, arrival)| lane.recv(ring.behind(hop.offset), arrival)),
                );
                let sends = round
                    .hops()
                    .map(|hop| lane.send(ring.ahead(hop.offset), packed.run(hop.places())));
                Transfers::start(sends).finish().await?;
                receives.finish().await?;
            }
            // Unless the team's size is a power of the radix, the first blocks weigh more.
            for places in round.uniform_runs() {
                let (first, own) = (places.start, packed.run(places));
                let start = own.offset - scratch.offset;
                let part = |span, place| Part { span, ranks: round.collapsed(place) as u32 };
                let mut parts = Few::from_iter([part(own, first)]);
                for (hop, arrival) in arrivals().filter(|(hop, _)| first < hop.len) {
                    parts.push(part(arrival.slice(start..start + own.len), hop.offset + first));
                }
                let into = if round.distance == 1 { segment.of(call.output.whole) } else { own };
                lane.fold(&parts, into).await;
            }
        }
    }
    Ok(())
}
