//! Allreduce, reduce and broadcast. The vector is cut into segments, and a segment into one slice
//! for each rail. With one rail, the host's first rank carries everything.

use super::{IntraHost, STAGES, TwoLevel, pipeline};
use crate::buffer::{Blocks, Span};
use crate::call::Collective::*;
use crate::coll::CollectiveContext;
use crate::coll::algo;
use crate::error::Fallible;

struct Cut {
    rails: usize,
    slice: usize,
    segments: usize,
}

impl Cut {
    /// By position. Those beyond the rails are empty.
    fn slices(&self, vector: Span, segment: usize) -> Blocks {
        Blocks::even(vector.piece(segment, self.slice * self.rails), self.slice)
    }
}

impl<T: CollectiveContext, W: IntraHost> TwoLevel<'_, T, W> {
    fn cut(&self, rails: usize) -> Cut {
        let (len, width) = (self.call.input.whole.len, algo::grain(self.call));
        let slice = width * (len / width).div_ceil(rails).min(self.slice / width).max(1);
        Cut { rails, slice, segments: len.div_ceil(slice * rails).max(1) }
    }

    /// Each host folds a slice onto its rail, the rails allreduce, and each host gathers the slices.
    /// A barrier is the same with no data.
    pub(super) async fn allreduce(&self, rails: usize) -> Fallible {
        let (cut, position) = (self.cut(rails), self.place().1);
        let (input, output) = (self.call.input.whole, self.call.output.whole);
        let mine = |segment| Blocks::single(cut.slices(output, segment).get(position));
        let is_barrier = self.call.collective == Barrier;
        let [first, last] = if is_barrier { [Barrier; 2] } else { [ReduceScatterv, Allgatherv] };
        pipeline(
            cut.segments,
            async |segment| {
                self.intra_host(first, 0, cut.slices(input, segment), mine(segment)).await
            },
            async |segment| match position < cut.rails {
                true => {
                    self.inter_host(position, self.call.collective, 0, mine(segment), mine(segment))
                        .await
                }
                false => Ok(()),
            },
            async |segment| {
                self.intra_host(last, 0, mine(segment), cut.slices(output, segment)).await
            },
        )
        .await
    }

    /// Each host folds a slice onto its rail, the rails reduce to the root's host, and the root
    /// gathers the slices.
    pub(super) async fn reduce(&self, rails: usize) -> Fallible {
        let (cut, (host, position)) = (self.cut(rails), self.place());
        let (root_host, root) = self.hosts.place(self.call.root);
        let (input, output) = (self.call.input.whole, self.call.output.whole);
        let is_device_transfer = position < cut.rails;
        let spare =
            if is_device_transfer { self.scratch(STAGES * cut.slice)? } else { Span::EMPTY };
        let mine = |segment| {
            let len = cut.slices(input, segment).get(position).len;
            Blocks::single(spare.piece(segment % STAGES, cut.slice).slice(0..len))
        };
        let result =
            |segment| if host == root_host { mine(segment) } else { Blocks::single(Span::EMPTY) };
        pipeline(
            cut.segments,
            async |segment| {
                self.intra_host(ReduceScatterv, 0, cut.slices(input, segment), mine(segment)).await
            },
            async |segment| match is_device_transfer {
                true => {
                    self.inter_host(position, Reduce, root_host, mine(segment), result(segment))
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

    /// The root's host gets all of a segment, each rail broadcasts a slice, and the other hosts
    /// gather the slices.
    pub(super) async fn broadcast(&self, rails: usize) -> Fallible {
        let (cut, (host, position)) = (self.cut(rails), self.place());
        let (root_host, root) = self.hosts.place(self.call.root);
        let slices = |segment| cut.slices(self.call.output.whole, segment);
        let whole = |segment| Blocks::single(slices(segment).whole);
        let mine = |segment| Blocks::single(slices(segment).get(position));
        pipeline(
            cut.segments,
            async |segment| match host == root_host {
                true => self.intra_host(Broadcast, root, whole(segment), whole(segment)).await,
                false => Ok(()),
            },
            async |segment| match position < cut.rails {
                true => {
                    self.inter_host(position, Broadcast, root_host, mine(segment), mine(segment))
                        .await
                }
                false => Ok(()),
            },
            async |segment| match host == root_host {
                true => Ok(()),
                false => self.intra_host(Allgatherv, 0, mine(segment), slices(segment)).await,
            },
        )
        .await
    }
}
