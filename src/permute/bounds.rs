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

/// Disjoint boxes that together have the points of `outer` that are not in `inner`, a box within it.
pub(crate) fn difference(outer: &[Range<usize>], inner: &[Range<usize>]) -> Vec<Vec<Range<usize>>> {
    let sides = (0..outer.len()).flat_map(|axis| {
        let ranges = [outer[axis].start..inner[axis].start, inner[axis].end..outer[axis].end];
        let ranges = ranges.into_iter().filter(|range| !range.is_empty());
        ranges.map(move |range| [&inner[..axis], &[range], &outer[axis + 1..]].concat())
    });
    sides.collect()
}

/// Cuts a box that is not empty into boxes of at most `limit` points, in row-major order.
pub(crate) fn slices(bounds: &[Range<usize>], limit: usize) -> Vec<Vec<Range<usize>>> {
    let Some(axis) = bounds.iter().position(|it| it.len() > 1).filter(|_| volume(bounds) > limit)
    else {
        return vec![bounds.to_vec()];
    };
    let step = (limit / volume(&bounds[axis + 1..])).max(1);
    let cut = bounds[axis].clone().step_by(step).flat_map(|start| {
        let mut slice = bounds.to_vec();
        slice[axis] = start..bounds[axis].end.min(start + step);
        slices(&slice, limit)
    });
    cut.collect()
}

/// The contiguous runs of `region` in two row-major arrays, whose boxes both contain it. Each run is
/// its range of bytes in the first array and in the second, for elements of `width` bytes.
pub(crate) fn runs<'a>(
    region: &'a [Range<usize>],
    arrays: [&'a [Range<usize>]; 2],
    width: usize,
) -> impl Iterator<Item = [Range<usize>; 2]> + 'a {
    // A run spans the last axis along which the region is not all of both arrays, and those after it.
    let is_partial = |&axis: &usize| arrays.iter().any(|array| array[axis] != region[axis]);
    let (outer, inner) = region.split_at((0..region.len()).rfind(is_partial).unwrap_or(0));
    let len = volume(inner) * width;
    let strides = arrays.map(|array| {
        Vec::from_iter((0..array.len()).map(|axis| volume(&array[axis + 1..]) * width))
    });
    let origins = [0, 1].map(|side| {
        let along =
            |axis: usize| (region[axis].start - arrays[side][axis].start) * strides[side][axis];
        (0..region.len()).map(along).sum::<usize>()
    });
    (0..volume(outer)).map(move |mut number| {
        let mut starts = origins;
        for (axis, range) in outer.iter().enumerate().rev() {
            starts = [0, 1].map(|side| starts[side] + number % range.len() * strides[side][axis]);
            number /= range.len();
        }
        starts.map(|start| start..start + len)
    })
}

/// Copies `region` between two row-major arrays, each given as its bytes and its box.
pub(crate) fn copy(
    region: &[Range<usize>],
    (from, from_bounds): (&[u8], &[Range<usize>]),
    (into, into_bounds): (&mut [u8], &[Range<usize>]),
    width: usize,
) {
    for [read, written] in runs(region, [from_bounds, into_bounds], width) {
        into[written].copy_from_slice(&from[read]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Bounds = Vec<Range<usize>>;

    fn random_within(random: &mut fastrand::Rng, outer: &Bounds) -> Bounds {
        let range = |outer: &Range<usize>| {
            let start = random.usize(outer.clone());
            if random.bool() { outer.clone() } else { start..random.usize(start..outer.end) + 1 }
        };
        outer.iter().map(range).collect()
    }

    fn points(bounds: &Bounds) -> Vec<Vec<usize>> {
        bounds.iter().fold(vec![vec![]], |points, range| {
            let longer =
                |point: Vec<usize>| range.clone().map(move |it| [&point[..], &[it]].concat());
            points.into_iter().flat_map(longer).collect()
        })
    }

    #[test]
    fn random_boxes_agree_with_their_points() {
        for seed in 0..300 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let whole = vec![0..5; random.usize(..5)];
            let [first, second] = [(); 2].map(|()| random_within(random, &whole));
            let limit = random.usize(1..30);
            let cut = slices(&first, limit);
            assert!(cut.iter().all(|slice| volume(slice) <= limit));
            assert_eq!(Vec::from_iter(cut.iter().flat_map(points)), points(&first));

            let Some(common) = intersection(&first, &second) else { continue };
            let mut rest = Vec::from_iter(difference(&first, &common).iter().flat_map(points));
            rest.extend(points(&common));
            rest.sort();
            assert_eq!(rest, points(&first));
            for (side, array) in [&first, &second].map(points).into_iter().enumerate() {
                let indices = runs(&common, [&first, &second], 1).flat_map(|it| it[side].clone());
                assert_eq!(Vec::from_iter(indices.map(|it| array[it].clone())), points(&common));
            }
        }
    }
}
