//! Collectives on tensors.
//!
//! A call copies its tensor into a flat buffer in which the blocks for the ranks follow each other,
//! runs the plain collective on that, and reshapes the result. The team's fingerprints cover only
//! the number of elements. So the call also allgathers a summary of each rank's shape, and checks
//! those before it gives the result.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};
use futures::FutureExt;

use super::storage::{Pending, TensorCall, WaitMode, start};
use super::stream_order::in_stream_order;
use crate::digest;
use crate::error::Rank;
use crate::train::checks::invalid;
use crate::{Comm, Error, Reduce};

/// What ranks compare of a call: the two dimensions along which it cuts and joins, a digest of the
/// tensor's shape, its number of dimensions, and its first eight extents, for the error's message.
type ShapeSummary = [usize; 12];

/// A collective on a tensor, already running. Await it, or [`wait`](TensorOp::wait) for it.
///
/// Dropping it detaches the operation, as for an [`Op`](crate::Op).
#[must_use = "the operation runs anyway, but its result and its errors are lost"]
pub struct TensorOp<T = Tensor> {
    /// The comparison of the ranks' shapes, until it has succeeded.
    shapes: Option<Pending<()>>,
    result: Pending<T>,
    mode: WaitMode,
}

impl<T> TensorOp<T> {
    /// Blocks this thread until the operation has ended. For synchronous code.
    ///
    /// # Errors
    /// As awaiting it.
    pub fn wait(self) -> Result<T> {
        self.mode.set_blocking(true);
        self.now_or_never().expect("it has blocked wherever it would have been pending")
    }
}

impl TensorOp {
    /// Puts the collective on the stream of its GPU, and gives the result at once, for further work
    /// on that device. Its values can be trusted only once the second value, the call's
    /// *completion*, has succeeded. See [`Op::enqueued`](crate::Op::enqueued).
    ///
    /// This waits for the operation instead if the tensor is on the CPU, if `Op::enqueued` would
    /// wait, or if the data would have to pass through the host.
    ///
    /// # Errors
    /// A bad argument, or any error of an operation that it waited for.
    pub fn enqueued(mut self) -> Result<(Tensor, TensorOp<()>)> {
        let (shapes, mode) = (self.shapes.take(), self.mode.clone());
        mode.enqueue();
        let tensor = self.wait();
        mode.set_blocking(false);
        let completion = TensorOp { shapes, result: mode.confirm().boxed(), mode };
        match tensor {
            Ok(tensor) => Ok((tensor, completion)),
            // A difference in the shapes makes the better error.
            Err(error) => completion.wait().and(Err(error)),
        }
    }
}

impl<T> Future for TensorOp<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        if let Some(shapes) = &mut self.shapes {
            std::task::ready!(shapes.poll_unpin(cx))?;
            self.shapes = None;
        }
        self.result.poll_unpin(cx)
    }
}

impl<T> fmt::Debug for TensorOp<T> {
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
        self.on_tensor(
            "allreduce_tensor",
            tensor,
            Ok((None, None)),
            TensorCall::Allreduce(operator),
        )
    }

    /// The root's tensor. The others' give only the shape, the type and the device.
    #[track_caller]
    pub fn broadcast_tensor(&mut self, tensor: &Tensor, root: usize) -> TensorOp {
        self.on_tensor("broadcast_tensor", tensor, Ok((None, None)), TensorCall::Broadcast(root))
    }

    /// All ranks' tensors, joined along `dim` in rank order.
    #[track_caller]
    pub fn allgather_tensor(&mut self, tensor: &Tensor, dim: impl Dim) -> TensorOp {
        let name = "allgather_tensor";
        let dims = dim.to_index(tensor.shape(), name).map(|dim| (None, Some(dim)));
        self.on_tensor(
            name,
            tensor,
            dims,
            TensorCall::Allgather(vec![tensor.elem_count(); self.size()]),
        )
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
        self.on_tensor(name, tensor, dims, TensorCall::ReduceScatter(counts, operator))
    }

    /// Cuts the tensor along `cut` into equal blocks, sends block `r` to rank `r`, and joins those
    /// that come along `join` in rank order.
    #[track_caller]
    pub fn alltoall_tensor(&mut self, tensor: &Tensor, cut: impl Dim, join: impl Dim) -> TensorOp {
        let name = "alltoall_tensor";
        let dims = divisible(self, name, tensor, cut)
            .and_then(|cut| Ok((Some(cut), Some(join.to_index(tensor.shape(), name)?))));
        self.on_tensor(name, tensor, dims, TensorCall::Alltoall)
    }

    /// `dims` are those along which the call cuts its input and joins its output.
    #[track_caller]
    fn on_tensor(
        &mut self,
        name: &'static str,
        tensor: &Tensor,
        dims: Result<(Option<usize>, Option<usize>)>,
        call: TensorCall,
    ) -> TensorOp {
        let mode = WaitMode::default();
        let failed = |error| TensorOp {
            shapes: None,
            result: async { Err(error) }.boxed(),
            mode: mode.clone(),
        };
        let prepared = dims.and_then(|dims| Ok((dims, blocks_first(tensor, dims.0, self.size())?)));
        let ((cut, join), fresh) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => {
                self.withdraw();
                return failed(error);
            }
        };
        // The fingerprint would not tell a tensor from its transpose.
        let (own, size) = (summary(tensor, [cut, join]), self.size());
        let summaries = mode.await_op(self.allgather(vec![own], vec![own; size]));
        let flat = match start(self, call, &fresh, &mode) {
            Ok(flat) => flat,
            Err(error) => return failed(error),
        };
        let mut block = tensor.dims().to_vec();
        cut.into_iter().for_each(|cut| block[cut] /= size);
        let members = self.members().clone();
        let shapes = async move { Ok(compare(name, &members, &summaries.await?.1)?) };
        let result = async move { joined(&flat.await?, block, join, size) };
        let device = tensor.device();
        let shapes = Some(in_stream_order(device, shapes).boxed());
        TensorOp { shapes, result: in_stream_order(device, result).boxed(), mode }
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

/// A fresh copy of the tensor, in which the blocks along dimension `cut` follow each other.
fn blocks_first(tensor: &Tensor, cut: Option<usize>, size: usize) -> Result<Tensor> {
    let Some(cut) = cut else { return tensor.detach().force_contiguous() };
    let (outer, inner) = around(tensor.dims(), cut);
    tensor.detach().reshape((outer, size, inner / size))?.transpose(0, 1)?.force_contiguous()
}

/// Makes a tensor of the flat result, which is one block of `shape`, or `size` such blocks to be
/// joined along dimension `join`.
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

fn summary(tensor: &Tensor, dims: [Option<usize>; 2]) -> ShapeSummary {
    let dims = dims.into_iter().map(|dim| dim.unwrap_or(usize::MAX));
    let mut all = dims
        .chain([digest::chain(1, tensor.dims()) as usize, tensor.rank()])
        .chain(tensor.dims().iter().copied());
    std::array::from_fn(|_| all.next().unwrap_or(0))
}

fn compare(name: &str, members: &[Rank], summaries: &[ShapeSummary]) -> crate::Result<()> {
    let Some(other) = summaries.iter().position(|it| *it != summaries[0]) else { return Ok(()) };
    let describe = |rank: usize| {
        let [cut, join, _, count, ref extents @ ..] = summaries[rank];
        let dims = [cut, join].into_iter().filter(|&dim| dim != usize::MAX);
        let dims = String::from_iter(dims.map(|dim| format!(", dimension {dim}")));
        let more = if count > extents.len() { " and more" } else { "" };
        format!("{name}(shape {:?}{more}{dims})", &extents[..count.min(extents.len())])
    };
    Err(Error::mismatch([members[0], members[other]], [0, other].map(describe)))
}
