//! Collectives over *pods*: groups of GPUs with fast links among them, such as an NVLink domain.
//!
//! This is the host's [hierarchy](TwoLevel) with pods in the place of hosts, so a long call goes
//! through it in overlapping chunks. Nothing here needs a GPU, and the simulator tests it. With `P`
//! ranks in a pod, an allreduce of `S` bytes has three forms, of which only the first is new:
//!
//! | Form | In the pod | Between pods | In the pod |
//! |---|---|---|---|
//! | replicate | allreduce | each of `P` ranks allreduces `S` | |
//! | split | reduce_scatter | each of `P` ranks allreduces `S / P` | allgather |
//! | coalesce | reduce | one rank allreduces `S` | broadcast |

use crate::buffer::{Blocks, Span};
use crate::call::Call;
use crate::call::Collective::*;
use crate::coll::CollectiveContext;
use crate::coll::hier::{Exchange, IntraHost, TwoLevel, pipeline};
use crate::error::Fallible;
use crate::select::{HierarchyForm, PodAllreduce};

/// Runs the call of `pods` in the `form` that the selector has chosen for it.
pub(crate) async fn run(
    pods: &TwoLevel<'_, impl CollectiveContext, impl IntraHost>,
    form: PodAllreduce,
) -> Fallible {
    if form != PodAllreduce::Replicate {
        let is_coalesced = form == PodAllreduce::Coalesce;
        let form =
            if is_coalesced { HierarchyForm::SingleLeader } else { HierarchyForm::MultiLeader };
        return pods.run(form).await;
    }
    // Every position folds the same values in the same order, so all ranks get the same bits.
    let (input, output) = (pods.call.input.whole, pods.call.output.whole);
    let (len, chunks) = pods.pieces(input.len, 1);
    let chunk = |vector: Span, index| Blocks::single(vector.piece(index, len));
    let (position, sum) = (pods.place().1, |index| chunk(output, index));
    let exchange = |segment| Exchange { position, leaders: 1, segment };
    pipeline(
        (chunks, pods.depth),
        async |index| pods.intra_host(Allreduce, 0, chunk(input, index), sum(index)).await,
        async |index| pods.inter_host(exchange(index), Allreduce, 0, sum(index), sum(index)).await,
        async |_| Ok(()),
    )
    .await
}

/// The hierarchy asks a pod of `size` ranks for collectives with counts. This returns the
/// collective without counts that does the same, if there is one, because NCCL is fastest at those.
///
/// All ranks of the pod must reach the same answer. So this looks only at what they agree on: the
/// even blocks of a vector that the hierarchy has cut, and that it gathers in place.
pub(crate) fn without_counts(call: &Call, size: usize) -> Option<Call> {
    let blocks = match call.collective {
        ReduceScatterv => &call.input,
        Allgatherv => &call.output,
        _ => return None,
    };
    let (whole, first) = (blocks.whole, blocks.get(0));
    let (are_equal, is_one_block) = (first.len * size == whole.len, first == whole);
    let (input, output) = (call.input.clone(), call.output.clone());
    let (collective, input, output) = match call.collective {
        _ if !blocks.is_even() => return None,
        ReduceScatterv if are_equal => (ReduceScatter, input, output),
        ReduceScatterv if is_one_block => (Reduce, Blocks::single(whole), output),
        Allgatherv if are_equal => (Allgather, input, output),
        Allgatherv if is_one_block => (Broadcast, Blocks::single(whole), Blocks::single(whole)),
        _ => return None,
    };
    Some(Call { collective, input, output, root: 0, ..*call })
}
