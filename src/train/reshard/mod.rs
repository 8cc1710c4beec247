//! Moving named tensors from one layout to another, for [`Comm::reshard`], [`Comm::restore`] and
//! the loading of checkpoints.
//!
//! All three first give every rank the same [`Catalog`] of the boxes that can be had, from memory or
//! from files. Each rank then makes the [`Plan`] for its own targets, by intersecting boxes. The ranks
//! agree that every plan is complete before any byte moves, and then [`transfer`] runs the plans.

mod catalog;
mod plan;
mod transfer;
mod views;

use std::collections::{BTreeSet, HashMap};

pub(super) use self::catalog::Catalog;
use self::plan::Plan;
pub(super) use self::transfer::transfer;
pub(super) use self::views::Dtype;
use self::views::TypedPart;
pub use self::views::{Scalar, Source, Target};
use super::checks::{fail_together, invalid, share};
use super::part::whole;
use crate::permute::bounds::copy;
use crate::{Comm, Error, Result};

/// The bytes of tensors that one rank has exchanged with the others. What it copied from its own
/// sources does not count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Moved {
    /// The bytes that it sent.
    pub sent: u64,
    /// The bytes that it received.
    pub received: u64,
}

/// # Named tensors
///
/// These move [parts](super::Part) of tensors, which pair up by name. Each byte of a target comes from
/// one rank, the nearest that has it, through 8 MiB of staging buffers. The copying is done while the
/// future is polled.
impl Comm {
    /// Fills every rank's `targets` from all ranks' `sources`. Collective.
    ///
    /// The two layouts are unrelated, and either list may be empty, so one set of ranks can hand
    /// tensors to another. Sources may overlap, and must then hold the same values.
    ///
    /// ```
    /// # use unisono::train::Part;
    /// # futures::executor::block_on(async {
    /// let ranks = unisono::Comm::local(2)?.into_iter().map(async |mut comm| {
    ///     let own = comm.rank()..comm.rank() + 1;
    ///     let row = Part::new("matrix", [2, 2], [own.clone(), 0..2])?;
    ///     let column = Part::new("matrix", [2, 2], [0..2, own])?;
    ///     let (values, mut turned) = ([[1, 2], [3, 4]][comm.rank()], [0; 2]);
    ///     comm.reshard(&[row.source(&values)], &mut [column.target(&mut turned)]).await?;
    ///     unisono::Result::<_>::Ok(turned)
    /// });
    /// assert_eq!(futures::future::try_join_all(ranks).await?, [[1, 3], [2, 4]]);
    /// # unisono::Result::<()>::Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] or [`Error::InvalidPlan`] if a slice does not fit its part, a
    /// tensor has two shapes or types, or no source has some of a target. All ranks get that error,
    /// before anything is written, and the team stays usable. Otherwise as for
    /// [any collective](Comm#errors).
    ///
    /// # Cancel safety
    /// Dropping it leaves the targets partly filled, and ends the team if a peer still needs this rank.
    pub async fn reshard(
        &mut self,
        sources: &[Source<'_>],
        targets: &mut [Target<'_>],
    ) -> Result<Moved> {
        let (call, mut team) = ("reshard", self.split_internal(0).await?);
        let parts = share_parts(&mut team, call, sources).await?;
        let (catalog, places) = Catalog::of_parts(&parts, |_| true).map_err(Error::plan)?;
        let places = &places[team.rank()];
        move_between_memories(&mut team, call, &catalog, places, sources, targets).await
    }

    /// Gives ranks that have lost their state, or are behind, that of their live replicas. Collective.
    ///
    /// Call it after [`recover`](Self::recover). `state` is this rank's part of every tensor of the
    /// job, empty parts included, and `step` says after which step it has those values: `None` on a
    /// replacement. The ranks choose the latest step whose holders have all of every tensor between
    /// them. Those ranks keep their state, the others' is overwritten, and `step` becomes that step
    /// everywhere.
    ///
    /// The result is `false`, and nothing is changed, if there is no such step. Load a checkpoint then.
    ///
    /// # Errors
    /// As for [`reshard`](Self::reshard). A rank whose state is partly overwritten is left with a
    /// `step` of `None`, so the call can be repeated in the next team.
    ///
    /// [`Error::InvalidArgument`] if a rank that has a `step` gives a part from a new mesh which its
    /// old mesh did not give it. Restore the old parts, and then `reshard` them to the new ones.
    ///
    /// # Cancel safety
    /// As for `reshard`, and `step` stays true of the state.
    pub async fn restore(
        &mut self,
        step: &mut Option<u64>,
        state: &mut [Target<'_>],
    ) -> Result<bool> {
        let (call, mut team) = ("restore", self.split_internal(0).await?);
        let mut parts = state.iter().map(|it| &it.typed.part).filter(|_| step.is_some());
        let own = parts.find(|it| it.new_in == Some(self.team_id())).map_or(Ok(*step), |part| {
            let problem = format!(
                "the new mesh gives it another part of {:?} than the one that it has trained. \
                 Restore the old mesh's parts, and then `reshard` them to the new ones",
                part.name()
            );
            Err(invalid(&team, call, problem))
        });
        let steps = share(&mut team, own).await?;
        let sources = Vec::from_iter(state.iter().map(Target::as_source));
        let parts = share_parts(&mut team, call, &sources).await?;
        for &chosen in BTreeSet::from_iter(steps.iter().flatten()).into_iter().rev() {
            let is_current = |rank: usize| steps[rank] == Some(chosen);
            let (catalog, places) = Catalog::of_parts(&parts, is_current).map_err(Error::plan)?;
            if catalog
                .tensors
                .values()
                .any(|it| catalog.cover(&whole(&it.shape), &it.blocks).is_err())
            {
                continue;
            }
            let places = &places[team.rank()];
            if is_current(team.rank()) {
                move_between_memories(&mut team, call, &catalog, places, &sources, &mut []).await?;
            } else {
                *step = None;
                move_between_memories(&mut team, call, &catalog, places, &[], state).await?;
                *step = Some(chosen);
            }
            return Ok(true);
        }
        Ok(false)
    }
}

/// Checks the lengths of all ranks' sources, and gives each rank's parts. Collective.
pub(super) async fn share_parts(
    team: &mut Comm,
    call: &str,
    sources: &[Source<'_>],
) -> Result<Vec<Vec<TypedPart>>> {
    let checked =
        sources.iter().map(|it| it.typed.check_len(it.bytes.len()).map(|()| it.typed.clone()));
    let own = checked.collect::<Result<_, _>>().map_err(|problem| invalid(team, call, problem));
    share(team, own).await
}

/// Plans for this rank's targets. Fails on all ranks if the plan of any does. Collective.
pub(super) async fn plan(
    team: &mut Comm,
    call: &str,
    catalog: &Catalog,
    targets: &[Target<'_>],
) -> Result<Plan> {
    let plan = Plan::new(catalog, targets, team.rank(), &team.locality()?.is_on_another_host);
    let plan = plan.map_err(|problem| invalid(team, call, problem));
    fail_together(team, plan).await
}

/// `places` has the place in `sources` of each block that this rank holds.
async fn move_between_memories(
    team: &mut Comm,
    call: &str,
    catalog: &Catalog,
    places: &HashMap<usize, usize>,
    sources: &[Source<'_>],
    targets: &mut [Target<'_>],
) -> Result<Moved> {
    let plan = plan(team, call, catalog, targets).await?;
    let moving = transfer(team, plan, targets, |number, region, array| {
        let block = &catalog.blocks[number];
        copy(region, (sources[places[&number]].bytes, &block.bounds), array, block.width);
    });
    moving.await
}
