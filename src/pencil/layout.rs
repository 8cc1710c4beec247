//! [`Layout`]: which rank holds which part of an array, and how.

use std::array;
use std::sync::Arc;

use super::bounds::{self, Bounds};
use crate::digest;
use crate::permute::bounds::is_empty;
use crate::{Comm, Error, Result};

/// The most elements in an array, halos included. Below this limit no size in bytes overflows.
const MOST_ELEMENTS: usize = 1 << 56;

/// How an array of `N` axes, 1 to 3, is spread over a team: a box for each rank, the order of the
/// axes in memory, and a halo around each box.
///
/// A layout is a plain value that is cheap to clone, and all ranks must make the same one. Shapes,
/// boxes, points and widths always list the axes by their numbers, whatever their order in memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout<const N: usize> {
    shape: [usize; N],
    boxes: Arc<[Bounds<N>]>,
    order: [usize; N],
    halo: [usize; N],
}

impl<const N: usize> Layout<N> {
    /// A layout of the given boxes, one for each rank. They must cover the array without
    /// overlapping, and some may be empty. The first axis is the fastest in memory.
    ///
    /// ```
    /// # use unisono::pencil::Layout;
    /// let error = Layout::from_boxes([4, 6], [[0..4, 0..3], [0..4, 4..6]]).unwrap_err();
    /// assert!(error.to_string().contains("no rank has the point [0, 3]"));
    /// ```
    ///
    /// # Errors
    /// [`Error::InvalidPlan`] with the point and the ranks at fault, if the boxes overlap, leave a
    /// gap or reach beyond the array.
    pub fn from_boxes(
        shape: [usize; N],
        boxes: impl IntoIterator<Item = Bounds<N>>,
    ) -> Result<Layout<N>> {
        let layout = Layout::unchecked(shape, boxes)?;
        bounds::check_cover(shape, &layout.boxes).map_err(Error::plan)?;
        Ok(layout)
    }

    /// As [`from_boxes`](Self::from_boxes), where each rank knows only its own box. It is a
    /// collective, which takes its place in the order at the call. All ranks get the same result.
    ///
    /// # Errors
    /// As for `from_boxes`, also if the shapes differ, and for [any collective](Comm#errors).
    ///
    /// # Cancel safety
    /// Dropping the future detaches it.
    #[track_caller]
    pub fn gather(
        comm: &mut Comm,
        shape: [usize; N],
        own: Bounds<N>,
    ) -> impl Future<Output = Result<Layout<N>>> + Send + use<N> {
        let extents: [[usize; 3]; N] = array::from_fn(|it| [shape[it], own[it].start, own[it].end]);
        let gathering = comm.allgather(vec![extents], vec![extents; comm.size()]);
        async move {
            let (_, all) = gathering.await?;
            let shape_of = |rank: usize| all[rank].map(|[len, ..]| len);
            if let Some(rank) = (0..all.len()).find(|&rank| shape_of(rank) != shape_of(0)) {
                return Err(Error::plan(format_args!(
                    "the array has the shape {:?} on rank 0, but {:?} on rank {rank}. \
                     Give the shape of the whole array",
                    shape_of(0),
                    shape_of(rank)
                )));
            }
            Layout::from_boxes(shape, all.iter().map(|it| it.map(|[_, start, end]| start..end)))
        }
    }

    /// A layout of boxes that are known to cover the array. Only the array's size is checked.
    pub(super) fn unchecked(
        shape: [usize; N],
        boxes: impl IntoIterator<Item = Bounds<N>>,
    ) -> Result<Layout<N>> {
        const { assert!(1 <= N && N <= 3, "an array has one to three axes") };
        let (boxes, order) = (boxes.into_iter().collect(), array::from_fn(|axis| axis));
        Layout { shape, boxes, order, halo: [0; N] }.with_halo([0; N])
    }

    /// The same boxes with the axes in this order in memory, the fastest first. C's order, and
    /// NumPy's, is `[2, 1, 0]`.
    ///
    /// # Errors
    /// [`Error::InvalidPlan`] unless `order` lists each axis once.
    pub fn with_order(self, order: [usize; N]) -> Result<Layout<N>> {
        match (0..N).all(|axis| order.contains(&axis)) {
            true => Ok(Layout { order, ..self }),
            false => Err(Error::plan(format_args!(
                "{order:?} is not an order of the axes. List each of 0 to {} once",
                N - 1
            ))),
        }
    }

    /// The same boxes, each stored with `halo[axis]` further cells at both ends of each axis. An
    /// empty box gets no halo.
    ///
    /// # Errors
    /// [`Error::InvalidPlan`] if the array would have more than 2^56 elements with it.
    pub fn with_halo(self, halo: [usize; N]) -> Result<Layout<N>> {
        let side = |axis: usize| self.shape[axis].saturating_add(halo[axis].saturating_mul(2));
        match (0..N).map(|axis| side(axis).max(1)).fold(1, usize::saturating_mul) <= MOST_ELEMENTS {
            true => Ok(Layout { halo, ..self }),
            false => Err(Error::plan(format_args!(
                "an array of shape {:?} with a halo of {halo:?} is too large. \
                 Keep it to 2^56 elements",
                self.shape
            ))),
        }
    }

    /// The lengths of the whole array's axes.
    pub fn shape(&self) -> [usize; N] {
        self.shape
    }

    /// The axes in memory, the fastest first.
    pub fn order(&self) -> [usize; N] {
        self.order
    }

    /// The width of the halo along each axis.
    pub fn halo(&self) -> [usize; N] {
        self.halo
    }

    /// Each rank's box, without its halo.
    pub fn boxes(&self) -> &[Bounds<N>] {
        &self.boxes
    }

    /// The number of elements that `rank` stores, with its halo.
    ///
    /// # Panics
    /// This and the methods below panic if the layout has no such rank.
    pub fn len(&self, rank: usize) -> usize {
        self.extents(rank).iter().product()
    }

    /// How many elements `rank` stores along each axis, with its halo.
    pub fn extents(&self, rank: usize) -> [usize; N] {
        let bounds = &self.boxes[rank];
        match is_empty(bounds) {
            true => [0; N],
            false => array::from_fn(|axis| bounds[axis].len() + 2 * self.halo[axis]),
        }
    }

    /// How many elements apart `rank` stores two neighbours along each axis.
    pub fn strides(&self, rank: usize) -> [usize; N] {
        let (extents, mut strides, mut stride) = (self.extents(rank), [0; N], 1);
        for axis in self.order {
            strides[axis] = stride;
            stride *= extents[axis];
        }
        strides
    }

    /// The index at which `rank` stores a point of the array, if the point lies in its box.
    pub fn position(&self, rank: usize, point: [usize; N]) -> Option<usize> {
        let (bounds, strides) = (&self.boxes[rank], self.strides(rank));
        let along = |axis: usize| {
            let position = || (point[axis] - bounds[axis].start + self.halo[axis]) * strides[axis];
            bounds[axis].contains(&point[axis]).then(position)
        };
        (0..N).map(along).sum()
    }

    /// The points of the box of `rank`, in the order in which it stores them.
    pub fn points(&self, rank: usize) -> impl ExactSizeIterator<Item = [usize; N]> + use<N> {
        let (bounds, order) = (self.boxes[rank].clone(), self.order);
        (0..bounds.iter().map(|range| range.len()).product()).map(move |mut number: usize| {
            let mut point = [0; N];
            for axis in order {
                point[axis] = bounds[axis].start + number % bounds[axis].len();
                number /= bounds[axis].len();
            }
            point
        })
    }

    /// The most elements that any rank stores.
    pub(super) fn largest(&self) -> usize {
        (0..self.boxes.len()).map(|rank| self.len(rank)).max().unwrap_or(0)
    }

    /// What ranks compare to check that they have the same layout.
    pub(super) fn digest(&self) -> u64 {
        let boxes = Vec::from_iter(self.boxes.iter().map(|bounds| &bounds[..]));
        digest::chain(1, (&self.shape[..], boxes, &self.order[..], &self.halo[..]))
    }
}
