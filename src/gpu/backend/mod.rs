//! The backends for device memory. Each implements [`Backend`] over a [`GpuContext`].
//!
//! To add one, give it a row in `select/backends.rs`, let `select/gpu.rs` choose it, and add its
//! file and its arm of [`run`] here. If a caller can enqueue it on a stream, `enqueue.rs` must know
//! how to launch it too. One that needs no meeting on the host is a
//! [`StreamBackend`](super::stream_backend::StreamBackend) instead.

mod context;
mod gpu_lock;
mod host_staging;
mod native;
mod nccl;
mod pods;

pub(super) use context::GpuContext;

use crate::coll::Backend;
use crate::error::Fallible;
use crate::select::Implementation;

/// Carries out the context's call with the backend that the selector has chosen.
pub(super) async fn run(context: &GpuContext<'_>, chosen: Implementation) -> Fallible {
    let call = &context.call.call;
    match chosen {
        Implementation::Nccl => nccl::Nccl.run(context, call, chosen).await,
        Implementation::Messages(_) => native::Native.run(context, call, chosen).await,
        Implementation::Pods(_) => Box::pin(pods::Pods.run(context, call, chosen)).await,
        Implementation::HostStaging => host_staging::HostStaging.run(context, call, chosen).await,
        _ => unreachable!("{chosen} was chosen for device memory"),
    }
}
