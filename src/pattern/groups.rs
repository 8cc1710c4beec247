//! K-nomial groups: the generalisation of recursive doubling to any radix and team size.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Member, Ring};

/// The groups that one rank belongs to, one for each round.
///
/// Write each rank's place as a mixed-radix number, whose digits each have a base of at most
/// `radix`. In round `r`, a group is the ranks that differ only in digit `r`. With radix 2 these
/// are the pairs of recursive doubling.
///
/// If the team's size has no such factors, the rounds take place among the first places, the
/// *core*. Each rank beyond the core is an *extra*. It gives its data to a *proxy* in the core
/// before the rounds, and gets the result from that proxy afterwards.
#[derive(Debug)]
pub(crate) struct Groups {
    /// The number of ranks that take part in the rounds.
    pub core: usize,
    /// The ring as the root sees it, which turns places into ranks.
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
    pub fn rounds(&self) -> impl DoubleEndedIterator<Item = RoundGroup> + ExactSizeIterator {
        let count = if self.place < self.core { self.bases.len() } else { 0 };
        (0..count).map(|round| {
            let (distance, size) = (self.bases[..round].iter().product(), self.bases[round]);
            let position = self.place / distance % size;
            let first = self.place - position * distance;
            let extras = self.root.size - self.core;
            RoundGroup { size, position, first, distance, extras, root: self.root }
        })
    }

    /// Each round's group, and how that group divides a vector of `len` bytes in a reduce-scatter.
    /// The first group divides the whole vector, and each later group the piece that this rank got
    /// in the round before. Pieces start at multiples of `alignment`.
    pub fn cuts(
        &self,
        len: usize,
        alignment: usize,
    ) -> impl DoubleEndedIterator<Item = (RoundGroup, Cut)> {
        self.rounds().enumerate().map(move |(round, group)| {
            let share = self.rounds().take(round).fold(0..len, |share, earlier| {
                Cut::new(share, earlier.size, alignment).piece(earlier.position)
            });
            (group, Cut::new(share, group.size, alignment))
        })
    }
}

/// Splits `size` into factors of at most `radix`, largest first, if that is possible.
fn factors(mut size: usize, radix: usize) -> Option<Bases> {
    let mut bases = Bases::new();
    while size > 1 {
        let base = (2..=radix.min(size)).rfind(|&base| size.is_multiple_of(base))?;
        bases.push(base);
        size /= base;
    }
    Some(bases)
}

/// The factors of the core's size, which is `size` rounded down to its leading digit in base
/// `radix`. That is more than half of `size`, so no proxy has more than one extra.
fn leading_digit(size: usize, radix: usize) -> Bases {
    let zeros = size.ilog(radix);
    let digit = size / radix.pow(zeros);
    (0..zeros).map(|_| radix).chain((digit > 1).then_some(digit)).collect()
}

/// The ranks that exchange with each other in one round.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RoundGroup {
    pub size: usize,
    /// This rank's index among the members.
    pub position: usize,
    /// The place of member 0.
    first: usize,
    /// The difference between the places of two consecutive members.
    distance: usize,
    extras: usize,
    root: Ring,
}

impl RoundGroup {
    pub fn rank(self, position: usize) -> usize {
        self.root.ahead(self.first + position * self.distance)
    }

    /// All members by position, each with the number of ranks whose values it has combined in the
    /// earlier rounds, extras included.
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

    /// Whether data that spreads from the root, round by round, has reached member 0 before this
    /// round. It cannot have reached any other member.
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
    pub(super) fn new(whole: Range<usize>, pieces: usize, alignment: usize) -> Cut {
        let piece = whole.len().div_ceil(pieces * alignment) * alignment;
        Cut { start: whole.start, end: whole.end, piece }
    }

    /// A member's piece. The last ones may be short or empty.
    pub fn piece(self, position: usize) -> Range<usize> {
        let start = self.end.min(self.start + position * self.piece);
        start..self.end.min(start + self.piece)
    }
}
