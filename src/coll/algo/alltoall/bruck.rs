//! Bruck's alltoall, for short blocks in large teams.

use crate::coll::algo::prelude::*;

/// A block's place is how far ahead its destination is. It covers that distance one digit at a
/// time, together with all other blocks that have the same digit. Between hops it rests in the
/// output, where the block with that place belongs in the end.
///
/// `⌈log_k n⌉` steps of about `n B (k - 1) / k` bytes, each packed and unpacked.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let ring = lane.ring;
    let segments = lane.segments(call.input.longest(), 2 * ring.size);
    let scratch = lane.scratch(&segments, 2 * ring.size)?;
    for segment in segments {
        let start = |place| segment.of(call.input.get(ring.ahead(place)));
        let rest = |place| segment.of(call.output.get(ring.behind(place)));
        let len = start(0).len;
        let outgoing = even_run(scratch, 0..ring.size, len);
        let incoming = even_run(scratch, ring.size..2 * ring.size, len);
        lane.copy(start(0), rest(0)).await;
        for round in rounds(ring.size, lane.radix) {
            let moving = || round.hops().flat_map(|hop| round.with_digit(hop)).enumerate();
            let messages = |mut packed: Span| {
                let bytes = move |hop| round.with_digit(hop).count() * len;
                round.hops().map(move |hop| (hop.offset, packed.take(bytes(hop))))
            };
            let mut receives = Transfers::start(
                messages(incoming).map(|(offset, message)| lane.recv(ring.behind(offset), message)),
            );
            for (slot, place) in moving() {
                let from = if place % round.distance == 0 { start(place) } else { rest(place) };
                lane.copy(from, outgoing.piece(slot, len)).await;
            }
            let sends =
                messages(outgoing).map(|(offset, message)| lane.send(ring.ahead(offset), message));
            Transfers::start(sends).finish().await?;
            receives.finish().await?;
            for (slot, place) in moving() {
                lane.copy(incoming.piece(slot, len), rest(place)).await;
            }
        }
    }
    Ok(())
}
