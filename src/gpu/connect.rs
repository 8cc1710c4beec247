//! The start of a team's first collective on a GPU: the ranks compare their devices, and create an
//! NCCL communicator if the team is to have one. No rank enters NCCL before all are known to have
//! it.

use std::sync::Once;

use bytemuck::Zeroable;
use cudarc::driver::sys::CUdevice_attribute::*;

use super::cuda::failure;
use super::device::Device;
use super::nccl::{self, UniqueId};
use super::thread::LaunchThread;
use super::topology::{DeviceInfo, GpuTopology, process_id};
use crate::coll::Operation;
use crate::config::{GpuChoice, PodSize};
use crate::digest;
use crate::error::{Error, Fallible};
use crate::group::Group;

pub(super) async fn connect(host: &Operation<'_>, thread: &LaunchThread) -> Fallible<GpuTopology> {
    let (group, local) = (host.group, &host.group.local);
    let own = DeviceInfo {
        gpu: digest::chain(1, local.info.borrow().computer()),
        nccl_host: digest::chain(1, std::env::var_os("NCCL_HOSTID")),
        host: digest::chain(1, (&local.info.borrow().machine, &local.config.host)),
        machine: digest::chain(1, &local.info.borrow().machine),
        has_network: local.info.borrow().has_network.into(),
        process: process_id(group),
        shares_memory: (0..group.size())
            .filter_map(|it| group.peer(it))
            .all(|it| it.shm_peer().is_some())
            .into(),
        ..DeviceInfo::zeroed()
    };
    let spans_machines = spans_machines(group);
    let own = thread.call(move |device| complete_info(own, device, spans_machines)).await?;
    let all = host.allgather(own).await?;
    let topology = GpuTopology::new(&all, local.config.gpu, local.config.pod_size);
    if topology.lacks_network {
        report_no_network(group)?;
    }
    if topology.has_nccl {
        create_communicators(host, thread, &topology).await?;
    }
    Ok(topology)
}

/// Says what a team on several machines loses, once for a process. It is an error if the settings ask
/// for NCCL across the whole team.
fn report_no_network(group: &Group) -> Fallible {
    static SAID: Once = Once::new();
    let cause = "NCCL neither authenticates nor encrypts, so it crosses between machines only if every \
                 rank names a trusted network in UNISONO_NETWORK, and UNISONO_ENCRYPT is not true";
    match (group.local.config.gpu, group.local.config.pod_size) {
        (GpuChoice::Nccl, PodSize::Auto) => Err(Error::unavailable("NCCL", cause))?,
        (GpuChoice::Native, _) => {}
        _ if group.rank == 0 => SAID.call_once(|| {
            group.executor().log.warn(format!(
                "between machines, the GPUs' data goes through host memory and TCP. There the job loses \
                 NCCL, RDMA and GPUDirect, and it stages enqueued calls whole on the host. \
                 {cause}"
            ));
        }),
        _ => {}
    }
    Ok(())
}

/// Whether the job has ranks on other machines, or may get some.
pub(super) fn spans_machines(group: &Group) -> bool {
    !group.local.info.borrow().ips.is_empty()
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
    Ok(DeviceInfo {
        gpu,
        context: device.context().cu_ctx().addr() as u64,
        has_nccl: nccl.is_some().into(),
        ..info
    })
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
        match (nccl.connect(context, id, place, &device.is_stopped), conflict) {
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
         or, for testing, set NCCL_MULTI_RANK_GPU_ENABLE=1 (NCCL 2.30 or later) \
         or give each rank's process its own value of NCCL_HOSTID"
    );
    Error::unavailable("NCCL", problem)
}
