//! Relayed reduce, for long vectors in small teams: no link carries the vector more than once.

use crate::coll::algo::prelude::*;

/// Each rank but the root works out one piece of the fold over those ranks. The root collects the
/// pieces, and folds them with its own vector.
///
/// Two steps and `S` bytes.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let (relays, own) = (Relays::new(lane.ring, call.root), lane.ring.rank);
    let segments = lane.stripes(call.input.whole.len, relays.count(), relays.count());
    let scratch = lane.scratch(&segments, relays.count())?;
    for segment in segments {
        let (input, mut scratch) = (segment.of(call.input.whole), scratch);
        let piece = |rank, of: Span| of.slice(relays.piece(rank, input.len, lane.grain));
        if own == call.root {
            let theirs = scratch.take(input.len);
            let receives = relays.others().map(|from| lane.recv(from, piece(from, theirs)));
            Transfers::start(receives).finish().await?;
            let parts = [(input, 1), (theirs, relays.count() as u32)];
            let parts = parts.map(|(span, ranks)| Part { span, ranks });
            lane.fold(&parts, segment.of(call.output.whole)).await;
            continue;
        }
        let (mine, members) = (piece(own, input), relays.all().map(Member::alone));
        let result = scratch.take(mine.len);
        let mut inbox = Inbox::open(lane, members, mine, result, scratch);
        let mut sends = Transfers::start(relays.others().map(|to| lane.send(to, piece(to, input))));
        inbox.fold().await?;
        lane.send(call.root, result).await?;
        sends.finish().await?;
    }
    Ok(())
}
