//! Collectives on two levels: within each host, and along *rails* between hosts.
//!
//! Rail `p` joins the ranks at position `p` of every host. Nothing here moves data itself: each
//! collective is a composition of others, in which a byte enters a host at most once on its way
//! out and once on its way back.
//!
//! The levels nest. What a host does [within](IntraHost) itself may again be on two levels, with its
//! sockets, NUMA nodes or caches in the part of hosts.

mod alltoall;
mod blocks;
mod leader;
#[cfg(any(test, feature = "cuda"))]
mod pods;
mod spread;
mod subset;
mod vectors;

use futures::future::try_join;

pub(crate) use self::subset::{ScratchPool, Subset};
use crate::buffer::{Blocks, Span};
use crate::call::{Call, Collective};
use crate::coll::CollectiveContext;
use crate::coll::algo;
use crate::error::Fallible;
use crate::pattern::Hosts;
use crate::select::{HierarchyForm, Rules, message_algorithm};

/// A pipeline has this many segments under way.
const STAGES: usize = 3;

/// Runs collectives among the ranks of this rank's host, numbered by position.
pub(crate) trait IntraHost {
    async fn run(&self, call: &Call) -> Fallible;

    /// Lets something else run a collective along `rail`. Returns whether it has, alike on all ranks.
    async fn offload(&self, _rail: usize, _: &impl CollectiveContext, _: &Call) -> Fallible<bool> {
        Ok(false)
    }
}

/// One call's view of the two levels.
pub(crate) struct TwoLevel<'a, T, W> {
    pub context: &'a T,
    pub intra_host: W,
    /// The ranks that make the call, as the context numbers them.
    pub ranks: &'a [usize],
    /// This rank's index in `ranks`. The call and `hosts` count in the same way.
    pub rank: usize,
    pub hosts: &'a Hosts,
    /// They choose the algorithms along the rails.
    pub rules: &'a Rules,
    pub call: &'a Call,
    /// Whether the operator is a mean, in which a host weighs as much as it has ranks.
    pub is_mean: bool,
    /// The most that a rank carries between hosts at a time, in bytes.
    pub slice: usize,
    /// For this level itself, and for the algorithms along its rails.
    pub pools: &'a [ScratchPool; 2],
}

impl<T: CollectiveContext, W: IntraHost> TwoLevel<'_, T, W> {
    /// The call must be one that `rails` [serve](HierarchyForm::serves), and must not have to fold once.
    pub async fn run(&self, rails: HierarchyForm) -> Fallible {
        use Collective::*;
        self.pools[0].renew();
        let smallest = self.hosts.sizes().0;
        let count = if rails == HierarchyForm::MultiLeader { smallest } else { 1 };
        match (self.call.collective, rails) {
            (_, HierarchyForm::Spread) if smallest > 1 && !self.needs_weights() => {
                self.allreduce_spread().await
            }
            (Allreduce | Barrier, _) => self.allreduce(count).await,
            (Reduce, _) => self.reduce(count).await,
            (Broadcast, _) => self.broadcast(count).await,
            (Alltoall, _) => self.alltoall(count).await,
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
        let len = width * (self.slice.min(T::SCRATCH / 4 / slots).min(longest) / width).max(1);
        (len, longest.div_ceil(len).max(1))
    }

    pub async fn intra_host(
        &self,
        collective: Collective,
        root: usize,
        input: Blocks,
        output: Blocks,
    ) -> Fallible {
        self.intra_host.run(&Call { collective, root, input, output, ..*self.call }).await
    }

    /// Runs a collective whose ranks are the hosts, on a rail that this rank carries.
    pub async fn inter_host(
        &self,
        rail: usize,
        collective: Collective,
        root: usize,
        input: Blocks,
        output: Blocks,
    ) -> Fallible {
        // Only in one fold over all hosts can the group tell whose part is whose.
        let folds_once = self.needs_weights() || self.is_mean && !T::WEIGHS;
        let call = Call { collective, root, input, output, folds_once, ..*self.call };
        let (host, count) = (self.place().0, self.hosts.count());
        let algorithm = message_algorithm(self.rules, &call, count);
        let device_transfer = |host| self.ranks[self.hosts.representative(host, rail)];
        let weight = |host| self.hosts.members(host).len() as u32;
        let group = Subset::new(self.context, 0, (host, count), &device_transfer, &self.pools[1]);
        let group = if folds_once { group.weighed(&weight) } else { group };
        if self.intra_host.offload(rail, &group, &call).await? {
            return Ok(());
        }
        // Boxed, as each collective here has several of these and they are large.
        Box::pin(algo::run(&group, &call, algorithm)).await
    }
}

/// Takes each of `count` segments through three stages. While one segment is `between` hosts, the
/// host finishes the one before and prepares the next. All its ranks do that in the same order.
pub(crate) async fn pipeline(
    count: usize,
    before: impl AsyncFn(usize) -> Fallible,
    between: impl AsyncFn(usize) -> Fallible,
    after: impl AsyncFn(usize) -> Fallible,
) -> Fallible {
    before(0).await?;
    for segment in 0..count {
        let intra_host = async {
            if segment > 0 {
                after(segment - 1).await?;
            }
            if segment + 1 < count {
                before(segment + 1).await?;
            }
            Ok(())
        };
        try_join(between(segment), intra_host).await?;
    }
    after(count - 1).await
}
