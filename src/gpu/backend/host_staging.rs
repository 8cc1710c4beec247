//! The backend that copies a call's buffers to pinned memory and runs the collective on the host.
//!
//! For short buffers that is quicker than launching kernels. It is also how a call without NCCL can
//! be enqueued: the user's stream makes both copies, and between them waits for the host.

use super::context::GpuContext;
use crate::call::Call;
use crate::coll::Backend;
use crate::error::Fallible;
use crate::gpu::cuda::PoolBuffer;
use crate::gpu::native::add_pinned;
use crate::gpu::timeline::Enqueued;
use crate::select::Implementation;

pub(super) struct HostStaging;

impl Backend<GpuContext<'_>> for HostStaging {
    async fn run(&self, context: &GpuContext<'_>, _: &Call, _: Implementation) -> Fallible {
        let thread = context.link.thread;
        if let Some(Enqueued { wait: Some(wait), end, .. }) = &context.enqueued {
            thread.wait_for_point(&wait.start).await?;
            run_on_host(context, &wait.staging).await?;
            wait.release();
            return thread.wait_for_point(end).await;
        }
        let call = context.call.clone();
        let copying = thread.call(move |device| {
            let stream = device.stream();
            // SAFETY: the operation keeps its buffers.
            unsafe { device.copy_to_staging(&stream, &call) }
        });
        let copied = thread.synchronize();
        let (staging, call) = (copying.await?, context.call.clone());
        copied.await?;
        run_on_host(context, &staging).await?;
        // SAFETY: the operation keeps its buffers, and these are their staging buffers.
        thread.launch(move |device, stream| unsafe {
            device.copy_from_staging(stream, &call, &staging)
        });
        thread.synchronize().await
    }
}

async fn run_on_host(context: &GpuContext<'_>, staging: &[PoolBuffer]) -> Fallible {
    let GpuContext { host, call, .. } = context;
    if call.is_empty {
        return Ok(());
    }
    let memory = host.group.executor().requests.new_memory();
    for (pinned, (_, len)) in staging.iter().zip(call.extents.0) {
        add_pinned(&memory, pinned, len);
    }
    let host = host.with_memory(&memory);
    match &call.permute {
        Some(permute) => host.permute(&permute.schedule, permute.arrays).await,
        None => host.run(&call.call).await,
    }
}
