//! Letting one team at a time into NCCL on each GPU.
//!
//! NCCL's kernels spin until their peers arrive. If two teams launched on the same GPUs in
//! different orders, each could keep the other from starting. Users may await different teams'
//! calls in any order, so a team takes a lock on each of its GPUs before it launches.

use std::cell::Cell;
use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::context::GpuContext;
use crate::engine::until;
use crate::error::Fallible;

/// The ordinals of the GPUs that a team of this process has locked.
static LOCKED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

pub(super) struct GpuLock(usize);

impl GpuLock {
    /// Returns once every rank of the team holds the lock of its GPU. This is collective.
    pub async fn acquire(context: &GpuContext<'_>) -> Fallible<Option<GpuLock>> {
        let GpuContext { host, topology, call, .. } = context;
        // NCCL can be forced to accept such ranks, which would wait for each other's lock.
        if topology.shares_a_gpu_in_a_process {
            return Ok(None);
        }
        let gpu = call.locations[0].stream.context().ordinal();
        let lock = GpuLock::try_acquire(gpu);
        if !host.allgather(u8::from(lock.is_some())).await?.contains(&0) {
            return Ok(lock);
        }
        drop(lock);
        // There is contention. All teams now lock their GPUs in the same order, which cannot
        // deadlock.
        let lock = Cell::new(None);
        for &rank in &topology.lock_order {
            if rank == host.group.rank {
                until(|| GpuLock::try_acquire(gpu).map(|it| lock.set(Some(it))).is_some()).await;
            }
            host.agree().await?;
        }
        Ok(lock.into_inner())
    }

    fn try_acquire(gpu: usize) -> Option<GpuLock> {
        LOCKED.lock().insert(gpu).then(|| GpuLock(gpu))
    }
}

impl Drop for GpuLock {
    fn drop(&mut self) {
        LOCKED.lock().remove(&self.0);
    }
}
