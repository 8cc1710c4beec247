//! Collectives over *pods*: groups of GPUs that are close to each other, and far from the rest.
//!
//! A pod takes the part of a host in the [levels](TwoLevel), so a long call goes through them in
//! overlapping chunks. With `P` ranks in a pod, an allreduce of `S` bytes has three forms:
//!
//! | Form | In the pod | On the rails | In the pod |
//! |---|---|---|---|
//! | replicate | allreduce | each of `P` allreduces `S` | |
//! | split | reduce_scatter | each of `P` allreduces `S / P` | allgather |
//! | coalesce | reduce | one allreduces `S` | broadcast |

use super::{IntraHost, TwoLevel, pipeline};
use crate::buffer::{Blocks, Span};
use crate::call::Call;
use crate::call::Collective::*;
use crate::coll::CollectiveContext;
use crate::config::PodAllreduce;
use crate::error::Fallible;
use crate::select::HierarchyForm;

/// Up to this size a step costs more than the bytes that replicating adds.
const SHORT: usize = 1 << 20;

impl<T: CollectiveContext, W: IntraHost> TwoLevel<'_, T, W> {
    /// The call must be one that all rails [serve](HierarchyForm::serves), and must not have to fold once.
    pub async fn run_on_pods(self, form: PodAllreduce) -> Fallible {
        let intra_host = Pod { size: self.width(), inner: self.intra_host };
        let TwoLevel { context, ranks, rank, hosts, rules, call, is_mean, slice, pools, .. } = self;
        let pods = TwoLevel {
            context,
            intra_host,
            ranks,
            rank,
            hosts,
            rules,
            call,
            is_mean,
            slice,
            pools,
        };
        let is_short = call.input.whole.len <= SHORT;
        let replicates = form == PodAllreduce::Replicate || form == PodAllreduce::Auto && is_short;
        match call.collective {
            Allreduce if replicates && hosts.is_even() => pods.replicate().await,
            Allreduce if form == PodAllreduce::Coalesce => {
                pods.run(HierarchyForm::SingleLeader).await
            }
            _ => pods.run(HierarchyForm::MultiLeader).await,
        }
    }

    /// All rails fold the same values in the same order, so all ranks get the same bits.
    async fn replicate(&self) -> Fallible {
        let (input, output) = (self.call.input.whole, self.call.output.whole);
        let (len, chunks) = self.pieces(input.len, 1);
        let chunk = |vector: Span, index| Blocks::single(vector.piece(index, len));
        let (rail, sum) = (self.place().1, |index| chunk(output, index));
        pipeline(
            chunks,
            async |index| self.intra_host(Allreduce, 0, chunk(input, index), sum(index)).await,
            async |index| self.inter_host(rail, Allreduce, 0, sum(index), sum(index)).await,
            async |_| Ok(()),
        )
        .await
    }
}

/// The levels ask for forms with counts. This runs the plain collective where one means the same,
/// as NCCL has its best algorithms for those.
struct Pod<W> {
    inner: W,
    size: usize,
}

impl<W: IntraHost> IntraHost for Pod<W> {
    async fn run(&self, call: &Call) -> Fallible {
        self.inner.run(self.plain(call).as_ref().unwrap_or(call)).await
    }
}

impl<W> Pod<W> {
    /// The ranks of a pod come to the same answer, so this looks only at what they agree on: the
    /// even blocks of a vector that the levels have cut, and that they gather in place.
    fn plain(&self, call: &Call) -> Option<Call> {
        let blocks = match call.collective {
            ReduceScatterv => &call.input,
            Allgatherv => &call.output,
            _ => return None,
        };
        let (whole, first) = (blocks.whole, blocks.get(0));
        let (fills, is_whole) = (first.len * self.size == whole.len, first == whole);
        let (input, output) = (call.input.clone(), call.output.clone());
        let (collective, input, output) = match call.collective {
            _ if !blocks.is_even() => return None,
            ReduceScatterv if fills => (ReduceScatter, input, output),
            ReduceScatterv if is_whole => (Reduce, Blocks::single(whole), output),
            Allgatherv if fills => (Allgather, input, output),
            Allgatherv if is_whole => (Broadcast, Blocks::single(whole), Blocks::single(whole)),
            _ => return None,
        };
        Some(Call { collective, input, output, root: 0, ..*call })
    }
}
