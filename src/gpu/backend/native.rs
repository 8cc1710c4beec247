//! The backend that runs the host's message algorithms over the [native path](crate::gpu::native).

use super::context::GpuContext;
use crate::call::Call;
use crate::coll::{Backend, algo};
use crate::error::Fallible;
use crate::gpu::native::{self, DeviceContext, run_on_device};
use crate::select::Implementation;

pub(super) struct Native;

impl Backend<GpuContext<'_>> for Native {
    async fn run(&self, context: &GpuContext<'_>, call: &Call, chosen: Implementation) -> Fallible {
        let Implementation::Messages(algorithm) = chosen else { unreachable!("{chosen}") };
        let GpuContext { host, link, call: gpu_call, enqueued, .. } = context;
        // Only a permute that needs no other rank is enqueued without staging on the host.
        if let Some(enqueued) = enqueued {
            return link.thread.wait_for_point(&enqueued.end).await;
        }
        // The fold kernel has no weights, so a mean must be taken over all ranks at once.
        let call = Call { folds_once: call.folds_once || gpu_call.is_mean(), ..call.clone() };
        let steps = async |device: &DeviceContext<'_, '_>| match &gpu_call.permute {
            Some(permute) => {
                native::permute((host, *link, context.topology), device, permute).await
            }
            None => algo::run(device, &call, algorithm).await,
        };
        run_on_device((*link, gpu_call, host.fingerprint), false, steps).await
    }
}
