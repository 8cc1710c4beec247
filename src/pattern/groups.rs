//! K-nomial groups: the generalisation of recursive doubling to any radix and team size.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Member, Ring};

/// The groups that one rank meets, one for each round.
///
/// Count ranks from the root, as numbers whose digits each have a base of at most `radix`. A group
/// is the ranks that differ in one digit only. If the team's size has no such factors, the rounds
/// take place in a smaller *core*. Each rank beyond it is an *extra*, for which a *proxy* stands in.
#[derive(Debug)]
pub(crate) struct Groups {
    /// The number of ranks that take part in the rounds.
    pub core: usize,
    root: Ring,
    place: usize,
    bases: Bases,
}

type Bases = SmallVec<[usize; 12]>;

impl Groups {
    pub fn new(ring: Ring, root: usize, radix: usize) -> Groups {
        let radix = radix.min(ring.size).max(2);
        let bases = factors(ring.size, radix).unwrap_or_else(|| leading_digit(ring.size, radix));
        let core = bases.iter().product();
        Groups { core, root: ring.seen_from(root), place: ring.behind(root), bases }
    }

    /// The rank that stands in for this one, if this one is an extra.
    pub fn proxy(&self) -> Option<usize> {
        self.place.checked_sub(self.core).map(|place| self.root.ahead(place))
    }

    /// The rank that this one stands in for, if it is a proxy.
    pub fn extra(&self) -> Option<usize> {
        let place = self.place + self.core;
        (place < self.root.size).then(|| self.root.ahead(place))
    }

    /// The size of the largest group.
    pub fn widest(&self) -> usize {
        self.bases.first().copied().unwrap_or(1)
    }

    /// This rank's group in each round, nearest ranks first. An extra has none.
    pub fn rounds(&self) -> impl DoubleEndedIterator<Item = Group> + ExactSizeIterator {
        let count = if self.place < self.core { self.bases.len() } else { 0 };
        (0..count).map(|round| {
            let (distance, size) = (self.bases[..round].iter().product(), self.bases[round]);
            let position = self.place / distance % size;
            let first = self.place - position * distance;
            let extras = self.root.size - self.core;
            Group { size, position, first, distance, extras, root: self.root }
        })
    }

    /// The rounds again, with how each divides a vector of `len` bytes: the first group shares out
    /// all of it, and each later one the piece that this rank got in the round before.
    pub fn cuts(&self, len: usize, grain: usize) -> impl DoubleEndedIterator<Item = (Group, Cut)> {
        self.rounds().enumerate().map(move |(round, group)| {
            let share = self.rounds().take(round).fold(0..len, |share, earlier| {
                Cut::new(share, earlier.size, grain).piece(earlier.position)
            });
            (group, Cut::new(share, group.size, grain))
        })
    }
}

/// Factors of `size` that are at most `radix`, largest first, if it has such.
fn factors(mut size: usize, radix: usize) -> Option<Bases> {
    let mut bases = Bases::new();
    while size > 1 {
        let base = (2..=radix.min(size)).rfind(|&base| size.is_multiple_of(base))?;
        bases.push(base);
        size /= base;
    }
    Some(bases)
}

/// Factors of `size` rounded down to its leading digit, which is more than half of `size`.
fn leading_digit(size: usize, radix: usize) -> Bases {
    let zeros = size.ilog(radix);
    let digit = size / radix.pow(zeros);
    (0..zeros).map(|_| radix).chain((digit > 1).then_some(digit)).collect()
}

/// The ranks that exchange with each other in one round.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Group {
    pub size: usize,
    /// Which member this rank is.
    pub position: usize,
    first: usize,
    distance: usize,
    extras: usize,
    root: Ring,
}

impl Group {
    pub fn rank(self, position: usize) -> usize {
        self.root.ahead(self.first + position * self.distance)
    }

    /// All members, in an order they agree on, with the weights that earlier rounds gave them.
    pub fn members(self) -> impl Iterator<Item = Member> {
        let start = self.first - self.first % self.distance;
        (0..self.size).map(move |position| {
            let proxies = self.extras.saturating_sub(start + position * self.distance);
            Member { rank: self.rank(position), weight: self.distance + proxies.min(self.distance) }
        })
    }

    /// The positions of the other members.
    pub fn others(self) -> impl Iterator<Item = usize> {
        Ring { rank: self.position, size: self.size }.others()
    }

    /// Whether data that spreads from the root, round by round, has got to member 0 by now.
    /// It cannot have got to any other member.
    pub fn is_rooted(self) -> bool {
        self.first < self.distance
    }
}

/// A range of bytes, divided among the members of a group.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cut {
    start: usize,
    end: usize,
    piece: usize,
}

impl Cut {
    fn new(whole: Range<usize>, pieces: usize, grain: usize) -> Cut {
        let piece = whole.len().div_ceil(pieces * grain) * grain;
        Cut { start: whole.start, end: whole.end, piece }
    }

    /// A member's piece. The last ones may be short or empty.
    pub fn piece(self, position: usize) -> Range<usize> {
        let start = self.end.min(self.start + position * self.piece);
        start..self.end.min(start + self.piece)
    }
}
