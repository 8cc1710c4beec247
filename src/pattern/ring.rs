//! The team as a ring.

/// One rank's view of the ring of ranks. No distance may exceed the team's size.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ring {
    pub rank: usize,
    pub size: usize,
}

impl Ring {
    pub fn ahead(self, distance: usize) -> usize {
        let rank = self.rank + distance;
        if rank < self.size { rank } else { rank - self.size }
    }

    pub fn behind(self, distance: usize) -> usize {
        self.ahead(self.size - distance)
    }

    /// The other ranks, nearest ahead first. Each rank gets a different order, so that not all of
    /// them address the same peer at once.
    pub fn others(self) -> impl Iterator<Item = usize> {
        (1..self.size).map(move |distance| self.ahead(distance))
    }

    /// The rank whose number, added to this rank's, gives `sum` modulo the size. The relation is
    /// symmetric, so each `sum` pairs the ranks off.
    pub fn partner(self, sum: usize) -> usize {
        self.seen_from(sum).behind(self.rank)
    }

    pub fn seen_from(self, rank: usize) -> Ring {
        Ring { rank, size: self.size }
    }
}
