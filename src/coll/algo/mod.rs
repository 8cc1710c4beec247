//! Collectives as messages between ranks: one file for each algorithm, and the table that chooses.
//!
//! An algorithm may assume at least two ranks. In the costs that each states, `n` is the size of
//! the team, `k` the radix, `S` the bytes in a vector and `B` the bytes in a block. Steps are those
//! of one segment, and bytes are those that the busiest rank sends or receives.

mod lane;
mod packed;
mod phases;
mod transfers;

mod allgather {
    pub mod bruck;
    pub mod pairwise;
    pub mod ring;
}
mod allreduce {
    pub mod knomial;
    pub mod ring;
    pub mod scatter_allgather;
}
mod alltoall {
    pub mod bruck;
    pub mod pairwise;
    pub mod shift;
}
mod broadcast {
    pub mod knomial;
    pub mod scatter_allgather;
}
mod gather {
    pub mod knomial;
    pub mod linear;
}
mod reduce {
    pub mod knomial;
    pub mod linear;
    pub mod scatter_gather;
}
mod reduce_scatter {
    pub mod bruck;
    pub mod pairwise;
}
mod scan {
    pub mod knomial;
    pub mod linear;
}
mod scatter {
    pub mod knomial;
    pub mod linear;
}

use futures::future::try_join;

use self::lane::Lane;
use crate::call::{Call, Collective};
use crate::coll::{CollectiveContext, Part};
use crate::error::Fallible;
use crate::select::{ALL, Algorithm, Method, agreed_bytes, folds};

/// Carries out this rank's part in `call`. All ranks must pass the same `algorithm`.
///
/// It uses the context's own lane, and lane 1 beside it if the call is longer than a segment.
pub(crate) async fn run(
    context: &impl CollectiveContext,
    call: &Call,
    algorithm: Algorithm,
) -> Fallible {
    let size = context.size();
    let algorithm = algorithm.adapted(call.collective, call.folds_once, size);
    let lane = Lane::new(context, call, algorithm.segment);
    if size == 1 {
        alone(&lane, call).await
    } else if algorithm.method.is_segmented(call.collective)
        && agreed_bytes(call, size) > algorithm.segment
    {
        // Boxed, so that small calls do not pay for a future of twice the size.
        Box::pin(async {
            let second = context.lane(1);
            let [even, odd] = lane.split(&second);
            try_join(dispatch(&even, call, &algorithm), dispatch(&odd, call, &algorithm)).await
        })
        .await
        .map(drop)
    } else {
        dispatch(&lane, call, &algorithm).await
    }
}

async fn dispatch(
    lane: &Lane<'_, impl CollectiveContext>,
    call: &Call,
    algorithm: &Algorithm,
) -> Fallible {
    use {Collective::*, Method::*};
    let &Algorithm { method, radix, window, direction, .. } = algorithm;
    // A barrier is an allreduce of nothing, a fanin a reduce, and a fanout a broadcast.
    match (call.collective, method) {
        (Allreduce, Ring) => allreduce::ring::run(lane, call).await,
        (Allreduce, ScatterAllgather) => allreduce::scatter_allgather::run(lane, call, radix).await,
        (Allreduce | Barrier, _) => allreduce::knomial::run(lane, call, radix).await,

        (Broadcast, ScatterAllgather) => broadcast::scatter_allgather::run(lane, call, radix).await,
        (Broadcast | Fanout, Linear) => broadcast::knomial::run(lane, call, ALL).await,
        (Broadcast | Fanout, _) => broadcast::knomial::run(lane, call, radix).await,

        (Reduce, ScatterGather) => reduce::scatter_gather::run(lane, call, radix).await,
        (Reduce | Fanin, Linear) => reduce::linear::run(lane, call).await,
        (Reduce | Fanin, _) => reduce::knomial::run(lane, call, radix).await,

        (Scan | ExclusiveScan, Linear) => scan::linear::run(lane, call).await,
        (Scan | ExclusiveScan, _) => scan::knomial::run(lane, call, radix).await,

        (Allgather | Allgatherv, Ring) => allgather::ring::run(lane, call).await,
        (Allgather | Allgatherv, Bruck) => allgather::bruck::run(lane, call, radix).await,
        (Allgather | Allgatherv, _) => {
            allgather::pairwise::run(lane, call, window, direction).await
        }

        (ReduceScatter | ReduceScatterv, Bruck) => {
            reduce_scatter::bruck::run(lane, call, radix).await
        }
        (ReduceScatter | ReduceScatterv, _) => reduce_scatter::pairwise::run(lane, call).await,

        (Gather, Knomial) => gather::knomial::run(lane, call, radix).await,
        (Gather | Gatherv, _) => gather::linear::run(lane, call, window).await,

        (Scatter, Knomial) => scatter::knomial::run(lane, call, radix).await,
        (Scatter | Scatterv, _) => scatter::linear::run(lane, call, window).await,

        (Alltoall, Bruck) => alltoall::bruck::run(lane, call, radix).await,
        (Alltoall | Alltoallv, _) => alltoall::pairwise::run(lane, call, window, direction).await,
        (AlltoallInPlace, _) => alltoall::shift::run(lane, call, window).await,
    }
}

/// Any collective in a team of one.
async fn alone(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let (input, output) = (call.input.get(0), call.output.get(0));
    if folds(call.collective) && call.collective != Collective::ExclusiveScan {
        // Not a copy: a logical operator turns even a lone value into zero or one.
        lane.fold(&[Part { span: input, ranks: 1 }], output).await;
        return Ok(());
    }
    lane.keep(input, output).await
}

/// A call's data is cut only at multiples of this. What is merely moved may be cut anywhere.
#[inline]
pub(crate) fn grain(call: &Call) -> usize {
    if folds(call.collective) { call.width.max(1) } else { 1 }
}
