//! The backend that gives a collective to NCCL.

use super::context::GpuContext;
use super::gpu_lock::GpuLock;
use crate::buffer::Blocks;
use crate::call::{Call, Collective};
use crate::coll::{Backend, Operation};
use crate::error::{Fallible, Fault};
use crate::gpu::nccl::Plan;
use crate::select::Implementation;

pub(super) struct Nccl;

impl Backend<GpuContext<'_>> for Nccl {
    async fn run(&self, context: &GpuContext<'_>, _: &Call, _: Implementation) -> Fallible {
        let (thread, is_registered) = (context.link.thread, context.is_registered);
        if context.call.has_pairwise_lengths() {
            compare_lengths(&context.host, &context.call.nccl_plan()).await?;
        }
        if let Some(enqueued) = &context.enqueued {
            return thread.wait_for_point(&enqueued.end).await;
        }
        // If another rank's kernel is on its stream already, the order can no longer be chosen.
        let _lock =
            if context.is_enqueued_anywhere { None } else { GpuLock::acquire(context).await? };
        let call = context.call.clone();
        // SAFETY: the operation keeps its buffers, and the ranks have compared their calls.
        thread.launch(move |device, stream| unsafe {
            match is_registered {
                true => device.launch_registered(stream, &call),
                false => device.launch(stream, &call),
            }
        });
        thread.synchronize().await
    }
}

/// Checks the blocks whose length only their two ends know. The fingerprint does not cover those,
/// and NCCL would hang or overrun a buffer if they differed.
async fn compare_lengths(host: &Operation<'_>, plan: &Plan) -> Fallible {
    let (sent, expected) = plan.lengths();
    let outgoing = host.memory.scratch_from(bytemuck::cast_slice(&sent))?;
    let incoming = host.memory.scratch(outgoing.len)?;
    let [input, output] = [outgoing, incoming].map(|it| Blocks::even(it, size_of::<usize>()));
    host.run(&Call::moving(Collective::Alltoall, 0, input, output)).await?;
    let sent: Vec<usize> = bytemuck::pod_collect_to_vec(&host.memory.read(incoming));
    if let Some(peer) = (0..sent.len()).find(|&peer| sent[peer] != expected[peer]) {
        return Err(Fault::Length { peer, sent: sent[peer], expected: expected[peer] }.into());
    }
    // Only after this barrier is it known that no other pair of ranks differs either.
    host.agree().await
}
