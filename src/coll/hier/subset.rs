//! A subset of a context's ranks as a context of its own, like a sub-communicator that needs no
//! setting up.

use std::cell::{Cell, RefCell};

use crate::buffer::Span;
use crate::coll::algo::LANES;
use crate::coll::{CollectiveContext, Part};
use crate::error::Fallible;

/// Scratch for collectives that run one after another within an operation. A context never frees
/// scratch before the operation ends, so each of those collectives reuses that of the previous one.
#[derive(Default)]
pub(crate) struct ScratchPool {
    spans: RefCell<Vec<Span>>,
    taken: Cell<usize>,
}

impl ScratchPool {
    /// Makes all of the scratch available again. Its last user must have finished.
    pub fn renew(&self) {
        self.taken.set(0);
    }

    pub fn take(&self, context: &impl CollectiveContext, len: usize) -> Fallible<Span> {
        let (mut spans, taken) = (self.spans.borrow_mut(), self.taken.get());
        let index = match spans[taken..].iter().position(|span| span.len >= len) {
            Some(index) => taken + index,
            None => {
                spans.push(context.scratch(len)?);
                spans.len() - 1
            }
        };
        spans.swap(taken, index);
        self.taken.set(taken + 1);
        Ok(spans[taken].slice(0..len))
    }
}

pub(crate) struct Subset<'a, T> {
    context: T,
    first_lane: u8,
    /// The subset may take the context's scratch divided by this.
    scratch_divisor: usize,
    rank: usize,
    size: usize,
    in_team: &'a dyn Fn(usize) -> usize,
    weight: Option<&'a dyn Fn(usize) -> u32>,
    /// `None` if the subset has the context's scratch to itself.
    pool: Option<&'a ScratchPool>,
}

impl<'a, T: CollectiveContext> Subset<'a, T> {
    /// A subset for one collective. Up to `slots` of them may run at a time, each in a `slot` of its
    /// own, which gives it its lanes. `in_team` translates the subset's ranks into the context's.
    /// The last subset that used `pool` must have finished.
    pub fn new(
        team: &T,
        (slot, slots): (usize, usize),
        (rank, size): (usize, usize),
        in_team: &'a dyn Fn(usize) -> usize,
        pool: &'a ScratchPool,
    ) -> Self {
        pool.renew();
        let first_lane = (slot * LANES) as u8;
        // The hierarchical call that owns the pool keeps the other half of the scratch.
        let (context, scratch_divisor, pool) = (team.lane(first_lane), 2 * slots, Some(pool));
        Subset { context, first_lane, scratch_divisor, rank, size, in_team, weight: None, pool }
    }

    /// All of the context's ranks. Flat calls on the host go through this, so that the algorithms
    /// are compiled for one kind of host context and not for two.
    pub fn whole(context: T) -> Self {
        let (rank, size) = (context.rank(), context.size());
        let (first_lane, scratch_divisor, in_team) = (0, 1, &|it| it);
        Subset {
            context,
            first_lane,
            scratch_divisor,
            rank,
            size,
            in_team,
            weight: None,
            pool: None,
        }
    }

    /// Gives each of the subset's ranks a weight in a mean. The call must fold once.
    pub fn weighed(self, weight: &'a dyn Fn(usize) -> u32) -> Self {
        Subset { weight: Some(weight), ..self }
    }
}

impl<T: CollectiveContext> CollectiveContext for Subset<'_, T> {
    type Transfer = T::Transfer;

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn lane(&self, lane: u8) -> Self {
        Subset { context: self.context.lane(self.first_lane + lane), ..*self }
    }

    fn send(&self, peer: usize, data: Span) -> T::Transfer {
        self.context.send((self.in_team)(peer), data)
    }

    fn recv(&self, peer: usize, into: Span) -> T::Transfer {
        self.context.recv((self.in_team)(peer), into)
    }

    fn recv_part(&self, peer: usize, into: Span) -> T::Transfer {
        self.context.recv_part((self.in_team)(peer), into)
    }

    async fn copy(&self, from: Span, into: Span) {
        self.context.copy(from, into).await;
    }

    async fn fold(&self, parts: &[Part], into: Span) {
        let weighed = self.weight.map(|weight| -> Vec<_> {
            let parts = parts.iter().enumerate();
            parts.map(|(rank, &part)| Part { ranks: weight(rank), ..part }).collect()
        });
        self.context.fold(weighed.as_deref().unwrap_or(parts), into).await;
    }

    fn scratch(&self, len: usize) -> Fallible<Span> {
        self.pool.map_or_else(|| self.context.scratch(len), |pool| pool.take(&self.context, len))
    }

    fn scratch_limit(&self) -> usize {
        self.context.scratch_limit() / self.scratch_divisor
    }
}
