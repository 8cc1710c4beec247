//! Collectives on two levels: within each host, and along *rails* between hosts.
//!
//! Rail `p` joins the ranks at position `p` of every host. Nothing here moves data itself: each
//! collective is a composition of others, in which a byte enters a host at most once on its way
//! out and once on its way back.

mod blocks;
mod group;
mod vectors;

use futures::future::try_join;

pub(crate) use self::group::{Group, Spare};
use crate::algo::{self, Choice, Place, Rails, Rules};
use crate::buffer::Blocks;
use crate::call::{Call, Collective};
use crate::error::Fallible;
use crate::pattern::Hosts;
use crate::transport::Transport;

/// Runs collectives among the ranks of this rank's host, numbered by position.
pub(crate) trait Within {
    async fn run(&self, call: &Call) -> Fallible;
}

/// One call's view of the two levels.
pub(crate) struct Levels<'a, T, W> {
    pub transport: &'a T,
    pub within: W,
    pub hosts: &'a Hosts,
    /// They choose the algorithms along the rails.
    pub rules: &'a Rules,
    pub call: &'a Call,
    /// The most that a rank carries between hosts at a time, in bytes.
    pub slice: usize,
    pub spare: Spare,
}

impl<T: Transport, W: Within> Levels<'_, T, W> {
    /// The call must be one that [`Rails::serve`], and must not have to fold once.
    pub async fn run(&self, rails: Rails) -> Fallible {
        match self.call.collective {
            Collective::Allreduce | Collective::Barrier => self.allreduce(rails).await,
            Collective::Reduce => self.reduce(rails).await,
            Collective::Broadcast => self.broadcast(rails).await,
            Collective::Allgather => self.allgather().await,
            _ => self.reduce_scatter().await,
        }
    }

    /// This rank's host and position.
    fn place(&self) -> (usize, usize) {
        self.hosts.place(self.transport.rank())
    }

    /// The number of ranks on this host.
    fn width(&self) -> usize {
        self.hosts.members(self.place().0).len()
    }

    async fn within(
        &self,
        collective: Collective,
        root: usize,
        input: Blocks,
        output: Blocks,
    ) -> Fallible {
        self.within.run(&Call { collective, root, input, output, ..*self.call }).await
    }

    /// Runs a collective whose ranks are the hosts, on a rail that this rank carries.
    async fn along(
        &self,
        rail: usize,
        collective: Collective,
        root: usize,
        input: Blocks,
        output: Blocks,
    ) -> Fallible {
        let (call, count) =
            (Call { collective, root, input, output, ..*self.call }, self.hosts.count());
        let bytes = algo::agreed_bytes(&call, count);
        let Choice::Messages(algorithm) =
            self.rules.choose(collective, bytes, count, Place::Network)
        else {
            unreachable!("a network has only messages");
        };
        let carrier = |host| self.hosts.carrier(host, rail);
        let group = Group::new(self.transport, 0, (self.place().0, count), &carrier, &self.spare);
        // Boxed, as each collective here has several of these and they are large.
        Box::pin(algo::run(&group, &call, algorithm)).await
    }
}

/// Takes each of `count` segments through three stages. While one segment is `between` hosts, the
/// host finishes the one before and prepares the next. All its ranks do that in the same order.
async fn pipeline(
    count: usize,
    before: impl AsyncFn(usize) -> Fallible,
    between: impl AsyncFn(usize) -> Fallible,
    after: impl AsyncFn(usize) -> Fallible,
) -> Fallible {
    before(0).await?;
    for segment in 0..count {
        let within = async {
            if segment > 0 {
                after(segment - 1).await?;
            }
            if segment + 1 < count {
                before(segment + 1).await?;
            }
            Ok(())
        };
        try_join(between(segment), within).await?;
    }
    after(count - 1).await
}
