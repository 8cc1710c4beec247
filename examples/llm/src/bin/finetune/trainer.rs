//! Training with one team: loading a state, taking steps, and gathering the state again.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_nn::{VarBuilder, VarMap};
use unisono::train::candle::DataParallel;
use unisono::train::{self, Sampler};
use unisono::{Comm, Reduce};
use unisono_llm::model::Gpt2;

use crate::adam::Adam;
use crate::job::{Job, fail_together};

/// What the names of Adam's two moments start with.
const MOMENTS: [&str; 2] = ["adam.mean", "adam.square"];

/// All that training goes on from: the weights and, after the first step, Adam's moments.
#[derive(Clone)]
pub struct State {
    pub step: u64,
    pub tensors: VarBuilder<'static>,
}

pub struct Trainer<'a> {
    pub optimizer: DataParallel<Adam>,
    job: &'a Job<'a>,
    model: Gpt2,
    weights: BTreeMap<String, Tensor>,
    sampler: Sampler,
}

impl<'a> Trainer<'a> {
    /// Goes on from the latest of the ranks' states. They can be a step apart after a loss, and
    /// hosts may have different checkpoints.
    pub async fn new(comm: &mut Comm, job: &'a Job<'a>, state: &State) -> Result<Trainer<'a>> {
        let steps = comm.allgather_value(&state.step).await?;
        let step = *steps.iter().max().expect("a team has a rank");
        let root = steps.iter().position(|&it| it == step).expect("that rank has it");

        let (map, options) = (VarMap::new(), job.options);
        let built = || {
            let zeros = VarBuilder::from_varmap(&map, DType::F32, &job.device);
            let model = Gpt2::new(job.pretrained.sizes, &zeros, None)?;
            let variables = BTreeMap::from_iter(map.data().lock().expect("it is ours").clone());
            for (name, variable) in &variables {
                variable.set(&state.tensors.get(variable.shape(), name)?)?;
            }
            Ok((model, variables))
        };
        let (model, variables) = fail_together(comm, built()).await?;
        // `DataParallel` gives all ranks the weights of rank 0.
        for variable in variables.values().filter(|_| root != 0) {
            variable.set(&comm.broadcast_tensor(variable, root).await?)?;
        }
        let weights =
            BTreeMap::from_iter(variables.into_iter().map(|(name, it)| (name, it.detach())));

        let exchange =
            train::Options::default().sharded(options.sharded).compression(options.compression);
        let mut optimizer =
            DataParallel::<Adam>::with_options(comm, &map, options.rate, exchange).await?;
        optimizer.optimizer().steps = step;
        let own = Vec::from_iter(optimizer.names().map(String::from));
        for (moment, prefix) in MOMENTS.iter().enumerate().filter(|_| step > 0) {
            for (name, weight) in &weights {
                let whole = match comm.rank() == root {
                    true => state.tensors.pp(prefix).get(weight.shape(), name)?,
                    false => weight.clone(),
                };
                let whole = comm.broadcast_tensor(&whole, root).await?;
                if let Ok(place) = own.binary_search(name) {
                    let part = optimizer.part_of(name, &whole)?.force_contiguous()?;
                    optimizer.optimizer().moments[moment][place] = part;
                }
            }
        }
        let sampler = Sampler::new(comm, job.windows(), options.batch.into(), options.seed).await?;
        Ok(Trainer { optimizer, job, model, weights, sampler })
    }

    pub fn steps_taken(&mut self) -> u64 {
        self.optimizer.optimizer().steps
    }

    pub fn last_step(&self) -> u64 {
        self.job.options.steps.unwrap_or(self.sampler.steps(1))
    }

    /// Learns from one batch, unless its gradient has overflowed. Gives its loss and that gradient's norm.
    pub async fn step(&mut self, comm: &mut Comm) -> Result<(f64, f64)> {
        let step = self.steps_taken();
        let (share, mut loss) = (self.sampler.share(step), 0.0);
        for samples in share.samples.chunks(self.job.options.micro_batch.into()) {
            let windows = Vec::from_iter(samples.iter().map(|&sample| self.job.window(sample)));
            let weight = share.weight * samples.len() as f64 / share.samples.len() as f64;
            let part = (self.model.loss(&windows)? * weight)?;
            self.optimizer.accumulate(&part)?;
            loss += f64::from(part.to_scalar::<f32>()?);
        }
        let loss = comm.allreduce(vec![loss], Reduce::Avg).await?[0];
        let mut gradients = self.optimizer.average().await?;
        let norm = self.optimizer.clip(&mut gradients, self.job.options.clip).await?;
        if norm.is_finite() {
            self.optimizer.step(&gradients).await?;
        }
        Ok((loss, norm))
    }

    pub fn weights(&self) -> HashMap<String, Tensor> {
        HashMap::from_iter(self.weights.clone())
    }

    /// The tensors of a [`State`], whole on `root`. Only sharded training communicates for this.
    pub async fn tensors(&mut self, root: usize) -> Result<HashMap<String, Tensor>> {
        let mut tensors = self.weights();
        for (prefix, parts) in MOMENTS.iter().zip(self.optimizer.optimizer().moments.clone()) {
            let wholes = self.optimizer.gather(&parts, root).await?;
            tensors.extend(
                wholes.into_iter().map(|(name, whole)| (format!("{prefix}.{name}"), whole)),
            );
        }
        Ok(tensors)
    }
}
