//! Hierarchical allreduce, reduce and broadcast. The vector is cut into segments, and each segment
//! into one slice for each leader.

use super::{Exchange, IntraHost, TwoLevel, pipeline};
use crate::buffer::{Blocks, Span};
use crate::call::Collective::*;
use crate::coll::CollectiveContext;
use crate::coll::algo;
use crate::error::Fallible;

struct Segmentation {
    leaders: usize,
    slice: usize,
    segments: usize,
}

impl Segmentation {
    /// A segment's slices, by position. The slices of ranks that are not leaders are empty.
    fn slices(&self, vector: Span, segment: usize) -> Blocks {
        Blocks::even(vector.piece(segment, self.slice * self.leaders), self.slice)
    }

    fn exchange(&self, position: usize, segment: usize) -> Exchange {
        Exchange { position, leaders: self.leaders, segment }
    }
}

impl<T: CollectiveContext, W: IntraHost> TwoLevel<'_, T, W> {
    fn cut(&self, leaders: usize) -> Segmentation {
        let (len, width) = (self.call.input.whole.len, algo::grain(self.call));
        let slice = width * (len / width).div_ceil(leaders).min(self.slice / width).max(1);
        Segmentation { leaders, slice, segments: len.div_ceil(slice * leaders).max(1) }
    }

    /// Each host reduce-scatters a segment onto its leaders, each leader group allreduces its
    /// slice, and each host allgathers the slices. A barrier has the same phases with no data.
    /// With a single leader the first and last phases are rooted, so the others wait only for it.
    pub(super) async fn allreduce(&self, leaders: usize) -> Fallible {
        let (cut, position) = (self.cut(leaders), self.place().1);
        let (input, output) = (self.call.input.whole, self.call.output.whole);
        let mine = |segment| Blocks::single(cut.slices(output, segment).get(position));
        let [first, last] = match (self.call.collective, leaders) {
            (Barrier, 1) => [Fanin, Fanout],
            (Barrier, _) => [Barrier; 2],
            (_, 1) => [Reduce, Broadcast],
            _ => [ReduceScatterv, Allgatherv],
        };
        let all = |vector, segment| match cut.slices(vector, segment) {
            slices if leaders == 1 => Blocks::single(slices.whole),
            slices => slices,
        };
        pipeline(
            (cut.segments, self.depth),
            async |segment| self.intra_host(first, 0, all(input, segment), mine(segment)).await,
            async |segment| match position < cut.leaders {
                true => {
                    self.inter_host(
                        cut.exchange(position, segment),
                        self.call.collective,
                        0,
                        mine(segment),
                        mine(segment),
                    )
                    .await
                }
                false => Ok(()),
            },
            async |segment| {
                let from = if leaders == 1 { all(output, segment) } else { mine(segment) };
                self.intra_host(last, 0, from, all(output, segment)).await
            },
        )
        .await
    }

    /// Each host reduce-scatters a segment onto its leaders, each leader group reduces its slice to
    /// the root's host, and the root gathers the slices.
    pub(super) async fn reduce(&self, leaders: usize) -> Fallible {
        let (cut, (host, position)) = (self.cut(leaders), self.place());
        let (root_host, root) = self.hosts.place(self.call.root);
        let (input, output) = (self.call.input.whole, self.call.output.whole);
        let is_leader = position < cut.leaders;
        let scratch =
            if is_leader { self.scratch(self.stages() * cut.slice)? } else { Span::EMPTY };
        let mine = |segment| {
            let len = cut.slices(input, segment).get(position).len;
            Blocks::single(scratch.piece(segment % self.stages(), cut.slice).slice(0..len))
        };
        let result =
            |segment| if host == root_host { mine(segment) } else { Blocks::single(Span::EMPTY) };
        pipeline(
            (cut.segments, self.depth),
            async |segment| {
                self.intra_host(ReduceScatterv, 0, cut.slices(input, segment), mine(segment)).await
            },
            async |segment| match is_leader {
                true => {
                    self.inter_host(
                        cut.exchange(position, segment),
                        Reduce,
                        root_host,
                        mine(segment),
                        result(segment),
                    )
                    .await
                }
                false => Ok(()),
            },
            async |segment| match host == root_host {
                true => {
                    self.intra_host(Gatherv, root, mine(segment), cut.slices(output, segment)).await
                }
                false => Ok(()),
            },
        )
        .await
    }

    /// The root broadcasts a segment within its host, each leader group broadcasts its slice, and
    /// the other hosts allgather the slices.
    pub(super) async fn broadcast(&self, leaders: usize) -> Fallible {
        let (cut, (host, position)) = (self.cut(leaders), self.place());
        let (root_host, root) = self.hosts.place(self.call.root);
        let slices = |segment| cut.slices(self.call.output.whole, segment);
        let whole = |segment| Blocks::single(slices(segment).whole);
        let mine = |segment| Blocks::single(slices(segment).get(position));
        pipeline(
            (cut.segments, self.depth),
            async |segment| match host == root_host {
                true => self.intra_host(Broadcast, root, whole(segment), whole(segment)).await,
                false => Ok(()),
            },
            async |segment| match position < cut.leaders {
                true => {
                    self.inter_host(
                        cut.exchange(position, segment),
                        Broadcast,
                        root_host,
                        mine(segment),
                        mine(segment),
                    )
                    .await
                }
                false => Ok(()),
            },
            async |segment| match host == root_host {
                true => Ok(()),
                false if leaders == 1 => {
                    self.intra_host(Broadcast, 0, whole(segment), whole(segment)).await
                }
                false => self.intra_host(Allgatherv, 0, mine(segment), slices(segment)).await,
            },
        )
        .await
    }
}
