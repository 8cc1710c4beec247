//! The start of a team's first collective on a GPU: the ranks compare their devices, and create an
//! NCCL communicator if the team is to have one. No rank enters NCCL before all are known to have
//! it.

use bytemuck::Zeroable;
use cudarc::driver::sys::CUcontext;
use cudarc::driver::sys::CUdevice_attribute::*;
use futures::channel::oneshot;

use super::communicator::{ParentCommunicator, PendingCommunicator, Shrink};
use super::cuda::{failure, gpu_error, make_current};
use super::device::Device;
use super::nccl::{self, Communicator, UniqueId};
use super::thread::{LaunchThread, Polling};
use super::topology::{DeviceInfo, GpuTopology, process_id};
use crate::coll::Operation;
use crate::digest;
use crate::error::{Error, Fallible};
use crate::group::Group;

/// `context` is the CUDA context of the team's buffers.
pub(super) async fn connect(
    host: &Operation<'_>,
    thread: &LaunchThread,
    context: CUcontext,
    parent: Option<ParentCommunicator>,
) -> Fallible<GpuTopology> {
    let (group, local) = (host.group, &host.group.local);
    let (has_parent, shrink) = match parent {
        Some(it) => (receive(thread, it.pending).await? && it.context == context, it.shrink),
        None => (false, None),
    };
    let own = DeviceInfo {
        gpu: digest::chain(1, local.info.borrow().computer()),
        nccl_host: digest::chain(1, std::env::var_os("NCCL_HOSTID")),
        host: digest::chain(1, (&local.info.borrow().machine, &local.config.host)),
        process: process_id(group),
        has_parent_communicator: has_parent.into(),
        ..DeviceInfo::zeroed()
    };
    let spans_machines = spans_machines(group);
    let own = thread.call(move |device| complete_info(own, device, spans_machines)).await?;
    let all = host.allgather(own).await?;
    let topology = GpuTopology::new(&all, local.config.gpu, local.config.pod_size);

    let inherits = topology.inherits_communicator;
    let inherited = thread.call(move |device| {
        match (device.inherited.take().filter(|_| inherits), shrink) {
            (Some(old), Some(Shrink { rank, lost })) => {
                device.communicator.set(old.shrink(rank, &lost)?)
            }
            (Some(child), None) => device.communicator.set(child),
            (None, _) => {}
        }
        // Dropping the parent's communicator may have made another GPU's context current.
        Ok(make_current(device.context()).map_err(gpu_error)?)
    });
    inherited.await?;
    if topology.has_nccl && !inherits {
        create_communicators(host, thread, &topology).await?;
    }
    if topology.pods.count() > 1 {
        // A pod's communicator is of no use to the team that follows a `shrink`.
        thread.revoked_communicator.take();
    }
    Ok(topology)
}

/// Whether the job has ranks on other machines, or may get some.
pub(super) fn spans_machines(group: &Group) -> bool {
    group.local.info.borrow().port.is_some()
}

/// Waits for the parent's thread to hand its communicator over. Returns false if it has none.
async fn receive(thread: &LaunchThread, mut pending: PendingCommunicator) -> Fallible<bool> {
    let received = thread.poll(Polling::Spin, move |shared| {
        let mut device = shared.lock()?;
        Ok(match pending.0.try_recv() {
            Ok(None) => None,
            Ok(Some(mut communicator)) => {
                communicator.is_stopped = device.is_stopped.clone();
                device.inherited = Some(communicator);
                Some(true)
            }
            Err(oneshot::Canceled) => Some(false),
        })
    });
    received.await
}

/// Adds what only CUDA and NCCL know.
fn complete_info(info: DeviceInfo, device: &Device, spans_machines: bool) -> Fallible<DeviceInfo> {
    let mut gpu = info.gpu;
    for part in [
        CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
        CU_DEVICE_ATTRIBUTE_PCI_BUS_ID,
        CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
    ] {
        let number = device.context().attribute(part).map_err(failure("identifying the GPU"))?;
        gpu = digest::chain(gpu, number);
    }
    let nccl = nccl::load_as_chosen(&device.config, device.context(), spans_machines)?;
    let (has_nccl, can_split) = (nccl.is_some(), nccl.is_some_and(|nccl| nccl.can_split()));
    Ok(DeviceInfo { gpu, has_nccl: has_nccl.into(), can_split: can_split.into(), ..info })
}

/// Creates one communicator for each pod, from an id that the pod's first rank makes.
async fn create_communicators(
    host: &Operation<'_>,
    thread: &LaunchThread,
    topology: &GpuTopology,
) -> Fallible {
    let load = |device: &Device| nccl::load(device.config.nccl_library.as_deref());
    let ((pod, rank), conflict) = (topology.pods.place(host.group.rank), topology.nccl_conflict);
    let id = match rank {
        0 => thread.call(move |device| Ok(load(device)?.unique_id()?)).await?,
        _ => UniqueId::zeroed(),
    };
    let members = topology.pods.members(pod);
    let (id, place) = (host.allgather(id).await?[members[0]], (rank, members.len()));
    let created = thread.call(move |device| {
        let (nccl, context) = (load(device)?, device.context());
        match (Communicator::connect(nccl, context, id, place, &device.is_stopped), conflict) {
            (Err(error), Some(ranks)) if error.is_invalid_usage() => Err(shared_gpu(ranks))?,
            (created, _) => device.communicator.set(created?),
        }
        Ok(())
    });
    created.await
}

fn shared_gpu([first, second]: [usize; 2]) -> Error {
    let problem = format!(
        "ranks {first} and {second} share a GPU, which it refuses. Set UNISONO_GPU to auto, \
         or, for testing, give each rank's process its own value of NCCL_HOSTID"
    );
    Error::unavailable("NCCL", problem)
}
