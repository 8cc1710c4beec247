//! A collective call with its element type erased: what every backend is asked to carry out.

mod signature;

pub(crate) use signature::{ElementType, OperationKind, Signature};

use serde::{Deserialize, Serialize};
use strum::{Display, EnumCount, EnumIter, EnumString, IntoStaticStr};

use crate::buffer::{Blocks, Span};

/// The kinds of collective. Each says what `input` and `output` of its [`Call`] hold.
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
pub(crate) enum Collective {
    /// No data. No rank leaves before all have come.
    Barrier,
    /// No data. The root does not leave before all have come.
    Fanin,
    /// No data. No rank leaves before the root has come.
    Fanout,
    /// Input and output are the same vector.
    Broadcast,
    /// Two vectors, which may be the same. The output is empty except at the root.
    Reduce,
    /// Two vectors, which may be the same.
    Allreduce,
    /// Rank `r` gets the fold of ranks `0..=r`. Input and output are the same vector.
    Scan,
    /// Rank `r` gets the fold of ranks `0..r`, and rank 0 keeps its vector. In place, as `Scan`.
    ExclusiveScan,
    /// A vector into even blocks. The vector may be this rank's own block.
    Allgather,
    /// As `Allgather`, into listed blocks whose lengths all ranks agree on.
    Allgatherv,
    /// Even blocks into a vector. The vector may be this rank's own block.
    ReduceScatter,
    /// As `ReduceScatter`, from listed blocks whose lengths all ranks agree on.
    ReduceScatterv,
    /// A vector into even blocks. The output is empty except at the root.
    Gather,
    /// As `Gather`, into listed blocks. Only the root and the sender know a block's length.
    Gatherv,
    /// Even blocks into a vector. The input is empty except at the root.
    Scatter,
    /// As `Scatter`, from listed blocks. Only the root and the receiver know a block's length.
    Scatterv,
    /// Even blocks into other even blocks.
    Alltoall,
    /// Input and output are the same even blocks.
    AlltoallInPlace,
    /// Listed blocks into other listed blocks. Only its two ends know a block's length.
    Alltoallv,
}

/// One rank's part in a collective. Its arguments are checked, and its lengths are in bytes.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub collective: Collective,
    /// Zero where the collective has no root.
    pub root: usize,
    /// The size of an element. Data to be folded is cut only at multiples of it.
    pub width: usize,
    /// Never written, except where it is also the output.
    pub input: Blocks,
    pub output: Blocks,
    /// Each element must come from one fold over the ranks' own values, in rank order.
    pub folds_once: bool,
}

impl Call {
    /// A call that moves bytes and folds nothing.
    pub fn moving(collective: Collective, root: usize, input: Blocks, output: Blocks) -> Call {
        Call { collective, root, width: 1, input, output, folds_once: false }
    }

    /// A call without data.
    pub fn signal(collective: Collective) -> Call {
        Call::moving(collective, 0, Blocks::single(Span::EMPTY), Blocks::single(Span::EMPTY))
    }
}
