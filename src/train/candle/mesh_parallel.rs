//! [`MeshParallel`]: an optimiser for parameters that are placed on a mesh.

use std::fmt;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var, bail};
use candle_nn::Optimizer;

use super::mesh_sums::MeshSums;
use super::stream_order::in_stream_order;
use crate::Error;
use crate::train::checks::or_abort;
use crate::train::{Mesh, MeshGradients, Options, Parameter, Part, Traffic};

/// Keeps this rank's part of each parameter in a variable, and steps one of candle's optimisers on the
/// gradients that [`MeshGradients`] gives. The optimiser must treat each element independently.
///
/// The variables are of `f32`. A model that computes in `bf16` converts them with `to_dtype`, which
/// makes them its master weights. Gradients on a GPU stay there, unless they are compressed or come
/// from sharded [`Layers`](super::Layers).
///
/// ```
/// use candle_core::{Device, Result, Tensor};
/// use candle_nn::AdamW;
/// use unisono::train::candle::{MeshParallel, TensorParallel};
/// use unisono::train::{Parameter, Part};
///
/// async fn train(comm: &mut unisono::Comm, batch: &Tensor) -> Result<()> {
///     let mut mesh = comm.mesh([("data", 2), ("tensor", 4)]).await?;
///     let team = TensorParallel::new(mesh.split(&["tensor"]).await?);
///     let model = [
///         Parameter::new("up", [64, 250]).divided("tensor", 1),
///         Parameter::new("down", [250, 64]).divided("tensor", 0),
///     ];
///     let initial = |part: &Part| Tensor::randn(0_f32, 0.02, part.extents(), &Device::Cpu);
///     let mut optimizer = MeshParallel::<AdamW>::new(&mut mesh, &model, initial, Default::default()).await?;
///     let hidden = team.replicate(batch)?.matmul(optimizer.variable(0)?)?.relu()?;
///     let loss = team.sum(&hidden.matmul(optimizer.variable(1)?)?)?.sqr()?.mean_all()?;
///     optimizer.accumulate(&loss)?;
///     let _norm = optimizer.step(1.0).await?;
///     Ok(())
/// }
/// ```
pub struct MeshParallel<O> {
    /// `None` for a parameter that is only on other ranks.
    pub(super) variables: Vec<Option<Var>>,
    pub(super) sums: MeshSums,
    optimizer: O,
}

impl<O: Optimizer> MeshParallel<O> {
    /// Makes the variables and the optimiser. Collective over the mesh.
    ///
    /// `initial` gives the values of each part that this rank has, in the shape of its
    /// [`extents`](Part::extents), and all on one device. Replicas then get those of the first.
    ///
    /// # Errors
    /// As for [`MeshGradients::register`]. An error from `initial`, or a tensor of another shape or
    /// device, aborts the mesh's teams.
    ///
    /// # Cancel safety
    /// Dropping it ends the mesh's teams.
    pub async fn new(
        mesh: &mut Mesh,
        parameters: &[Parameter],
        mut initial: impl FnMut(&Part) -> Result<Tensor>,
        config: O::Config,
    ) -> Result<MeshParallel<O>> {
        let gradients = MeshGradients::register(mesh, parameters, Options::default()).await?;
        let handle = mesh.all.abort_handle();
        let making = async move {
            let mut variables = Vec::new();
            for parameter in parameters {
                let part = mesh.part(parameter)?;
                // A variable that is made from a detached tensor is a copy.
                let copy = |_| Var::from_tensor(&initial(&part)?.detach().to_dtype(DType::F32)?);
                variables.push(part.bounds().map(copy).transpose()?);
            }
            let optimizer = O::new(variables.iter().flatten().cloned().collect(), config)?;
            let sums = prepare(mesh, parameters, &variables, gradients, Options::default()).await?;
            Ok(MeshParallel { variables, sums, optimizer })
        };
        or_abort(handle, "MeshParallel::new", making).await
    }

    /// Ends the step, clips the gradients to a norm of `limit`, and steps the optimiser. Collective
    /// over the mesh. It gives the norm before clipping. If that is not finite, no weight is changed.
    ///
    /// # Errors
    /// As for [`MeshGradients::finish_clipped`], and the optimiser's.
    ///
    /// # Cancel safety
    /// As for `finish_clipped`. No weight is changed before the last collective has ended.
    pub async fn step(&mut self, limit: f64) -> Result<f64> {
        let mut store = GradStore::default();
        let keep = |parameter: usize, gradient| {
            store.insert(self.variables[parameter].as_ref().expect("it has a part"), gradient);
            Ok(())
        };
        let norm = self.sums.finish(&self.variables, limit, keep).await?;
        if norm.is_finite() {
            self.optimizer.step(&store)?;
        }
        Ok(norm)
    }
}

impl<O> MeshParallel<O> {
    /// As [`new`](Self::new), for variables that exist already. Replicas get the values of the first.
    /// Collective over the mesh.
    ///
    /// `variables` has this rank's part of each parameter, in `f32`, or `None` if that is only on other
    /// ranks. For [`step_with`](Self::step_with), the `optimizer` may be of any type.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    ///
    /// # Cancel safety
    /// Dropping it ends the mesh's teams.
    pub async fn of_variables(
        mesh: &mut Mesh,
        parameters: &[Parameter],
        variables: Vec<Option<Var>>,
        optimizer: O,
        options: Options,
    ) -> Result<MeshParallel<O>> {
        let gradients = MeshGradients::register(mesh, parameters, options).await?;
        let handle = mesh.all.abort_handle();
        let making = async move {
            let sums = prepare(mesh, parameters, &variables, gradients, options).await?;
            Ok(MeshParallel { variables, sums, optimizer })
        };
        or_abort(handle, "MeshParallel::of_variables", making).await
    }

    /// As [`step`](Self::step), but calls `update` with each parameter's place and its gradient in turn.
    /// That saves the copy of all gradients which candle's optimisers need.
    ///
    /// # Errors
    /// As for [`MeshGradients::finish_clipped`], and that of `update`.
    ///
    /// # Cancel safety
    /// As for `step`.
    pub async fn step_with(
        &mut self,
        limit: f64,
        mut update: impl FnMut(&mut O, usize, Tensor) -> Result<()>,
    ) -> Result<f64> {
        let update = |parameter, gradient| update(&mut self.optimizer, parameter, gradient);
        self.sums.finish(&self.variables, limit, update).await
    }

    /// As [`MeshGradients::traffic`].
    pub fn traffic(&self) -> Traffic {
        self.sums.gradients.traffic()
    }

    /// This rank's part of a parameter, which is named by its place in the list.
    ///
    /// # Errors
    /// If there is no such parameter, or it is only on other ranks.
    pub fn variable(&self, parameter: usize) -> Result<&Var> {
        let missing =
            || Error::plan(format_args!("this rank has no part of parameter {parameter}"));
        Ok(self.variables.get(parameter).and_then(Option::as_ref).ok_or_else(missing)?)
    }

    /// Adds the gradients of `loss` to this rank's. A step may have any number of micro-batches.
    pub fn accumulate(&mut self, loss: &Tensor) -> Result<()> {
        let store = loss.backward()?;
        for (parameter, variable) in self.variables.iter().enumerate() {
            if let Some(gradient) = variable.as_ref().and_then(|it| store.get(it)) {
                self.sums.add(parameter, gradient)?;
            }
        }
        Ok(())
    }

    /// A copy on the host of this rank's part of each parameter, as for a checkpoint.
    pub fn parts(&self) -> Result<Vec<Vec<f32>>> {
        self.variables.iter().map(|it| it.as_deref().map_or(Ok(Vec::new()), on_host)).collect()
    }

    /// The optimiser, to set its learning rate or to reach its state. It got the variables of this
    /// rank in the order of the list.
    pub fn optimizer(&mut self) -> &mut O {
        &mut self.optimizer
    }
}

/// Checks that `variables` are this rank's parts, and gives replicas the values of the first.
/// Collective over the mesh.
async fn prepare(
    mesh: &Mesh,
    parameters: &[Parameter],
    variables: &[Option<Var>],
    mut gradients: MeshGradients<f32>,
    options: Options,
) -> Result<MeshSums> {
    let device = variables.iter().flatten().next().map_or(&Device::Cpu, |it| it.device());
    if variables.len() != parameters.len() {
        bail!("got {} variables for {} parameters", variables.len(), parameters.len());
    }
    for (parameter, variable) in parameters.iter().zip(variables) {
        let part = mesh.part(parameter)?;
        match (part.bounds(), variable) {
            (None, None) => {}
            (Some(_), Some(it)) if it.dtype() == DType::F32 => check_initial(&part, it, device)?,
            (Some(_), _) => bail!("give the part of {:?} as a variable of f32", part.name()),
            (None, _) => bail!("{:?} is only on other ranks. Give `None`", part.name()),
        }
    }
    // One variable at a time goes by way of the host, which so needs no room for a second model.
    let broadcasting = async {
        for group in gradients.groups.iter_mut().filter(|it| it.replicas.size() > 1) {
            for variable in group.members.iter().filter_map(|it| variables[it.0].as_ref()) {
                let values = group.replicas.broadcast(on_host(variable)?, 0).await?;
                variable.set(&Tensor::from_vec(values, variable.shape(), device)?)?;
            }
        }
        Ok(())
    };
    in_stream_order(device, broadcasting).await?;
    MeshSums::new(gradients, device.clone(), options).await
}

fn check_initial(part: &Part, tensor: &Tensor, device: &Device) -> crate::Result<()> {
    let (given, expected) = (tensor.dims(), part.extents());
    if given == expected && tensor.device().same_device(device) {
        return Ok(());
    }
    Err(Error::plan(format_args!(
        "the part of {:?} was given as {given:?} on {:?}. Give {expected:?} on {:?}",
        part.name(),
        tensor.device().location(),
        device.location()
    )))
}

pub(super) fn on_host(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
}

impl<O> fmt::Debug for MeshParallel<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MeshParallel")
            .field("gradients", &self.sums.gradients)
            .finish_non_exhaustive()
    }
}
