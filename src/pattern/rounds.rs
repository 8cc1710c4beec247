//! Distances that grow by a factor in each round, as trees, scans and Bruck's algorithms use them.

use std::ops::Range;

/// The rounds at distances 1, `radix`, `radix`², … that it takes to span `size` ranks.
pub(crate) fn rounds(size: usize, radix: usize) -> impl DoubleEndedIterator<Item = Round> {
    let radix = radix.min(size).max(2);
    let count = (size - 1).checked_ilog(radix).map_or(0, |log| log + 1);
    (0..count).map(move |round| Round { distance: radix.pow(round), radix, size })
}

/// A round that joins up to `radix` runs of `distance` places each.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Round {
    pub distance: usize,
    radix: usize,
    size: usize,
}

/// A run of places that a round joins to the run that starts at place 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hop {
    /// The run's first place.
    pub offset: usize,
    /// The round's distance, or less where the team ends.
    pub len: usize,
}

impl Hop {
    pub fn places(self) -> Range<usize> {
        self.offset..self.offset + self.len
    }
}

impl Round {
    /// The round's hops, nearest first.
    pub fn hops(self) -> impl DoubleEndedIterator<Item = Hop> {
        (1..self.radix.min(self.size.div_ceil(self.distance))).map(move |digit| {
            let offset = digit * self.distance;
            Hop { offset, len: self.distance.min(self.size - offset) }
        })
    }

    /// All places that have the same digit in this round as the hop's.
    pub fn with_digit(self, hop: Hop) -> impl Iterator<Item = usize> {
        let starts = (hop.offset..self.size).step_by(self.distance * self.radix);
        starts.flat_map(move |start| start..self.size.min(start + self.distance))
    }

    /// The number of places, `place` included, whose data the rounds at greater distances have
    /// combined at `place`.
    pub fn collapsed(self, place: usize) -> usize {
        (self.size - place).div_ceil(self.distance * self.radix)
    }

    /// The places below the distance, in up to two runs. Within a run, the same hops reach every
    /// place, and [`Round::collapsed`] is the same for all places at any one hop.
    pub fn uniform_runs(self) -> impl Iterator<Item = Range<usize>> {
        let edge = self.size % self.distance;
        [0..edge, edge..self.distance].into_iter().skip(usize::from(edge == 0))
    }
}
