//! Ring allreduce: only neighbours talk, at the price of rounding once for every rank.

use crate::coll::algo::allgather::ring::circulate;
use crate::coll::algo::prelude::*;

/// Each of `n` pieces goes once round the ring, picking up every rank's value on the way, and then
/// once more to tell everyone the result.
///
/// `2 (n - 1)` steps of `S / n` bytes.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let ring = lane.ring;
    let segments = lane.stripes(call.input.whole.len, ring.size, 1);
    let scratch = lane.scratch(&segments, 1)?;
    for segment in segments {
        let (input, output) = (segment.of(call.input.whole), segment.of(call.output.whole));
        let piece = input.len.div_ceil(ring.size * lane.grain) * lane.grain;
        let mut partial = input.piece(ring.behind(1), piece);
        for step in 1..ring.size {
            let index = ring.behind(step + 1);
            let (own, into) = (input.piece(index, piece), output.piece(index, piece));
            let pair = [Member { rank: ring.behind(1), weight: step }, Member::alone(ring.rank)];
            let mut inbox = Inbox::open(lane, pair.into_iter(), own, into, scratch);
            let send = lane.send(ring.ahead(1), partial);
            inbox.fold().await?;
            send.await?;
            partial = into;
        }
        circulate(lane, &Blocks::even(output, piece)).await?;
    }
    Ok(())
}
