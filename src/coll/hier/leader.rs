//! Single-leader allgather and reduce_scatter, for short blocks. The blocks are packed in the order
//! of hosts, so that a leader sends all those of one host as one message.

use super::{Exchange, IntraHost, TwoLevel};
use crate::buffer::{Blocks, Span};
use crate::call::Collective::*;
use crate::coll::CollectiveContext;
use crate::error::Fallible;

/// One piece of every block, in scratch.
struct Packing {
    by_host: Blocks,
    /// This host's pieces by position, if this rank is the leader.
    on_this_host: Blocks,
    /// Each piece's span in the caller's buffer, and its span in scratch.
    pieces: Vec<(Span, Span)>,
}

impl<T: CollectiveContext, W: IntraHost> TwoLevel<'_, T, W> {
    /// The leader gathers its host's blocks, the leaders allgather, and each broadcasts the result.
    pub(super) async fn allgather_by_leader(&self) -> Fallible {
        let (output, (host, position)) = (&self.call.output, self.place());
        let (len, pieces) = self.pieces(output.longest(), self.ranks.len());
        let scratch = self.scratch(len * self.ranks.len())?;
        for index in 0..pieces {
            let packing = self.pack_by_host(scratch, |rank| output.get(rank).piece(index, len));
            let whole = Blocks::single(packing.by_host.whole);
            let mine = Blocks::single(self.call.input.whole.piece(index, len));
            self.intra_host(Gatherv, 0, mine, packing.on_this_host).await?;
            if position == 0 {
                let ours = Blocks::single(packing.by_host.get(host));
                self.inter_host(Exchange::ONLY, Allgatherv, 0, ours, packing.by_host).await?;
            }
            self.intra_host(Broadcast, 0, whole.clone(), whole).await?;
            self.context
                .copy_all(packing.pieces.into_iter().map(|(home, here)| (here, home)))
                .await;
        }
        Ok(())
    }

    /// Each host folds all blocks onto its leader, the leaders reduce-scatter, and each leader
    /// scatters its host's blocks.
    pub(super) async fn reduce_scatter_by_leader(&self) -> Fallible {
        let (input, (host, position)) = (&self.call.input, self.place());
        let (len, pieces) = self.pieces(input.longest(), self.ranks.len());
        let scratch = self.scratch(len * self.ranks.len())?;
        for index in 0..pieces {
            let packing = self.pack_by_host(scratch, |rank| input.get(rank).piece(index, len));
            let whole = Blocks::single(packing.by_host.whole);
            self.context.copy_all(packing.pieces.into_iter()).await;
            let sums = Blocks::single(whole.get(position));
            self.intra_host(ReduceScatterv, 0, whole, sums).await?;
            if position == 0 {
                let ours = Blocks::single(packing.by_host.get(host));
                self.inter_host(Exchange::ONLY, ReduceScatterv, 0, packing.by_host, ours).await?;
            }
            let mine = Blocks::single(self.call.output.whole.piece(index, len));
            self.intra_host(Scatterv, 0, packing.on_this_host, mine).await?;
        }
        Ok(())
    }

    fn pack_by_host(&self, mut scratch: Span, piece: impl Fn(usize) -> Span) -> Packing {
        let (host, position) = self.place();
        let lengths = |host| self.hosts.members(host).iter().map(|&rank| piece(rank).len);
        let totals = (0..self.hosts.count()).map(|host| lengths(host).sum());
        let by_host = Blocks::consecutive(scratch, totals);
        let on_this_host = match position {
            0 => Blocks::consecutive(by_host.get(host), lengths(host)),
            _ => Blocks::single(Span::EMPTY),
        };
        let pieces = self.hosts.ranks().map(piece).map(|home| (home, scratch.take(home.len)));
        Packing { by_host, on_this_host, pieces: pieces.collect() }
    }
}
