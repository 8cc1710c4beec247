//! What a backend is given for one call on device memory.

use std::sync::Arc;

use crate::coll::Operation;
use crate::gpu::call::GpuCall;
use crate::gpu::native::Link;
use crate::gpu::timeline::Enqueued;
use crate::gpu::topology::GpuTopology;

/// When a backend runs, all ranks are known to be making the same call, and unless the call is
/// enqueued its buffers are ready. The buffers are kept for as long as the GPU may use them.
pub(crate) struct GpuContext<'a> {
    /// Runs collectives on host memory as parts of this call.
    pub host: Operation<'a>,
    pub link: Link<'a>,
    pub call: &'a Arc<GpuCall>,
    pub topology: &'a GpuTopology,
    /// Present if this rank's caller has put the call on its own stream.
    pub enqueued: Option<Enqueued>,
    pub is_enqueued_anywhere: bool,
    /// Whether all ranks meet NCCL's conditions for registered memory.
    pub is_registered: bool,
}
