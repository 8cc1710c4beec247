//! Collectives on tensors.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};
use futures::FutureExt;

use super::storage::{Call, Patience, Pending, start};
use super::threads::in_order;
use crate::digest;
use crate::error::Rank;
use crate::train::checks::{invalid, withdraw};
use crate::{Comm, Error, Reduce};

/// What ranks compare: a call's two dimensions, a digest of the extents, their number, and the first.
type Outline = [usize; 12];

/// A collective on a tensor, already running. Await it, or [`wait`](TensorOp::wait) for it.
///
/// Dropping it detaches the operation, as for an [`Op`](crate::Op).
#[must_use = "the operation runs anyway, but its result and its errors are lost"]
pub struct TensorOp {
    result: Pending,
    patience: Patience,
}

impl TensorOp {
    /// Blocks this thread until the operation has ended. For synchronous code.
    ///
    /// # Errors
    /// As awaiting it.
    pub fn wait(self) -> Result<Tensor> {
        self.patience.block();
        self.result.now_or_never().expect("it has blocked wherever it would have been pending")
    }
}

impl Future for TensorOp {
    type Output = Result<Tensor>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Tensor>> {
        self.result.poll_unpin(cx)
    }
}

impl fmt::Debug for TensorOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TensorOp").finish_non_exhaustive()
    }
}

/// # Tensors
///
/// With feature `candle`. A call copies its tensor, which may be any view, and gives a new,
/// contiguous one on the same device. No gradient flows through it: for that there is
/// [`TensorParallel`](super::TensorParallel).
///
/// All ranks give tensors of one shape and type, or get [`Error::Mismatch`]. Other errors are as
/// described [above](Comm#errors), and [`team_error`](super::team_error) finds them in candle's.
impl Comm {
    /// All ranks' tensors combined, element by element.
    #[track_caller]
    pub fn allreduce_tensor(&mut self, tensor: &Tensor, operator: Reduce) -> TensorOp {
        self.on_tensor("allreduce_tensor", tensor, Ok((None, None)), Call::Allreduce(operator))
    }

    /// The root's tensor. The others' give only the shape, the type and the device.
    #[track_caller]
    pub fn broadcast_tensor(&mut self, tensor: &Tensor, root: usize) -> TensorOp {
        self.on_tensor("broadcast_tensor", tensor, Ok((None, None)), Call::Broadcast(root))
    }

    /// All ranks' tensors, joined along `dim` in rank order.
    #[track_caller]
    pub fn allgather_tensor(&mut self, tensor: &Tensor, dim: impl Dim) -> TensorOp {
        let name = "allgather_tensor";
        let dims = dim.to_index(tensor.shape(), name).map(|dim| (None, Some(dim)));
        self.on_tensor(name, tensor, dims, Call::Allgather(vec![tensor.elem_count(); self.size()]))
    }

    /// Combines all ranks' tensors, cuts the result along `dim` into equal blocks, and gives rank
    /// `r` block `r`.
    #[track_caller]
    pub fn reduce_scatter_tensor(
        &mut self,
        tensor: &Tensor,
        dim: impl Dim,
        operator: Reduce,
    ) -> TensorOp {
        let name = "reduce_scatter_tensor";
        let dims = divisible(self, name, tensor, dim).map(|dim| (Some(dim), None));
        let counts = vec![tensor.elem_count() / self.size(); self.size()];
        self.on_tensor(name, tensor, dims, Call::ReduceScatter(counts, operator))
    }

    /// Cuts the tensor along `cut` into equal blocks, sends block `r` to rank `r`, and joins those
    /// that come along `join` in rank order.
    #[track_caller]
    pub fn alltoall_tensor(&mut self, tensor: &Tensor, cut: impl Dim, join: impl Dim) -> TensorOp {
        let name = "alltoall_tensor";
        let dims = divisible(self, name, tensor, cut)
            .and_then(|cut| Ok((Some(cut), Some(join.to_index(tensor.shape(), name)?))));
        self.on_tensor(name, tensor, dims, Call::Alltoall)
    }

    /// `dims` are those along which the call cuts its input and joins its output.
    #[track_caller]
    fn on_tensor(
        &mut self,
        name: &'static str,
        tensor: &Tensor,
        dims: Result<(Option<usize>, Option<usize>)>,
        call: Call,
    ) -> TensorOp {
        let patience = Patience::default();
        let prepared = dims.and_then(|dims| Ok((dims, blocks_first(tensor, dims.0, self.size())?)));
        let ((cut, join), fresh) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => {
                withdraw(self);
                return TensorOp { result: async { Err(error) }.boxed(), patience };
            }
        };
        // The team compares only lengths, which a tensor shares with its transpose.
        let (own, size) = (outline(tensor, [cut, join]), self.size());
        let outlines = patience.until(self.allgather(vec![own], vec![own; size]));
        let flat = start(self, call, &fresh, &patience);
        let mut block = tensor.dims().to_vec();
        cut.into_iter().for_each(|cut| block[cut] /= size);
        let members = self.members().clone();
        let result = async move {
            let flat = flat?;
            compare(name, &members, &outlines.await?.1)?;
            joined(&flat.await?, block, join, size)
        };
        TensorOp { result: in_order(tensor.device(), result).boxed(), patience }
    }
}

pub(super) fn divisible(
    comm: &Comm,
    name: &'static str,
    tensor: &Tensor,
    dim: impl Dim,
) -> Result<usize> {
    let (dim, size) = (dim.to_index(tensor.shape(), name)?, comm.size());
    if !tensor.dims()[dim].is_multiple_of(size) {
        let shape = tensor.dims();
        let problem =
            format!("{size} ranks cannot share dimension {dim} of {shape:?}. Pad it to a multiple");
        Err(invalid(comm, name, problem))?;
    }
    Ok(dim)
}

/// A fresh copy, in which the blocks along `cut` follow each other.
fn blocks_first(tensor: &Tensor, cut: Option<usize>, size: usize) -> Result<Tensor> {
    let Some(cut) = cut else { return tensor.detach().force_contiguous() };
    let (outer, inner) = around(tensor.dims(), cut);
    tensor.detach().reshape((outer, size, inner / size))?.transpose(0, 1)?.force_contiguous()
}

/// A tensor from one block of this shape, or from `size` of them that are to lie along `join`.
fn joined(
    flat: &Tensor,
    mut shape: Vec<usize>,
    join: Option<usize>,
    size: usize,
) -> Result<Tensor> {
    let Some(join) = join else { return flat.reshape(shape) };
    let (outer, inner) = around(&shape, join);
    shape[join] *= size;
    flat.reshape((size, outer, inner))?.transpose(0, 1)?.reshape(shape)
}

/// The products of the extents before `dim`, and of the rest.
fn around(shape: &[usize], dim: usize) -> (usize, usize) {
    (shape[..dim].iter().product(), shape[dim..].iter().product())
}

fn outline(tensor: &Tensor, dims: [Option<usize>; 2]) -> Outline {
    let dims = dims.into_iter().map(|dim| dim.unwrap_or(usize::MAX));
    let mut all = dims
        .chain([digest::chain(1, tensor.dims()) as usize, tensor.rank()])
        .chain(tensor.dims().iter().copied());
    std::array::from_fn(|_| all.next().unwrap_or(0))
}

fn compare(name: &str, members: &[Rank], outlines: &[Outline]) -> crate::Result<()> {
    let Some(other) = outlines.iter().position(|it| *it != outlines[0]) else { return Ok(()) };
    let describe = |rank: usize| {
        let [cut, join, _, count, ref extents @ ..] = outlines[rank];
        let dims = [cut, join].into_iter().filter(|&dim| dim != usize::MAX);
        let dims = String::from_iter(dims.map(|dim| format!(", dimension {dim}")));
        let more = if count > extents.len() { " and more" } else { "" };
        format!("{name}(shape {:?}{more}{dims})", &extents[..count.min(extents.len())])
    };
    Err(Error::mismatch([members[0], members[other]], [0, other].map(describe)))
}
