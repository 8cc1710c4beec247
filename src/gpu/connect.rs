//! A team's first collective on a GPU: finding out how its ranks can reach each other.

use std::collections::HashMap;
use std::hash::Hash;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::CUdevice_attribute::*;

use super::device::Device;
use super::issuer::Issuer;
use super::layout::Layout;
use crate::config::{GpuChoice, PodSize};
use crate::digest;
use crate::error::{Error, Fallible};
use crate::gpu::cuda::failure;
use crate::gpu::nccl::{self, Communicator, UniqueId};
use crate::pattern::Hosts;
use crate::team::Operation;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Whereabouts {
    /// A digest of its computer and its place on the bus. NCCL tells GPUs apart by that, so the
    /// instances that MIG makes of one count as one.
    gpu: u64,
    /// A digest of `NCCL_HOSTID`. NCCL refuses ranks that agree on this and the GPU.
    nccl_host: u64,
    host: u64,
    process: u64,
    has_nccl: u16,
    can_split: u16,
    has_heirloom: u32,
}

impl Whereabouts {
    /// Adds what only the device knows.
    fn on(self, device: &Device, spans_machines: bool) -> Fallible<Whereabouts> {
        let mut gpu = self.gpu;
        for part in [
            CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
            CU_DEVICE_ATTRIBUTE_PCI_BUS_ID,
            CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
        ] {
            let number =
                device.context().attribute(part).map_err(failure("identifying the GPU"))?;
            gpu = digest::chain(gpu, number);
        }
        let nccl = nccl::load_as_chosen(&device.config, device.context(), spans_machines)?;
        Ok(Whereabouts {
            gpu,
            nccl_host: digest::chain(1, std::env::var_os("NCCL_HOSTID")),
            has_nccl: nccl.is_some().into(),
            can_split: nccl.is_some_and(|nccl| nccl.can_split()).into(),
            ..self
        })
    }
}

impl Operation<'_> {
    /// Makes a communicator if the team is to have one. No rank enters NCCL until all have it.
    pub(super) async fn connect(&self, issuer: &Issuer) -> Fallible<Layout> {
        let (team, config) = (self.team, &self.team.context.config);
        let descent = self.receive_heirloom(issuer).await?;
        let own = Whereabouts {
            gpu: digest::chain(1, team.context.info.borrow().computer()),
            host: digest::chain(1, (&team.context.info.borrow().machine, &config.host)),
            process: team.process(),
            has_heirloom: descent.is_some().into(),
            ..Whereabouts::zeroed()
        };
        let spans_machines = team.spans_machines();
        let own = issuer.ask(move |device| own.on(device, spans_machines)).await?;
        let all = self.allgather(own).await?;

        let sharers = |pods: &Hosts| {
            twins(
                all.iter().enumerate().map(|(rank, it)| (pods.place(rank).0, it.gpu, it.nccl_host)),
            )
        };
        let suits_nccl = |pods: &Hosts| {
            all.iter().all(|it| it.has_nccl != 0)
                && (config.gpu == GpuChoice::Nccl || sharers(pods).is_none())
        };
        let whole = Hosts::new(all.iter().map(|_| ()));
        let pods = match config.pod_size {
            PodSize::Auto if suits_nccl(&whole) => whole,
            PodSize::Auto | PodSize::Host => Hosts::new(all.iter().map(|it| it.host)),
            PodSize::Ranks(size) => Hosts::new((0..all.len()).map(|rank| rank / size)),
        };
        let is_whole = pods.count() == 1;
        let has_nccl = suits_nccl(&pods) && (is_whole || pods.count() < all.len());
        let inherits = has_nccl && is_whole && all.iter().all(|it| it.has_heirloom != 0);
        issuer.ask(move |device| device.take_over(descent.filter(|_| inherits))).await?;
        if has_nccl && !inherits {
            self.connect_nccl(issuer, &pods, sharers(&pods)).await?;
        }
        if !is_whole {
            // A pod's communicator is of no use to a successor.
            team.gpu.estate.take();
        }
        let mut precedence = Vec::from_iter(0..all.len());
        precedence.sort_by_key(|&rank| (all[rank].process, all[rank].gpu));
        Ok(Layout {
            has_nccl,
            can_split: has_nccl && is_whole && all.iter().all(|it| it.can_split != 0),
            pods: (!is_whole).then_some(pods),
            shares_a_gpu_in_a_process: twins(all.iter().map(|it| (it.process, it.gpu))).is_some(),
            shares_a_process: twins(all.iter().map(|it| it.process)).is_some(),
            precedence,
        })
    }

    /// Gives each of `pods` a communicator.
    async fn connect_nccl(
        &self,
        issuer: &Issuer,
        pods: &Hosts,
        sharers: Option<[usize; 2]>,
    ) -> Fallible {
        let load = |device: &Device| nccl::load(device.config.nccl_library.as_deref());
        let (pod, rank) = pods.place(self.team.rank);
        let id = match rank {
            0 => issuer.ask(move |device| Ok(load(device)?.unique_id()?)).await?,
            _ => UniqueId::zeroed(),
        };
        let (id, size) = (self.allgather(id).await?[pods.members(pod)[0]], pods.members(pod).len());
        let connect = issuer.ask(move |device| {
            let (nccl, context) = (load(device)?, device.context());
            match (
                Communicator::connect(nccl, context, id, (rank, size), &device.is_stopped),
                sharers,
            ) {
                (Err(refusal), Some(ranks)) if refusal.is_invalid_usage => Err(shared_gpu(ranks))?,
                (connected, _) => device.communicator.set(connected?),
            }
            Ok(())
        });
        connect.await
    }
}

/// Two ranks with the same key.
fn twins(keys: impl Iterator<Item: Hash + Eq>) -> Option<[usize; 2]> {
    let mut seen = HashMap::new();
    keys.enumerate().find_map(|(rank, key)| Some([seen.insert(key, rank)?, rank]))
}

fn shared_gpu([first, second]: [usize; 2]) -> Error {
    Error::unavailable(
        "NCCL",
        format!(
            "ranks {first} and {second} share a GPU, which it refuses. Set UNISONO_GPU to auto, \
             or, for testing, give each rank's process its own value of NCCL_HOSTID"
        ),
    )
}
