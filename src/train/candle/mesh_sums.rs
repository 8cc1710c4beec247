//! [`MeshSums`]: a step's gradients on a mesh, as tensors.
//!
//! On the CPU they go into the buckets of a [`MeshGradients`]. On GPUs that would take two copies over
//! the bus, so there the sums stay on the device, and each group of replicas averages them in one call.

use std::collections::HashMap;
use std::ops::{Deref, Range};

use candle_core::{CpuStorage, DType, Device, Result, Storage, StorageRef, Tensor, Var, bail};

use super::storage::{TensorCall, WaitMode, start};
use super::stream_order::in_stream_order;
use crate::Reduce;
use crate::train::checks::or_abort;
use crate::train::clipping::{check_limit, clipping};
use crate::train::{MeshGradients, Options};

const CALL: &str = "MeshParallel::step";

pub(super) struct MeshSums {
    pub gradients: MeshGradients<f32>,
    pub device: Device,
    /// The sums by parameter, for as long as they stay on the device. All ranks agree on that.
    on_device: Option<HashMap<usize, Tensor>>,
}

impl MeshSums {
    /// Collective over the mesh.
    pub async fn new(
        mut gradients: MeshGradients<f32>,
        device: Device,
        options: Options,
    ) -> Result<MeshSums> {
        let may_stay = u8::from(device.is_cuda() && options.compression.is_none());
        let all_may = gradients.all.allreduce(vec![may_stay], Reduce::Min);
        let stay = in_stream_order(&device, async { Ok(all_may.await?) }).await? == [1];
        Ok(MeshSums { gradients, device, on_device: stay.then(Default::default) })
    }

    /// Adds a gradient that `backward` has just made, and that nothing else will read.
    pub fn add(&mut self, parameter: usize, gradient: &Tensor) -> Result<()> {
        let Some(sums) = &mut self.on_device else {
            let gradient = gradient.to_device(&Device::Cpu)?;
            return Ok(self.gradients.add(parameter, &HostTensor::of(&gradient)?)?);
        };
        let term = gradient.detach();
        let sum = sums.remove(&parameter).map_or_else(|| Ok(term.clone()), |sum| sum + &term)?;
        sums.insert(parameter, sum);
        Ok(())
    }

    /// As [`MeshGradients::ready`].
    pub fn ready(&mut self, parameter: usize) -> Result<()> {
        if self.on_device.is_none() {
            self.gradients.ready(parameter)?;
        }
        Ok(())
    }

    /// Keeps the sums on the host from now on. All ranks must do so in the same step.
    pub fn on_host(&mut self) -> Result<&mut MeshGradients<f32>> {
        for (parameter, sum) in self.on_device.take().unwrap_or_default() {
            self.add(parameter, &sum)?;
        }
        Ok(&mut self.gradients)
    }

    /// As [`MeshGradients::finish_clipped`]. If the norm is finite, `take` gets each gradient in turn.
    pub async fn finish(
        &mut self,
        variables: &[Option<Var>],
        limit: f64,
        mut take: impl FnMut(usize, Tensor) -> Result<()>,
    ) -> Result<f64> {
        let variable = |parameter: usize| variables[parameter].as_ref().expect("it has a part");
        let Some(sums) = self.on_device.as_mut().map(std::mem::take) else {
            let finishing = async { Ok(self.gradients.finish_clipped(limit).await?) };
            let (pieces, norm) = in_stream_order(&self.device, finishing).await?;
            for piece in pieces.into_iter().filter(|_| norm.is_finite()) {
                let shape = variable(piece.parameter).shape();
                take(piece.parameter, Tensor::from_slice(piece.gradient, shape, &self.device)?)?;
            }
            return Ok(norm);
        };
        let (all, groups) = (&mut self.gradients.all, &mut self.gradients.groups);
        check_limit(all, CALL, limit)?;
        let team = all.abort_handle();
        let averaging = async {
            let present = (0..variables.len()).map(|it| u8::from(sums.contains_key(&it)));
            let present = all.allreduce(Vec::from_iter(present), Reduce::Or).await?;
            let (mut sums, mut means) = (sums, Vec::new());
            let mut squares = Tensor::zeros((), DType::F64, &self.device)?;
            for group in groups {
                let is_due =
                    |it: &&(usize, f64)| present[it.0] != 0 && variable(it.0).elem_count() > 0;
                let due = Vec::from_iter(group.members.iter().filter(is_due));
                if due.is_empty() {
                    continue;
                }
                let flat = due.iter().map(|&&(it, _)| {
                    sums.remove(&it).map_or_else(|| variable(it).zeros_like(), Ok)?.flatten_all()
                });
                let fresh = Tensor::cat(&flat.collect::<Result<Vec<_>>>()?, 0)?;
                let call = TensorCall::Allreduce(Reduce::Avg);
                let flat = start(&mut group.replicas, call, &fresh, &WaitMode::default())?.await?;
                let mut offset = 0;
                for &(parameter, factor) in due {
                    let shape = variable(parameter).shape();
                    let mean = flat.narrow(0, offset, shape.elem_count())?;
                    offset += shape.elem_count();
                    // Every replica adds up all of the part, which is to count once.
                    let weight = factor * factor / group.replicas.size() as f64;
                    squares = (squares + mean.to_dtype(DType::F64)?.sqr()?.sum_all()? * weight)?;
                    means.push((parameter, mean.reshape(shape)?, factor));
                }
            }
            Result::Ok((means, clipping(all, squares.to_scalar()?, limit).await?))
        };
        let (means, (norm, clipped)) =
            or_abort(team, CALL, in_stream_order(&self.device, averaging)).await?;
        for (parameter, mean, factor) in means.into_iter().filter(|_| norm.is_finite()) {
            take(parameter, (mean * (factor * clipped.unwrap_or(1.0)))?)?;
        }
        Ok(norm)
    }
}

/// The values of a contiguous `f32` tensor on the CPU, where they lie.
pub(super) struct HostTensor<'a> {
    storage: StorageRef<'a>,
    range: Range<usize>,
}

impl<'a> HostTensor<'a> {
    pub fn of(tensor: &'a Tensor) -> Result<HostTensor<'a>> {
        let (storage, layout) = tensor.storage_and_layout();
        match (&*storage, layout.contiguous_offsets()) {
            (Storage::Cpu(CpuStorage::F32(_)), Some((start, end))) => {
                Ok(HostTensor { storage, range: start..end })
            }
            _ => bail!("{:?} is not a contiguous tensor of f32", tensor.shape()),
        }
    }
}

impl Deref for HostTensor<'_> {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        let Storage::Cpu(CpuStorage::F32(values)) = &*self.storage else { unreachable!("checked") };
        &values[self.range.clone()]
    }
}
