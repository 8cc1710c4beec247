//! A schedule as rounds, each of which packs, makes an `alltoallv`, and unpacks.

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

/// Work on this rank's own memory.
#[derive(Clone, Debug)]
pub(crate) enum LocalStep {
    Permute(Permute, Area, Area),
    /// Between two ranges of scratch.
    #[cfg(feature = "cuda")]
    Encode {
        plain: Range<usize>,
        code: Range<usize>,
    },
    #[cfg(feature = "cuda")]
    Decode {
        plain: Range<usize>,
        code: Range<usize>,
    },
}

impl LocalStep {
    pub fn as_permute(&self) -> Option<(&Permute, Area, Area)> {
        match self {
            LocalStep::Permute(copy, from, into) => Some((copy, *from, *into)),
            #[cfg(feature = "cuda")]
            _ => None,
        }
    }
}

/// The range of bytes of each rank's block.
pub(crate) type Ranges = Arc<[Range<usize>]>;

/// One `alltoallv`, with the local steps before and after it.
#[derive(Clone, Debug)]
pub(crate) struct Round {
    pub before: Vec<LocalStep>,
    pub sends: (Area, Ranges),
    pub receives: (Area, Ranges),
    pub after: Vec<LocalStep>,
}

impl Round {
    /// What is sent and what is received, given the span of each [`Area`].
    pub fn blocks(&self, areas: [Span; 3]) -> [Blocks; 2] {
        [&self.sends, &self.receives]
            .map(|(area, ranges)| Blocks::listed(areas[*area as usize], ranges.clone()))
    }
}

/// The rounds of a schedule. Two consecutive rounds may overlap, so a round may begin once the last
/// but one has ended.
#[derive(Clone, Debug)]
pub(crate) struct Rounds {
    pub rounds: Vec<Round>,
    /// The copies that stay on this rank, which may run at any time.
    pub own: Vec<LocalStep>,
    /// The bytes that [`Area::Scratch`] must have.
    pub scratch: usize,
}
