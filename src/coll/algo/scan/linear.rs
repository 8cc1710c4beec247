//! Linear scan: a pipeline through all ranks, which rounds once for each of them.

use crate::coll::algo::prelude::*;

/// Each rank receives the fold of the ranks below it, adds its own value and passes that on.
///
/// `n - 1` steps, and `S` bytes for each rank.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let (rank, size) = (lane.ring.rank, lane.ring.size);
    let exclusive = call.collective == Collective::ExclusiveScan;
    let segments = lane.segments(call.output.whole.len, 1);
    let scratch = lane.scratch(&segments, rank.min(1))?;
    for segment in segments {
        let vector = segment.of(call.output.whole);
        let own = Part { span: vector, ranks: 1 };
        let below =
            Part { span: even_run(scratch, 0..rank.min(1), vector.len), ranks: rank as u32 };
        if rank > 0 {
            lane.recv(rank - 1, below.span).await?;
            lane.fold(&[below, own], vector).await;
        } else if !exclusive {
            lane.fold(&[own], vector).await;
        }
        if rank + 1 < size {
            lane.send(rank + 1, vector).await?;
        }
        if exclusive && rank > 0 {
            lane.fold(&[below], vector).await;
        }
    }
    Ok(())
}
