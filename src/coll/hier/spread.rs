//! The spread allreduce, for short vectors on many hosts. Sending a message takes a rank longer
//! than sharing data within its host. So where a single leader would send to several hosts in turn,
//! each rank of the host sends to one of them.

use super::{IntraHost, TwoLevel};
use crate::buffer::{Blocks, Span};
use crate::call::Collective::*;
use crate::coll::{CollectiveContext, Part};
use crate::error::Fallible;
use crate::pattern::{Groups, Ring};

impl<T: CollectiveContext, W: IntraHost> TwoLevel<'_, T, W> {
    /// The k-nomial allreduce among hosts, with `k` the size of the smallest. In each round the rank
    /// at position `p` swaps its host's vector with member `p` of the host's group. The host shares
    /// what it got, and all its ranks fold that alike. A barrier is the same with no data.
    ///
    /// About `log_k` of the hosts steps, in each of which a rank sends one vector.
    pub(super) async fn allreduce_spread(&self) -> Fallible {
        let ring = Ring { rank: self.place().0, size: self.hosts.count() };
        let groups = Groups::new(ring, 0, self.hosts.sizes().0);
        let (len, pieces) = self.pieces(self.call.input.whole.len, groups.widest());
        let scratch = self.scratch(len * groups.widest())?;
        for index in 0..pieces {
            let [input, value] = [&self.call.input, &self.call.output]
                .map(|vector| Blocks::single(vector.whole.piece(index, len)));
            self.intra_host(self.call.collective, 0, input, value.clone()).await?;
            let (value, theirs) = (value.whole, scratch.slice(0..value.whole.len));
            if let Some(proxy) = groups.proxy() {
                self.send_to_host(proxy, value).await?;
                self.recv_from_host(proxy, value).await?;
            }
            if let Some(extra) = groups.extra() {
                self.recv_from_host(extra, theirs).await?;
                self.fold([value, theirs].map(|span| Part { span, ranks: 1 }), value).await;
            }
            self.swap_in_rounds(&groups, value, scratch).await?;
            if let Some(extra) = groups.extra() {
                self.send_to_host(extra, value).await?;
            }
        }
        Ok(())
    }

    async fn swap_in_rounds(&self, groups: &Groups, value: Span, scratch: Span) -> Fallible {
        let position = self.place().1;
        for group in groups.rounds() {
            let is_other = |member| member < group.size && member != group.position;
            let lengths = (0..self.width()).map(|it| if is_other(it) { value.len } else { 0 });
            let theirs = Blocks::consecutive(scratch, lengths);
            if is_other(position) {
                let peer =
                    self.ranks[self.hosts.representative(group.rank(position), group.position)];
                let receive = self.context.recv(peer, theirs.get(position));
                self.context.send(peer, value).await?;
                receive.await?;
            }
            self.intra_host(Allgatherv, 0, Blocks::single(theirs.get(position)), theirs.clone())
                .await?;
            let parts = group.members().enumerate().map(|(index, member)| Part {
                span: if is_other(index) { theirs.get(index) } else { value },
                ranks: member.weight as u32,
            });
            self.fold(parts, value).await;
        }
        Ok(())
    }

    /// This host's leader sends `value` to the leader of `host`.
    async fn send_to_host(&self, host: usize, value: Span) -> Fallible {
        match self.place().1 {
            0 => self.context.send(self.ranks[self.hosts.representative(host, 0)], value).await,
            _ => Ok(()),
        }
    }

    /// This host's leader receives from the leader of `host`, and broadcasts that within this host.
    async fn recv_from_host(&self, host: usize, into: Span) -> Fallible {
        if self.place().1 == 0 {
            self.context.recv(self.ranks[self.hosts.representative(host, 0)], into).await?;
        }
        self.intra_host(Broadcast, 0, Blocks::single(into), Blocks::single(into)).await
    }

    /// An empty fold is skipped, because a barrier has no operator.
    async fn fold(&self, parts: impl IntoIterator<Item = Part>, into: Span) {
        if !into.is_empty() {
            self.context.fold(&Vec::from_iter(parts), into).await;
        }
    }
}
