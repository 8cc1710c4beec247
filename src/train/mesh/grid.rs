//! [`Grid`]: the arithmetic of a mesh, without its teams.
//!
//! A rank's *position* is its index along each axis. Ranks count through the positions with the last
//! axis fastest. Every check here rests only on facts that all ranks share, so all give one answer.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::permute::bounds;
use crate::train::checks::count_elements;
use crate::train::parameter::{Division, Placement};
use crate::train::part::whole;
use crate::train::{Parameter, Part};

/// The name and the size of each axis.
#[derive(Clone, Debug)]
pub(in crate::train) struct Grid(pub Vec<(String, usize)>);

impl Grid {
    /// Checks the axes against the team. `hosts` has, for each rank, the lowest rank on its host.
    pub fn check(&self, hosts: &[u32]) -> Result<(), String> {
        let (axes, ranks) = (&self.0, hosts.len());
        let Some((last, last_size)) = axes.last() else {
            return Err(format!("there is no axis. Give one, such as (\"data\", {ranks})"));
        };
        if let Some((_, (name, _))) =
            axes.iter().enumerate().find(|(at, it)| self.find(&it.0) != Ok(*at))
        {
            return Err(format!("the axis {name:?} is listed twice. List each once"));
        }
        if axes.iter().try_fold(1_usize, |product, it| product.checked_mul(it.1)) != Some(ranks) {
            return Err(format!(
                "the sizes of {axes:?} do not multiply to {ranks}, the number of ranks. \
                 Change the sizes, or start another number"
            ));
        }
        let mut sorted = hosts.to_vec();
        sorted.sort_unstable();
        let misfit = sorted.chunk_by(PartialEq::eq).find(|host| host.len() % last_size != 0);
        match misfit.filter(|_| axes.len() > 1) {
            None => Ok(()),
            Some(host) => Err(format!(
                "the last axis, {last:?}, must stay within a host, but its size {last_size} does \
                 not divide the {} ranks on the host of rank {}. Change the size, or end the list \
                 with an axis of size 1 to let this one span hosts",
                host.len(),
                host[0]
            )),
        }
    }

    /// The number of the axis with that name.
    pub fn find(&self, name: &str) -> Result<usize, String> {
        self.0.iter().position(|it| it.0 == name).ok_or_else(|| {
            let names = Vec::from_iter(self.0.iter().map(|it| &it.0));
            format!("the mesh has no axis {name:?}. Name one of {names:?}, or add it with size 1")
        })
    }

    /// The index of `rank` along axis number `axis`.
    pub fn index(&self, rank: usize, axis: usize) -> usize {
        rank / self.stride(axis) % self.0[axis].1
    }

    /// The rank at the position of `rank`, but with `index` along axis number `axis`.
    pub fn moved(&self, rank: usize, axis: usize, index: usize) -> usize {
        rank - self.index(rank, axis) * self.stride(axis) + index * self.stride(axis)
    }

    fn stride(&self, axis: usize) -> usize {
        self.0[axis + 1..].iter().map(|it| it.1).product()
    }

    /// The part of `parameter` that `rank` has.
    pub fn part(&self, parameter: &Parameter, rank: usize) -> Result<Part, String> {
        let Parameter { name, shape, placements } = parameter;
        count_elements(name, shape)?;
        self.check_placements(parameter).map_err(|it| format!("cannot place {name:?}: {it}"))?;
        let (mut bounds, mut is_here) = (whole(shape), true);
        for (axis, placement) in placements {
            let axis = self.find(axis)?;
            let (index, size) = (self.index(rank, axis), self.0[axis].1);
            match placement {
                Placement::OnlyOn(indices) => is_here &= indices.contains(&index),
                Placement::Divided { dimension, division } => {
                    let range = &mut bounds[*dimension];
                    let Range { start, end } = divide(division, range.len(), size, index);
                    *range = range.start + start..range.start + end;
                }
            }
        }
        let bounds = is_here.then_some(bounds);
        Ok(Part { name: name.clone(), shape: shape.clone(), bounds, new_in: None })
    }

    fn check_placements(&self, parameter: &Parameter) -> Result<(), String> {
        let Parameter { shape, placements, .. } = parameter;
        // The lengths that the parts have so far along each dimension, on any rank.
        let mut lengths = Vec::from_iter(shape.iter().map(|&len| BTreeSet::from([len])));
        for (number, (axis, placement)) in placements.iter().enumerate() {
            let size = self.0[self.find(axis)?].1;
            if placements[..number].iter().any(|it| it.0 == *axis) {
                return Err(format!("it has two placements along {axis:?}. Give it one"));
            }
            match placement {
                Placement::OnlyOn(indices) if indices.last().is_some_and(|&it| it < size) => {}
                Placement::OnlyOn(indices) => {
                    return Err(format!(
                        "it is only on {indices:?} along {axis:?}. Give indices below {size}"
                    ));
                }
                Placement::Divided { dimension, division } => {
                    let lengths = lengths.get_mut(*dimension).ok_or_else(|| {
                        format!("its shape {shape:?} has no dimension {dimension}. Count from 0")
                    })?;
                    for len in std::mem::take(lengths) {
                        check_division(division, len, size).map_err(|problem| {
                            format!(
                                "{axis:?} divides {len} indices of dimension {dimension} {problem}"
                            )
                        })?;
                        lengths.extend((0..size).map(|it| divide(division, len, size, it).len()));
                    }
                }
            }
        }
        Ok(())
    }
}

fn check_division(division: &Division, len: usize, size: usize) -> Result<(), String> {
    let sum = |lengths: &[usize]| lengths.iter().try_fold(0_usize, |sum, &it| sum.checked_add(it));
    match division {
        Division::Units(unit) if len.checked_rem(*unit) != Some(0) => {
            Err(format!("in units of {unit}. Give a unit that divides {len}"))
        }
        Division::Lengths(lengths) if lengths.len() != size || sum(lengths) != Some(len) => {
            Err(format!("into {lengths:?}. Give {size} lengths that add up to {len}"))
        }
        _ => Ok(()),
    }
}

/// Part `index` of `size` parts of `0..len`.
fn divide(division: &Division, len: usize, size: usize, index: usize) -> Range<usize> {
    match division {
        Division::Experts => bounds::part(len, size, index),
        Division::Units(unit) => {
            let units = bounds::part(len / unit, size, index);
            units.start * unit..units.end * unit
        }
        Division::Lengths(lengths) => lengths[..index].iter().sum()..lengths[..=index].iter().sum(),
    }
}
