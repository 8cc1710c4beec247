//! [`Layers`]: a model that runs layer by layer, with sharded parameters, in a pipeline.
//!
//! Each layer has a graph of its own, and is differentiated by itself, so weights can be gathered between
//! two layers. Without sharding, a layer computes on the variables. A sharded layer by default keeps only
//! its input, and is computed again for its backward pass. If it keeps its graph, then the memory of the
//! gathered weights is taken out of that graph, and put back for the backward pass, as in PyTorch's FSDP.

use std::collections::VecDeque;

use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, DType, Device, Error, Result, Storage, Tensor, Var, bail};

use super::mesh_parallel::{MeshParallel, on_host};
use super::mesh_sums::{HostTensor, MeshSums};
use super::storage::{refill, take};
use super::stream_order::in_stream_order;
use crate::train::checks::{invalid, or_abort};
use crate::train::{Activation, Mesh, MeshGradients, Parameter, Pipeline, ShardedLayers, Stage};
use crate::{AbortHandle, SharedBuf};

/// What a model gets in order to compute one layer. See [`Layers::accumulate`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Layer<'a> {
    /// The layer's place among those of this stage.
    pub number: usize,
    /// The number of the micro-batch.
    pub micro_batch: usize,
    /// The layer's parameters, gathered, in the order in which it lists them. Sharded ones lose their
    /// memory when the call ends, so keep no clone or view of them.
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
    is_sharded: bool,
    is_last_stage: bool,
    recomputes: bool,
}

impl Layers {
    /// `layers` lists the parameters of each layer of this rank's stage, by their places in
    /// `parameters`. Collective over the mesh.
    ///
    /// # Errors
    /// As for [`ShardedLayers::new`] and [`Pipeline::new`]. A bad argument if there are several stages,
    /// and a parameter has no placement along their axis.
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
        let stages = mesh.size(pipeline_axis)?;
        // Its gradient would be a mean over all stages, of which most have none.
        let unplaced = parameters.iter().find(|it| it.placement(pipeline_axis).is_none());
        if let Some(Parameter { name, .. }) = unplaced.filter(|_| stages > 1) {
            let problem = format!("{name:?} has no stage. Place it `only_on` those that use it");
            Err(invalid(&mesh.all, "Layers::new", problem))?;
        }
        let is_last_stage = mesh.index(pipeline_axis)? + 1 == stages;
        let is_sharded = mesh.size(shard_axis)? > 1;
        Ok(Layers { pipeline, shards, layers, is_sharded, is_last_stage, recomputes: true })
    }

    /// Whether a sharded layer keeps only its input, and is computed again for its backward pass, which
    /// is the default. Otherwise it keeps its activations, and any copy that it has made of a weight, and
    /// a step has a quarter less arithmetic. Ranks whose layers communicate must choose alike.
    #[must_use]
    pub fn recomputing(self, recomputes: bool) -> Layers {
        Layers { recomputes, ..self }
    }

    /// Adds the gradients of `micro_batches` to those of `optimizer`. Collective over both axes. It
    /// gives the sum of this rank's losses, which is zero except on the last stage.
    ///
    /// `model` computes one layer, and the last layer of the last stage gives the loss. A layer that
    /// is [computed again](Self::recomputing) and gives other values, as with dropout, is an error.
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
        self.run(optimizer, micro_batches, model, false).await
    }

    /// As [`accumulate`](Self::accumulate), for the last micro-batches of a step. Without sharding, a
    /// layer's gradients are then averaged while the layers before it are computed.
    ///
    /// # Errors
    /// As for `accumulate`.
    ///
    /// # Cancel safety
    /// Dropping it aborts the mesh's teams.
    pub async fn accumulate_last<O>(
        &mut self,
        optimizer: &mut MeshParallel<O>,
        micro_batches: usize,
        model: impl FnMut(Layer<'_>) -> Result<Tensor>,
    ) -> Result<f64> {
        self.run(optimizer, micro_batches, model, true).await
    }

    async fn run<O>(
        &mut self,
        MeshParallel { variables, sums, .. }: &mut MeshParallel<O>,
        micro_batches: usize,
        model: impl FnMut(Layer<'_>) -> Result<Tensor>,
        ends_step: bool,
    ) -> Result<f64> {
        let (device, layers) = (sums.device.clone(), &self.layers[..]);
        let team = sums.gradients.all.abort_handle();
        let mut model = Model { compute: model, team: &team, loss: 0.0 };
        let is_last = self.is_last_stage;
        let running = async {
            if is_last && layers.is_empty() {
                bail!("the last stage has no layer to compute the loss. Give it one");
            }
            let model = &mut model;
            if !self.is_sharded {
                let (last, kept) =
                    (micro_batches.checked_sub(1).filter(|_| ends_step), VecDeque::new());
                let mut stage = WholeStage { model, layers, is_last, variables, sums, last, kept };
                return self.pipeline.run(micro_batches, &mut stage).await;
            }
            let parts = variables.iter().map(|it| it.as_ref().map(|it| it.to_device(&Device::Cpu)));
            let parts = parts.map(Option::transpose).collect::<Result<Vec<_>>>()?;
            let parts = parts.iter().map(|it| it.as_ref().map(HostTensor::of).transpose());
            let parts = parts.collect::<Result<Vec<_>>>()?;
            let shapes = (0..parts.len()).map(|it| self.shards.gathered(it).extents()).collect();
            let mut stage = ShardedStage {
                model,
                layers,
                is_last,
                parts: parts.iter().map(|it| it.as_deref().unwrap_or_default()).collect(),
                shapes,
                shards: &mut self.shards,
                gradients: sums.on_host()?,
                device: &device,
                recomputes: self.recomputes,
                kept: VecDeque::new(),
            };
            self.pipeline.run(micro_batches, &mut stage).await
        };
        or_abort(team.clone(), "Layers::accumulate", in_stream_order(&device, running)).await?;
        Ok(model.loss)
    }
}

/// The user's layers, and the sum of their losses so far.
struct Model<'a, M> {
    compute: M,
    team: &'a AbortHandle,
    loss: f64,
}

impl<M: FnMut(Layer<'_>) -> Result<Tensor>> Model<'_, M> {
    fn forward(&mut self, layer: Layer<'_>) -> Result<Tensor> {
        self.team.check_for_fault("Layers::accumulate")?;
        (self.compute)(layer)?.to_dtype(DType::F32)
    }

    /// Differentiates one layer, and replaces the `gradient` of its output with that of its input. An
    /// output without a gradient is the loss.
    fn backward(
        &mut self,
        Graph { input, output }: Graph,
        gradient: &mut Option<Tensor>,
    ) -> Result<GradStore> {
        self.team.check_for_fault("Layers::accumulate")?;
        let store = match &*gradient {
            Some(gradient) => (output * gradient)?.sum_all()?.backward()?,
            None => {
                self.loss += f64::from(output.to_scalar::<f32>()?);
                output.backward()?
            }
        };
        let of = |it: Var| store.get(&it).map_or_else(|| it.zeros_like(), |it| Ok(it.detach()));
        *gradient = input.map(of).transpose()?;
        Ok(store)
    }

    /// Computes a layer, with a graph that begins at its input.
    fn record(&mut self, layer: Layer<'_>) -> Result<Graph> {
        let input = layer.input.map(|it| Var::from_tensor(&it.detach())).transpose()?;
        let output = self.forward(Layer { input: input.as_deref(), ..layer })?;
        Ok(Graph { input, output })
    }
}

/// The two ends of one layer's graph.
struct Graph {
    input: Option<Var>,
    output: Tensor,
}

/// A stage whose parameters are not sharded.
struct WholeStage<'a, 'b, M> {
    model: &'a mut Model<'b, M>,
    layers: &'a [Vec<usize>],
    is_last: bool,
    variables: &'a [Option<Var>],
    sums: &'a mut MeshSums,
    /// The micro-batch that ends the step, if one does.
    last: Option<usize>,
    /// For each micro-batch between its two passes, the graph of each layer.
    kept: VecDeque<Vec<Graph>>,
}

impl<M> WholeStage<'_, '_, M> {
    fn weights(&self, layer: usize) -> Result<Vec<Tensor>> {
        let weights = self.layers[layer].iter().map(|&it| match self.variables.get(it) {
            Some(Some(variable)) => Ok(variable.as_tensor().clone()),
            _ => bail!("layer {layer} lists parameter {it}, of which this rank has no part"),
        });
        weights.collect()
    }
}

impl<M: FnMut(Layer<'_>) -> Result<Tensor>> Stage<f32> for WholeStage<'_, '_, M> {
    type Error = Error;

    async fn forward(
        &mut self,
        micro_batch: usize,
        input: Option<Activation<f32>>,
    ) -> Result<Option<Activation<f32>>> {
        let (mut rows, mut graphs) = (tensor(input, &self.sums.device)?, Vec::new());
        for number in 0..self.layers.len() {
            let (weights, input) = (&self.weights(number)?, rows.as_ref());
            let graph = self.model.record(Layer { number, micro_batch, weights, input })?;
            rows = Some(graph.output.detach());
            graphs.push(graph);
        }
        self.kept.push_back(graphs);
        activation(rows.filter(|_| !self.is_last))
    }

    async fn backward(
        &mut self,
        micro_batch: usize,
        gradient: Option<Activation<f32>>,
    ) -> Result<Option<Activation<f32>>> {
        let graphs = self.kept.pop_front().expect("its forward pass has run");
        let mut gradient = tensor(gradient, &self.sums.device)?;
        for (number, graph) in graphs.into_iter().enumerate().rev() {
            let mut store = self.model.backward(graph, &mut gradient)?;
            for (&parameter, weight) in self.layers[number].iter().zip(self.weights(number)?) {
                let Some(gradient) = store.remove(&weight) else { continue };
                self.sums.add(parameter, &gradient)?;
                let is_shared = || self.layers[..number].iter().any(|it| it.contains(&parameter));
                if self.last == Some(micro_batch) && !is_shared() {
                    self.sums.ready(parameter)?;
                }
            }
        }
        activation(gradient)
    }
}

struct ShardedStage<'a, 'b, M> {
    model: &'a mut Model<'b, M>,
    layers: &'a [Vec<usize>],
    is_last: bool,
    parts: Vec<&'a [f32]>,
    /// The shape of each parameter when it is gathered.
    shapes: Vec<Vec<usize>>,
    shards: &'a mut ShardedLayers<f32>,
    gradients: &'a mut MeshGradients<f32>,
    device: &'a Device,
    recomputes: bool,
    /// For each micro-batch between its two passes, what each layer has kept.
    kept: VecDeque<Vec<Kept>>,
}

enum Kept {
    /// The input, and the output if the layer has been computed.
    Ends(Option<Tensor>, Option<Tensor>),
    /// A graph, and its weights, whose memory has been freed.
    Graph(Graph, Vec<Tensor>),
}

impl<M: FnMut(Layer<'_>) -> Result<Tensor>> Stage<f32> for ShardedStage<'_, '_, M> {
    type Error = Error;

    async fn forward(
        &mut self,
        micro_batch: usize,
        input: Option<Activation<f32>>,
    ) -> Result<Option<Activation<f32>>> {
        // The backward pass follows the loss at once, so the last layer is computed only there.
        let count = self.layers.len() - usize::from(self.is_last);
        let (mut rows, mut kept) = (tensor(input, self.device)?, Vec::new());
        let layer = |number: usize, values: &mut [Vec<f32>]| {
            let weights = variables(&self.layers[number], values, &self.shapes, self.device)?;
            let input = rows.take();
            let layer = Layer { number, micro_batch, weights: &weights, input: input.as_ref() };
            let graph = (!self.recomputes).then(|| self.model.record(layer)).transpose()?;
            let output = match &graph {
                Some(graph) => graph.output.clone(),
                None => {
                    let weights = &Vec::from_iter(weights.iter().map(Tensor::detach));
                    self.model.forward(Layer { weights, ..layer })?
                }
            };
            // The output is copied, as it may be a view of a weight.
            rows = Some(output.detach().force_contiguous()?);
            kept.push(match graph {
                Some(graph) => Kept::Graph(graph, weights.clone()),
                None => Kept::Ends(input, rows.clone()),
            });
            release(&weights, values)
        };
        self.shards
            .forward_in_place(&self.parts, &self.layers[..count], layer, async |_, _| Ok(()))
            .await?;
        if self.is_last {
            kept.push(Kept::Ends(rows.take(), None));
        }
        self.kept.push_back(kept);
        activation(rows)
    }

    async fn backward(
        &mut self,
        micro_batch: usize,
        gradient: Option<Activation<f32>>,
    ) -> Result<Option<Activation<f32>>> {
        let mut kept = self.kept.pop_front().expect("its forward pass has run");
        let mut gradient = tensor(gradient, self.device)?;
        let layer = |number: usize, values: &mut [Vec<f32>], sums: &mut [SharedBuf<f32>]| {
            let fresh = variables(&self.layers[number], values, &self.shapes, self.device)?;
            let (graph, weights) = match kept.pop().expect("each layer has kept something") {
                Kept::Ends(input, output) => {
                    let layer =
                        Layer { number, micro_batch, weights: &fresh, input: input.as_ref() };
                    let graph = self.model.record(layer)?;
                    output.iter().try_for_each(|it| check_repeated(number, it, &graph.output))?;
                    (graph, fresh)
                }
                Kept::Graph(graph, weights) => {
                    weights.iter().zip(&fresh).try_for_each(|(it, fresh)| refill(it, fresh))?;
                    (graph, weights)
                }
            };
            let store = self.model.backward(graph, &mut gradient)?;
            for (weight, sum) in weights.iter().zip(sums) {
                match store.get(weight) {
                    Some(it) => sum.copy_from_slice(&HostTensor::of(&it.to_device(&Device::Cpu)?)?),
                    None => sum.fill(0.0),
                }
            }
            release(&weights, values)
        };
        self.shards
            .backward_in_place(&self.parts, self.layers, self.gradients, layer, async |_, _, _| {
                Ok(())
            })
            .await?;
        activation(gradient)
    }
}

/// Fails if a layer's second output is not its `first`, as its gradients would be those of another
/// function. Fused operations and a GPU's sums may round differently, so small differences pass.
fn check_repeated(layer: usize, first: &Tensor, second: &Tensor) -> Result<()> {
    const TOLERANCE: f32 = 1.0 / 32.0;
    let norm = |it: &Tensor| Result::Ok(it.sqr()?.sum_all()?.to_scalar::<f32>()?.sqrt());
    if first.dims() != second.dims()
        || norm(&(first - second.detach())?)? > TOLERANCE * norm(first)?
    {
        bail!(
            "layer {layer} gave other values when it was computed again, as dropout does. \
             Draw its random numbers once for each micro-batch, or use `recomputing(false)`"
        );
    }
    Ok(())
}

/// Turns the gathered values of a layer's parameters into variables. On the CPU it moves them.
fn variables(
    layer: &[usize],
    values: &mut [Vec<f32>],
    shapes: &[Vec<usize>],
    device: &Device,
) -> Result<Vec<Tensor>> {
    let variables = layer.iter().zip(values).map(|(&it, values)| match device {
        Device::Cpu => Var::from_vec(std::mem::take(values), &shapes[it][..], device),
        _ => Var::from_slice(values, &shapes[it][..], device),
    });
    variables.map(|it| it.map(Var::into_inner)).collect()
}

/// Takes the memory out of [`variables`], and gives back what was moved into them.
fn release(weights: &[Tensor], values: &mut [Vec<f32>]) -> Result<()> {
    for (weight, values) in weights.iter().zip(values) {
        if let Storage::Cpu(CpuStorage::F32(moved)) = take(weight)? {
            *values = moved;
        }
    }
    Ok(())
}

fn tensor(activation: Option<Activation<f32>>, device: &Device) -> Result<Option<Tensor>> {
    activation.map(|it| Tensor::from_vec(it.values, it.shape, device)).transpose()
}

fn activation(tensor: Option<Tensor>) -> Result<Option<Activation<f32>>> {
    tensor.map(|it| Ok(Activation { shape: it.dims().into(), values: on_host(&it)? })).transpose()
}
