//! Allgather and reduce_scatter of short blocks. They are lined up host by host, so that a host's
//! first rank carries them in one message.

use super::{IntraHost, TwoLevel};
use crate::buffer::{Blocks, Span};
use crate::call::Collective::*;
use crate::coll::CollectiveContext;
use crate::error::Fallible;

/// One piece of every block, in scratch.
struct Line {
    by_host: Blocks,
    /// This host's part by position, if this rank is its leader.
    at_home: Blocks,
    /// Each piece in the caller's buffer, and in the line.
    pieces: Vec<(Span, Span)>,
}

impl<T: CollectiveContext, W: IntraHost> TwoLevel<'_, T, W> {
    /// The leader gathers its host's blocks, the leaders allgather, and each broadcasts the line.
    pub(super) async fn allgather_by_leader(&self) -> Fallible {
        let (output, (host, position)) = (&self.call.output, self.place());
        let (len, pieces) = self.pieces(output.longest(), self.ranks.len());
        let scratch = self.scratch(len * self.ranks.len())?;
        for index in 0..pieces {
            let line = self.line_up(scratch, |rank| output.get(rank).piece(index, len));
            let whole = Blocks::single(line.by_host.whole);
            let mine = Blocks::single(self.call.input.whole.piece(index, len));
            self.intra_host(Gatherv, 0, mine, line.at_home).await?;
            if position == 0 {
                let ours = Blocks::single(line.by_host.get(host));
                self.inter_host(0, Allgatherv, 0, ours, line.by_host).await?;
            }
            self.intra_host(Broadcast, 0, whole.clone(), whole).await?;
            self.context.copy_all(line.pieces.into_iter().map(|(home, here)| (here, home))).await;
        }
        Ok(())
    }

    /// A host folds the line onto its leader, the leaders reduce_scatter, and each hands out its part.
    pub(super) async fn reduce_scatter_by_leader(&self) -> Fallible {
        let (input, (host, position)) = (&self.call.input, self.place());
        let (len, pieces) = self.pieces(input.longest(), self.ranks.len());
        let scratch = self.scratch(len * self.ranks.len())?;
        for index in 0..pieces {
            let line = self.line_up(scratch, |rank| input.get(rank).piece(index, len));
            let whole = Blocks::single(line.by_host.whole);
            self.context.copy_all(line.pieces.into_iter()).await;
            let sums = Blocks::single(whole.get(position));
            self.intra_host(ReduceScatterv, 0, whole, sums).await?;
            if position == 0 {
                let ours = Blocks::single(line.by_host.get(host));
                self.inter_host(0, ReduceScatterv, 0, line.by_host, ours).await?;
            }
            let mine = Blocks::single(self.call.output.whole.piece(index, len));
            self.intra_host(Scatterv, 0, line.at_home, mine).await?;
        }
        Ok(())
    }

    fn line_up(&self, mut scratch: Span, piece: impl Fn(usize) -> Span) -> Line {
        let (host, position) = self.place();
        let lengths = |host| self.hosts.members(host).iter().map(|&rank| piece(rank).len);
        let totals = (0..self.hosts.count()).map(|host| lengths(host).sum());
        let by_host = Blocks::consecutive(scratch, totals);
        let at_home = match position {
            0 => Blocks::consecutive(by_host.get(host), lengths(host)),
            _ => Blocks::single(Span::EMPTY),
        };
        let pieces = self.hosts.ranks().map(piece).map(|home| (home, scratch.take(home.len)));
        Line { by_host, at_home, pieces: pieces.collect() }
    }
}
