//! A [permute](crate::gpu::permute) on the native path.

use std::sync::Arc;

use futures::future::join;

use super::context::DeviceContext;
use super::message::Link;
use crate::coll::{CollectiveContext, Operation};
use crate::error::Fallible;
use crate::gpu::permute::{GpuPermute, GpuStep};
use crate::gpu::topology::GpuTopology;
use crate::permute::Exchange;

/// Puts the whole permute on the team's stream.
pub(crate) async fn permute(
    (host, link, topology): (&Operation<'_>, Link<'_>, &GpuTopology),
    context: &DeviceContext<'_, '_>,
    permute: &Arc<GpuPermute>,
) -> Fallible {
    let (Link { thread, extents, .. }, [input, output]) = (link, permute.arrays);
    if permute.schedule.exchange == Exchange::Direct
        && !permute.schedule.is_local
        // A kernel is sure to reach only the memory of its own context.
        && topology.is_one_context
    {
        let own = thread.call(move |it| Ok(it.peer_memory.export(it.address(extents, input))));
        let inputs = host.allgather(own.await?).await?;
        let permute = permute.clone();
        // SAFETY: the operation keeps its buffers, and the ranks have compared their calls.
        thread.submit(move |it| unsafe { it.permute_from_peers(extents, &permute, &inputs) });
        return Ok(());
    }
    let areas @ [.., scratch] = [input, output, context.scratch(permute.scratch)?];
    let launch = |steps: &[GpuStep]| {
        let (permute, steps) = (permute.clone(), steps.to_vec());
        // SAFETY: the operation keeps its buffers.
        thread.launch(move |device, stream| unsafe {
            device.launch_steps(stream, (&permute, extents, areas), &steps)
        });
    };
    let (mut previous, mut unpacking) = (Vec::new(), &permute.own[..]);
    for round in &permute.rounds {
        let [sends, receives] = round.transfers(areas);
        // A peer may still be reading this slot for the round before the previous one.
        for &(_, block) in &sends {
            context.wait_for_readers(block).await;
        }
        launch(&round.before);
        let sends = sends.into_iter().map(|(peer, block)| context.send(peer, block));
        let receives = receives.into_iter().map(|(peer, block)| context.recv(peer, block));
        for transfer in std::mem::replace(&mut previous, sends.chain(receives).collect()) {
            transfer.await?;
        }
        launch(std::mem::replace(&mut unpacking, &round.after));
    }
    for transfer in previous {
        transfer.await?;
    }
    // The last steps may write where the blocks were sent from.
    join(context.wait_for_readers(output), context.wait_for_readers(scratch)).await;
    launch(unpacking);
    Ok(())
}
