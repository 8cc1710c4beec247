//! The team as a circle.

/// One rank's view of the circle of ranks. No distance may exceed the team's size.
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

    /// The other ranks, nearest ahead first, so that the team does not descend on one rank at once.
    pub fn others(self) -> impl Iterator<Item = usize> {
        (1..self.size).map(move |distance| self.ahead(distance))
    }

    /// The rank whose number adds up with this one's to `sum`. Its partner is this rank in turn.
    pub fn partner(self, sum: usize) -> usize {
        self.seen_from(sum).behind(self.rank)
    }

    pub fn seen_from(self, rank: usize) -> Ring {
        Ring { rank, size: self.size }
    }
}
