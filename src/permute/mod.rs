//! Strided copies, which do all packing, unpacking and transposing of distributed arrays.
//!
//! A [`Permute`] copies a box of up to three axes from one array into another, whose axes may be in
//! another order. It plays the part of a pair of MPI subarray datatypes. `pencil` intersects the
//! boxes of two layouts, and lists the copies in a [`Schedule`]: those that stay on the rank, and a
//! [`PeerTransfer`] for each peer. A backend then runs the schedule in one of three ways:
//!
//! - It applies a copy directly, reading from the peer's shared memory.
//! - It splits the copy into a [packing](Permute::packing) half at the sender and an
//!   [unpacking](Permute::unpacking) half at the receiver, and sends [`Chunk`]s in a pipeline.
//! - It packs everything, makes an `alltoallv`, and unpacks everything, as [`Alltoall`] describes.
//!
//! This module only describes copies and runs them on the host. It does not communicate.

mod alltoall;
pub(crate) mod bounds;
mod host;
mod memory;
mod schedule;
mod simd;
mod tiling;
mod transfer;

use std::array;

pub(crate) use alltoall::{Alltoall, Area, LocalStep};
pub use schedule::Exchange;
pub(crate) use schedule::{Schedule, Slots};
pub(crate) use tiling::{DeviceTiling, HostTiling};
pub(crate) use transfer::{Chunk, PeerTransfer};

/// Where they can, slices start at multiples of this many elements, so that two slices do not share
/// a cache line.
const SLICE_ALIGNMENT: usize = 16;
/// The most bytes that a task copies before it yields to the engine's other tasks.
const QUANTUM: usize = 1 << 20;

/// One axis of a box: its length, and its strides in bytes in the source and in the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    pub len: usize,
    pub from: usize,
    pub into: usize,
}

impl Axis {
    /// An axis of one element, which fills up a box of fewer than three axes.
    pub const UNIT: Axis = Axis { len: 1, from: 0, into: 0 };
}

/// A copy of a box that is not empty, from one array into another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Permute {
    /// The size of an element.
    pub width: usize,
    /// The axes, with the target's fastest first. Axes that are contiguous with each other in both
    /// arrays are merged, and axes of one element come last.
    pub axes: [Axis; 3],
    /// The offsets in bytes of the first element in the source and in the target.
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

    /// The sender's half of the copy: from the source into contiguous bytes at `offset`, in the
    /// target's order.
    pub fn packing(&self, offset: usize) -> Permute {
        let strides = self.dense_strides();
        let axes = array::from_fn(|index| Axis { into: strides[index], ..self.axes[index] });
        Permute::new(self.width, axes, self.from, offset)
    }

    /// The receiver's half of the copy: from the bytes that `packing` wrote, now at `offset`, into
    /// the target.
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

    /// The slices of the copy, after each [long](Self::is_long) one of which a task should yield.
    pub fn quanta(&self) -> impl Iterator<Item = Permute> + use<> {
        self.slices(QUANTUM)
    }

    /// Whether the copy takes long enough for its task to yield afterwards.
    pub fn is_long(&self) -> bool {
        self.bytes() > QUANTUM / 4
    }

    /// Cuts the copy into boxes of at most `limit` bytes, of which the first is the largest. Slow
    /// axes are cut first, so that both arrays keep long contiguous runs.
    pub fn slices(&self, limit: usize) -> impl ExactSizeIterator<Item = Permute> + use<> {
        let (count, slice) = self.slicing(limit);
        (0..count).map(slice)
    }

    /// The number of [`slices`](Self::slices), and a function that gives the slice of an index.
    fn slicing(&self, limit: usize) -> (usize, impl Fn(usize) -> Permute + use<>) {
        let mut lens = self.axes.map(|axis| axis.len);
        let across = self.source_order()[0];
        while lens.iter().product::<usize>() > (limit / self.width).max(1) {
            let slow = [2, 1].into_iter().find(|&axis| axis != across && lens[axis] > 1);
            let len = &mut lens[slow.unwrap_or(if lens[across] > lens[0] { across } else { 0 })];
            *len = len.div_ceil(2).next_multiple_of(if *len > 2 * SLICE_ALIGNMENT {
                SLICE_ALIGNMENT
            } else {
                1
            });
        }
        let counts: [usize; 3] = array::from_fn(|axis| self.axes[axis].len.div_ceil(lens[axis]));
        let whole = *self;
        let slice = move |mut index: usize| {
            let Permute { width, mut axes, mut from, mut into } = whole;
            for ((axis, len), count) in axes.iter_mut().zip(lens).zip(counts) {
                let start = index % count * len;
                (from, into) = (from + start * axis.from, into + start * axis.into);
                (axis.len, index) = (len.min(axis.len - start), index / count);
            }
            Permute::new(width, axes, from, into)
        };
        (counts.iter().product(), slice)
    }
}

#[cfg(test)]
pub(crate) mod tests;
