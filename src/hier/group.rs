//! Some of a team's ranks, as a team of their own.

use std::cell::{Cell, RefCell};

use crate::buffer::Span;
use crate::error::Fallible;
use crate::transport::{Part, Transport};

/// Scratch for collectives that run one after another. A transport keeps what it hands out until
/// the operation ends, so each takes over that of the one before.
#[derive(Default)]
pub(crate) struct Spare {
    spans: RefCell<Vec<Span>>,
    taken: Cell<usize>,
}

pub(crate) struct Group<'a, T> {
    transport: T,
    first_lane: u8,
    rank: usize,
    size: usize,
    in_team: &'a dyn Fn(usize) -> usize,
    spare: &'a Spare,
}

impl<'a, T: Transport> Group<'a, T> {
    /// For one collective, on the lanes from `first_lane` on. `in_team` turns the group's ranks into
    /// the team's. The last group that had `spare` must be done with it.
    pub fn new(
        team: &T,
        first_lane: u8,
        (rank, size): (usize, usize),
        in_team: &'a dyn Fn(usize) -> usize,
        spare: &'a Spare,
    ) -> Self {
        spare.taken.set(0);
        Group { transport: team.lane(first_lane), first_lane, rank, size, in_team, spare }
    }
}

impl<T: Transport> Transport for Group<'_, T> {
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
        Group { transport: self.transport.lane(self.first_lane + lane), ..*self }
    }

    fn send(&self, peer: usize, data: Span) -> T::Transfer {
        self.transport.send((self.in_team)(peer), data)
    }

    fn recv(&self, peer: usize, into: Span) -> T::Transfer {
        self.transport.recv((self.in_team)(peer), into)
    }

    async fn copy(&self, from: Span, into: Span) {
        self.transport.copy(from, into).await;
    }

    async fn fold(&self, parts: &[Part], into: Span) {
        self.transport.fold(parts, into).await;
    }

    fn scratch(&self, len: usize) -> Fallible<Span> {
        let (mut spans, taken) = (self.spare.spans.borrow_mut(), self.spare.taken.get());
        let index = match spans[taken..].iter().position(|span| span.len >= len) {
            Some(index) => taken + index,
            None => {
                spans.push(self.transport.scratch(len)?);
                spans.len() - 1
            }
        };
        spans.swap(taken, index);
        self.spare.taken.set(taken + 1);
        Ok(spans[taken].slice(0..len))
    }
}
