//! [`BatchStatistics`]: batch normalisation over the samples of all ranks.
//!
//! Each rank sums its squared deviations from its own mean. The ranks allgather those with their means
//! and counts, and each combines them in rank order. Unlike a sum of squares, that loses no digits where
//! the mean is large beside the deviations.

use super::Float;
use super::checks::{invalid, refuse};
use crate::{Comm, Reduce, Result};

/// The mean and the variance of each channel over the whole batch, as in PyTorch's `SyncBatchNorm`.
/// They have the same bits on every rank, so running statistics stay the same too.
///
/// Inputs have the shape `[samples, channels, ..]`, in row-major order. Ranks may differ in their
/// number of samples, and may have none. Scale and shift the normalised values as any other layer does.
#[derive(Clone, Debug, PartialEq)]
pub struct BatchStatistics {
    mean: Vec<f64>,
    variance: Vec<f64>,
    /// The number of values of a channel, on all ranks.
    count: f64,
    epsilon: f64,
    /// How many values this rank has, and how many of one channel follow each other.
    len: usize,
    run: usize,
}

impl BatchStatistics {
    /// The statistics of all ranks' `input`. `epsilon` is added to a variance before its root is
    /// taken. Collective, in a team of the ranks that have different samples.
    ///
    /// # Errors
    /// As for [any collective](Comm#errors). A bad argument if `input` does not fill `shape`, that has
    /// no channels, or the whole batch has fewer than two values for each.
    ///
    /// # Cancel safety
    /// Dropping it detaches the collective.
    pub async fn gather<T: Float>(
        team: &mut Comm,
        input: &[T],
        shape: &[usize],
        epsilon: f64,
    ) -> Result<BatchStatistics> {
        let (call, len) = ("BatchStatistics::gather", input.len());
        let fills = super::checks::count_elements("", shape) == Ok(len);
        let Some(&channels @ 1..=0xffff_ffff) = shape.get(1).filter(|_| fills) else {
            let problem = format!(
                "got {len} values as {shape:?}. Give a shape of samples and channels that they fill"
            );
            return Err(refuse(team, call, problem));
        };
        let (mean, variance) = (vec![0.0; channels], vec![0.0; channels]);
        let run = (len / channels).checked_div(shape[0]).unwrap_or(1).max(1);
        let mut own =
            BatchStatistics { mean, variance, count: (len / channels) as f64, epsilon, len, run };
        own.channels(input).for_each(|(channel, value)| own.mean[channel] += value / own.count);
        for (channel, value) in own.channels(input) {
            own.variance[channel] += (value - own.mean[channel]).powi(2);
        }
        let send = [&[own.count][..], &own.mean, &own.variance].concat();
        let (send, all) = team.allgather(send, vec![0.0; team.size() * (1 + 2 * channels)]).await?;

        let ranks = || all.chunks(send.len()).map(|it| (it[0], it[1..].split_at(channels)));
        let count: f64 = ranks().map(|(count, _)| count).sum();
        if count < 2.0 {
            let problem =
                format!("the whole batch has {count} values for each channel. Give at least two");
            return Err(invalid(team, call, problem));
        }
        for channel in 0..channels {
            let mean = ranks().map(|(own, (means, _))| own * means[channel]).sum::<f64>() / count;
            let squares = ranks().map(|(own, (means, squares))| {
                squares[channel] + own * (means[channel] - mean).powi(2)
            });
            (own.mean[channel], own.variance[channel]) = (mean, squares.sum::<f64>() / count);
        }
        Ok(BatchStatistics { count, ..own })
    }

    /// Each channel's mean.
    pub fn mean(&self) -> &[f64] {
        &self.mean
    }

    /// Each channel's mean squared deviation.
    pub fn variance(&self) -> &[f64] {
        &self.variance
    }

    /// Moves running statistics toward these by the share `momentum`. As in PyTorch, the running
    /// variance is the unbiased one.
    ///
    /// # Panics
    /// Unless both have a value for each channel.
    pub fn update_running<T: Float>(&self, mean: &mut [T], variance: &mut [T], momentum: f64) {
        let unbiased = self.count / (self.count - 1.0);
        for (running, latest, factor) in
            [(mean, &self.mean, 1.0), (variance, &self.variance, unbiased)]
        {
            assert_eq!(
                running.len(),
                latest.len(),
                "running statistics need a value for each channel"
            );
            for (running, latest) in running.iter_mut().zip(latest) {
                *running =
                    T::nearest(running.widen() * (1.0 - momentum) + latest * factor * momentum);
            }
        }
    }

    /// The `input` of [`gather`](Self::gather), less its channel's mean and over its deviation.
    pub fn normalize<T: Float>(&self, input: &[T]) -> Vec<T> {
        self.normalized(input).map(|(_, value)| T::nearest(value)).collect()
    }

    /// The gradient of `input`, from the `gradient` of what [`normalize`](Self::normalize) gave. It
    /// includes how this rank's samples change the other ranks' losses. Collective.
    ///
    /// # Errors
    /// As for [any collective](Comm#errors). Both slices must be as long as the input of `gather`.
    ///
    /// # Cancel safety
    /// Dropping it detaches the collective.
    pub async fn backward<T: Float>(
        &self,
        team: &mut Comm,
        input: &[T],
        gradient: &[T],
    ) -> Result<Vec<T>> {
        let lengths = [input.len(), gradient.len()];
        if lengths != [self.len; 2] {
            let problem = format!("got {lengths:?} values. Give {} of each", self.len);
            return Err(refuse(team, "BatchStatistics::backward", problem));
        }
        let mut means = vec![0.0; 2 * self.mean.len()];
        for ((channel, value), gradient) in self.normalized(input).zip(gradient) {
            means[2 * channel] += gradient.widen() / self.count;
            means[2 * channel + 1] += gradient.widen() * value / self.count;
        }
        let (means, scales) = (team.allreduce(means, Reduce::Sum).await?, self.scales());
        let gradients = self.normalized(input).zip(gradient).map(|((channel, value), gradient)| {
            let centred = gradient.widen() - means[2 * channel] - value * means[2 * channel + 1];
            T::nearest(centred * scales[channel])
        });
        Ok(gradients.collect())
    }

    fn scales(&self) -> Vec<f64> {
        self.variance.iter().map(|variance| (variance + self.epsilon).sqrt().recip()).collect()
    }

    fn normalized<T: Float>(&self, input: &[T]) -> impl Iterator<Item = (usize, f64)> {
        let scales = self.scales();
        self.channels(input).map(move |(it, value)| (it, (value - self.mean[it]) * scales[it]))
    }

    /// Each value with its channel.
    fn channels<'a, T: Float>(
        &self,
        input: &'a [T],
    ) -> impl Iterator<Item = (usize, f64)> + use<'a, T> {
        let runs = (0..self.mean.len()).cycle().zip(input.chunks(self.run));
        runs.flat_map(|(channel, run)| run.iter().map(move |value| (channel, value.widen())))
    }
}
