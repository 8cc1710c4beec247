//! From the intersection of two boxes to the strided copy between them.

use std::array;

use super::Layout;
use super::bounds::Bounds;
use crate::permute::bounds::intersection;
use crate::permute::{Axis, Permute};

/// A box as a rank stores it in memory. Its coordinates are shifted, so that those of the halo are
/// not negative.
pub(super) struct StoredBox<const N: usize> {
    /// The part that is read or written.
    pub bounds: Bounds<N>,
    /// The coordinates of the first element in memory, which lies in the halo if there is one.
    pub origin: [usize; N],
    strides: [usize; N],
}

impl<const N: usize> StoredBox<N> {
    /// The box of `rank`, moved up by `shift`, which is at least the halo's width.
    pub fn new(layout: &Layout<N>, rank: usize, shift: [usize; N]) -> StoredBox<N> {
        let own = &layout.boxes()[rank];
        let bounds = array::from_fn(|it| own[it].start + shift[it]..own[it].end + shift[it]);
        let origin = array::from_fn(|axis| own[axis].start + shift[axis] - layout.halo()[axis]);
        StoredBox { bounds, origin, strides: layout.strides(rank) }
    }

    /// The copy of the points that this box and `target` have in common, if there are any.
    pub fn copy_into(&self, target: &StoredBox<N>, width: usize) -> Option<Permute> {
        let common = intersection(&self.bounds, &target.bounds)?;
        let mut axes = [Axis::UNIT; 3];
        for (axis, range) in common.iter().enumerate() {
            let [from, into] = [self, target].map(|it| it.strides[axis] * width);
            axes[axis] = Axis { len: range.len(), from, into };
        }
        let [from, into] = [self, target].map(|it| {
            let along = |axis: usize| (common[axis].start - it.origin[axis]) * it.strides[axis];
            (0..N).map(along).sum::<usize>() * width
        });
        Some(Permute::new(width, axes, from, into))
    }
}
