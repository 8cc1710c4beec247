//! [`Layers`]: a model that runs layer by layer, with sharded parameters, in a pipeline.
//!
//! candle's graph keeps every tensor that it was computed from, and has no hook by which weights could
//! be gathered again. So a forward pass builds no graph, and keeps only each layer's input. The backward
//! pass computes each layer again from that input, and differentiates just that layer.

use std::collections::HashMap;

use candle_core::{DType, Device, Error, Result, Tensor, Var, bail};

use super::mesh_parallel::{MeshParallel, on_host};
use super::stream_order::in_stream_order;
use crate::train::{Activation, Mesh, MeshGradients, Parameter, Pipeline, ShardedLayers, Stage};

/// What a model gets in order to compute one layer. See [`Layers::accumulate`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Layer<'a> {
    /// The layer's place among those of this stage.
    pub number: usize,
    /// The number of the micro-batch.
    pub micro_batch: usize,
    /// The layer's parameters, gathered, in the order in which it lists them.
    pub weights: &'a [Tensor],
    /// The output of the layer before, in `f32`. It is `None` for the first layer of the model.
    pub input: Option<&'a Tensor>,
}

/// Runs a model as a sequence of layers, with [`ShardedLayers`] along one axis of a mesh and a
/// [`Pipeline`] along another. Either axis may have the size 1. A layer's weights are whole only while
/// it runs, and the model's code needs no communication for that.
#[derive(Debug)]
pub struct Layers {
    pipeline: Pipeline<f32>,
    shards: ShardedLayers<f32>,
    layers: Vec<Vec<usize>>,
    is_last_stage: bool,
}

impl Layers {
    /// `layers` lists the parameters of each layer of this rank's stage, by their places in
    /// `parameters`. Collective over the mesh.
    ///
    /// # Errors
    /// As for [`ShardedLayers::new`] and [`Pipeline::new`].
    ///
    /// # Cancel safety
    /// Dropping it aborts the mesh's teams.
    pub async fn new(
        mesh: &mut Mesh,
        shard_axis: &str,
        pipeline_axis: &str,
        parameters: &[Parameter],
        layers: Vec<Vec<usize>>,
    ) -> Result<Layers> {
        let shards = ShardedLayers::new(mesh, shard_axis, parameters).await?;
        let pipeline = Pipeline::new(mesh, pipeline_axis).await?;
        let is_last_stage = mesh.index(pipeline_axis)? + 1 == mesh.size(pipeline_axis)?;
        Ok(Layers { pipeline, shards, layers, is_last_stage })
    }

    /// Adds the gradients of `micro_batches` to those of `optimizer`. Collective over both axes. It
    /// gives the sum of this rank's losses, which is zero except on the last stage.
    ///
    /// `model` computes one layer, and the last layer of the last stage gives the loss. A layer is
    /// computed again for its backward pass, and must then give the same values.
    ///
    /// # Errors
    /// The model's, and as for [`Pipeline::run`]. Any error aborts the mesh's teams.
    ///
    /// # Cancel safety
    /// Dropping it aborts the mesh's teams.
    pub async fn accumulate<O>(
        &mut self,
        optimizer: &mut MeshParallel<O>,
        micro_batches: usize,
        model: impl FnMut(Layer<'_>) -> Result<Tensor>,
    ) -> Result<f64> {
        let (device, parts) = (optimizer.device.clone(), optimizer.parts()?);
        let shapes = Vec::from_iter((0..parts.len()).map(|it| self.shards.gathered(it).extents()));
        let mut stage = LayeredStage {
            parts,
            shapes,
            shards: &mut self.shards,
            layers: &self.layers,
            is_last: self.is_last_stage,
            gradients: &mut optimizer.gradients,
            device: &device,
            model,
            inputs: HashMap::new(),
            loss: 0.0,
        };
        in_stream_order(&device, self.pipeline.run(micro_batches, &mut stage)).await?;
        Ok(stage.loss)
    }
}

struct LayeredStage<'a, M> {
    shards: &'a mut ShardedLayers<f32>,
    layers: &'a [Vec<usize>],
    is_last: bool,
    parts: Vec<Vec<f32>>,
    /// The shape of each parameter when it is gathered.
    shapes: Vec<Vec<usize>>,
    gradients: &'a mut MeshGradients<f32>,
    device: &'a Device,
    model: M,
    /// For each micro-batch between its two passes, the input of each layer.
    inputs: HashMap<usize, Vec<Option<Tensor>>>,
    loss: f64,
}

impl<M: FnMut(Layer<'_>) -> Result<Tensor>> Stage<f32> for LayeredStage<'_, M> {
    type Error = Error;

    async fn forward(
        &mut self,
        micro_batch: usize,
        input: Option<Activation<f32>>,
    ) -> Result<Option<Activation<f32>>> {
        // The backward pass follows the loss at once, so the last layer is computed only there.
        let Some(count) = self.layers.len().checked_sub(self.is_last.into()) else {
            bail!("the last stage has no layer to compute the loss. Give it one")
        };
        let mut inputs = vec![tensor(input, self.device)?];
        let layer = async |number: usize, weights: &[&[f32]]| {
            let shaped = self.layers[number].iter().zip(weights);
            let weights = shaped
                .map(|(&it, values)| Tensor::from_slice(values, &self.shapes[it][..], self.device));
            let (weights, input) = (&weights.collect::<Result<Vec<_>>>()?, inputs[number].as_ref());
            let output = (self.model)(Layer { number, micro_batch, weights, input })?;
            inputs.push(Some(output.detach().to_dtype(DType::F32)?));
            Result::Ok(())
        };
        self.shards.forward(&self.parts, &self.layers[..count], layer).await?;
        let output = if self.is_last { None } else { inputs.pop().flatten() };
        self.inputs.insert(micro_batch, inputs);
        activation(output)
    }

    async fn backward(
        &mut self,
        micro_batch: usize,
        gradient: Option<Activation<f32>>,
    ) -> Result<Option<Activation<f32>>> {
        let mut inputs = self.inputs.remove(&micro_batch).expect("its forward pass has run");
        let mut gradient = tensor(gradient, self.device)?;
        let layer = async |number: usize, weights: &[&[f32]], sums: &mut [&mut [f32]]| {
            let shaped = self.layers[number].iter().zip(weights);
            let weights = shaped.map(|(&it, values)| {
                Var::from_slice(values, &self.shapes[it][..], self.device).map(Var::into_inner)
            });
            let weights = &weights.collect::<Result<Vec<_>>>()?;
            let input = inputs.pop().flatten().map(|it| Var::from_tensor(&it)).transpose()?;
            let input = input.as_deref();
            let output = (self.model)(Layer { number, micro_batch, weights, input })?;
            let output = output.to_dtype(DType::F32)?;
            let store = match &gradient {
                Some(gradient) => (output * gradient)?.sum_all()?.backward()?,
                None => {
                    self.loss += f64::from(output.to_scalar::<f32>()?);
                    output.backward()?
                }
            };
            for (weight, sum) in weights.iter().zip(sums) {
                if let Some(gradient) = store.get(weight) {
                    sum.copy_from_slice(&on_host(gradient)?);
                }
            }
            let of = |input: &Tensor| {
                store.get(input).map_or_else(|| input.zeros_like(), |it| Ok(it.detach()))
            };
            gradient = input.map(of).transpose()?;
            Result::Ok(())
        };
        self.shards.backward(&self.parts, self.layers, self.gradients, layer).await?;
        activation(gradient)
    }
}

fn tensor(activation: Option<Activation<f32>>, device: &Device) -> Result<Option<Tensor>> {
    activation.map(|it| Tensor::from_vec(it.values, it.shape, device)).transpose()
}

fn activation(tensor: Option<Tensor>) -> Result<Option<Activation<f32>>> {
    tensor.map(|it| Ok(Activation { shape: it.dims().into(), values: on_host(&it)? })).transpose()
}
