//! A schedule in the form of one `alltoallv`, with packing before it and unpacking after it.

use std::ops::Range;
use std::sync::Arc;

use super::Permute;
use crate::buffer::{Blocks, Span};

/// The buffer that a step or a block refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Area {
    Input,
    Output,
    Scratch,
}

/// A copy within this rank's own memory, from one area into another.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LocalStep(pub Permute, pub Area, pub Area);

/// The range of bytes of each rank's block.
pub(crate) type Ranges = Arc<[Range<usize>]>;

/// One `alltoallv`, with the local steps before and after it.
#[derive(Clone, Debug)]
pub(crate) struct Alltoall {
    pub before: Vec<LocalStep>,
    pub sends: (Area, Ranges),
    pub receives: (Area, Ranges),
    pub after: Vec<LocalStep>,
    /// The bytes that [`Area::Scratch`] must have.
    pub scratch: usize,
}

impl Alltoall {
    /// What is sent and what is received, given the span of each [`Area`].
    pub fn blocks(&self, areas: [Span; 3]) -> [Blocks; 2] {
        [&self.sends, &self.receives]
            .map(|(area, ranges)| Blocks::listed(areas[*area as usize], ranges.clone()))
    }
}
