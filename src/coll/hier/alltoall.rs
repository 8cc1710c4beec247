//! Hierarchical alltoall. Each byte still crosses between hosts once, so this saves only messages,
//! and suits short blocks.
//!
//! With `L` leaders on each host, leader group `g` *serves* the ranks whose position is `g` modulo
//! `L`. Within each host, every rank gives each leader its blocks for all the ranks that this
//! leader's group serves. The leader groups then exchange those blocks, and each leader delivers
//! what it has received.

use super::{Exchange, IntraHost, TwoLevel, pipeline};
use crate::buffer::{Blocks, Span};
use crate::call::Collective::*;
use crate::coll::CollectiveContext;
use crate::error::Fallible;

/// One piece of every block. It moves back and forth between two spans of scratch: a phase packs it
/// into `here`, and receives it into `there`.
#[derive(Clone, Copy)]
struct Segment {
    leaders: usize,
    index: usize,
    stride: usize,
    len: usize,
    here: Span,
    there: Span,
}

impl Segment {
    fn of(self, block: Span) -> Span {
        block.piece(self.index, self.stride)
    }

    /// Consecutive blocks in `scratch`, each of which has the given number of pieces.
    fn blocks(self, scratch: Span, counts: impl Iterator<Item = usize>) -> Blocks {
        Blocks::consecutive(scratch, counts.map(|count| count * self.len))
    }

    /// Copies that fill `here` with `pieces`, end to end.
    fn packing(mut self, pieces: impl Iterator<Item = Span>) -> impl Iterator<Item = (Span, Span)> {
        pieces.map(move |piece| (piece, self.here.take(piece.len)))
    }
}

impl<T: CollectiveContext, W: IntraHost> TwoLevel<'_, T, W> {
    pub(super) async fn alltoall(&self, leaders: usize) -> Fallible {
        let (block, largest) = (self.call.input.longest(), self.hosts.sizes().1);
        // The most pieces that a rank holds: those that the first leader collects, or those that it
        // receives.
        let room = (largest * self.served_in_all(0, leaders))
            .max(self.ranks.len() * largest.div_ceil(leaders));
        let stages = self.stages();
        let (stride, pieces) = self.pieces(block, 2 * stages * room);
        let scratch = self.scratch(2 * stages.min(pieces) * room * stride)?;
        let segment = |index: usize| {
            let [here, there] =
                [0, 1].map(|it| scratch.piece(index % stages * 2 + it, room * stride));
            Segment { leaders, index, stride, len: stride.min(block - index * stride), here, there }
        };
        pipeline(
            (pieces, self.depth),
            async |index| self.collect(segment(index)).await,
            async |index| self.exchange(segment(index)).await,
            async |index| self.deliver(segment(index)).await,
        )
        .await
    }

    /// Afterwards each leader has in `there`, for each rank of its host, that rank's pieces for all
    /// the ranks that the leader's group serves.
    async fn collect(&self, segment: Segment) -> Fallible {
        let (leaders, position) = (segment.leaders, self.place().1);
        let hosts = || 0..self.hosts.count();
        let readers = (0..leaders).flat_map(|leader| hosts().map(move |host| (host, leader)));
        let readers = readers.flat_map(|(host, leader)| self.served(host, leader, leaders));
        let pieces = readers.map(|rank| segment.of(self.call.input.get(rank)));
        self.context.copy_all(segment.packing(pieces)).await;

        let counts = (0..self.width()).map(|leader| self.served_in_all(leader, leaders));
        let outgoing = segment.blocks(segment.here, counts);
        let incoming = Blocks::even(segment.there, outgoing.get(position).len);
        self.intra_host(Alltoallv, 0, outgoing, incoming).await
    }

    /// Afterwards each leader has in `there`, for each rank of the team in the order of hosts, that
    /// rank's pieces for the ranks that the leader serves on its own host.
    async fn exchange(&self, segment: Segment) -> Fallible {
        let ((home, leader), width, leaders) = (self.place(), self.width(), segment.leaders);
        if leader >= leaders {
            return Ok(());
        }
        let (hosts, served) =
            (0..self.hosts.count(), |host| self.served(host, leader, leaders).len());
        let row = self.served_in_all(leader, leaders) * segment.len;
        let columns = hosts.clone().scan(0, |end, host| {
            Some(std::mem::replace(end, *end + served(host) * segment.len)..*end)
        });
        let pieces = columns.flat_map(|columns| {
            (0..width).map(move |sender| segment.there.piece(sender, row).slice(columns.clone()))
        });
        self.context.copy_all(segment.packing(pieces)).await;

        let outgoing = segment.blocks(segment.here, hosts.clone().map(|host| width * served(host)));
        let exchange = Exchange { position: leader, leaders, segment: segment.index };
        if self.hosts.is_even() {
            // Even blocks have algorithms with fewer steps.
            let even = |scratch: Span| {
                Blocks::even(scratch.slice(0..outgoing.whole.len), outgoing.longest())
            };
            return self
                .inter_host(exchange, Alltoall, 0, even(segment.here), even(segment.there))
                .await;
        }
        let counts = hosts.map(|host| self.hosts.members(host).len() * served(home));
        self.inter_host(exchange, Alltoallv, 0, outgoing, segment.blocks(segment.there, counts))
            .await
    }

    async fn deliver(&self, segment: Segment) -> Fallible {
        let ((home, position), size, leaders) = (self.place(), self.ranks.len(), segment.leaders);
        if self.width() > leaders {
            let served = self.served(home, position, leaders).len();
            let order =
                (0..served).flat_map(|it| (0..size).map(move |sender| sender * served + it));
            let pieces = order.map(|index| segment.there.piece(index, segment.len));
            self.context.copy_all(segment.packing(pieces)).await;

            let counts = |is_due: &dyn Fn(usize) -> bool| -> Vec<_> {
                (0..self.width()).map(|other| if is_due(other) { size } else { 0 }).collect()
            };
            let outgoing = counts(&|other| other % leaders == position).into_iter();
            let incoming = counts(&|other| position % leaders == other).into_iter();
            let [outgoing, incoming] = [(segment.here, outgoing), (segment.there, incoming)]
                .map(|(scratch, counts)| segment.blocks(scratch, counts));
            self.intra_host(Alltoallv, 0, outgoing, incoming).await?;
        }
        let homes = self.hosts.ranks().map(|rank| segment.of(self.call.output.get(rank)));
        let mut line = segment.there;
        self.context.copy_all(homes.map(|home| (line.take(home.len), home))).await;
        Ok(())
    }

    /// The ranks of `host` that leader group `leader` serves. There are none if no such group
    /// exists.
    fn served(
        &self,
        host: usize,
        leader: usize,
        leaders: usize,
    ) -> impl ExactSizeIterator<Item = usize> {
        let members = if leader < leaders { &self.hosts.members(host)[leader..] } else { &[] };
        members.iter().copied().step_by(leaders)
    }

    fn served_in_all(&self, leader: usize, leaders: usize) -> usize {
        (0..self.hosts.count()).map(|host| self.served(host, leader, leaders).len()).sum()
    }
}
