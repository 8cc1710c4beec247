//! [`Pencils`]: the layouts and plans of a transform along each axis in turn.

use super::grids::{cost, pencil_grids};
use super::tuning::{Effort, Tuner};
use super::{Layout, Plan};
use crate::api::Sequence;
use crate::{Buffer, Comm, Element, Result};

/// The [pencils](Layout::pencils_on_grid) along each axis of an array of `T`, and a [`Plan`] from
/// each of them to each other.
///
/// ```
/// use unisono::pencil::{Effort, Pencils};
/// use unisono::{Comm, Complex};
///
/// # futures::executor::block_on(async {
/// # let mut comm = Comm::local(1)?.remove(0);
/// let pencils = Pencils::tuned(&mut comm, [32, 24, 16], Effort::Patient, Comm::alloc).await?;
/// let x = comm.alloc::<Complex<f64>>(pencils.buffer_len())?;
/// let y = comm.alloc(pencils.buffer_len())?;
/// let (x, y) = pencils.plan(0, 1).run(&mut comm, x, y).await?;
/// let (y, z) = pencils.plan(1, 2).run(&mut comm, y, x).await?;
/// # unisono::Result::<()>::Ok(()) }).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct Pencils<T, const N: usize> {
    grid: [usize; N],
    layouts: [Layout<N>; N],
    /// The plan from the pencils along axis `from` to those along `into` is at `from * N + into`.
    plans: Vec<Plan<T>>,
}

impl<T: Element, const N: usize> Pencils<T, N> {
    /// The pencils on the grid with the lowest estimated cost. Not collective.
    ///
    /// # Errors
    /// As for [`Plan::new`].
    pub fn new(comm: &Comm, shape: [usize; N]) -> Result<Self> {
        Pencils::on_grid(comm, shape, pencil_grids(shape, comm.size())?[0])
    }

    /// The pencils on a grid that is given as for [`Layout::pencils_on_grid`]. Not collective.
    ///
    /// # Errors
    /// As for that, and for [`Plan::new`].
    pub fn on_grid(comm: &Comm, shape: [usize; N], grid: [usize; N]) -> Result<Self> {
        let layouts = Layout::pencils_on_grid(shape, grid)?;
        let pairs = layouts.iter().flat_map(|from| layouts.iter().map(move |into| (from, into)));
        let plans = pairs.map(|(from, into)| Plan::new(comm, from, into)).collect::<Result<_>>()?;
        Ok(Pencils { grid, layouts, plans })
    }

    /// The pencils on the grid, and with the plans, that prove fastest on buffers from `allocate`,
    /// as for [`Plan::tuned`]. A grid's time is that of transposing through all axes and back.
    /// Grids with over twice the lowest estimated cost are not tried.
    ///
    /// Tuning is collective, and all ranks get the same grid.
    ///
    /// # Errors
    /// As for [`Plan::tuned`].
    ///
    /// # Cancel safety
    /// As for [`Plan::tuned`].
    pub async fn tuned<B: Buffer<Item = T>>(
        comm: &mut Comm,
        shape: [usize; N],
        effort: Effort,
        allocate: impl FnMut(&Comm, usize) -> Result<B>,
    ) -> Result<Self> {
        if effort == Effort::Estimate {
            return Pencils::new(comm, shape);
        }
        let calls = Sequence::begin(comm, "a Pencils::tuned that was dropped");
        let pencils = Pencils::measured(calls.comm, shape, effort, allocate).await;
        calls.end();
        pencils
    }

    async fn measured<B: Buffer<Item = T>>(
        comm: &mut Comm,
        shape: [usize; N],
        effort: Effort,
        allocate: impl FnMut(&Comm, usize) -> Result<B>,
    ) -> Result<Self> {
        let grids = pencil_grids(shape, comm.size())?;
        let viable = grids.iter().filter(|&&grid| cost(shape, grid) / 2 <= cost(shape, grids[0]));
        let candidates = viable.map(|&grid| Pencils::on_grid(comm, shape, grid));
        let candidates = candidates.collect::<Result<Vec<_>>>()?;
        let len = candidates.iter().map(Pencils::buffer_len).fold(0, usize::max);
        let mut tuner = Tuner::new(comm, [len; 2], effort, allocate).await?;
        let mut best = tuner.fastest(candidates, Pencils::round_trip).await?;
        for index in (0..N * N).filter(|index| index / N != index % N) {
            best.plans[index] = tuner.tune(best.plans[index].clone()).await?;
        }
        Ok(best)
    }

    /// The transposes between consecutive axes, in both directions.
    fn round_trip(&self) -> Vec<Plan<T>> {
        let steps = (1..N).flat_map(|axis| [(axis - 1, axis), (axis, axis - 1)]);
        steps.map(|(from, into)| self.plan(from, into).clone()).collect()
    }

    /// The grid of the pencils along the first axis.
    pub fn grid(&self) -> [usize; N] {
        self.grid
    }

    /// The pencils along each axis.
    pub fn layouts(&self) -> &[Layout<N>; N] {
        &self.layouts
    }

    /// The plan from the pencils along one axis to those along another.
    ///
    /// # Panics
    /// If there is no such axis.
    pub fn plan(&self, from: usize, into: usize) -> &Plan<T> {
        &self.plans[from * N..][..N][into]
    }

    /// The elements in a buffer that can hold any of this rank's pencils.
    pub fn buffer_len(&self) -> usize {
        self.plans.iter().map(Plan::output_len).fold(0, usize::max)
    }
}
