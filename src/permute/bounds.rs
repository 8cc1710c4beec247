//! The arithmetic of boxes, for distributed arrays and for tensors.
//!
//! A *box* is a range of indices along each axis of an array. The functions take any list of
//! ranges, so an array may have a fixed number of axes, as in `pencil`, or any number, as in
//! `train`. A box of no axes is a scalar, and has one point.

use std::ops::Range;

pub(crate) fn is_empty(bounds: &[Range<usize>]) -> bool {
    bounds.iter().any(Range::is_empty)
}

/// The number of points in a box.
pub(crate) fn volume(bounds: &[Range<usize>]) -> usize {
    if is_empty(bounds) { 0 } else { bounds.iter().map(Range::len).product() }
}

/// Whether each range runs upward, and ends within its axis of an array of `shape`.
pub(crate) fn fits(bounds: &[Range<usize>], shape: &[usize]) -> bool {
    bounds.len() == shape.len()
        && bounds
            .iter()
            .zip(shape)
            .all(|(range, &len)| range.start <= range.end && range.end <= len)
}

/// The points that two boxes have in common, if there are any.
pub(crate) fn intersection<B: Clone + AsMut<[Range<usize>]>>(
    first: &B,
    second: &[Range<usize>],
) -> Option<B> {
    let mut common = first.clone();
    for (range, other) in common.as_mut().iter_mut().zip(second) {
        *range = range.start.max(other.start)..range.end.min(other.end);
    }
    (!is_empty(common.as_mut())).then_some(common)
}

/// Part `index` of `0..len`. If the parts cannot be equal, the last ones are one longer.
pub(crate) fn part(len: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (len / parts) + index.saturating_sub(parts - len % parts);
    start(index)..start(index + 1)
}
