//! [`MasterWeights`]: mixed precision.

use super::{Float, Piece};
use crate::{Error, Result};

/// An `f32` copy of weights of `bf16` or `f16`, on which the optimiser works.
///
/// A step often changes a weight by less than the last bit of a 16-bit float, and is then lost. The
/// copy adds such steps up, and the model gets it rounded. Save the copy in checkpoints, as the
/// weights follow from it. [`ShardedLayers`](super::ShardedLayers) needs none: give it `f32` parts.
///
/// ```
/// # use futures::TryStreamExt;
/// # use unisono::bf16;
/// # use unisono::train::{Gradients, MasterWeights, Options, Parameter};
/// # futures::executor::block_on(async {
/// # let mut comm = unisono::Comm::local(1)?.remove(0);
/// # let model = [Parameter::new("weight", [1])];
/// # let mut gradients = Gradients::register(&mut comm, model, Options::default()).await?;
/// let mut weights = [vec![bf16::ONE]];
/// let mut master = MasterWeights::new(&weights);
/// for _ in 0..100 {
///     gradients.hand_over(0, &[bf16::ONE])?;
///     for piece in gradients.finish()?.try_concat().await? {
///         master.update(&piece, &mut weights, |values, gradient| values[0] -= 1e-3 * gradient[0])?;
///     }
/// }
/// assert_eq!(weights[0], [bf16::from_f32(0.9)]);
/// # unisono::Result::<()>::Ok(()) }).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct MasterWeights {
    values: Vec<Vec<f32>>,
}

impl MasterWeights {
    /// Copies this rank's `weights`, one slice for each parameter.
    pub fn new<T: Float>(weights: &[impl AsRef<[T]>]) -> MasterWeights {
        MasterWeights { values: weights.iter().map(|it| widened(it.as_ref())).collect() }
    }

    /// Calls `optimizer` with the copy of the elements that `piece` has, and with their gradient in
    /// `f32`. Then it rounds those elements into `weights`.
    ///
    /// # Errors
    /// [`Error::InvalidPlan`] if the piece or the weights do not fit the copy. Nothing is changed then.
    pub fn update<T: Float>(
        &mut self,
        piece: &Piece<'_, T>,
        weights: &mut [impl AsMut<[T]>],
        optimizer: impl FnOnce(&mut [f32], &[f32]),
    ) -> Result<()> {
        let Piece { parameter, range, gradient } = piece;
        let values = self.values.get_mut(*parameter).and_then(|it| it.get_mut(range.clone()));
        let weights = weights.get_mut(*parameter).and_then(|it| it.as_mut().get_mut(range.clone()));
        let (values, weights) = values.zip(weights).ok_or_else(|| misfit(*parameter))?;
        optimizer(values, &widened(gradient));
        round(values, weights);
        Ok(())
    }

    /// The copy of each parameter, to save it.
    pub fn values(&self) -> &[Vec<f32>] {
        &self.values
    }

    /// The same, to load or restore it. Call [`round_into`](Self::round_into) afterwards.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.values.iter_mut().map(|it| &mut it[..])
    }

    /// Rounds all of the copy into `weights`.
    ///
    /// # Errors
    /// [`Error::InvalidPlan`] if the weights do not fit the copy.
    pub fn round_into<T: Float>(&self, weights: &mut [impl AsMut<[T]>]) -> Result<()> {
        for (parameter, values) in self.values.iter().enumerate() {
            let weights = weights.get_mut(parameter).map(AsMut::as_mut);
            round(
                values,
                weights.filter(|it| it.len() == values.len()).ok_or_else(|| misfit(parameter))?,
            );
        }
        Ok(())
    }
}

fn widened<T: Float>(values: &[T]) -> Vec<f32> {
    values.iter().map(|value| value.widen() as f32).collect()
}

fn round<T: Float>(values: &[f32], weights: &mut [T]) {
    weights.iter_mut().zip(values).for_each(|(weight, &value)| *weight = T::nearest(value.into()));
}

fn misfit(parameter: usize) -> Error {
    Error::plan(format_args!(
        "parameter {parameter} does not fit its master weights. Give the weights that they were made from"
    ))
}
