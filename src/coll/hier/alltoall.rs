//! Alltoall in few messages between hosts. Each byte crosses once, as it would without levels, so
//! this is for short blocks.
//!
//! With `R` rails, rail `r` *serves* the ranks whose position is `r` modulo `R`. A host hands each
//! rail all its blocks for those, the rails exchange, and each delivers what it got.

use super::{IntraHost, STAGES, TwoLevel, pipeline};
use crate::buffer::{Blocks, Span};
use crate::call::Collective::*;
use crate::coll::CollectiveContext;
use crate::error::Fallible;

/// One piece of every block. It moves back and forth between two spans of scratch.
#[derive(Clone, Copy)]
struct Segment {
    rails: usize,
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

    /// Blocks of so many pieces each.
    fn blocks(self, scratch: Span, counts: impl Iterator<Item = usize>) -> Blocks {
        Blocks::consecutive(scratch, counts.map(|count| count * self.len))
    }

    /// Copies that fill `here` with `pieces`, end to end.
    fn packing(mut self, pieces: impl Iterator<Item = Span>) -> impl Iterator<Item = (Span, Span)> {
        pieces.map(move |piece| (piece, self.here.take(piece.len)))
    }
}

impl<T: CollectiveContext, W: IntraHost> TwoLevel<'_, T, W> {
    pub(super) async fn alltoall(&self, rails: usize) -> Fallible {
        let (block, largest) = (self.call.input.longest(), self.hosts.sizes().1);
        // The most pieces that a rank holds: those that rail 0 collects, or those that it receives.
        let room = (largest * self.served_in_all(0, rails))
            .max(self.ranks.len() * largest.div_ceil(rails));
        let (stride, pieces) = self.pieces(block, 2 * STAGES * room);
        let scratch = self.scratch(2 * STAGES.min(pieces) * room * stride)?;
        let segment = |index: usize| {
            let [here, there] =
                [0, 1].map(|it| scratch.piece(index % STAGES * 2 + it, room * stride));
            Segment { rails, index, stride, len: stride.min(block - index * stride), here, there }
        };
        pipeline(
            pieces,
            async |index| self.collect(segment(index)).await,
            async |index| self.exchange(segment(index)).await,
            async |index| self.deliver(segment(index)).await,
        )
        .await
    }

    /// Leaves `there`, on each rail: for each of this host's ranks, its pieces for all served.
    async fn collect(&self, segment: Segment) -> Fallible {
        let (rails, position) = (segment.rails, self.place().1);
        let hosts = || 0..self.hosts.count();
        let readers = (0..rails).flat_map(|rail| hosts().map(move |host| (host, rail)));
        let readers = readers.flat_map(|(host, rail)| self.served(host, rail, rails));
        let pieces = readers.map(|rank| segment.of(self.call.input.get(rank)));
        self.context.copy_all(segment.packing(pieces)).await;

        let counts = (0..self.width()).map(|rail| self.served_in_all(rail, rails));
        let outgoing = segment.blocks(segment.here, counts);
        let incoming = Blocks::even(segment.there, outgoing.get(position).len);
        self.intra_host(Alltoallv, 0, outgoing, incoming).await
    }

    /// Leaves `there`, on each rail: for each rank, host by host, its pieces for those served here.
    async fn exchange(&self, segment: Segment) -> Fallible {
        let ((home, rail), width, rails) = (self.place(), self.width(), segment.rails);
        if rail >= rails {
            return Ok(());
        }
        let (hosts, served) = (0..self.hosts.count(), |host| self.served(host, rail, rails).len());
        let row = self.served_in_all(rail, rails) * segment.len;
        let columns = hosts.clone().scan(0, |end, host| {
            Some(std::mem::replace(end, *end + served(host) * segment.len)..*end)
        });
        let pieces = columns.flat_map(|columns| {
            (0..width).map(move |sender| segment.there.piece(sender, row).slice(columns.clone()))
        });
        self.context.copy_all(segment.packing(pieces)).await;

        let outgoing = segment.blocks(segment.here, hosts.clone().map(|host| width * served(host)));
        if self.hosts.is_even() {
            // Even blocks have algorithms with fewer steps.
            let even = |scratch: Span| {
                Blocks::even(scratch.slice(0..outgoing.whole.len), outgoing.longest())
            };
            return self
                .inter_host(rail, Alltoall, 0, even(segment.here), even(segment.there))
                .await;
        }
        let counts = hosts.map(|host| self.hosts.members(host).len() * served(home));
        self.inter_host(rail, Alltoallv, 0, outgoing, segment.blocks(segment.there, counts)).await
    }

    async fn deliver(&self, segment: Segment) -> Fallible {
        let ((home, position), size, rails) = (self.place(), self.ranks.len(), segment.rails);
        if self.width() > rails {
            let served = self.served(home, position, rails).len();
            let order =
                (0..served).flat_map(|it| (0..size).map(move |sender| sender * served + it));
            let pieces = order.map(|index| segment.there.piece(index, segment.len));
            self.context.copy_all(segment.packing(pieces)).await;

            let counts = |is_due: &dyn Fn(usize) -> bool| -> Vec<_> {
                (0..self.width()).map(|other| if is_due(other) { size } else { 0 }).collect()
            };
            let outgoing = counts(&|other| other % rails == position).into_iter();
            let incoming = counts(&|other| position % rails == other).into_iter();
            let [outgoing, incoming] = [(segment.here, outgoing), (segment.there, incoming)]
                .map(|(scratch, counts)| segment.blocks(scratch, counts));
            self.intra_host(Alltoallv, 0, outgoing, incoming).await?;
        }
        let homes = self.hosts.ranks().map(|rank| segment.of(self.call.output.get(rank)));
        let mut line = segment.there;
        self.context.copy_all(homes.map(|home| (line.take(home.len), home))).await;
        Ok(())
    }

    /// The ranks of `host` that `rail` serves. None if there is no such rail.
    fn served(
        &self,
        host: usize,
        rail: usize,
        rails: usize,
    ) -> impl ExactSizeIterator<Item = usize> {
        let members = if rail < rails { &self.hosts.members(host)[rail..] } else { &[] };
        members.iter().copied().step_by(rails)
    }

    fn served_in_all(&self, rail: usize, rails: usize) -> usize {
        (0..self.hosts.count()).map(|host| self.served(host, rail, rails).len()).sum()
    }
}
