//! [`MeshGradients`]: averaging and clipping that follow from placements.
//!
//! The ranks that have the same part of a parameter are its *replicas*. Parameters whose placements
//! give them the same replicas form a *group*, and each group is an ordinary [`Gradients`] on a team
//! of those replicas. Groups have teams of their own, so their buckets may start in any order. The
//! mean is then scaled where the placements ask for a sum (tied weights) or for a further division
//! (experts). For the norm each replica adds up the squares of its share of the part, so the whole
//! mesh counts each element once.

use std::collections::BTreeMap;
use std::fmt;

use futures::TryStreamExt;

use super::{Grid, Mesh};
use crate::api::Sequence;
use crate::train::checks::{check_agreement, invalid, refuse};
use crate::train::clipping::{check_limit, clipping, scale, sum_of_squares};
use crate::train::parameter::{Division, Placement};
use crate::train::plan::{block, lengths};
use crate::train::{Compression, Float, Gradients, Options, Parameter, Piece, Traffic};
use crate::{Comm, Reduce, Result};

/// As [`Gradients`], for parameters that are placed on a [`Mesh`].
///
/// All ranks register the whole model, and name a parameter by its place in that list. Each rank
/// supplies the gradient of its own [part](Mesh::part). What becomes of it depends on the placement
/// along each axis:
///
/// | Placement | The gradients of the ranks along the axis |
/// |---|---|
/// | Replicated | Are averaged |
/// | [`divided`](Parameter::divided) | Stay as they are |
/// | [`experts`](Parameter::experts) | Are divided by the number of those ranks |
/// | [`only_on`](Parameter::only_on) | Are added up over the ranks that have the parameter |
///
/// # Errors
/// As for [`Gradients`]. Naming a parameter that is only on other ranks is a bad argument too.
pub struct MeshGradients<T> {
    pub(in crate::train) all: Comm,
    pub(in crate::train) groups: Vec<Group<T>>,
    /// For each parameter that this rank has, its group and its place in that group's list.
    places: Vec<Option<(usize, usize)>>,
    /// For each parameter, 1 if this rank has had a gradient of it in this step.
    present: Vec<u8>,
    /// Whether each parameter is ready in this step.
    is_ready: Vec<bool>,
    pub(in crate::train) compression: Option<Compression>,
    /// What `ShardedLayers` has sent under that compression for these gradients.
    pub(in crate::train) sharded_traffic: Traffic,
}

pub(in crate::train) struct Group<T> {
    gradients: Gradients<T>,
    /// The group's parameters, as places in the whole list, each with the factor for its mean.
    pub members: Vec<(usize, f64)>,
    pub replicas: Comm,
}

/// The ranks along an axis that are replicas of each other.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Replicas {
    All,
    None,
    At(Vec<usize>),
}

impl<T: Float> MeshGradients<T> {
    /// Makes the teams and the buckets for a model. Collective over the mesh.
    ///
    /// # Errors
    /// As for [`Gradients::register`] and [`Mesh::part`]. [`Options::sharded`] is a bad argument:
    /// divide the parameters along an axis instead.
    ///
    /// # Cancel safety
    /// As for [`Gradients::register`].
    pub async fn register(
        mesh: &mut Mesh,
        parameters: &[Parameter],
        options: Options,
    ) -> Result<MeshGradients<T>> {
        let calls = Sequence::begin(&mut mesh.all, "a MeshGradients::register that was dropped");
        let gradients = MeshGradients::make(calls.comm, &mesh.grid, parameters, options).await;
        calls.end();
        gradients
    }

    async fn make(
        all: &mut Comm,
        grid: &Grid,
        parameters: &[Parameter],
        options: Options,
    ) -> Result<MeshGradients<T>> {
        let (call, rank) = ("MeshGradients::register", all.rank());
        let described = parameters.iter().enumerate().map(|(at, it)| it.describe(at, T::NAME));
        let terms = [format!("{options:?}")].into_iter().chain(described).collect();
        check_agreement(all, call, terms).await?;
        lengths(parameters).map_err(|problem| invalid(all, call, problem))?;
        if options.is_sharded {
            let problem =
                "the options ask for sharding. Divide the parameters along an axis instead";
            return Err(invalid(all, call, problem));
        }

        // Every rank lists every group, with the members that it has, so all make the same splits.
        let mut listed = BTreeMap::<_, Vec<_>>::new();
        for (index, parameter) in parameters.iter().enumerate() {
            let part = grid.part(parameter, rank).map_err(crate::Error::plan)?;
            let (replicas, factor) = classify(grid, parameter);
            let local = part.bounds().map(|_| Parameter::new(part.name(), part.extents()));
            listed.entry(replicas).or_default().extend(local.map(|it| ((index, factor), it)));
        }
        let (mut groups, mut places) = (Vec::new(), vec![None; parameters.len()]);
        for (replicas, members) in listed {
            let axes = replicas.iter().enumerate().filter(|(_, it)| **it != Replicas::None);
            let first = axes.fold(rank, |rank, (axis, _)| grid.moved(rank, axis, 0));
            let color = if members.is_empty() { all.size() + rank } else { first };
            let mut team = all.split_internal(color as u32).await?;
            if members.is_empty() {
                continue;
            }
            let (members, locals): (Vec<_>, Vec<_>) = members.into_iter().unzip();
            for (place, (parameter, _)) in members.iter().enumerate() {
                places[*parameter] = Some((groups.len(), place));
            }
            let gradients = Gradients::register(&mut team, locals, options).await;
            // Only this group's ranks know of a failure, and the others would wait for them.
            let gradients = gradients.inspect_err(|error| all.abort_handle().abort(error))?;
            groups.push(Group { gradients, members, replicas: team });
        }
        Ok(MeshGradients {
            all: all.split_internal(0).await?,
            present: vec![0; places.len()],
            is_ready: vec![false; places.len()],
            compression: options.compression,
            sharded_traffic: Traffic::default(),
            groups,
            places,
        })
    }

    /// [`add`](Self::add), and then [`ready`](Self::ready).
    #[track_caller]
    pub fn hand_over(&mut self, parameter: usize, gradient: &[T]) -> Result<()> {
        self.add(parameter, gradient)?;
        self.ready(parameter)
    }

    /// As [`Gradients::add`], for this rank's part.
    pub fn add(&mut self, parameter: usize, gradient: &[T]) -> Result<()> {
        let (group, place) = self.locate("MeshGradients::add", parameter)?;
        self.groups[group].gradients.add(place, gradient)?;
        self.present[parameter] = 1;
        Ok(())
    }

    /// As [`Gradients::in_place`], for this rank's part.
    pub fn in_place(&mut self, parameter: usize) -> Result<&mut [T]> {
        let (group, place) = self.locate("MeshGradients::in_place", parameter)?;
        let sum = self.groups[group].gradients.in_place(place)?;
        self.present[parameter] = 1;
        Ok(sum)
    }

    /// As [`Gradients::ready`].
    #[track_caller]
    pub fn ready(&mut self, parameter: usize) -> Result<()> {
        let (group, place) = self.locate("MeshGradients::ready", parameter)?;
        // A part without a gradient takes part as zeros, because another part of the parameter may
        // have one. That happens to an expert which gets no token.
        self.groups[group].gradients.in_place(place)?;
        self.is_ready[parameter] = true;
        self.groups[group].gradients.ready(place)
    }

    /// Ends the step, and gives the gradients of this rank's parts, in the order of the list.
    /// Collective over the mesh.
    ///
    /// A rank without a gradient counts as zero. A parameter for which no rank of the mesh had one is
    /// left out, and so is an empty part.
    ///
    /// # Errors
    /// The team's failure, and as for [`Gradients::finish`].
    ///
    /// # Cancel safety
    /// Dropping it loses this rank's step, and later steps then fail.
    pub async fn finish(&mut self) -> Result<Vec<Piece<'_, T>>> {
        Ok(self.end_step(None).await?.0)
    }

    /// As [`finish`](Self::finish), but scales the gradients down if their Euclidean norm over the
    /// whole model is above `limit`.
    ///
    /// It also gives the norm before scaling, which has the same bits on every rank. If that is not
    /// finite, nothing is scaled: drop the gradients to skip the step.
    ///
    /// # Errors
    /// As for `finish`. A bad argument if `limit` is not above zero, and a mismatch if the ranks'
    /// limits differ.
    ///
    /// # Cancel safety
    /// As for `finish`.
    pub async fn finish_clipped(&mut self, limit: f64) -> Result<(Vec<Piece<'_, T>>, f64)> {
        check_limit(&mut self.all, "MeshGradients::finish_clipped", limit)?;
        self.end_step(Some(limit)).await
    }

    async fn end_step(&mut self, limit: Option<f64>) -> Result<(Vec<Piece<'_, T>>, f64)> {
        for parameter in (0..self.places.len()).rev() {
            if self.places[parameter].is_some() && !self.is_ready[parameter] {
                self.ready(parameter)?;
            }
        }
        self.is_ready.fill(false);
        let present = std::mem::replace(&mut self.present, vec![0; self.places.len()]);
        let calls = Sequence::begin(&mut self.all, "a MeshGradients::finish that was dropped");
        let pieces = collect(calls.comm, &mut self.groups, present, limit).await;
        calls.end();
        pieces
    }

    /// Gives all replicas of each part the values of the first, so that they start alike. Tied
    /// weights get those of their first stage. Collective over the mesh, between steps.
    ///
    /// `tensors` has this rank's part of each parameter, which is empty if it has none.
    ///
    /// # Errors
    /// As for [`Gradients::broadcast`].
    ///
    /// # Cancel safety
    /// It is not safe to cancel: see [Weights](Gradients#weights).
    pub async fn broadcast(&mut self, tensors: &mut [impl AsMut<[T]>]) -> Result<()> {
        let (given, expected) = (tensors.len(), self.places.len());
        if given != expected {
            let problem =
                format!("got {given} tensors for {expected} parameters. Give one for each");
            return Err(refuse(&mut self.all, "MeshGradients::broadcast", problem));
        }
        let calls = Sequence::begin(&mut self.all, "a MeshGradients::broadcast that did not end");
        for (index, group) in self.groups.iter_mut().enumerate() {
            let placed = tensors.iter_mut().zip(&self.places);
            let own = placed.filter(|(_, place)| place.is_some_and(|it| it.0 == index));
            let mut own = Vec::from_iter(own.map(|(tensor, _)| tensor.as_mut()));
            group.gradients.broadcast(&mut own, 0).await?;
        }
        calls.end();
        Ok(())
    }

    /// As [`Gradients::traffic`], along all axes.
    pub fn traffic(&self) -> Traffic {
        let groups = self.groups.iter().map(|group| group.gradients.traffic());
        groups.chain([self.sharded_traffic]).sum()
    }

    fn locate(&self, call: &str, parameter: usize) -> Result<(usize, usize)> {
        let problem = match self.places.get(parameter) {
            Some(Some(place)) => return Ok(*place),
            Some(None) => {
                format!("parameter {parameter} is only on other ranks. Leave it out here")
            }
            None => {
                format!("there is no parameter {parameter}. Name one below {}", self.places.len())
            }
        };
        Err(invalid(&self.all, call, problem))
    }
}

/// A parameter's replicas along each axis, and the factor from their mean to its gradient.
fn classify(grid: &Grid, parameter: &Parameter) -> (Vec<Replicas>, f64) {
    let mut factor = 1.0;
    let replicas = grid.0.iter().map(|(axis, size)| match parameter.placement(axis) {
        None => Replicas::All,
        Some(_) if *size == 1 => Replicas::All,
        Some(Placement::OnlyOn(indices)) if indices.len() > 1 => {
            factor *= indices.len() as f64;
            Replicas::At(indices.clone())
        }
        Some(Placement::Divided { division: Division::Experts, .. }) => {
            factor /= *size as f64;
            Replicas::None
        }
        Some(_) => Replicas::None,
    });
    (replicas.collect(), factor)
}

/// Waits for all groups, and clips if there is a `limit`. The norm is NaN if there is none.
async fn collect<'a, T: Float>(
    all: &mut Comm,
    groups: &'a mut [Group<T>],
    present: Vec<u8>,
    limit: Option<f64>,
) -> Result<(Vec<Piece<'a, T>>, f64)> {
    let present = all.allreduce(present, Reduce::Or);
    let (mut pieces, mut squares) = (Vec::new(), 0.0);
    for Group { gradients, members, replicas } in groups {
        let (rank, size) = (replicas.rank(), replicas.size());
        let mut buckets = gradients.finish()?;
        while let Some(bucket) = buckets.try_next().await? {
            for piece in bucket {
                let (parameter, factor) = members[piece.parameter];
                if limit.is_some() {
                    let share = &piece.gradient[block(piece.gradient.len(), rank, size)];
                    squares += factor * factor * sum_of_squares(share);
                }
                pieces.push((Piece { parameter, ..piece }, factor));
            }
        }
    }
    let present = present.await?;
    let (norm, clipped) = match limit {
        Some(limit) => clipping(all, squares, limit).await?,
        None => (f64::NAN, None),
    };
    pieces.retain(|(piece, _)| present[piece.parameter] != 0);
    pieces.sort_unstable_by_key(|(piece, _)| piece.parameter);
    for (piece, factor) in &mut pieces {
        scale(piece.gradient, *factor * clipped.unwrap_or(1.0));
    }
    Ok((pieces.into_iter().map(|(piece, _)| piece).collect(), norm))
}

impl<T> fmt::Debug for MeshGradients<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MeshGradients")
            .field("parameters", &self.places.len())
            .field("groups", &self.groups.len())
            .finish_non_exhaustive()
    }
}
