//! Some of a team's ranks, as a team of their own.

use std::cell::{Cell, RefCell};

use crate::buffer::Span;
use crate::coll::{CollectiveContext, Part};
use crate::error::Fallible;

/// Scratch for collectives that run one after another. A context keeps what it hands out until
/// the operation ends, so each takes over that of the one before.
#[derive(Default)]
pub(crate) struct ScratchPool {
    spans: RefCell<Vec<Span>>,
    taken: Cell<usize>,
}

impl ScratchPool {
    /// Makes all of it free again. Its last user must be done.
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
    rank: usize,
    size: usize,
    in_team: &'a dyn Fn(usize) -> usize,
    weight: Option<&'a dyn Fn(usize) -> u32>,
    spare: &'a ScratchPool,
}

impl<'a, T: CollectiveContext> Subset<'a, T> {
    /// For one collective, on the lanes from `first_lane` on. `in_team` turns the group's ranks into
    /// the team's. The last group that had `spare` must be done with it.
    pub fn new(
        team: &T,
        first_lane: u8,
        (rank, size): (usize, usize),
        in_team: &'a dyn Fn(usize) -> usize,
        spare: &'a ScratchPool,
    ) -> Self {
        spare.renew();
        let context = team.lane(first_lane);
        Subset { context, first_lane, rank, size, in_team, weight: None, spare }
    }

    /// Gives each of the group's ranks a weight in a mean. The call must fold once.
    pub fn weighed(self, weight: &'a dyn Fn(usize) -> u32) -> Self {
        Subset { weight: Some(weight), ..self }
    }
}

impl<T: CollectiveContext> CollectiveContext for Subset<'_, T> {
    type Transfer = T::Transfer;

    /// The level that runs this has scratch of its own too.
    const SCRATCH: usize = T::SCRATCH / 2;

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
        self.spare.take(&self.context, len)
    }
}
