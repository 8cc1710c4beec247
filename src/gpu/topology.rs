//! What follows for a team from where its ranks' GPUs are. All ranks compute the same.

use std::collections::HashMap;
use std::hash::Hash;

use bytemuck::{Pod, Zeroable};

use crate::config::{Config, GpuChoice, PodSize};
use crate::digest;
use crate::group::Group;
use crate::pattern::Hosts;
use crate::select::Gpus;

/// The most ranks that the library's own kernels join. One warp has a thread for each.
pub(super) const MAX_RANKS: usize = 32;

/// What each rank tells the others in the team's first call on a GPU. Places are given as digests.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct DeviceInfo {
    /// The computer and the PCI address. NCCL tells GPUs apart by those, so the instances that MIG
    /// makes of one GPU count as one.
    pub gpu: u64,
    /// `NCCL_HOSTID`. NCCL refuses two ranks that agree in this and in the GPU.
    pub nccl_host: u64,
    pub host: u64,
    pub machine: u64,
    /// Whether the rank has a network on which NCCL may leave its machine.
    pub has_network: u64,
    pub process: u64,
    pub context: u64,
    pub has_nccl: u32,
    /// Whether the rank reaches all others through shared memory.
    pub shares_memory: u32,
}

pub(super) struct GpuTopology {
    /// Whether there is a communicator: in each pod if there are several, or else for the team.
    pub has_nccl: bool,
    /// Whether the team spans machines, but NCCL has no network between them.
    pub lacks_network: bool,
    /// One pod means that the team is not divided.
    pub pods: Hosts,
    /// Two ranks of one pod that NCCL would refuse, because they share a GPU.
    pub nccl_conflict: Option<[usize; 2]>,
    /// Whether the library's own kernels can join the ranks, if their GPUs turn out to allow it.
    pub suits_kernels: bool,
    pub is_one_context: bool,
    /// Whether different contexts share a GPU, which then runs the kernels of one at a time.
    pub take_turns: bool,
    pub shares_a_process: bool,
    pub shares_a_gpu_in_a_process: bool,
    /// The ranks, in an order of their processes and GPUs that is the same in every team.
    pub lock_order: Vec<usize>,
}

impl GpuTopology {
    pub fn new(all: &[DeviceInfo], choice: GpuChoice, pod_size: PodSize) -> GpuTopology {
        let conflict = |pods: &Hosts| {
            let ranks = all.iter().enumerate();
            find_equal(ranks.map(|(rank, it)| (pods.place(rank).0, it.gpu, it.nccl_host)))
        };
        let lacks_network = all.iter().any(|it| it.has_network == 0);
        let is_cut = |pods: &Hosts| {
            let leader = |rank| &all[pods.members(pods.place(rank).0)[0]];
            lacks_network && (0..all.len()).any(|rank| all[rank].machine != leader(rank).machine)
        };
        let suits_nccl = |pods: &Hosts| {
            all.iter().all(|it| it.has_nccl != 0)
                && !is_cut(pods)
                && (choice == GpuChoice::Nccl || conflict(pods).is_none())
        };
        let whole = Hosts::new(all.iter().map(|_| ()));
        let lacks_network = is_cut(&whole);
        let pods = match pod_size {
            PodSize::Auto if suits_nccl(&whole) => whole,
            PodSize::Auto | PodSize::Host => Hosts::new(all.iter().map(|it| it.host)),
            PodSize::Ranks(size) => Hosts::new((0..all.len()).map(|rank| rank / size)),
        };
        let has_nccl = suits_nccl(&pods) && (pods.count() == 1 || pods.count() < all.len());
        let mut lock_order = Vec::from_iter(0..all.len());
        lock_order.sort_by_key(|&rank| (all[rank].process, all[rank].gpu));
        let is_one_context =
            all.iter().all(|it| (it.process, it.context) == (all[0].process, all[0].context));
        GpuTopology {
            has_nccl,
            lacks_network,
            nccl_conflict: conflict(&pods),
            pods,
            suits_kernels: all.len() <= MAX_RANKS && all.iter().all(|it| it.shares_memory != 0),
            is_one_context,
            take_turns: !is_one_context && find_equal(all.iter().map(|it| it.gpu)).is_some(),
            shares_a_process: find_equal(all.iter().map(|it| it.process)).is_some(),
            shares_a_gpu_in_a_process: find_equal(all.iter().map(|it| (it.process, it.gpu)))
                .is_some(),
            lock_order,
        }
    }

    /// The team's GPUs as the selector sees them.
    pub fn summary(&self, config: &Config) -> Gpus {
        Gpus {
            lacks_nccl: !self.has_nccl,
            requires_nccl: config.gpu == GpuChoice::Nccl,
            pods: (self.pods.count() > 1).then(|| (&self.pods).into()),
            pod_allreduce: config.pod_allreduce,
            has_kernels: self.suits_kernels,
            take_turns: self.take_turns,
        }
    }
}

/// A number that the ranks of one process have in common.
pub(super) fn process_id(group: &Group) -> u64 {
    let info = group.local.info.borrow();
    digest::chain(1, (&info.machine, info.pid))
}

/// The first two ranks with equal keys.
fn find_equal(keys: impl Iterator<Item: Hash + Eq>) -> Option<[usize; 2]> {
    let mut seen = HashMap::new();
    keys.enumerate().find_map(|(rank, key)| Some([seen.insert(key, rank)?, rank]))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank is a process with NCCL, on the given GPU. Ranks 0 and 1 share a host, and so on.
    fn topology(gpus: &[u64], choice: GpuChoice, pod_size: &str) -> GpuTopology {
        let info = |(process, &gpu)| {
            let zeroed = DeviceInfo::zeroed();
            DeviceInfo { gpu, host: process / 2, process, has_nccl: 1, ..zeroed }
        };
        GpuTopology::new(
            &Vec::from_iter((0..).zip(gpus).map(info)),
            choice,
            pod_size.parse().unwrap(),
        )
    }

    #[test]
    fn nccl_leaves_a_machine_only_if_every_rank_has_named_a_network() {
        for (networks, pod_size, expected) in [
            ([1, 1, 1, 1], "auto", (1, true, false)),
            ([1, 1, 1, 0], "auto", (2, true, true)),
            ([0, 0, 0, 0], "3", (2, false, true)),
        ] {
            let all = [0, 1, 2, 3].map(|gpu| DeviceInfo {
                gpu,
                host: gpu / 2,
                machine: gpu / 2,
                has_network: networks[gpu as usize],
                has_nccl: 1,
                ..DeviceInfo::zeroed()
            });
            let it = GpuTopology::new(&all, GpuChoice::Auto, pod_size.parse().unwrap());
            assert_eq!((it.pods.count(), it.has_nccl, it.lacks_network), expected);
        }
    }

    #[test]
    fn nccl_joins_the_whole_team_or_each_pod_unless_ranks_share_a_gpu() {
        for (gpus, choice, pod_size, expected) in [
            ([0, 1, 2, 3], GpuChoice::Auto, "auto", (1, true)),
            ([0, 1, 2, 3], GpuChoice::Auto, "host", (2, true)),
            ([0, 1, 2, 3], GpuChoice::Auto, "1", (4, false)),
            ([0, 1, 0, 1], GpuChoice::Auto, "auto", (2, true)),
            ([0, 0, 2, 3], GpuChoice::Auto, "auto", (2, false)),
            ([0, 0, 2, 3], GpuChoice::Nccl, "auto", (1, true)),
        ] {
            let GpuTopology { pods, has_nccl, .. } = topology(&gpus, choice, pod_size);
            assert_eq!((pods.count(), has_nccl), expected, "{gpus:?} {pod_size}");
        }
        assert_eq!(topology(&[0, 1, 1], GpuChoice::Nccl, "auto").nccl_conflict, Some([1, 2]));
    }
}
