//! Hierarchical collectives, which are composed of collectives within each host and collectives
//! between hosts.
//!
//! A rank's *position* is its index among the ranks of its host. The ranks at position `p` of all
//! hosts form *leader group* `p`. A collective typically has three phases: each host reduces or
//! gathers its data onto its leaders, each leader group runs a collective between the hosts, and
//! each host distributes the result. With a single leader, position 0 exchanges all of a host's
//! data. With multiple leaders, each position exchanges one slice of it. Either way a byte leaves
//! or enters a host no more often than it must. Long calls are cut into segments, so that the three
//! phases overlap.
//!
//! This module moves no data itself. Between hosts it calls the [point-to-point algorithms](algo),
//! and within a host it calls an [`IntraHost`]. That may in turn be hierarchical, with sockets,
//! NUMA nodes or caches in the role of hosts.

mod alltoall;
mod blocks;
mod leader;
mod pipeline;
mod spread;
mod subset;
mod vectors;

pub(crate) use self::pipeline::{DEPTH, pipeline};
pub(crate) use self::subset::{ScratchPool, Subset};
use crate::buffer::{Blocks, Span};
use crate::call::{Call, Collective};
use crate::coll::CollectiveContext;
use crate::coll::algo;
use crate::error::Fallible;
use crate::pattern::Hosts;
use crate::select::{HierarchyForm, Link, Network, Rules, agreed_bytes, message_algorithm};

/// The scratch of one level of the hierarchy: its own, and that of each segment between its hosts.
pub(crate) type Pools = [ScratchPool; 1 + DEPTH];

/// The place that one collective between hosts has in a hierarchical call.
#[derive(Clone, Copy)]
pub(crate) struct Exchange {
    /// Its leader group.
    pub position: usize,
    /// The number of leader groups, which share each host's link.
    pub leaders: usize,
    /// Its segment in the [`pipeline`].
    pub segment: usize,
}

impl Exchange {
    /// A collective among single leaders, outside a pipeline.
    const ONLY: Exchange = Exchange { position: 0, leaders: 1, segment: 0 };
}

/// Runs collectives among the ranks of this rank's host, numbered by position.
pub(crate) trait IntraHost {
    async fn run(&self, call: &Call) -> Fallible;

    /// Offers a collective among the leader group at this position to another library. Returns
    /// whether that library has run it, which must be the same on all of the leaders.
    async fn offload(
        &self,
        _position: usize,
        _: &impl CollectiveContext,
        _: &Call,
    ) -> Fallible<bool> {
        Ok(false)
    }
}

/// One hierarchical call on this rank.
pub(crate) struct TwoLevel<'a, T, W> {
    pub context: &'a T,
    pub intra_host: W,
    /// The ranks that make the call, as the context numbers them.
    pub ranks: &'a [usize],
    /// This rank's index in `ranks`. The call's root and `hosts` also use such indices.
    pub rank: usize,
    pub hosts: &'a Hosts,
    /// The rules and the link that choose the algorithms between hosts.
    pub rules: &'a Rules,
    pub link: Link,
    pub call: &'a Call,
    /// Whether the operator is a mean, in which each host is weighted by its number of ranks.
    pub is_mean: bool,
    /// The most bytes that a leader exchanges with other hosts at a time.
    pub slice: usize,
    /// How many segments may be between hosts at a time: from 1 to [`DEPTH`].
    pub depth: usize,
    pub pools: &'a Pools,
}

impl<T: CollectiveContext, W: IntraHost> TwoLevel<'_, T, W> {
    /// Carries out the call. `form` must [serve](HierarchyForm::serves) its collective, and the
    /// call must not have to fold once.
    pub async fn run(&self, form: HierarchyForm) -> Fallible {
        use Collective::*;
        self.pools[0].renew();
        let smallest = self.hosts.sizes().0;
        let leaders = form.leaders(self.call.collective, self.hosts.sizes());
        match (self.call.collective, form) {
            (_, HierarchyForm::Spread) if smallest > 1 && !self.needs_weights() => {
                self.allreduce_spread().await
            }
            (Allreduce | Barrier, _) => self.allreduce(leaders).await,
            (Reduce, _) => self.reduce(leaders).await,
            (Broadcast, _) => self.broadcast(leaders).await,
            (Alltoall, _) => self.alltoall(leaders).await,
            (Allgather | Allgatherv, HierarchyForm::MultiLeader) => self.allgather().await,
            (Allgather | Allgatherv, _) => self.allgather_by_leader().await,
            (_, HierarchyForm::MultiLeader) => self.reduce_scatter().await,
            _ => self.reduce_scatter_by_leader().await,
        }
    }

    /// This rank's host and position.
    pub fn place(&self) -> (usize, usize) {
        self.hosts.place(self.rank)
    }

    /// The number of ranks on this host.
    pub fn width(&self) -> usize {
        self.hosts.members(self.place().0).len()
    }

    /// The number of segments that are in the [`pipeline`] at a time.
    fn stages(&self) -> usize {
        self.depth + 1
    }

    fn needs_weights(&self) -> bool {
        self.is_mean && !self.hosts.is_even()
    }

    fn scratch(&self, len: usize) -> Fallible<Span> {
        self.pools[0].take(self.context, len)
    }

    /// How to cut blocks of at most `longest` bytes so that `slots` pieces fit in scratch: the
    /// length of a piece, and the number of pieces.
    pub fn pieces(&self, longest: usize, slots: usize) -> (usize, usize) {
        let width = algo::grain(self.call);
        let len = width
            * (self.slice.min(self.context.scratch_limit() / 4 / slots).min(longest) / width)
                .max(1);
        (len, longest.div_ceil(len).max(1))
    }

    /// Runs a collective among the ranks of this host, which are numbered by position.
    pub async fn intra_host(
        &self,
        collective: Collective,
        root: usize,
        input: Blocks,
        output: Blocks,
    ) -> Fallible {
        self.intra_host.run(&Call { collective, root, input, output, ..*self.call }).await
    }

    /// Runs a collective among the hosts, in one leader group. This rank must be its host's
    /// representative in that group.
    pub async fn inter_host(
        &self,
        Exchange { position, leaders, segment }: Exchange,
        collective: Collective,
        root: usize,
        input: Blocks,
        output: Blocks,
    ) -> Fallible {
        // The subset can tell which host a part comes from only in a single fold over all hosts.
        let folds_once = self.needs_weights() || self.is_mean && !T::WEIGHS;
        let call = Call { collective, root, input, output, folds_once, ..*self.call };
        let (host, count) = (self.place().0, self.hosts.count());
        let network = Network::new(self.link, count).shared_by(leaders);
        let share = agreed_bytes(self.call, self.ranks.len()) / leaders;
        let algorithm = message_algorithm(self.rules, &call, &network, share);
        let leader_of = |host| self.ranks[self.hosts.representative(host, position)];
        let weight = |host| self.hosts.members(host).len() as u32;
        let slot = (segment % self.depth, self.depth);
        let leaders =
            Subset::new(self.context, slot, (host, count), &leader_of, &self.pools[1 + slot.0]);
        let leaders = if folds_once { leaders.weighed(&weight) } else { leaders };
        if self.intra_host.offload(position, &leaders, &call).await? {
            return Ok(());
        }
        // The future is large, and each hierarchical collective would hold several.
        Box::pin(algo::run(&leaders, &call, algorithm)).await
    }
}
