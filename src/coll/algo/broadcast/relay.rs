//! Relayed broadcast, for long vectors in small teams: no link carries the vector more than once.

use crate::coll::algo::prelude::*;

/// The root deals out one piece to each of the other ranks, and each of those sends its piece to
/// the rest. Unlike in `scatter_allgather`, the root keeps no piece that it would have to send again.
///
/// Two steps and `S` bytes.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let relays = Relays::new(lane.ring, call.root);
    for segment in lane.stripes(call.output.whole.len, relays.count(), 0) {
        let data = segment.of(call.output.whole);
        let piece = |rank| data.slice(relays.piece(rank, data.len, lane.grain));
        let (own, others) = (lane.ring.rank, || relays.others().map(|rank| (rank, piece(rank))));
        if own == call.root {
            Transfers::start(others().map(|(to, piece)| lane.send(to, piece))).finish().await?;
            continue;
        }
        let dealt = lane.recv(call.root, piece(own));
        let mut receives = Transfers::start(others().map(|(from, piece)| lane.recv(from, piece)));
        dealt.await?;
        Transfers::start(relays.others().map(|to| lane.send(to, piece(own)))).finish().await?;
        receives.finish().await?;
    }
    Ok(())
}
