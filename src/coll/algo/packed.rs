//! Blocks laid end to end in scratch, so that a run of them travels as one message.

use std::ops::Range;

use super::lane::{Lane, Segment};
use crate::buffer::{Blocks, Span};
use crate::coll::CollectiveContext;

/// One segment of every block. Place 0 holds this rank's block, place 1 the next rank's, and so on
/// around the ring of ranks.
pub(super) struct Packed<'a, T> {
    pub lane: &'a Lane<'a, T>,
    pub blocks: &'a Blocks,
    pub segment: Segment,
    pub scratch: Span,
}

impl<T: CollectiveContext> Packed<'_, T> {
    /// Where the given places lie in scratch.
    pub fn run(&self, places: Range<usize>) -> Span {
        let len = |places: Range<usize>| places.map(|place| self.home(place).len).sum::<usize>();
        let start = len(0..places.start);
        self.scratch.slice(start..start + len(places))
    }

    /// Copies all blocks into scratch.
    pub async fn pack(&self) {
        self.lane.copy_all(self.homes_and_slots()).await;
    }

    /// Copies all blocks out of scratch, except this rank's own.
    pub async fn unpack_others(&self) {
        self.lane.copy_all(self.homes_and_slots().skip(1).map(|(home, slot)| (slot, home))).await;
    }

    fn home(&self, place: usize) -> Span {
        self.segment.of(self.blocks.get(self.lane.ring.ahead(place)))
    }

    fn homes_and_slots(&self) -> impl Iterator<Item = (Span, Span)> {
        let mut free = self.scratch;
        (0..self.lane.ring.size).map(move |place| {
            let home = self.home(place);
            (home, free.take(home.len))
        })
    }
}

/// The given places in `scratch`, where all blocks are `len` bytes long.
pub(super) fn even_run(scratch: Span, places: Range<usize>, len: usize) -> Span {
    scratch.slice(places.start * len..places.end * len)
}
