//! [`MasterWeights`]: mixed precision.

use super::float::{convert, follow, widened};
use super::{Float, Piece};
use crate::{Error, Result};

/// An `f32` copy of weights of `bf16` or `f16`, on which the optimiser works.
///
/// A step often changes a weight by less than the last bit of a 16-bit float, and is then lost. The
/// copy adds such steps up, and the model gets it rounded. Save the copy in checkpoints, as the
/// weights follow from it. [`ShardedLayers`](super::ShardedLayers) needs none: give it `f32` parts.
///
/// Where something else has changed a weight, as `broadcast` and `allgather` do, the copy follows it.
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
        follow(values, weights);
        optimizer(values, &widened(gradient));
        convert(values, weights);
        Ok(())
    }

    /// The copy of each of `weights`, to save it.
    ///
    /// # Errors
    /// [`Error::InvalidPlan`] if the weights do not fit the copy.
    pub fn values<T: Float>(&mut self, weights: &[impl AsRef<[T]>]) -> Result<&[Vec<f32>]> {
        check_lengths(&self.values, weights.iter().map(|it| it.as_ref().len()))?;
        self.values.iter_mut().zip(weights).for_each(|(values, it)| follow(values, it.as_ref()));
        Ok(&self.values)
    }

    /// Takes the [`values`](Self::values) that were saved, and rounds them into `weights`.
    ///
    /// # Errors
    /// [`Error::InvalidPlan`] if the weights do not fit the values. Nothing is changed then.
    pub fn load<T: Float>(
        values: Vec<Vec<f32>>,
        weights: &mut [impl AsMut<[T]>],
    ) -> Result<MasterWeights> {
        check_lengths(&values, weights.iter_mut().map(|it| it.as_mut().len()))?;
        values.iter().zip(weights).for_each(|(values, it)| convert(values, it.as_mut()));
        Ok(MasterWeights { values })
    }
}

fn check_lengths(values: &[Vec<f32>], mut lengths: impl Iterator<Item = usize>) -> Result<()> {
    let wrong = values.iter().position(|it| lengths.next() != Some(it.len()));
    wrong.or(lengths.next().map(|_| values.len())).map_or(Ok(()), |it| Err(misfit(it)))
}

fn misfit(parameter: usize) -> Error {
    Error::plan(format_args!(
        "parameter {parameter} does not fit its master weights. Give the weights that they were made from"
    ))
}
