//! The scan of Hillis and Steele, at any radix.

use crate::coll::algo::prelude::*;

/// Before the round at distance `d`, a rank holds the fold of the last `d` ranks. It sends that to
/// the ranks `d`, `2d`, … above it, and puts what it gets from below in front of its own.
///
/// An exclusive scan is the same among ranks `1..n`, each with the input of the rank below it. The
/// first round fetches the inputs from where they are, so that costs no extra step.
///
/// `⌈log_k n⌉` steps of `(k - 1) S` bytes.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let (rank, size) = (lane.ring.rank, lane.ring.size);
    let lowest = usize::from(call.collective == Collective::ExclusiveScan);
    let segments = lane.segments(call.output.whole.len, lane.radix.min(size));
    let scratch = lane.scratch(&segments, lane.radix.min(rank))?;
    for segment in segments {
        let vector = segment.of(call.output.whole);
        // Two ranks need a round even if only one of them scans.
        for round in rounds((size - lowest).max(2), lane.radix) {
            let is_first = round.distance == 1;
            let (shift, lowest_sender) = if is_first { (lowest, 0) } else { (0, lowest) };
            if rank < lowest_sender {
                break;
            }
            let gaps = || {
                let offsets = [0].into_iter().chain(round.hops().map(|hop| hop.offset));
                offsets.map(move |offset| offset + shift)
            };
            let below = gaps().rev().filter(|gap| lowest_sender + gap <= rank).map(|gap| {
                let weight = round.distance.min(rank - gap + 1 - lowest_sender);
                Member { rank: rank - gap, weight }
            });
            let mut inbox = Inbox::open(lane, below, vector, vector, scratch);
            let above = gaps().filter(|&gap| gap > 0 && rank + gap < size);
            Transfers::start(above.map(|gap| lane.send(rank + gap, vector))).finish().await?;
            if rank >= lowest + if is_first { 0 } else { round.distance } {
                inbox.fold().await?;
            }
        }
    }
    Ok(())
}
