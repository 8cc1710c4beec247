//! One rank's part of all that training goes on from: the weights, and Adam's two moments.
//!
//! Every part is a box of a tensor as the model's files have it, whatever the mesh. So checkpoints of
//! any format, other ranks' replicas and the finished model all go through the same resharding.

use std::cell::RefCell;

use anyhow::Result;
use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Tensor, Var};
use unisono::Comm;
use unisono::train::{Checkpoint, Checkpoints, Mesh, Parameter, Part, Source, Target};
use unisono_llm::model::layout::{Weight, shifted};
use unisono_llm::pretrained::Pretrained;

use crate::output::JobIdentity;

/// What the names of the weights and of Adam's moments start with.
const PREFIXES: [&str; 3] = ["", "adam.mean.", "adam.square."];

pub struct State {
    /// The steps that the values have been through. It is `None` while they are not valid.
    pub step: Option<u64>,
    parts: Parts,
    /// One for each part, or `None` if that is on other stages.
    variables: Vec<Option<Var>>,
}

/// This rank's part of each weight, then of each first moment, then of each second, and whether it is on
/// this stage. If not, it is empty.
#[derive(Clone, PartialEq)]
pub struct Parts(Vec<(Part, bool)>);

impl Parts {
    pub fn new(mesh: &Mesh, parameters: &[Parameter], weights: &[Weight]) -> Result<Parts> {
        let mut parts = Vec::new();
        for prefix in PREFIXES {
            for (parameter, Weight { name, shape, bounds, .. }) in parameters.iter().zip(weights) {
                let (part, empty) = (mesh.part(parameter)?, vec![0..0; shape.len()]);
                let within = part.bounds().unwrap_or(&empty).iter().zip(bounds);
                let own = Vec::from_iter(within.map(|(own, all)| shifted(own, all.start)));
                parts.push((
                    Part::new(format!("{prefix}{name}"), &shape[..], own)?,
                    part.bounds().is_some(),
                ));
            }
        }
        Ok(Parts(parts))
    }
}

impl State {
    /// Zeros, which on the CPU take no memory until they are written.
    pub fn new(parts: &Parts, device: &Device) -> Result<State> {
        let zeros = |(part, is_here): &(Part, bool)| {
            is_here.then(|| Var::zeros(part.extents(), DType::F32, device)).transpose()
        };
        let variables = parts.0.iter().map(zeros).collect::<Result<_, _>>()?;
        Ok(State { step: None, parts: parts.clone(), variables })
    }

    /// Makes this a new state. The old values go first, as there may be no room for both.
    pub fn reset(&mut self, parts: &Parts, device: &Device) -> Result<()> {
        self.variables.clear();
        *self = State::new(parts, device)?;
        Ok(())
    }

    pub fn weights(&self) -> &[Option<Var>] {
        &self.variables[..self.variables.len() / PREFIXES.len()]
    }

    /// A weight that is on this stage, and its moments.
    pub fn with_moments(&self, weight: usize) -> [&Var; 3] {
        let count = self.weights().len();
        [0, 1, 2].map(|kind| self.variables[kind * count + weight].as_ref().expect("it is here"))
    }

    /// Fills a new state for step 0.
    pub fn start(&mut self, pretrained: &Pretrained) -> Result<()> {
        let stored = pretrained.weights()?;
        for (variable, (part, _)) in self.weights().iter().zip(&self.parts.0) {
            if let Some((variable, bounds)) =
                variable.as_ref().zip(part.bounds()).filter(|_| !part.is_empty())
            {
                put_back(variable, take_values(&stored.read(part.name(), bounds, DType::F32)?)?)?;
            }
        }
        self.step = Some(0);
        Ok(())
    }

    pub async fn load(
        &mut self,
        comm: &mut Comm,
        checkpoint: &Checkpoint,
        step: u64,
    ) -> Result<()> {
        let mut values = Lent::of(&self.parts, &self.variables)?;
        checkpoint.load(comm, &mut values.targets()).await?;
        values.keep_changes()?;
        self.step = Some(step);
        Ok(())
    }

    /// Starts to save a checkpoint in the background.
    pub async fn save(&self, checkpoints: &mut Checkpoints, identity: &JobIdentity) -> Result<()> {
        let notes = identity.iter().map(|(key, value)| (key.to_string(), value.clone()));
        let (values, step) =
            (Lent::of(&self.parts, &self.variables)?, self.step.expect("it is valid"));
        Ok(checkpoints.save(step, &Vec::from_iter(values.sources()), notes).await?)
    }

    /// Brings all ranks to the latest step of which they have everything between them, and then gives
    /// this rank the `wanted` parts. It gives `false`, and changes nothing, if there is no such step.
    pub async fn restore(
        &mut self,
        comm: &mut Comm,
        wanted: &Parts,
        device: &Device,
    ) -> Result<bool> {
        let (mut values, before) = (Lent::of(&self.parts, &self.variables)?, self.step);
        let is_whole = comm.restore(&mut self.step, &mut values.targets()).await?;
        if self.step != before {
            values.keep_changes()?;
        }
        if !is_whole {
            return Ok(false);
        }
        // The old parts stay until the new ones are complete, in case another rank is lost meanwhile.
        let new = (self.parts != *wanted).then(|| State::new(wanted, device)).transpose()?;
        let mut moved = Lent::of(wanted, new.as_ref().map_or(&[], |it| &it.variables))?;
        comm.reshard(&Vec::from_iter(values.sources()), &mut moved.targets()).await?;
        moved.keep_changes()?;
        drop((values, moved));
        if let Some(new) = new {
            *self = State { step: self.step, ..new };
        }
        Ok(true)
    }

    pub fn lend_weights(&self) -> Result<Lent<'_>> {
        Lent::of(&self.parts, self.weights())
    }
}

/// The values of variables, as the host's slices. On the CPU they are the variables' own memory, which
/// goes back when this is dropped. From a GPU they are copies.
pub struct Lent<'a>(Vec<(&'a Part, Option<&'a Var>, Vec<f32>)>);

impl<'a> Lent<'a> {
    fn of(parts: &'a Parts, variables: &'a [Option<Var>]) -> Result<Lent<'a>> {
        let mut lent = Lent(Vec::new());
        for ((part, _), variable) in parts.0.iter().zip(variables) {
            let variable = variable.as_ref().filter(|_| !part.is_empty());
            lent.0.push((part, variable, variable.map_or(Ok(Vec::new()), |it| take_values(it))?));
        }
        Ok(lent)
    }

    fn sources(&self) -> impl Iterator<Item = Source<'_>> {
        self.sources_of(|_| true)
    }

    pub fn sources_of(&self, is_named: impl Fn(&str) -> bool) -> impl Iterator<Item = Source<'_>> {
        self.0
            .iter()
            .filter(move |it| is_named(it.0.name()))
            .map(|(part, _, values)| part.source(values))
    }

    fn targets(&mut self) -> Vec<Target<'_>> {
        self.0.iter_mut().map(|(part, _, values)| part.target(values)).collect()
    }

    /// Copies the values to the variables that are on a GPU.
    fn keep_changes(&mut self) -> Result<()> {
        for (_, variable, values) in &self.0 {
            if let Some(variable) = variable.filter(|it| !it.device().is_cpu()) {
                variable.set(&Tensor::from_slice(values, variable.shape(), variable.device())?)?;
            }
        }
        Ok(())
    }
}

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        for (_, variable, values) in self.0.drain(..) {
            if let Some(variable) = variable.filter(|it| it.device().is_cpu()) {
                put_back(variable, values).expect("it has been taken in the same way");
            }
        }
    }
}

/// The values of an `f32` tensor that fills its storage. On the CPU nothing is copied, and the tensor is
/// unusable until they are [put back](put_back).
pub fn take_values(tensor: &Tensor) -> candle_core::Result<Vec<f32>> {
    let swap = Swap(RefCell::default());
    tensor.to_device(&Device::Cpu)?.inplace_op1(&swap)?;
    Ok(swap.0.into_inner())
}

pub fn put_back(variable: &Var, values: Vec<f32>) -> candle_core::Result<()> {
    match variable.device() {
        Device::Cpu => variable.inplace_op1(&Swap(values.into())),
        device => variable.set(&Tensor::from_vec(values, variable.shape(), device)?),
    }
}

/// candle lends a tensor's memory for writing only to an operation in place.
struct Swap(RefCell<Vec<f32>>);

impl InplaceOp1 for Swap {
    fn name(&self) -> &'static str {
        "swap"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        let CpuStorage::F32(values) = storage else { candle_core::bail!("the state is of f32") };
        std::mem::swap(values, &mut self.0.borrow_mut());
        Ok(())
    }
}
