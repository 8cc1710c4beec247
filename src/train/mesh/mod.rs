//! [`Mesh`]: the ranks of a team on a grid, with a team along each axis.
//!
//! The mesh numbers the ranks host by host, so the ranks along its last axis, which have consecutive
//! numbers, share a host wherever their number divides that of each host. All teams of a mesh are
//! internal teams of the user's, and so fail together. Otherwise an error along one axis would leave
//! the ranks along the others waiting.

mod gradients;
mod grid;

use futures::FutureExt;

pub use self::gradients::MeshGradients;
pub(super) use self::grid::Grid;
use super::checks::{check_agreement, invalid, or_abort};
use super::{Parameter, Part};
use crate::api::Sequence;
use crate::fault::MeshPlace;
use crate::{Comm, Error, Op, Result};

/// The ranks of a team on a grid with named axes, as in PyTorch's `DeviceMesh`. See [`Comm::mesh`].
///
/// The teams of a mesh share the fate and the statistics of the team that it was made from, and
/// their faults count ranks as that team does. After [`shrink`](Comm::shrink) or
/// [`recover`](Comm::recover), make a new mesh.
///
/// # Errors
/// A method that names an axis gives [`Error::InvalidArgument`] if there is no such axis.
#[derive(Debug)]
pub struct Mesh {
    pub(super) grid: Grid,
    /// All ranks, numbered by their positions.
    pub(super) all: Comm,
    /// This rank's team along each axis.
    teams: Vec<Comm>,
    /// The team that the mesh was made from.
    team_id: u64,
    /// This rank's places in the meshes of the team that that one has replaced.
    earlier: Vec<MeshPlace>,
}

/// # Meshes
impl Comm {
    /// Puts the ranks on a grid with these axes, each a name and a size, and makes a team along each
    /// axis. Collective.
    ///
    /// The ranks along the last axis are on one host, whatever their numbers, so list the axis with
    /// the most traffic last. A mesh of one axis may span hosts.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// let ranks = unisono::Comm::local(6)?.into_iter().map(async |mut comm| {
    ///     let mut mesh = comm.mesh([("data", 2), ("tensor", 3)]).await?;
    ///     mesh.team("tensor")?.allreduce(vec![comm.rank()], unisono::Reduce::Sum).await
    /// });
    /// assert_eq!(futures::future::try_join_all(ranks).await?.concat(), [3, 3, 3, 12, 12, 12]);
    /// # unisono::Result::<()>::Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::Mismatch`] if the ranks' axes differ. [`Error::InvalidArgument`] if a name is
    /// repeated, the sizes do not multiply to the team's, or the last size does not divide the number
    /// of ranks on each host. Both leave this team usable.
    ///
    /// # Cancel safety
    /// It makes several collectives, and dropping the future leaves out the rest. Ranks that go on
    /// with those get a mismatch, which ends the team.
    pub async fn mesh(
        &mut self,
        axes: impl IntoIterator<Item = (impl Into<String>, usize)>,
    ) -> Result<Mesh> {
        let grid = Grid(axes.into_iter().map(|(name, size)| (name.into(), size)).collect());
        let calls = Sequence::begin(self, "a Comm::mesh that was dropped");
        let mesh = Mesh::new(calls.comm, grid).await;
        calls.end();
        mesh
    }
}

impl Mesh {
    async fn new(comm: &mut Comm, grid: Grid) -> Result<Mesh> {
        check_agreement(comm, "mesh", vec![format!("the axes {:?}", grid.0)]).await?;
        let host = comm.first_on_host();
        let (_, hosts) = comm.allgather(vec![host], vec![0; comm.size()]).await?;
        grid.check(&hosts).map_err(|problem| invalid(comm, "mesh", problem))?;
        let all = comm.split_internal_by_key(0, host).await?;
        let team_id = comm.team_id();
        let place = MeshPlace { team_id, axes: grid.0.clone(), rank: all.rank() };
        let earlier = record(&mut comm.series()?.meshes.lock(), place);
        let mut mesh = Mesh { grid, all, teams: Vec::new(), team_id, earlier };
        for axis in 0..mesh.grid.0.len() {
            let team = mesh.split_along(&[axis]).await?;
            mesh.teams.push(team);
        }
        Ok(mesh)
    }

    /// The team of the ranks whose positions differ from this one's only along `axis`. A rank's
    /// number in it is its [`index`](Self::index).
    pub fn team(&mut self, axis: &str) -> Result<&mut Comm> {
        let axis = self.find("Mesh::team", axis)?;
        Ok(&mut self.teams[axis])
    }

    /// This rank's index along `axis`, from 0.
    pub fn index(&self, axis: &str) -> Result<usize> {
        Ok(self.grid.index(self.all.rank(), self.find("Mesh::index", axis)?))
    }

    /// The number of ranks along `axis`.
    pub fn size(&self, axis: &str) -> Result<usize> {
        Ok(self.grid.0[self.find("Mesh::size", axis)?].1)
    }

    /// A new team of the ranks whose positions differ from this one's only along `axes`, such as all
    /// those with different samples. Its ranks keep the order of the mesh. Collective over the mesh.
    ///
    /// # Errors
    /// [`Error::Mismatch`] if the ranks' axes differ, and as for [any collective](Comm#errors).
    ///
    /// # Cancel safety
    /// Dropping it aborts the mesh's teams.
    pub async fn split(&mut self, axes: &[&str]) -> Result<Comm> {
        self.agree_and_split("Mesh::split", axes, vec![format!("the axes {axes:?}")]).await
    }

    /// This rank's part of a parameter. Not collective.
    ///
    /// # Errors
    /// [`Error::InvalidPlan`], on all ranks alike, if the placements do not suit the parameter's
    /// shape or this mesh.
    pub fn part(&self, parameter: &Parameter) -> Result<Part> {
        let part = self.grid.part(parameter, self.all.rank()).map_err(Error::plan)?;
        let gave_it = |it: &MeshPlace| {
            Grid(it.axes.clone()).part(parameter, it.rank).is_ok_and(|earlier| earlier == part)
        };
        let is_new = !self.earlier.is_empty() && !self.earlier.iter().any(gave_it);
        Ok(Part { new_in: is_new.then_some(self.team_id), ..part })
    }

    /// Checks that all ranks have the same `terms`, which name the axes, and makes a team along those.
    pub(super) async fn agree_and_split(
        &mut self,
        call: &str,
        axes: &[&str],
        terms: Vec<String>,
    ) -> Result<Comm> {
        let handle = self.all.abort_handle();
        let splitting = async {
            check_agreement(&mut self.all, call, terms).await?;
            let axes: Result<Vec<_>> = axes.iter().map(|axis| self.find(call, axis)).collect();
            self.split_along(&axes?).await
        };
        // All ranks have any error alike, so only dropping must abort.
        or_abort(handle, call, splitting.never_error()).await.unwrap_or_else(|never| match never {})
    }

    /// Starts to make the team of the ranks that differ from this one only along these axes.
    fn split_along(&mut self, axes: &[usize]) -> Op<Comm> {
        let first = axes.iter().fold(self.all.rank(), |rank, &it| self.grid.moved(rank, it, 0));
        self.all.split_internal(first as u32)
    }

    pub(super) fn find(&self, call: &str, axis: &str) -> Result<usize> {
        self.grid.find(axis).map_err(|problem| invalid(&self.all, call, problem))
    }
}

/// Adds a `place` to those that a series of teams remembers, and gives those of the team before.
fn record(places: &mut Vec<MeshPlace>, place: MeshPlace) -> Vec<MeshPlace> {
    let before = places.iter().map(|it| it.team_id).rfind(|&it| it != place.team_id);
    places.retain(|it| Some(it.team_id) == before || it.team_id == place.team_id && *it != place);
    places.push(place);
    places.iter().filter(|it| Some(it.team_id) == before).cloned().collect()
}
