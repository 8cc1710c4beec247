//! [`Part`]: the box of a named tensor that one rank has.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::checks::count_elements;
use crate::permute::bounds::{fits, volume};
use crate::{Error, Result};

/// A box of a tensor: a range of indices along each dimension.
pub(super) type Bounds = Vec<Range<usize>>;

/// The part of a named tensor that one rank has, or is to get. The rank stores its elements in
/// row-major order, with no gaps. [`Mesh::part`](super::Mesh::part) derives one from placements.
#[derive(Clone, Debug, Eq, Serialize, Deserialize)]
pub struct Part {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    /// `None` on a rank that does not have the tensor. Empty ranges cannot say that of a scalar.
    pub(super) bounds: Option<Bounds>,
    /// The team whose mesh has given this part, if no mesh of the team before gave the rank that part.
    /// The rank's earlier state cannot be of it.
    #[serde(skip)]
    pub(super) new_in: Option<u64>,
}

impl PartialEq for Part {
    fn eq(&self, other: &Part) -> bool {
        (&self.name, &self.shape, &self.bounds) == (&other.name, &other.shape, &other.bounds)
    }
}

impl Part {
    /// The indices `bounds` of a tensor whose whole shape is `shape`.
    ///
    /// # Errors
    /// [`Error::InvalidPlan`] if the box reaches beyond the tensor, or no memory could hold that.
    pub fn new(
        name: impl Into<String>,
        shape: impl Into<Vec<usize>>,
        bounds: impl Into<Vec<Range<usize>>>,
    ) -> Result<Part> {
        let bounds = Some(bounds.into());
        let part = Part { name: name.into(), shape: shape.into(), bounds, new_in: None };
        part.check().map_err(Error::plan)?;
        Ok(part)
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let Part { name, shape, bounds, .. } = self;
        count_elements(name, shape)?;
        match bounds {
            Some(bounds) if !fits(bounds, shape) => Err(format!(
                "{bounds:?} is not a part of {name:?}, of shape {shape:?}. Give each dimension a \
                 range that runs upward and ends within it"
            )),
            _ => Ok(()),
        }
    }

    /// All of a tensor.
    ///
    /// # Errors
    /// [`Error::InvalidPlan`] if no memory could hold it.
    pub fn whole(name: impl Into<String>, shape: impl Into<Vec<usize>>) -> Result<Part> {
        let shape = shape.into();
        Part::new(name, &shape[..], whole(&shape))
    }

    /// The same part of another tensor of this shape, such as a moment of the optimiser.
    #[must_use]
    pub fn named(&self, name: impl Into<String>) -> Part {
        Part { name: name.into(), ..self.clone() }
    }

    /// The tensor's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The part's indices along each dimension, or `None` if the tensor is
    /// [only on](super::Parameter::only_on) other ranks.
    pub fn bounds(&self) -> Option<&[Range<usize>]> {
        self.bounds.as_deref()
    }

    /// The part's own shape. It is `[0]` if the tensor is only on other ranks.
    pub fn extents(&self) -> Vec<usize> {
        self.bounds().map_or(vec![0], |bounds| bounds.iter().map(Range::len).collect())
    }

    /// The number of elements in the part.
    pub fn len(&self) -> usize {
        self.bounds().map_or(0, volume)
    }

    /// Whether the part has no element.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

/// The box of all of a tensor.
pub(super) fn whole(shape: &[usize]) -> Bounds {
    shape.iter().map(|&len| 0..len).collect()
}
