//! The backend for a team that is divided into [pods](crate::gpu::pod_forms). Between pods it takes
//! the native path. Inside a pod it uses NCCL if the pod has a communicator, or else the native
//! path.

use super::context::GpuContext;
use super::gpu_lock::GpuLock;
use crate::call::Call;
use crate::coll::hier::{IntraHost, ScratchPool, Subset, TwoLevel};
use crate::coll::{Backend, algo};
use crate::error::Fallible;
use crate::gpu::cuda::{gpu_error, is_idle};
use crate::gpu::native::{DeviceContext, run_on_device};
use crate::gpu::pod_forms;
use crate::gpu::thread::Polling;
use crate::select::{FEW_STEPS, Implementation, Link, Network, message_algorithm};

/// The most that a rank sends to other pods at a time.
const CHUNK: usize = 8 << 20;

pub(super) struct Pods;

impl Backend<GpuContext<'_>> for Pods {
    async fn run(&self, context: &GpuContext<'_>, call: &Call, chosen: Implementation) -> Fallible {
        let Implementation::Pods(form) = chosen else { unreachable!("{chosen}") };
        let (group, topology) = (context.host.group, context.topology);
        let _lock = if topology.has_nccl { GpuLock::acquire(context).await? } else { None };
        let steps = async |device: &DeviceContext<'_, '_>| {
            let pods = TwoLevel {
                context: device,
                intra_host: Pod { context, device, scratch: ScratchPool::default() },
                ranks: &Vec::from_iter(0..group.size()),
                rank: group.rank,
                hosts: &topology.pods,
                rules: &FEW_STEPS,
                link: Link::LOOPBACK,
                call,
                is_mean: context.call.is_mean(),
                slice: CHUNK,
                depth: 1,
                pools: &Default::default(),
            };
            pod_forms::run(&pods, form).await
        };
        // An NCCL kernel can block this rank's CUDA calls until the rest of its pod arrives. By
        // then its transfers of earlier chunks must have ended, or the pods could wait in a cycle.
        let completes_transfers = topology.has_nccl;
        run_on_device(
            (context.link, context.call, context.host.fingerprint),
            completes_transfers,
            steps,
        )
        .await
    }
}

/// Runs the collectives inside this rank's pod.
struct Pod<'a, 'g, 'r> {
    context: &'a GpuContext<'g>,
    device: &'a DeviceContext<'a, 'r>,
    scratch: ScratchPool,
}

impl IntraHost for Pod<'_, '_, '_> {
    async fn run(&self, call: &Call) -> Fallible {
        let GpuContext { link, call: gpu_call, topology, .. } = *self.context;
        let (pod, position) = topology.pods.place(link.group.rank);
        let members = topology.pods.members(pod);
        let call = pod_forms::without_counts(call, members.len()).unwrap_or_else(|| call.clone());
        if !topology.has_nccl {
            let (place, in_team) = ((position, members.len()), |position: usize| members[position]);
            let pod = Subset::new(self.device, (0, 1), place, &in_team, &self.scratch);
            let call = Call { folds_once: gpu_call.is_mean(), ..call };
            let network = Network::new(Link::LOOPBACK, members.len());
            let algorithm = message_algorithm(&FEW_STEPS, &call, &network, 0);
            return Box::pin(algo::run(&pod, &call, algorithm)).await;
        }
        // NCCL has a stream of its own, so the host orders it with the team's stream.
        let (plan, gpu_call) =
            (gpu_call.nccl_plan_for(&call, position, members.len()), gpu_call.clone());
        link.thread.synchronize().await?;
        link.thread.submit(move |device| {
            let stream = device.pod_stream.clone();
            // SAFETY: the operation keeps its buffers, and the ranks have compared their calls.
            unsafe { device.launch_plan(&stream, &gpu_call, gpu_call.extents, &plan) }
        });
        let finished = link.thread.poll(Polling::Spin, |shared| {
            let device = shared.lock()?;
            device.check()?;
            Ok(is_idle(&device.pod_stream).map_err(gpu_error)?.then_some(()))
        });
        finished.await
    }
}
