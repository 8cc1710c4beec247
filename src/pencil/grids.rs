//! Layouts on a grid of ranks: slabs, pencils and bricks.

use std::array;

use super::Layout;
use crate::permute::bounds::part;
use crate::{Error, Result};

/// The most ranks in a grid, which is more than any team has.
const MOST_RANKS: usize = 1 << 24;

impl<const N: usize> Layout<N> {
    /// Cuts each axis into as many parts as `grid` says. The last parts are one longer where they
    /// cannot be equal. Ranks count through the grid with its last axis fastest.
    ///
    /// ```
    /// let slabs = unisono::pencil::Layout::on_grid([8, 10], [1, 4])?;
    /// assert_eq!(slabs.boxes(), [[0..8, 0..2], [0..8, 2..4], [0..8, 4..7], [0..8, 7..10]]);
    /// # unisono::Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    /// [`Error::InvalidPlan`] unless the grid has 1 to 2^24 ranks, and the array at most 2^56
    /// elements.
    pub fn on_grid(shape: [usize; N], grid: [usize; N]) -> Result<Layout<N>> {
        let ranks = check_ranks(grid.into_iter().fold(1, usize::saturating_mul))?;
        let bounds = |rank: usize| {
            array::from_fn(|axis| {
                let faster: usize = grid[axis + 1..].iter().product();
                part(shape[axis], grid[axis], rank / faster % grid[axis])
            })
        };
        Layout::unchecked(shape, (0..ranks).map(bounds))
    }

    /// Slabs: only `axis` is cut.
    ///
    /// # Errors
    /// [`Error::InvalidPlan`] if there is no such axis, and as for [`on_grid`](Self::on_grid).
    pub fn slabs(shape: [usize; N], axis: usize, ranks: usize) -> Result<Layout<N>> {
        if axis >= N {
            return Err(Error::plan(format_args!("there is no axis {axis}. Use 0 to {}", N - 1)));
        }
        Layout::on_grid(shape, array::from_fn(|it| if it == axis { ranks } else { 1 }))
    }

    /// Bricks: any axis may be cut, on the grid that gives the smallest boxes with their surfaces.
    ///
    /// # Errors
    /// As for [`on_grid`](Self::on_grid).
    pub fn bricks(shape: [usize; N], ranks: usize) -> Result<Layout<N>> {
        let padded = |grid: &[usize; N]| {
            let sides = (0..N).map(|axis| shape[axis].div_ceil(grid[axis]).saturating_add(2));
            sides.fold(1, usize::saturating_mul)
        };
        let grid = grids(check_ranks(ranks)?).into_iter().min_by_key(padded);
        Layout::on_grid(shape, grid.expect("there is a grid"))
    }

    /// The pencils along each axis, on a grid that suits the shape. See
    /// [`pencils_on_grid`](Self::pencils_on_grid).
    ///
    /// # Errors
    /// As for [`on_grid`](Self::on_grid).
    pub fn pencils(shape: [usize; N], ranks: usize) -> Result<[Layout<N>; N]> {
        Layout::pencils_on_grid(shape, pencil_grids(shape, ranks)?[0])
    }

    /// The pencils along each axis: that axis is whole and the fastest, and the others follow it
    /// in turn. `grid` is that of the first, so it starts with 1. For `[1, p, q]`:
    ///
    /// | Pencils | Grid | Order |
    /// |---|---|---|
    /// | X | `[1, p, q]` | x, y, z |
    /// | Y | `[p, 1, q]` | y, z, x |
    /// | Z | `[p, q, 1]` | z, x, y |
    ///
    /// # Errors
    /// [`Error::InvalidPlan`] unless `grid` starts with 1, and as for [`on_grid`](Self::on_grid).
    pub fn pencils_on_grid(shape: [usize; N], grid: [usize; N]) -> Result<[Layout<N>; N]> {
        if grid[0] != 1 {
            return Err(Error::plan(format_args!(
                "the grid {grid:?} cuts the first pencils along their length. Start it with 1"
            )));
        }
        let along = |axis| {
            let order = array::from_fn(|place| (axis + place) % N);
            Layout::on_grid(shape, rotated(grid, axis))?.with_order(order)
        };
        let layouts = (0..N).map(along).collect::<Result<Vec<_>>>()?;
        Ok(layouts.try_into().expect("there is one for each axis"))
    }
}

/// All grids for pencils, in the order of their estimated [`cost`].
pub(super) fn pencil_grids<const N: usize>(
    shape: [usize; N],
    ranks: usize,
) -> Result<Vec<[usize; N]>> {
    const { assert!(N >= 2, "pencils need two or three axes") };
    let mut grids = grids(check_ranks(ranks)?);
    grids.retain(|grid| grid[0] == 1);
    grids.sort_by_key(|&grid| cost(shape, grid));
    Ok(grids)
}

/// Estimates the cost of going through the pencils of all axes: the sum of their largest boxes. If
/// two transposes must communicate instead of one, the cost is a quarter higher.
pub(super) fn cost<const N: usize>(shape: [usize; N], grid: [usize; N]) -> usize {
    let largest = |axis| {
        let sides = shape.iter().zip(rotated(grid, axis)).map(|(len, parts)| len.div_ceil(parts));
        sides.fold(1, usize::saturating_mul)
    };
    let exchanges = grid.iter().filter(|&&parts| parts > 1).count();
    (0..N).map(largest).fold(0, usize::saturating_add).saturating_mul(3 + exchanges)
}

/// The grid of the pencils along `axis`, from that of the first.
fn rotated<const N: usize>(mut grid: [usize; N], axis: usize) -> [usize; N] {
    grid[..=axis].rotate_left(1);
    grid
}

/// Every way to write `ranks` as a product of `N` factors. Grids that cut the last axes most come
/// first.
fn grids<const N: usize>(ranks: usize) -> Vec<[usize; N]> {
    let divisors = Vec::from_iter((1..=ranks).filter(|&it| ranks.is_multiple_of(it)));
    let mut grids = vec![array::from_fn(|axis| if axis == N - 1 { ranks } else { 1 })];
    for axis in 0..N - 1 {
        let divide = |grid: [usize; N]| {
            divisors.iter().filter(move |&&it| grid[N - 1].is_multiple_of(it)).map(move |&parts| {
                let mut grid = grid;
                (grid[axis], grid[N - 1]) = (parts, grid[N - 1] / parts);
                grid
            })
        };
        grids = grids.into_iter().flat_map(divide).collect();
    }
    grids
}

fn check_ranks(ranks: usize) -> Result<usize> {
    match ranks {
        1..=MOST_RANKS => Ok(ranks),
        _ => Err(Error::plan(format_args!(
            "a grid cannot have {ranks} ranks. Give it as many as the team has"
        ))),
    }
}
