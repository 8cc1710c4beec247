//! The names and parameters of the point-to-point algorithms, and which collective has which.

use strum::{Display, EnumIter};

use crate::call::Collective;

/// As a radix or a window, this means the whole team at once.
pub(crate) const ALL: usize = usize::MAX;

/// The default segment is long enough to hide the cost of a message, and short enough to be folded
/// while it is still in the cache.
pub(super) const SEGMENT: usize = 256 << 10;

/// The default radix of the methods in which a higher one saves steps but sends more bytes.
const RADIX: usize = 4;

/// The default number of peers that a rank exchanges data with at a time.
const WINDOW: usize = 16;

/// The default radix of the methods that send the same bytes at any radix. A team of up to this
/// many ranks then folds once, and has no extra ranks.
const WIDE_RADIX: usize = 32;

/// A way to carry out a collective with messages. Each method reads only some of the parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Algorithm {
    pub method: Method,
    /// The most ranks that meet in one step. At least 2.
    pub radix: usize,
    /// The most peers that a rank is busy with at a time. At least 1.
    pub window: usize,
    pub direction: Direction,
    /// The most bytes of one rank's vector, piece or block that move through the pipeline together.
    pub segment: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Method {
    Bruck,
    Knomial,
    Linear,
    Pairwise,
    Relay,
    Ring,
    ScatterAllgather,
    ScatterGather,
    Shift,
}

/// Which way round the team a rank sends in a pairwise exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Direction {
    Up,
    Down,
}

/// What a rule can set: the fields of an [`Algorithm`], and the sizes of the shared-memory backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Parameter {
    Radix,
    Window,
    Direction,
    Slices,
    InPlace,
    Segment,
}

impl Algorithm {
    /// The method with its default parameters.
    pub const fn new(method: Method) -> Algorithm {
        let radix = match method {
            Method::ScatterAllgather | Method::ScatterGather => WIDE_RADIX,
            _ => RADIX,
        };
        Algorithm { method, radix, window: WINDOW, direction: Direction::Up, segment: SEGMENT }
    }

    pub const fn radix(self, radix: usize) -> Algorithm {
        Algorithm { radix, ..self }
    }

    /// This algorithm or, if a reduction must fold once, the most similar one that does so.
    pub fn adapted(self, collective: Collective, folds_once: bool, team_size: usize) -> Algorithm {
        if !(folds_once && collective.folds()) {
            return self;
        }
        let method = match collective {
            // Whole vectors from everyone to everyone suit a small team, or one that asks for that.
            Collective::Allreduce
                if self.method == Method::Knomial && team_size <= WINDOW.max(self.radix) =>
            {
                Method::Knomial
            }
            Collective::Allreduce => Method::ScatterAllgather,
            Collective::Reduce => Method::Linear,
            Collective::Scan | Collective::ExclusiveScan => Method::Knomial,
            _ => Method::Pairwise,
        };
        let radix = if method.takes(Parameter::Radix, collective) { ALL } else { RADIX };
        Algorithm { method, radix, ..self }
    }
}

impl Default for Algorithm {
    fn default() -> Algorithm {
        Algorithm::new(Method::Knomial)
    }
}

impl Method {
    /// The methods that carry out `collective`.
    pub fn all_for(collective: Collective) -> &'static [Method] {
        use {Collective::*, Method::*};
        match collective {
            Barrier => &[Knomial],
            Fanin | Fanout | Scan | ExclusiveScan | Gather | Scatter => &[Knomial, Linear],
            Broadcast => &[Knomial, Linear, Relay, ScatterAllgather],
            Reduce => &[Knomial, Linear, Relay, ScatterGather],
            Allreduce => &[Knomial, Ring, ScatterAllgather],
            Allgather | Allgatherv => &[Bruck, Pairwise, Ring],
            ReduceScatter | ReduceScatterv | Alltoall => &[Bruck, Pairwise],
            Gatherv | Scatterv => &[Linear],
            AlltoallInPlace => &[Shift],
            Alltoallv => &[Pairwise],
        }
    }

    /// Whether the method reads `parameter` when it carries out `collective`.
    pub fn takes(self, parameter: Parameter, collective: Collective) -> bool {
        use {Collective::*, Method::*};
        let exchanges = self == Pairwise && !collective.folds();
        let rooted_blocks = matches!(collective, Gather | Gatherv | Scatter | Scatterv);
        match parameter {
            Parameter::Radix => matches!(self, Bruck | Knomial | ScatterAllgather | ScatterGather),
            Parameter::Window => exchanges || self == Shift || (self == Linear && rooted_blocks),
            Parameter::Direction => exchanges,
            Parameter::Slices | Parameter::InPlace => false,
            Parameter::Segment => self.is_segmented(collective),
        }
    }

    /// Whether the method works in segments. The others move whole blocks and need no scratch.
    pub fn is_segmented(self, collective: Collective) -> bool {
        use {Collective::*, Method::*};
        match collective {
            Barrier | Fanin | Fanout | Gatherv | Scatterv | Alltoallv => false,
            Allgather | Allgatherv | Alltoall => self == Bruck,
            Gather | Scatter => self == Knomial,
            Broadcast | Reduce | Allreduce | Scan | ExclusiveScan => true,
            ReduceScatter | ReduceScatterv | AlltoallInPlace => true,
        }
    }
}
