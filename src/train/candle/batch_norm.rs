//! [`SyncBatchNorm`]: batch normalisation that is one model on all ranks.

use candle_core::{ModuleT, Result, Tensor, Var};
use candle_nn::{BatchNorm, BatchNormConfig, VarBuilder};

use super::TensorParallel;
use super::widening::widened;
use crate::Reduce;
use crate::train::checks::invalid;

/// Takes the place of candle's `BatchNorm`, with the same variables. In training it normalises by the
/// statistics of all ranks' samples, so N ranks learn what one would, and keep the same running
/// statistics.
///
/// The team has the ranks with different samples, whose numbers may differ. Each of them must have a
/// sample, and run every forward and backward pass of training. Evaluation makes no collective.
///
/// ```
/// use candle_nn::VarBuilder;
/// use unisono::train::candle::{SyncBatchNorm, TensorParallel};
///
/// async fn layer(comm: &mut unisono::Comm, variables: VarBuilder<'_>) -> candle_core::Result<SyncBatchNorm> {
///     let team = TensorParallel::new(comm.duplicate().await?); // for all such layers
///     SyncBatchNorm::new(&team, 64, 1e-5, variables)
/// }
/// ```
#[derive(Clone, Debug)]
pub struct SyncBatchNorm {
    team: TensorParallel,
    inner: BatchNorm,
    removes_mean: bool,
}

impl SyncBatchNorm {
    /// As `candle_nn::batch_norm`. Not collective.
    pub fn new(
        team: &TensorParallel,
        channels: usize,
        config: impl Into<BatchNormConfig>,
        variables: VarBuilder<'_>,
    ) -> Result<SyncBatchNorm> {
        let config = config.into();
        let inner = candle_nn::batch_norm(channels, config, variables)?;
        Ok(SyncBatchNorm { team: team.clone(), inner, removes_mean: config.remove_mean })
    }

    /// candle's own layer, which has the variables.
    pub fn inner(&self) -> &BatchNorm {
        &self.inner
    }

    fn train(&self, input: &Tensor) -> Result<Tensor> {
        let SyncBatchNorm { team, inner, removes_mean } = self;
        let channels = inner.running_mean().elem_count();
        let own = input.elem_count() / channels.max(1);
        // candle cuts its graph at an empty tensor, so a rank without samples would leave out the
        // collectives of the backward pass.
        let is_misfit = input.dims().get(1) != Some(&channels) || own == 0;
        let sums = team.lock_comm()?.allreduce(vec![own, is_misfit.into()], Reduce::Sum).wait()?;
        let (count, misfits) = (sums[0] as f64, sums[1]);
        if misfits > 0 || count < 2.0 {
            let problem = format!(
                "got the shape {:?}, and all ranks {count} values for each channel. Give every rank \
                 a sample, with {channels} channels in dimension 1, and the batch at least two values",
                input.dims()
            );
            Err(invalid(&*team.lock_comm()?, "SyncBatchNorm", problem))?;
        }
        // Every rank's loss depends on the mean, so their gradients of it are added up.
        let mean_of = |rows: &Tensor| team.replicate(&team.sum(&rows.sum_keepdim(1)?)?)? / count;

        let turned = widened(input)?.transpose(0, 1)?;
        let mut rows = turned.reshape((channels, own))?;
        if *removes_mean {
            let mean = mean_of(&rows)?;
            self.follow(inner.running_mean(), &mean)?;
            rows = rows.broadcast_sub(&mean)?;
        }
        let variance = mean_of(&rows.sqr()?)?;
        self.follow(inner.running_var(), &(&variance * (count / (count - 1.0)))?)?;
        rows = rows.broadcast_div(&(variance + inner.eps())?.sqrt()?)?.to_dtype(input.dtype())?;
        if let Some((weight, bias)) = inner.weight_and_bias() {
            rows = rows.broadcast_mul(&weight.unsqueeze(1)?)?.broadcast_add(&bias.unsqueeze(1)?)?;
        }
        rows.reshape(turned.shape())?.transpose(0, 1)
    }

    /// Moves a running statistic toward that of the batch.
    fn follow(&self, running: &Tensor, latest: &Tensor) -> Result<()> {
        let (old, share) = (widened(&running.detach())?, self.inner.momentum());
        let latest = latest.detach().flatten_all()?.to_dtype(old.dtype())?;
        let new = ((old * (1.0 - share))? + (latest * share)?)?;
        // The tensor is a variable, so this `Var` shares its memory.
        Var::from_tensor(running)?.set(&new.to_dtype(running.dtype())?)
    }
}

impl ModuleT for SyncBatchNorm {
    fn forward_t(&self, input: &Tensor, is_training: bool) -> Result<Tensor> {
        if is_training { self.train(input) } else { self.inner.forward_t(input, false) }
    }
}
