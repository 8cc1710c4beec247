//! Translating a call into UCC's terms. Whether that is possible must depend only on what all ranks
//! know alike.

use std::ffi::c_uint;

use super::sys;
use crate::buffer::Blocks;
use crate::call::{Call, Collective};
use crate::element::Kind;
use crate::reduce::{Reduce, Reducer};

/// The size of a staging buffer: the most bytes that go into or come out of one UCC collective.
const STAGING: usize = 4 << 20;

/// A call as a series of UCC collectives, each of which handles one piece of every block.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub(super) collective: c_uint,
    pub(super) root: usize,
    pub(super) datatype: u64,
    pub(super) operator: c_uint,
    /// The size of an element of `datatype`.
    pub(super) width: usize,
    /// The bytes in a block.
    pub block: usize,
    /// The bytes in a whole piece.
    pub piece: usize,
    /// The number of blocks in this rank's input, and in its output.
    pub inputs: usize,
    pub outputs: usize,
}

impl Plan {
    pub fn of(call: &Call, reducer: Option<&Reducer>, rank: usize, size: usize) -> Option<Plan> {
        use Collective::*;
        let (at_root, elsewhere) = (usize::from(rank == call.root), usize::from(rank != call.root));
        let are_even =
            |blocks: &Blocks| (1..size).all(|it| blocks.get(it).len == blocks.get(0).len);
        let (collective, inputs, outputs) = match call.collective {
            Allreduce => (sys::COLL_TYPE_ALLREDUCE, 1, 1),
            Reduce => (sys::COLL_TYPE_REDUCE, 1, at_root),
            Broadcast => (sys::COLL_TYPE_BCAST, at_root, elsewhere),
            Allgather | Allgatherv if are_even(&call.output) => (sys::COLL_TYPE_ALLGATHER, 1, size),
            ReduceScatter | ReduceScatterv if are_even(&call.input) => {
                (sys::COLL_TYPE_REDUCE_SCATTER, size, 1)
            }
            Alltoall | AlltoallInPlace => (sys::COLL_TYPE_ALLTOALL, size, size),
            _ => return None,
        };
        let (datatype, operator, width) = match call.collective.folds() {
            true => arithmetic(call, reducer)?,
            false => (sys::DT_UINT8, sys::OP_SUM, 1),
        };
        let (root, block) = (call.root, call.input.get(0).len);
        let piece = width * (STAGING / inputs.max(outputs) / width).max(1);
        let plan =
            Plan { collective, root, datatype, operator, width, block, piece, inputs, outputs };
        (size > 1 && block > 0).then_some(plan)
    }
}

/// UCC's datatype, operator and element size for a reduction, if UCC computes it as this crate
/// promises. UCC's narrow floats round at every step, its means can overflow, and its minima and
/// maxima can lose a NaN.
pub(crate) fn arithmetic(call: &Call, reducer: Option<&Reducer>) -> Option<(u64, c_uint, usize)> {
    use {Kind::*, Reduce::*};
    let (kind, reduce) = reducer.filter(|_| !call.folds_once)?.origin()?;
    let operator = match reduce {
        Sum => sys::OP_SUM,
        Prod => sys::OP_PROD,
        Min => sys::OP_MIN,
        Max => sys::OP_MAX,
        BitAnd => sys::OP_BAND,
        BitOr => sys::OP_BOR,
        BitXor => sys::OP_BXOR,
        _ => return None,
    };
    let (datatype, width) = match (kind, reduce) {
        (F32, Sum | Prod) | (ComplexF32, Sum) => (sys::DT_FLOAT32, 4),
        (F64, Sum | Prod) | (ComplexF64, Sum) => (sys::DT_FLOAT64, 8),
        (I8, Min | Max) => (sys::DT_INT8, 1),
        (I16, Min | Max) => (sys::DT_INT16, 2),
        (I32, Min | Max) => (sys::DT_INT32, 4),
        (I64 | Isize, Min | Max) => (sys::DT_INT64, 8),
        // In C only unsigned arithmetic wraps, and it gives the same bits as wrapping signed
        // arithmetic.
        (I8 | U8, _) => (sys::DT_UINT8, 1),
        (I16 | U16, _) => (sys::DT_UINT16, 2),
        (I32 | U32, _) => (sys::DT_UINT32, 4),
        (I64 | Isize | U64 | Usize, _) => (sys::DT_UINT64, 8),
        _ => return None,
    };
    Some((datatype, operator, width))
}
