//! A call with its element type erased.
//!
//! A [`Descriptor`] holds what the caller said. [Checking](check) the descriptor of a collective
//! gives two things. The [`Call`] is what a backend carries out: which bytes go where. The
//! [`Signature`] is what all ranks must agree on, and goes into the call's fingerprint.

mod check;
mod counts;
mod descriptor;
mod signature;

pub(crate) use check::check_rank;
pub use counts::Counts;
pub use descriptor::Descriptor;
pub(crate) use descriptor::{CallKind, Caller, Route, Source};
use serde::{Deserialize, Serialize};
pub use signature::ElementType;
pub(crate) use signature::{OperationKind, Signature};
use strum::{Display, EnumCount, EnumIter, EnumString, IntoStaticStr};

use crate::buffer::{Blocks, Span};

/// The kinds of collective, and the arguments that a [`Descriptor`] of each takes.
///
/// Each does what the method of [`Comm`](crate::Comm) with its name does. Those that have buffers
/// also take an element type. A buffer that a rank's part does not use may be empty.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumCount,
    EnumIter,
    EnumString,
    IntoStaticStr,
)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Collective {
    /// No arguments.
    Barrier,
    /// A root.
    Fanin,
    /// A root.
    Fanout,
    /// One buffer and a root.
    Broadcast,
    /// One buffer or two, an operator and a root.
    Reduce,
    /// One buffer or two, and an operator.
    Allreduce,
    /// One buffer and an operator.
    Scan,
    /// One buffer and an operator.
    ExclusiveScan,
    /// Two buffers, or one in which this rank's own block is its input.
    Allgather,
    /// Two buffers and the receive counts, whose lengths all ranks agree on.
    Allgatherv,
    /// An operator, and two buffers or one in which this rank's own block is its output.
    ReduceScatter,
    /// Two buffers, an operator and the send counts, whose lengths all ranks agree on.
    ReduceScatterv,
    /// Two buffers and a root.
    Gather,
    /// Two buffers, a root and, on the root, the receive counts.
    Gatherv,
    /// Two buffers and a root.
    Scatter,
    /// Two buffers, a root and, on the root, the send counts.
    Scatterv,
    /// Two buffers.
    Alltoall,
    /// One buffer.
    AlltoallInPlace,
    /// Two buffers, the send counts and the receive counts.
    Alltoallv,
}

impl Collective {
    /// Whether the collective combines elements with an operator.
    #[inline]
    pub(crate) fn folds(self) -> bool {
        use Collective::*;
        matches!(self, Reduce | Allreduce | Scan | ExclusiveScan | ReduceScatter | ReduceScatterv)
    }

    /// Whether the collective takes a root.
    #[inline]
    pub(crate) fn has_root(self) -> bool {
        use Collective::*;
        matches!(self, Fanin | Fanout | Broadcast | Reduce | Gather | Gatherv | Scatter | Scatterv)
    }
}

/// One rank's part in a collective. Its arguments have been checked, and its lengths are in bytes.
///
/// | Collectives | `input` | `output` |
/// |---|---|---|
/// | barrier, fanin, fanout | empty | empty |
/// | broadcast, scans | a vector | the same vector |
/// | reduce, allreduce | a vector | a vector, perhaps the same |
/// | gathers | a vector, perhaps this rank's block of the output | a block for each rank |
/// | scatters, reduce-scatters | a block for each rank | a vector, perhaps this rank's block of the input |
/// | alltoalls | a block for each rank | a block for each rank; the same blocks if in place |
///
/// Blocks are even, except in the v-forms, which list them. In `gatherv`, `scatterv` and
/// `alltoallv` only the two ends of a block know its length. The output of a reduce or a gather,
/// and the input of a scatter, are empty except at the root.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub collective: Collective,
    /// Zero where the collective has no root.
    pub root: usize,
    /// The size of an element. Data to be folded is cut only at multiples of this size.
    pub width: usize,
    /// Never written, except where it is also the output.
    pub input: Blocks,
    pub output: Blocks,
    /// Whether each element must come from one fold over the ranks' own values, in rank order.
    pub folds_once: bool,
    pub resume: Resume,
}

/// How far the fast path got with a collective in shared memory that it could not finish. The
/// engine carries on from there. The default means that nothing has been done.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Resume {
    /// This rank has published its data for the current step, and peers may have read it.
    pub has_published: bool,
    /// How many of the call's steps have ended.
    pub steps: u16,
}

impl Call {
    /// A call that moves bytes and folds nothing.
    pub fn moving(collective: Collective, root: usize, input: Blocks, output: Blocks) -> Call {
        Call {
            collective,
            root,
            width: 1,
            input,
            output,
            folds_once: false,
            resume: Resume::default(),
        }
    }

    /// A call without data.
    pub fn signal(collective: Collective) -> Call {
        Call::moving(collective, 0, Blocks::single(Span::EMPTY), Blocks::single(Span::EMPTY))
    }
}
