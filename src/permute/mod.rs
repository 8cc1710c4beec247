//! The strided copy that does all packing, unpacking and permuting of arrays, and the
//! [`Schedule`] of such copies that one rank carries out.

mod blocks;
mod host;
mod memory;
mod rounds;
mod schedule;
mod tiling;

use std::array;

#[cfg(feature = "cuda")]
pub(crate) use rounds::{Area, Round};
pub(crate) use rounds::{LocalStep, Rounds};
pub use schedule::Exchange;
pub(crate) use schedule::{Chunk, PeerTransfer, Schedule, Slots};
pub(crate) use tiling::{DeviceTiling, HostTiling};

/// Cuts fall on multiples of this many elements where they can, and so between cache lines.
const GRAIN: usize = 16;
/// The most that is copied before the engine gets to look up.
const QUANTUM: usize = 1 << 20;

/// One direction of a box, and the bytes from one element to the next in both arrays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    pub len: usize,
    pub from: usize,
    pub into: usize,
}

impl Axis {
    pub const UNIT: Axis = Axis { len: 1, from: 0, into: 0 };
}

/// A copy of a box that is not empty, from one array into another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Permute {
    /// The size of an element.
    pub width: usize,
    /// The target's fastest first. Those that continue each other are merged, and units come last.
    pub axes: [Axis; 3],
    /// Where the first element lies in the source, and where it goes, in bytes.
    pub from: usize,
    pub into: usize,
}

impl Permute {
    pub fn new(width: usize, mut given: [Axis; 3], from: usize, into: usize) -> Permute {
        given.sort_unstable_by_key(|axis| axis.into);
        let (mut axes, mut count) = ([Axis::UNIT; 3], 0);
        for axis in given.into_iter().filter(|axis| axis.len > 1) {
            match axes[..count].last_mut() {
                Some(it) if (it.len * it.from, it.len * it.into) == (axis.from, axis.into) => {
                    it.len *= axis.len
                }
                _ => (axes[count], count) = (axis, count + 1),
            }
        }
        Permute { width, axes, from, into }
    }

    /// A plain copy of `bytes`.
    pub fn linear(width: usize, bytes: usize, from: usize, into: usize) -> Permute {
        let axis = Axis { len: bytes / width, from: width, into: width };
        Permute::new(width, [axis, Axis::UNIT, Axis::UNIT], from, into)
    }

    pub fn bytes(&self) -> usize {
        self.axes.iter().map(|axis| axis.len).product::<usize>() * self.width
    }

    /// How long the source and the target must be.
    pub fn reach(&self) -> [usize; 2] {
        let ends = [self.from + self.width, self.into + self.width];
        self.axes.iter().fold(ends, |[from, into], axis| {
            [from + (axis.len - 1) * axis.from, into + (axis.len - 1) * axis.into]
        })
    }

    /// Its first half: into a run of bytes at `offset`, in the target's order.
    pub fn packing(&self, offset: usize) -> Permute {
        let strides = self.dense_strides();
        let axes = array::from_fn(|index| Axis { into: strides[index], ..self.axes[index] });
        Permute::new(self.width, axes, self.from, offset)
    }

    /// Its second half: out of what `packing` wrote.
    pub fn unpacking(&self, offset: usize) -> Permute {
        let strides = self.dense_strides();
        let axes = array::from_fn(|index| Axis { from: strides[index], ..self.axes[index] });
        Permute::new(self.width, axes, offset, self.into)
    }

    fn dense_strides(&self) -> [usize; 3] {
        let [first, second, _] = self.axes;
        [self.width, self.width * first.len, self.width * first.len * second.len]
    }

    /// The numbers of the axes, with the source's fastest first.
    pub fn source_order(&self) -> [usize; 3] {
        let mut order = [0, 1, 2];
        order.sort_unstable_by_key(|&it| (self.axes[it].len == 1, self.axes[it].from, it));
        order
    }

    /// The slices between which the engine is to look up, if they are [long](Self::is_long).
    pub fn quanta(&self) -> Slices {
        self.slices(QUANTUM)
    }

    pub fn is_long(&self) -> bool {
        self.bytes() > QUANTUM / 4
    }

    /// Cuts it into boxes of at most `limit` bytes, which keep long runs in both arrays.
    pub fn slices(&self, limit: usize) -> Slices {
        let mut lens = self.axes.map(|axis| axis.len);
        let across = self.source_order()[0];
        while lens.iter().product::<usize>() > (limit / self.width).max(1) {
            let slow = [2, 1].into_iter().find(|&axis| axis != across && lens[axis] > 1);
            let len = &mut lens[slow.unwrap_or(if lens[across] > lens[0] { across } else { 0 })];
            *len = len.div_ceil(2).next_multiple_of(if *len > 2 * GRAIN { GRAIN } else { 1 });
        }
        let counts: [usize; 3] = array::from_fn(|axis| self.axes[axis].len.div_ceil(lens[axis]));
        Slices { whole: *self, lens, next: 0, count: counts.iter().product() }
    }
}

/// See [`Permute::slices`]. The first is the largest.
#[derive(Clone)]
pub(crate) struct Slices {
    whole: Permute,
    lens: [usize; 3],
    next: usize,
    count: usize,
}

impl Iterator for Slices {
    type Item = Permute;

    fn next(&mut self) -> Option<Permute> {
        if self.next >= self.count {
            return None;
        }
        let (Permute { width, mut axes, mut from, mut into }, mut index) = (self.whole, self.next);
        for (axis, len) in axes.iter_mut().zip(self.lens) {
            let count = axis.len.div_ceil(len);
            let start = index % count * len;
            (from, into) = (from + start * axis.from, into + start * axis.into);
            (axis.len, index) = (len.min(axis.len - start), index / count);
        }
        self.next += 1;
        Some(Permute::new(width, axes, from, into))
    }

    fn nth(&mut self, skipped: usize) -> Option<Permute> {
        self.next += skipped;
        self.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.count.saturating_sub(self.next);
        (left, Some(left))
    }
}

impl ExactSizeIterator for Slices {}

#[cfg(test)]
pub(crate) mod tests;
