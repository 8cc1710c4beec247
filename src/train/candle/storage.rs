//! From a tensor to an owned buffer and back, with no copy.
//!
//! candle gives access to a tensor's memory only inside a synchronous callback, under a lock. A
//! collective outlives that callback, so the memory is moved out, which leaves the tensor unusable.
//! That may be done only to a *fresh* tensor: one that is contiguous, fills its storage, and shares
//! the storage with nothing that will be read again.

use std::cell::Cell;

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, Device, InplaceOp1, Layout, Result, Storage, Tensor, WithDType};
use futures::FutureExt;
use futures::future::BoxFuture;

use super::stream_order::in_stream_order;
pub use super::waiting::WaitMode;
use crate::train::Float;
use crate::train::checks::refuse;
use crate::train::compression::Compressor;
use crate::{Buffer, Comm, Reduce};

pub type Pending<T = Tensor> = BoxFuture<'static, Result<T>>;

/// A collective on flat tensors, with the lengths of the ranks' blocks where it has any.
pub enum TensorCall {
    Allreduce(Reduce),
    Broadcast(usize),
    ReduceScatter(Vec<usize>, Reduce),
    Allgather(Vec<usize>),
    Alltoall,
}

/// Starts a collective on a fresh tensor. The result is fresh and flat. The call takes its place in
/// the team's order even if it fails.
#[track_caller]
pub fn start(
    comm: &mut Comm,
    call: TensorCall,
    fresh: &Tensor,
    mode: &WaitMode,
) -> Result<Pending> {
    let longest = padded_len(&call, fresh);
    let unpadded = match (call, longest) {
        (TensorCall::ReduceScatter(counts, reduce), Some(longest)) => {
            let (even, own) = (vec![longest; counts.len()], counts[comm.rank()]);
            let padded = resized(fresh, &counts, &even).inspect_err(|_| comm.withdraw())?;
            let flat = start_as_is(comm, TensorCall::ReduceScatter(even, reduce), &padded, mode)?;
            async move { resized(&flat.await?, &[longest], &[own]) }.boxed()
        }
        (TensorCall::Allgather(counts), Some(longest)) => {
            let (even, own) = (vec![longest; counts.len()], counts[comm.rank()]);
            let padded = resized(fresh, &[own], &[longest]).inspect_err(|_| comm.withdraw())?;
            let flat = start_as_is(comm, TensorCall::Allgather(even.clone()), &padded, mode)?;
            async move { resized(&flat.await?, &even, &counts) }.boxed()
        }
        (call, _) => start_as_is(comm, call, fresh, mode)?,
    };
    Ok(in_stream_order(fresh.device(), unpadded).boxed())
}

/// The length to which all blocks are padded, if they are. On a GPU, a collective with counts is a
/// transfer for each pair of ranks, so blocks that are nearly equal are worth a copy to even them.
fn padded_len(call: &TensorCall, fresh: &Tensor) -> Option<usize> {
    let (TensorCall::ReduceScatter(counts, _) | TensorCall::Allgather(counts)) = call else {
        return None;
    };
    let (longest, sum) = (*counts.iter().max()?, counts.iter().sum::<usize>());
    let padding = longest * counts.len() - sum;
    (fresh.device().is_cuda() && (1..=counts.len().max(sum / 8)).contains(&padding))
        .then_some(longest)
}

/// A fresh, flat copy of a tensor whose blocks have the lengths `from`, with each block cut or
/// padded to its length in `to`.
fn resized(blocks: &Tensor, from: &[usize], to: &[usize]) -> Result<Tensor> {
    let fresh = Tensor::zeros(to.iter().sum::<usize>(), blocks.dtype(), blocks.device())?;
    let (blocks, mut source, mut target) = (blocks.flatten_all()?, 0, 0);
    for (&from, &to) in from.iter().zip(to) {
        if from.min(to) > 0 {
            fresh.slice_set(&blocks.narrow(0, source, from.min(to))?, 0, target)?;
        }
        (source, target) = (source + from, target + to);
    }
    Ok(fresh)
}

#[track_caller]
fn start_as_is(
    comm: &mut Comm,
    call: TensorCall,
    fresh: &Tensor,
    mode: &WaitMode,
) -> Result<Pending> {
    let len = match &call {
        TensorCall::Allreduce(_) | TensorCall::Broadcast(_) => None,
        TensorCall::ReduceScatter(counts, _) => Some(counts[comm.rank()]),
        TensorCall::Allgather(counts) => Some(counts.iter().sum()),
        TensorCall::Alltoall => Some(fresh.elem_count()),
    };
    let buffers = || {
        let recv = len.map(|len| take(&Tensor::zeros(len, fresh.dtype(), fresh.device())?));
        Result::Ok((take(fresh)?, recv.transpose()?))
    };
    let (send, recv) = buffers().inspect_err(|_| comm.withdraw())?;

    macro_rules! by_type {
        ($buffers:expr, $kinds:ident, $wrap:expr) => {
            by_type!($buffers, $kinds, $wrap, U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3)
        };
        ($buffers:expr, $kinds:ident, $wrap:expr, $($kind:ident)*) => {
            match $buffers {
                $(($kinds::$kind(send), recv) => {
                    let recv = recv.and_then(|it| if let $kinds::$kind(it) = it { Some(it) } else { None });
                    let result = issue(comm, call, send, recv, mode);
                    Some(result.map(move |result| Ok($wrap($kinds::$kind(result?)))).boxed())
                })*
                _ => None,
            }
        };
    }
    let storage: Option<Pending<Storage>> = match send {
        Storage::Cpu(send) => {
            let recv = recv.and_then(|it| if let Storage::Cpu(it) = it { Some(it) } else { None });
            by_type!((send, recv), CpuStorage, Storage::Cpu)
        }
        #[cfg(feature = "candle-cuda")]
        Storage::Cuda(candle_core::CudaStorage { slice, device }) => {
            use candle_core::cuda::{CudaStorage, CudaStorageSlice};
            let recv =
                recv.and_then(|it| if let Storage::Cuda(it) = it { Some(it.slice) } else { None });
            let wrap = |slice| Storage::Cuda(CudaStorage { slice, device });
            by_type!((slice, recv), CudaStorageSlice, wrap)
        }
        _ => None,
    };
    let problem = || format!("it has type {:?}. Convert it to a wider one", fresh.dtype());
    let storage = storage.ok_or_else(|| refuse(comm, "a collective on a tensor", problem()))?;
    let len = len.unwrap_or(fresh.elem_count());
    let flat = storage.map(move |it| Ok(Tensor::from_storage(it?, len, BackpropOp::none(), false)));
    Ok(flat.boxed())
}

#[track_caller]
fn issue<B: Buffer + 'static>(
    comm: &mut Comm,
    call: TensorCall,
    send: B,
    recv: Option<B>,
    mode: &WaitMode,
) -> Pending<B> {
    let are_even = |counts: &[usize]| counts.iter().all(|&it| it == counts[0]);
    let pair = match (call, recv) {
        (TensorCall::Allreduce(reduce), _) => {
            return mode.await_op(comm.allreduce(send, reduce)).boxed();
        }
        (TensorCall::Broadcast(root), _) => {
            return mode.await_op(comm.broadcast(send, root)).boxed();
        }
        (TensorCall::ReduceScatter(counts, reduce), Some(recv)) if are_even(&counts) => {
            comm.reduce_scatter(send, recv, reduce)
        }
        (TensorCall::Allgather(counts), Some(recv)) if are_even(&counts) => {
            comm.allgather(send, recv)
        }
        (TensorCall::ReduceScatter(counts, reduce), Some(recv)) => {
            comm.reduce_scatterv(send, counts, recv, reduce)
        }
        (TensorCall::Allgather(counts), Some(recv)) => comm.allgatherv(send, recv, counts),
        (TensorCall::Alltoall, Some(recv)) => comm.alltoall(send, recv),
        (_, None) => unreachable!("these calls have a second buffer, like their first"),
    };
    mode.await_op(pair).map(|pair| Ok(pair?.1)).boxed()
}

/// Starts to average a fresh, flat tensor with compression. The codecs run on the host, so a tensor
/// on a GPU is copied there and back.
pub fn start_compressed(compressor: &Compressor, bucket: usize, fresh: &Tensor) -> Result<Pending> {
    fn of<T: Float + WithDType>(
        it: &Compressor,
        bucket: usize,
        values: Vec<T>,
        device: Device,
    ) -> Pending {
        let (len, mean) = (values.len(), it.average(bucket, values));
        in_stream_order(&device.clone(), async move { Tensor::from_vec(mean.await?, len, &device) })
            .boxed()
    }
    let device = fresh.device().clone();
    Ok(match take(&fresh.to_device(&Device::Cpu)?)? {
        Storage::Cpu(CpuStorage::F32(values)) => of(compressor, bucket, values, device),
        Storage::Cpu(CpuStorage::F64(values)) => of(compressor, bucket, values, device),
        Storage::Cpu(CpuStorage::BF16(values)) => of(compressor, bucket, values, device),
        Storage::Cpu(CpuStorage::F16(values)) => of(compressor, bucket, values, device),
        _ => {
            candle_core::bail!("{:?} gradients cannot shrink. Turn compression off", fresh.dtype())
        }
    })
}

/// Moves the memory out of a fresh tensor.
pub fn take(fresh: &Tensor) -> Result<Storage> {
    let taker = Taker(Cell::new(None));
    fresh.inplace_op1(&taker)?;
    Ok(taker.0.take().expect("candle has run the operation"))
}

/// Undoes [`take`], with the memory of a `fresh` tensor of the same shape, type and device. Every view
/// of `emptied` then has those values.
pub fn refill(emptied: &Tensor, fresh: &Tensor) -> Result<()> {
    emptied.inplace_op1(&Refiller(Cell::new(Some(take(fresh)?))))
}

struct Refiller(Cell<Option<Storage>>);

impl InplaceOp1 for Refiller {
    fn name(&self) -> &'static str {
        "refill"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        let Some(Storage::Cpu(new)) = self.0.take() else { unreachable!("it has that device") };
        *storage = new;
        Ok(())
    }

    fn cuda_fwd(&self, storage: &mut candle_core::CudaStorage, _: &Layout) -> Result<()> {
        let Some(Storage::Cuda(new)) = self.0.take() else { unreachable!("it has that device") };
        *storage = new;
        Ok(())
    }
}

/// An in-place operation that swaps a tensor's storage for a placeholder, and keeps the storage.
struct Taker(Cell<Option<Storage>>);

impl InplaceOp1 for Taker {
    /// On any other device, candle's error reads "no cuda implementation for", followed by this
    /// name.
    fn name(&self) -> &'static str {
        "unisono's collectives. They take tensors on the CPU, and with feature `candle-cuda` on a GPU"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        self.0.set(Some(Storage::Cpu(std::mem::replace(storage, CpuStorage::U8(Vec::new())))));
        Ok(())
    }

    #[cfg(feature = "candle-cuda")]
    fn cuda_fwd(&self, storage: &mut candle_core::CudaStorage, _: &Layout) -> Result<()> {
        let device = storage.device.clone();
        let empty = candle_core::cuda::WrapErr::w(device.cuda_stream().null::<u8>())?;
        let placeholder = candle_core::CudaStorage::wrap_cuda_slice(empty, device);
        self.0.set(Some(Storage::Cuda(std::mem::replace(storage, placeholder))));
        Ok(())
    }
}
