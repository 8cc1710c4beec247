//! The ranks of a rooted collective other than its root, each of which passes on one piece.

use std::ops::Range;

use super::Ring;
use super::groups::Cut;

/// One rank's view of the relays. That rank may be the root.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Relays {
    ring: Ring,
    root: usize,
}

impl Relays {
    pub fn new(ring: Ring, root: usize) -> Relays {
        Relays { ring, root }
    }

    pub fn count(self) -> usize {
        self.ring.size - 1
    }

    /// All relays, in the order of their pieces.
    pub fn all(self) -> impl Iterator<Item = usize> {
        self.ring.seen_from(self.root).others()
    }

    /// The relays other than this rank, nearest ahead first.
    pub fn others(self) -> impl Iterator<Item = usize> {
        self.ring.others().filter(move |&rank| rank != self.root)
    }

    /// The piece of `len` bytes that falls to the relay `rank`. It starts at a multiple of `alignment`.
    pub fn piece(self, rank: usize, len: usize, alignment: usize) -> Range<usize> {
        let place = self.ring.seen_from(rank).behind(self.root);
        Cut::new(0..len, self.count(), alignment).piece(place - 1)
    }
}
