//! What makes any burn module data-parallel. Copy this file into your program.
//!
//! Parameters are numbered in the order of burn's visit, because their ids differ between processes.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::optim::GradientsParams;
use burn::tensor::{Tensor, TensorData};
use futures::TryStreamExt;
use unisono::train::{Gradients, Options, Parameter};
use unisono::{Comm, Result};

/// Makes the buckets for `model`, and gives all ranks the weights of rank 0.
pub async fn register<M: Module>(comm: &mut Comm, model: M) -> Result<(Gradients<f32>, M)> {
    let (shapes, mut weights): (Vec<_>, Vec<_>) = weights(&model).into_iter().unzip();
    let parameters = (0..).zip(shapes).map(|(number, it)| Parameter::new(format!("{number}"), it));
    let mut gradients = Gradients::register(comm, parameters, Options::default()).await?;
    gradients.broadcast(&mut weights, 0).await?;
    Ok((gradients, model.map(&mut SetWeights(weights.into_iter()))))
}

/// The mean of all ranks' `own` gradients, for the optimiser's `step`. The running statistics of the
/// model's `BatchNorm`s become their mean too, as no gradient keeps those alike.
pub async fn average(
    gradients: &mut Gradients<f32>,
    model: &impl Module,
    own: GradientsParams,
) -> Result<GradientsParams> {
    // burn holds the last update of a running statistic back until this is called.
    model.valid();
    let mut taken = Take { own, is_statistic: false, values: Vec::new() };
    model.visit(&mut taken);
    let mut means = vec![None; taken.values.len()];
    for (number, values) in taken.values.into_iter().enumerate() {
        if let Some(values) = values {
            gradients.hand_over(number, &values)?;
        }
    }
    for piece in gradients.finish()?.try_concat().await? {
        means[piece.parameter] = Some(piece.gradient.to_vec());
    }
    let mut put =
        Put { mean: GradientsParams::new(), is_statistic: false, values: means.into_iter() };
    // A clone shares its running statistics with the model.
    model.clone().map(&mut put);
    Ok(put.mean)
}

/// The shape and the values of each parameter.
pub fn weights(model: &impl Module) -> Vec<(Vec<usize>, Vec<f32>)> {
    let mut found = GetWeights(Vec::new());
    model.visit(&mut found);
    found.0
}

struct GetWeights(Vec<(Vec<usize>, Vec<f32>)>);

impl ModuleVisitor for GetWeights {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0.push((param.val().dims().into(), on_host(param.val())));
    }
}

struct SetWeights(std::vec::IntoIter<Vec<f32>>);

impl ModuleMapper for SetWeights {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let values = self.0.next().expect("each parameter has been visited");
        param.map(|old| like(&old, values).set_require_grad(old.is_require_grad()))
    }
}

/// Takes each parameter's gradient, and each running statistic's value.
struct Take {
    own: GradientsParams,
    is_statistic: bool,
    values: Vec<Option<Vec<f32>>>,
}

impl ModuleVisitor for Take {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.is_statistic = is_statistic(name);
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let tensor = if self.is_statistic { Some(param.val()) } else { self.own.remove(param.id) };
        self.values.push(tensor.map(on_host));
    }
}

/// Puts the means of what [`Take`] took in their places.
struct Put {
    mean: GradientsParams,
    is_statistic: bool,
    values: std::vec::IntoIter<Option<Vec<f32>>>,
}

impl ModuleMapper for Put {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.is_statistic = is_statistic(name);
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        match self.values.next().flatten() {
            Some(mean) if self.is_statistic => return param.map(|old| like(&old, mean)),
            Some(mean) => self.mean.register(param.id, like(&param.val().inner(), mean)),
            None => {}
        }
        param
    }
}

fn is_statistic(field: &str) -> bool {
    matches!(field, "running_mean" | "running_var")
}

fn on_host<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().iter().collect()
}

/// A tensor of `values`, with the shape, the device and the type of `model`.
fn like<const D: usize>(model: &Tensor<D>, values: Vec<f32>) -> Tensor<D> {
    Tensor::from_data(TensorData::new(values, model.dims()), (&model.device(), model.dtype()))
}
