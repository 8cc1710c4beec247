//! The selector's inputs. Each field has the same value on all ranks that make the call.

use strum::{Display, EnumIter};

use super::cost::Network;
use super::link::Link;
use super::parameters::PodAllreduce;
use crate::buffer::Blocks;
use crate::call::{Call, Collective};
use crate::pattern::Hosts;

/// What the selector knows about a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Query {
    pub collective: Collective,
    /// The call's size, as [`agreed_bytes`] defines it.
    pub bytes: usize,
    /// Whether each element must come from a single fold over all ranks' values, in rank order.
    pub folds_once: bool,
    pub is_mean: bool,
    /// Whether the call has no operator, or one that UCC computes as this crate promises.
    pub suits_ucc: bool,
    /// Present if the buffers are on a GPU.
    pub device: Option<GpuQuery>,
}

/// What else the selector knows about a call on device memory. The ranks exchange the first two.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct GpuQuery {
    /// Whether any rank has put the call on its own stream.
    pub is_enqueued: bool,
    /// Whether any rank has a buffer of more than [`LONG`](Self::LONG) bytes.
    pub is_long: bool,
    /// Whether the call is a transpose or a halo exchange.
    pub is_permute: bool,
    /// Whether it is one in which no rank sends anything.
    pub is_local: bool,
    /// Whether it is an alltoall whose counts lie on the device.
    pub has_device_counts: bool,
}

impl GpuQuery {
    pub const LONG: usize = 256 << 10;
}

impl Query {
    /// A call on host memory that moves `bytes`, or sums them as `f32`.
    pub fn new(collective: Collective, bytes: usize) -> Query {
        let (folds_once, is_mean, device) = Default::default();
        Query { collective, bytes, folds_once, is_mean, suits_ucc: true, device }
    }

    /// As [`Query::new`], under the `reproducible` setting if `is_reproducible`.
    pub fn reproducible(self, is_reproducible: bool) -> Query {
        Query { folds_once: is_reproducible && self.collective.folds(), ..self }
    }
}

/// What the selector knows about the ranks that make a call.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Topology {
    pub size: usize,
    /// Whether every rank reaches every other through shared memory.
    pub shares_memory: bool,
    /// How the ranks divide: into hosts, or, if they share memory, into sockets, NUMA nodes or
    /// caches. `None` if they are all in one part, or each in a part of its own.
    pub division: Option<Division>,
    /// Whether these are the ranks of one host or socket inside a hierarchical call.
    pub is_subgroup: bool,
    /// What messages between the ranks cost.
    pub link: Link,
    /// Matters only for calls on device memory.
    pub gpus: Gpus,
}

/// How a team's GPUs are connected, and the settings for them. By default NCCL joins them all.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Gpus {
    pub lacks_nccl: bool,
    /// Whether the settings demand NCCL. That outranks the rules.
    pub requires_nccl: bool,
    /// Present if the team has several pods.
    pub pods: Option<Division>,
    pub pod_allreduce: PodAllreduce,
    /// Whether the library's own kernels can join the ranks.
    pub has_kernels: bool,
    /// Whether processes share a GPU, so that their kernels cannot run at the same time.
    pub take_turns: bool,
}

impl Topology {
    /// The network as an algorithm over all of the ranks sees it.
    pub fn flat(&self) -> Network {
        let hosts = self.division.filter(|_| !self.shares_memory);
        Network::new(self.link, self.size).flat(hosts.map_or(1, |hosts| hosts.largest))
    }

    pub fn place(&self, query: &Query) -> Place {
        match (query.device.is_some(), self.shares_memory) {
            (true, _) => Place::Device,
            (false, true) => Place::SameHost,
            (false, false) => Place::Network,
        }
    }
}

/// A summary of how ranks are spread over hosts, or over the parts of one host.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Division {
    pub parts: usize,
    /// The number of ranks in the smallest part, and in the largest.
    pub smallest: usize,
    pub largest: usize,
}

impl Division {
    /// Whether all parts have the same number of ranks.
    pub fn is_even(&self) -> bool {
        self.smallest == self.largest
    }
}

impl From<&Hosts> for Division {
    fn from(hosts: &Hosts) -> Division {
        let (smallest, largest) = hosts.sizes();
        Division { parts: hosts.count(), smallest, largest }
    }
}

/// Where a call's data lies, as the `place` of a rule names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Place {
    /// In host memory, with all ranks sharing memory.
    SameHost,
    /// In host memory, with some ranks that only messages can reach.
    Network,
    /// In GPU memory.
    Device,
}

/// The size of a call among `size` ranks: the data in the largest buffer that any rank holds. It is
/// zero for the collectives in which no rank knows that, so it is the same on every rank.
pub(crate) fn agreed_bytes(call: &Call, size: usize) -> usize {
    use Collective::*;
    let total = |blocks: &Blocks| (0..size).map(|rank| blocks.get(rank).len).sum();
    match call.collective {
        Barrier | Fanin | Fanout | Gatherv | Scatterv | Alltoallv => 0,
        Broadcast | Reduce | Allreduce | Scan | ExclusiveScan => call.input.whole.len,
        Allgather | Gather => call.input.whole.len * size,
        ReduceScatter | Scatter => call.output.whole.len * size,
        Alltoall | AlltoallInPlace => call.input.longest() * size,
        Allgatherv => total(&call.output),
        ReduceScatterv => total(&call.input),
    }
}

/// Whether [`agreed_bytes`] depends on the call's buffers, and is not always zero.
pub(crate) fn has_agreed_size(collective: Collective) -> bool {
    use Collective::*;
    !matches!(collective, Barrier | Fanin | Fanout | Gatherv | Scatterv | Alltoallv)
}
