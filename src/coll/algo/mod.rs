//! Collectives made of point-to-point messages, with one file for each algorithm.
//!
//! An algorithm is written against a [`CollectiveContext`], so the same code runs on host memory,
//! on GPUs and in the simulator. It may assume that there are at least two ranks. To add one, write
//! its file, name it in `select::Method`, add its arm to `dispatch`, and give its cost to the
//! selector in `select/cost.rs`.
//!
//! Each algorithm states its cost, in which `n` is the size of the team, `k` the radix, `S` the
//! bytes in a vector and `B` the bytes in a block. Steps are those of one segment, and bytes are
//! those that the busiest rank sends or receives.

mod lane;
mod packed;
mod phases;
mod prelude;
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
    pub mod relay;
    pub mod scatter_allgather;
}
mod gather {
    pub mod knomial;
    pub mod linear;
}
mod reduce {
    pub mod knomial;
    pub mod linear;
    pub mod relay;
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
pub(crate) use self::lane::{LANES, grain};
use crate::call::{Call, Collective};
use crate::coll::{CollectiveContext, Part};
use crate::engine::outlined;
use crate::error::Fallible;
use crate::select::{Algorithm, Method, agreed_bytes};

/// Carries out this rank's part in `call`. All ranks must pass the same `algorithm`.
///
/// The call uses the context's own lane, and also lane 1 if it is longer than a segment.
pub(crate) async fn run(
    context: &impl CollectiveContext,
    call: &Call,
    algorithm: Algorithm,
) -> Fallible {
    let size = context.size();
    let algorithm = algorithm.adapted(call.collective, call.folds_once, size);
    let lane = Lane::new(context, call, algorithm);
    if size == 1 {
        alone(&lane, call).await
    } else if algorithm.method.is_segmented(call.collective)
        && agreed_bytes(call, size) > algorithm.segment
    {
        // Boxed, so that small calls do not pay for a future of twice the size.
        Box::pin(async {
            let second = context.lane(1);
            let [even, odd] = lane.split(&second);
            let half = |lane| outlined(dispatch(lane, call, algorithm.method));
            try_join(half(&even), half(&odd)).await
        })
        .await
        .map(drop)
    } else {
        outlined(dispatch(&lane, call, algorithm.method)).await
    }
}

async fn dispatch(
    lane: &Lane<'_, impl CollectiveContext>,
    call: &Call,
    method: Method,
) -> Fallible {
    use {Collective::*, Method::*};
    // A barrier is an allreduce of nothing, a fanin a reduce, and a fanout a broadcast.
    match (call.collective, method) {
        (Allreduce, Ring) => allreduce::ring::run(lane, call).await,
        (Allreduce, ScatterAllgather) => allreduce::scatter_allgather::run(lane, call).await,
        (Allreduce | Barrier, _) => allreduce::knomial::run(lane, call).await,

        (Broadcast, Relay) => broadcast::relay::run(lane, call).await,
        (Broadcast, ScatterAllgather) => broadcast::scatter_allgather::run(lane, call).await,
        (Broadcast | Fanout, _) => broadcast::knomial::run(lane, call).await,

        (Reduce, Relay) => reduce::relay::run(lane, call).await,
        (Reduce, ScatterGather) => reduce::scatter_gather::run(lane, call).await,
        (Reduce | Fanin, Linear) => reduce::linear::run(lane, call).await,
        (Reduce | Fanin, _) => reduce::knomial::run(lane, call).await,

        (Scan | ExclusiveScan, Linear) => scan::linear::run(lane, call).await,
        (Scan | ExclusiveScan, _) => scan::knomial::run(lane, call).await,

        (Allgather | Allgatherv, Ring) => allgather::ring::run(lane, call).await,
        (Allgather | Allgatherv, Bruck) => allgather::bruck::run(lane, call).await,
        (Allgather | Allgatherv, _) => allgather::pairwise::run(lane, call).await,

        (ReduceScatter | ReduceScatterv, Bruck) => reduce_scatter::bruck::run(lane, call).await,
        (ReduceScatter | ReduceScatterv, _) => reduce_scatter::pairwise::run(lane, call).await,

        (Gather, Knomial) => gather::knomial::run(lane, call).await,
        (Gather | Gatherv, _) => gather::linear::run(lane, call).await,

        (Scatter, Knomial) => scatter::knomial::run(lane, call).await,
        (Scatter | Scatterv, _) => scatter::linear::run(lane, call).await,

        (Alltoall, Bruck) => alltoall::bruck::run(lane, call).await,
        (Alltoall | Alltoallv, _) => alltoall::pairwise::run(lane, call).await,
        (AlltoallInPlace, _) => alltoall::shift::run(lane, call).await,
    }
}

/// Carries out any collective in a team of one rank.
async fn alone(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    let (input, output) = (call.input.get(0), call.output.get(0));
    if call.collective.folds() && call.collective != Collective::ExclusiveScan {
        // This cannot be a copy, because a logical operator turns even a single value into 0 or 1.
        lane.fold(&[Part { span: input, ranks: 1 }], output).await;
        return Ok(());
    }
    lane.keep(input, output).await
}
