//! Whether a set of boxes covers an array exactly.

use std::ops::Range;

use crate::permute::bounds::{fits, intersection, is_empty};

/// A box in an array: its indices along each axis. It is empty if any of the ranges is.
pub type Bounds<const N: usize> = [Range<usize>; N];

/// Checks that each point of an array of `shape` lies in exactly one of `boxes`.
pub(super) fn check_cover<const N: usize>(
    shape: [usize; N],
    boxes: &[Bounds<N>],
) -> Result<(), String> {
    for (rank, bounds) in boxes.iter().enumerate() {
        if !fits(bounds, &shape) {
            return Err(format!(
                "rank {rank}'s box {bounds:?} is not a part of the array of shape {shape:?}. \
                 Let each range run upward and end within its axis"
            ));
        }
    }
    let (whole, ranks) = (shape.map(|len| 0..len), Vec::from_iter(0..boxes.len()));
    if is_empty(&whole) { Ok(()) } else { check_region(whole, boxes, &ranks) }
}

/// Checks the cover of `region` by the boxes of the ranks in `candidates`.
///
/// The region is halved at the boxes' median border, again and again, until no border crosses it.
/// Such a region lies wholly inside or outside each box, so it must meet exactly one. This takes
/// far less time than comparing all pairs of boxes, and finds gaps as well as overlaps.
fn check_region<const N: usize>(
    region: Bounds<N>,
    boxes: &[Bounds<N>],
    candidates: &[usize],
) -> Result<(), String> {
    let meets = |rank: &usize| intersection(&region, &boxes[*rank]).is_some();
    let ranks = Vec::from_iter(candidates.iter().copied().filter(meets));
    let borders_along = |axis: usize| {
        let borders = ranks.iter().flat_map(|&it| [boxes[it][axis].start, boxes[it][axis].end]);
        let inner = region[axis].start + 1..region[axis].end;
        (axis, Vec::from_iter(borders.filter(|border| inner.contains(border))))
    };
    let most = (0..N).map(borders_along).max_by_key(|(_, borders)| borders.len());
    if let Some((axis, mut borders)) = most.filter(|(_, borders)| !borders.is_empty()) {
        let middle = borders.len() / 2;
        let cut = *borders.select_nth_unstable(middle).1;
        let (mut low, mut high) = (region.clone(), region);
        (low[axis].end, high[axis].start) = (cut, cut);
        return check_region(low, boxes, &ranks).and_then(|()| check_region(high, boxes, &ranks));
    }
    let point = region.map(|range| range.start);
    let remedy = "Give each point to exactly one rank";
    match ranks[..] {
        [_] => Ok(()),
        [] => Err(format!("the boxes leave a gap: no rank has the point {point:?}. {remedy}")),
        [a, b, ..] => Err(format!(
            "the boxes overlap: rank {a} with {:?} and rank {b} with {:?} both have the point \
             {point:?}. {remedy}",
            boxes[a], boxes[b]
        )),
    }
}
