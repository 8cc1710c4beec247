//! A team's first collective on a GPU: finding out how its ranks can reach each other.

use bytemuck::{Pod, Zeroable};

use super::device::Device;
use super::issuer::Issuer;
use crate::algo::{self, Algorithm, Choice, Method, Place};
use crate::call::{Call, Collective};
use crate::config::GpuChoice;
use crate::cuda::failure;
use crate::error::{Error, Fallible};
use crate::nccl::{self, Communicator, UniqueId};
use crate::sys::digest;
use crate::team::{Operation, Team};

/// Up to this size an allreduce takes one step in place of two, for more bytes.
const SHORT: usize = 1 << 20;
/// A step on a GPU takes as long as copying tens of megabytes there, so segments are long.
const SEGMENT: usize = 64 << 20;

/// The same on all ranks.
pub(super) struct Layout {
    has_nccl: bool,
    pub shares_a_process: bool,
    pub shares_a_gpu_in_a_process: bool,
    /// The ranks, in an order that any two teams agree on for the processes and GPUs in both.
    pub precedence: Vec<usize>,
}

#[derive(Clone, Copy)]
pub(super) enum Path {
    Nccl,
    Native(Algorithm),
}

impl Layout {
    pub fn path(&self, team: &Team, call: &Call) -> Path {
        let (config, bytes) = (&team.world.config, algo::agreed_bytes(call, team.size()));
        match config.algorithms.choose(call.collective, bytes, team.size(), Place::Device) {
            Choice::Messages(algorithm) if config.gpu != GpuChoice::Nccl => Path::Native(algorithm),
            _ if self.has_nccl => Path::Nccl,
            _ => Path::Native(with_few_steps(call.collective, bytes)),
        }
    }
}

fn with_few_steps(collective: Collective, bytes: usize) -> Algorithm {
    use {Collective::*, Method::*};
    let method = match collective {
        Allreduce if bytes > SHORT => ScatterAllgather,
        Allreduce | Broadcast | Reduce | Scan | ExclusiveScan => Knomial,
        Gather | Gatherv | Scatter | Scatterv => Linear,
        AlltoallInPlace => Shift,
        _ => Pairwise,
    };
    Algorithm { segment: SEGMENT, ..Algorithm::new(method) }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Whereabouts {
    gpu: [u8; 16],
    /// A digest of `NCCL_HOSTID`. NCCL refuses ranks that agree on this and the GPU.
    host: u64,
    process: u64,
    has_nccl: u64,
}

impl Whereabouts {
    fn of(device: &Device, process: u64) -> Fallible<Whereabouts> {
        let gpu = device.context().uuid().map_err(failure("identifying the GPU"))?;
        let library = device.config.nccl_library.as_deref();
        let has_nccl = match device.config.gpu {
            GpuChoice::Native => false,
            GpuChoice::Auto if library.is_none() => nccl::load(None).is_ok(),
            // The user has asked for it, so its absence is an error.
            _ => nccl::load(library).map(|_| true)?,
        };
        let host = digest::chain(1, std::env::var_os("NCCL_HOSTID"));
        Ok(Whereabouts { gpu: bytemuck::cast(gpu.bytes), host, process, has_nccl: has_nccl.into() })
    }
}

impl Operation<'_> {
    /// Makes a communicator if the team is to have one. No rank enters NCCL until all have it.
    pub(super) async fn connect(&self, issuer: &Issuer) -> Fallible<Layout> {
        let process =
            digest::chain(std::process::id().into(), &self.team.world.card.borrow().machine);
        let own = issuer.ask(move |device| Whereabouts::of(device, process)).await?;
        let all = self.allgather(own).await?;
        let sharers = twins(&all, |it| (it.gpu, it.host));
        let has_nccl = all.iter().all(|it| it.has_nccl != 0)
            && (sharers.is_none() || self.team.world.config.gpu == GpuChoice::Nccl);
        if has_nccl {
            self.connect_nccl(issuer, sharers).await?;
        }
        let mut precedence = Vec::from_iter(0..all.len());
        precedence.sort_by_key(|&rank| (all[rank].process, all[rank].gpu));
        Ok(Layout {
            has_nccl,
            shares_a_gpu_in_a_process: twins(&all, |it| (it.process, it.gpu)).is_some(),
            shares_a_process: twins(&all, |it| it.process).is_some(),
            precedence,
        })
    }

    async fn connect_nccl(&self, issuer: &Issuer, sharers: Option<[usize; 2]>) -> Fallible {
        let load = |device: &Device| nccl::load(device.config.nccl_library.as_deref());
        let (rank, size) = (self.team.rank, self.team.size());
        let id = match rank {
            0 => issuer.ask(move |device| Ok(load(device)?.unique_id()?)).await?,
            _ => UniqueId::zeroed(),
        };
        let id = self.broadcast(id, 0).await?;
        let connect = issuer.ask(move |device| {
            let is_stopped = device.is_stopped.clone();
            match (Communicator::connect(load(device)?, id, rank, size, is_stopped), sharers) {
                (Err(refusal), Some(ranks)) if refusal.is_invalid_usage => Err(shared_gpu(ranks))?,
                (connected, _) => device.communicator = Some(connected?),
            }
            Ok(())
        });
        connect.await
    }
}

/// Two ranks with the same `key`.
fn twins<K: PartialEq>(all: &[Whereabouts], key: fn(&Whereabouts) -> K) -> Option<[usize; 2]> {
    let twin =
        |rank: usize| Some([all[..rank].iter().position(|it| key(it) == key(&all[rank]))?, rank]);
    (0..all.len()).find_map(twin)
}

fn shared_gpu([first, second]: [usize; 2]) -> Error {
    Error::Unavailable {
        what: "NCCL".into(),
        problem: format!(
            "ranks {first} and {second} share a GPU, which it refuses. Set UNISONO_GPU to auto, \
             or, for testing, give each rank's process its own value of NCCL_HOSTID"
        ),
    }
}
