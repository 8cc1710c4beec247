//! A [permute](crate::gpu::permute) on the native path.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use futures::future::join;

use super::context::DeviceContext;
use super::message::Link;
use crate::coll::{CollectiveContext, Operation};
use crate::error::Fallible;
use crate::gpu::cuda::ExportedAddress;
use crate::gpu::permute::{GpuPermute, GpuStep};
use crate::gpu::topology::process_id;
use crate::permute::Exchange;

/// What each rank tells the others about its input array.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct InputInfo {
    /// A rank whose input nobody reads exports a probe, so that the one trial covers all pairs.
    address: ExportedAddress,
    process: u64,
    context: u64,
}

/// Puts the whole permute on the team's stream.
pub(crate) async fn permute(
    (host, link): (&Operation<'_>, Link<'_>),
    context: &DeviceContext<'_, '_>,
    permute: &Arc<GpuPermute>,
) -> Fallible {
    let (Link { thread, extents, .. }, [input, output]) = (link, permute.arrays);
    if permute.schedule.exchange == Exchange::Direct
        && !permute.schedule.is_local
        && let Some(inputs) = exchange_inputs(host, link, permute).await?
    {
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

/// Returns the address of each rank's input, unless some rank's kernels could not read one of them.
async fn exchange_inputs(
    host: &Operation<'_>,
    Link { group, thread, routes, extents }: Link<'_>,
    permute: &GpuPermute,
) -> Fallible<Option<Vec<ExportedAddress>>> {
    let (input, is_read) = (permute.arrays[0], !permute.schedule.sends.is_empty());
    let process = process_id(group);
    let own = thread.call(move |device| {
        let address = match is_read {
            true => device.export(device.address(extents, input))?,
            false => device.export_probe()?,
        };
        Ok(InputInfo { address, process, context: device.context().cu_ctx().addr() as u64 })
    });
    let all = host.allgather(own.await?).await?;
    // Within one process, a kernel is sure to reach only the memory of its own context.
    let can_read = |reader: &InputInfo, owner: &InputInfo| match reader.process == owner.process {
        true => reader.context == owner.context,
        false => owner.address.is_mappable(),
    };
    if !all.iter().all(|reader| all.iter().all(|owner| can_read(reader, owner))) {
        return Ok(None);
    }
    let inputs = Vec::from_iter(all.iter().map(|it| it.address));
    // The GPUs may still lack peer access, which a team finds out by trying once.
    if routes.can_all_map.get().is_none() {
        let inputs = inputs.clone();
        let trial = thread.call(move |device| {
            let mut mappable = inputs.iter().enumerate().filter(|(_, it)| it.is_mappable());
            Ok(mappable.all(|(peer, address)| device.import(address, peer).is_ok()))
        });
        let can_all_map = !host.allgather(u8::from(trial.await?)).await?.contains(&0);
        routes.can_all_map.get_or_init(|| can_all_map);
    }
    Ok((routes.can_all_map.get() == Some(&true)).then_some(inputs))
}
