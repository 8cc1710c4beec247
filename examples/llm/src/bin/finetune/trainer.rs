//! One step of training, on one mesh.

use anyhow::Result;
use unisono::train::candle::{Layer, Layers, MeshParallel, TensorParallel};
use unisono::train::{self, Mesh, Parameter, Sampler, Traffic};
use unisono::{Comm, Reduce};
use unisono_llm::Precision;
use unisono_llm::model::Model;
use unisono_llm::model::layout::Layout;

use crate::adam;
use crate::axes::Axes;
use crate::job::Job;
use crate::state::{Parts, State};

/// The model on a mesh, as yet without values.
pub struct Plan {
    axes: Axes,
    mesh: Mesh,
    model: Model,
    parameters: Vec<Parameter>,
}

impl Plan {
    pub async fn new(comm: &mut Comm, job: &Job<'_>, axes: Axes) -> Result<Plan> {
        let (mut mesh, config) = (axes.mesh(comm).await?, &job.pretrained.config);
        let team = TensorParallel::new(mesh.split(&["tensor"]).await?);
        let dtype = job.options.dtype.into();
        let model = Model::new(config, Layout::for_training, team, &job.device, dtype)?;
        Ok(Plan { axes, mesh, parameters: axes.place(&model.layout, config), model })
    }

    pub fn parts(&self) -> Result<Parts> {
        Parts::new(&self.mesh, &self.parameters, &self.model.layout.weights)
    }
}

pub struct Trainer<'a> {
    job: &'a Job<'a>,
    plan: Plan,
    /// This stage's layers, as places in the model's list.
    own_layers: Vec<usize>,
    layers: Layers,
    gradients: MeshParallel<()>,
    sampler: Sampler,
    /// The ranks that have different samples.
    samplers: Comm,
}

impl<'a> Trainer<'a> {
    pub async fn new(job: &'a Job<'a>, mut plan: Plan, state: &State) -> Result<Trainer<'a>> {
        let (Plan { axes, mesh, model, parameters }, options) = (&mut plan, job.options);
        let (stage, all) = (mesh.index("pipeline")?, &model.layout.layers);
        let is_own = |&it: &usize| axes.stage(all[it].block, &job.pretrained.config) == stage;
        let own_layers = Vec::from_iter((0..all.len()).filter(is_own));
        let listed = own_layers.iter().map(|&it| all[it].weights.clone()).collect();
        let layers = Layers::new(mesh, "shard", "pipeline", parameters, listed).await?;
        let layers = layers.recomputing(!activations_fit(job, axes));

        let exchange = train::Options::default().compression(options.compression);
        let weights = state.weights().into();
        let gradients = MeshParallel::of_variables(mesh, parameters, weights, (), exchange).await?;
        let mut samplers = mesh.split(&["data", "shard"]).await?;
        let sampler =
            Sampler::new(&mut samplers, job.windows(), options.batch.into(), options.seed);
        Ok(Trainer { job, plan, own_layers, layers, gradients, sampler: sampler.await?, samplers })
    }

    pub fn last_step(&self) -> u64 {
        self.job.options.steps.unwrap_or(self.sampler.steps(1))
    }

    pub fn traffic(&self) -> Traffic {
        self.gradients.traffic()
    }

    /// Learns from one batch, unless its gradient has overflowed. Gives its loss and that gradient's norm.
    pub async fn step(&mut self, comm: &mut Comm, state: &mut State) -> Result<(f64, f64)> {
        let (options, model) = (self.job.options, &self.plan.model);
        let taken = state.step.expect("the state is valid");
        let share = self.sampler.try_share(taken)?;
        let chunks = Vec::from_iter(share.samples.chunks(options.micro_batch.into()));
        // The ranks along the shard axis gather each layer together, so one that has fewer
        // micro-batches than the others makes up the number with a token that counts for nothing.
        let most_samples = usize::from(options.batch).div_ceil(self.samplers.size());
        let micro_batches = most_samples.div_ceil(options.micro_batch.into());
        let batches = (0..micro_batches).map(|number| match chunks.get(number) {
            Some(samples) => {
                let windows = Vec::from_iter(samples.iter().map(|&it| self.job.window(it)));
                let weight = share.weight * samples.len() as f64 / share.samples.len() as f64;
                Ok((model.batch(&windows)?, weight))
            }
            None => Ok((model.batch(&[&self.job.window(0)[..2]])?, 0.0)),
        });
        let batches = batches.collect::<Result<Vec<_>>>()?;

        let compute = |Layer { number, micro_batch, weights, input, .. }: Layer| {
            let (place, (batch, weight)) = (self.own_layers[number], &batches[micro_batch]);
            let output = model.train(&model.layout.layers[place], weights, input, batch)?;
            if place + 1 < model.layout.layers.len() { Ok(output) } else { output * *weight }
        };
        let loss = self.layers.accumulate_last(&mut self.gradients, micro_batches, compute).await?;
        // Only the last stage has a loss.
        let loss =
            comm.allreduce(vec![loss * self.plan.axes.pipeline as f64], Reduce::Avg).await?[0];

        let update = |_: &mut (), weight, gradient| {
            adam::update(state.with_moments(weight), &gradient, taken + 1, options.rate)
        };
        let norm = self.gradients.step_with(options.clip, update).await?;
        state.step = Some(taken + u64::from(norm.is_finite()));
        Ok((loss, norm))
    }
}

/// Whether a sharded rank's activations take no more memory than its weights, so that it can keep them.
/// In a block, a token's activations are about 4 / `width` of the weights. A stage has as many
/// micro-batches under way as there are stages at most, and a narrow product keeps a copy of its matrix.
fn activations_fit(job: &Job, axes: &Axes) -> bool {
    let samples = usize::from(job.options.batch).div_ceil(axes.data * axes.shard);
    let tokens = samples.min(job.options.micro_batch.into()) * job.context * axes.pipeline;
    matches!(job.options.dtype, Precision::F32)
        && 4 * tokens * axes.shard <= job.pretrained.config.width
}
