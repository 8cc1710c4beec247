//! Averaging the accumulated gradients in buckets, and clipping their mean.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor};
use candle_nn::Optimizer;
use futures::{Stream, StreamExt, TryStreamExt, stream};

use super::DataParallel;
use super::shards::view;
use crate::Reduce;
use crate::train::candle::storage::{Pending, TensorCall, WaitMode, start, start_compressed};
use crate::train::candle::stream_order::in_stream_order;
use crate::train::candle::widening::{scaled, widened};
use crate::train::clipping::{check_limit, clipping};
use crate::train::plan::block;

/// Sets its flag when it is dropped, unless the flag has been taken out.
struct FlagOnDrop(Option<Arc<AtomicBool>>);

impl Drop for FlagOnDrop {
    fn drop(&mut self) {
        self.0.iter().for_each(|flag| flag.store(true, Relaxed));
    }
}

/// # Averaging and clipping
impl<O: Optimizer> DataParallel<O> {
    /// The mean over the ranks of what they have accumulated, which then starts again from nothing.
    ///
    /// A rank without a gradient for a variable counts as zero, and a variable for which none has
    /// one is left out. A rank that gave [`join`](Self::join) no batch does not count.
    /// If sharded, the gradients are those of the optimiser's own variables. The running statistics of
    /// candle's `BatchNorm` become their mean over the ranks too.
    ///
    /// # Cancel safety
    /// It is not safe to cancel: see [Dropping](Self#dropping).
    #[track_caller]
    pub fn average(&mut self) -> impl Future<Output = Result<GradStore>> {
        self.comm.attribute_to_caller();
        self.average_all()
    }

    /// As `average`, without attributing the calls to the line that called it.
    pub(super) async fn average_all(&mut self) -> Result<GradStore> {
        let (mut all, mode) = (GradStore::default(), WaitMode::default());
        mode.enqueue();
        let mut buckets = self.start_buckets(mode.clone()).await?;
        self.steps_on_buckets = None;
        while let Some(bucket) = buckets.try_next().await? {
            all.extend(bucket)?;
        }
        let mut guard = FlagOnDrop(Some(self.dropped_stream.clone()));
        let confirmed = in_stream_order(self.variables[0].device(), mode.confirm()).await;
        guard.0.take();
        confirmed.map(|()| all)
    }

    /// As [`average`](Self::average), a bucket at a time, while the later ones go on.
    ///
    /// Each may be given to [`step`](Self::step) at once, if the optimiser does not count its calls:
    /// `SGD` does not. `AdamW` does, so a second step with it is an error.
    ///
    /// # Cancel safety
    /// Dropping the stream between two buckets discards the rest.
    /// Dropping it while it waits for one counts as [dropping a step](Self#dropping).
    #[track_caller]
    pub fn finish(
        &mut self,
    ) -> impl Future<Output = Result<impl Stream<Item = Result<GradStore>> + Send + Unpin + use<O>>>
    {
        self.comm.attribute_to_caller();
        self.start_buckets(WaitMode::default())
    }

    async fn start_buckets(
        &mut self,
        mode: WaitMode,
    ) -> Result<impl Stream<Item = Result<GradStore>> + Send + Unpin + use<O>> {
        self.begin("DataParallel::finish")?;
        let participation = std::mem::take(&mut self.participation);
        let factor = participation.factor(&mut self.comm, "DataParallel::finish")?;
        let mut sums = std::mem::replace(&mut self.sums, vec![None; self.variables.len()]);
        let agreeing = async {
            let present = self.on_any_rank(sums.iter().map(Option::is_some).collect()).await?;
            self.average_running_statistics().await.map(|()| present)
        };
        let present = agreeing.await;
        self.is_in_call = false;
        let (present, mut buckets) = (present?, Vec::new());
        for bucket in self.plan.buckets_with(&present) {
            let mean = self.start_bucket(bucket, &mut sums, factor, &mode)?;
            let layout = &self.plan.buckets[bucket];
            let entries = layout.entries.iter().filter(|entry| present[entry.parameter]);
            let entries = Vec::from_iter(entries.filter_map(|entry| {
                Some((layout.offset_in_own(entry), self.own[entry.parameter].clone()?))
            }));
            let flag = self.dropped_stream.clone();
            buckets.push(Box::pin(async move {
                let mut guard = FlagOnDrop(Some(flag));
                let mean = mean.await;
                guard.0.take();
                let (mean, mut gradients) = (mean?, GradStore::default());
                for (offset, own) in entries {
                    gradients.insert(&own, view(&mean, offset, own.shape())?);
                }
                Ok(gradients)
            }) as Pending<GradStore>);
        }
        self.steps_on_buckets = (buckets.len() > 1).then_some(0);
        Ok(stream::iter(buckets).buffered(1))
    }

    /// Gives all ranks the mean of the running statistics of candle's `BatchNorm`, which no gradient
    /// keeps alike. The mean is taken in `f64`, so narrower values that are equal stay as they are.
    async fn average_running_statistics(&mut self) -> Result<()> {
        let named = self.plan.parameters.iter().zip(&self.variables);
        let running = named.filter(|(it, _)| {
            matches!(it.name.rsplit('.').next(), Some("running_mean" | "running_var"))
        });
        let running = Vec::from_iter(running.map(|(_, variable)| variable));
        let Some(device) = running.first().map(|it| it.device()) else { return Ok(()) };
        let flat = running.iter().map(|it| it.detach().flatten_all()?.to_dtype(DType::F64));
        let own = Tensor::cat(&flat.collect::<Result<Vec<_>>>()?, 0)?.to_vec1::<f64>()?;
        let mean = self.comm.allreduce(own, Reduce::Avg);
        let mean = in_stream_order(device, async { Ok(mean.await?) }).await?;
        let (mean, mut offset) = (Tensor::new(mean, device)?, 0);
        for variable in running {
            variable.set(&view(&mean, offset, variable.shape())?.to_dtype(variable.dtype())?)?;
            offset += variable.elem_count();
        }
        Ok(())
    }

    /// Starts to compute this rank's part of a bucket's mean, times `factor`.
    fn start_bucket(
        &mut self,
        bucket: usize,
        sums: &mut [Option<Tensor>],
        factor: Option<f64>,
        mode: &WaitMode,
    ) -> Result<Pending> {
        let layout = &self.plan.buckets[bucket];
        let dtype = self.variables[layout.entries[0].parameter].dtype();
        let entries = layout.entries.iter().map(|entry| {
            let zeros = || self.variables[entry.parameter].zeros_like();
            let sum = sums[entry.parameter].take().map_or_else(zeros, Ok)?.flatten_all()?;
            // A narrow mean that is yet to be scaled could underflow, and would be rounded twice.
            if factor.is_some() { widened(&sum) } else { sum.to_dtype(dtype) }
        });
        // Joining one tensor copies nothing.
        let fresh = Tensor::cat(&entries.collect::<Result<Vec<_>>>()?, 0)?;
        let mean = self.start_mean(bucket, &fresh, mode)?;
        let Some(factor) = factor else { return Ok(mean) };
        Ok(Box::pin(async move { scaled(&mean.await?, factor, dtype) }))
    }

    fn start_mean(&mut self, bucket: usize, fresh: &Tensor, mode: &WaitMode) -> Result<Pending> {
        let layout = &self.plan.buckets[bucket];
        if let Some(compressor) = &self.compressor {
            let (mean, own) = (start_compressed(compressor, bucket, fresh)?, layout.own.clone());
            return Ok(Box::pin(async move { mean.await?.narrow(0, own.start, own.len()) }));
        }
        let call = match self.plan.is_sharded {
            true => TensorCall::ReduceScatter(layout.counts(self.comm.size()), Reduce::Avg),
            false => TensorCall::Allreduce(Reduce::Avg),
        };
        start(&mut self.comm, call, fresh, mode)
    }

    /// Scales the gradients from [`average`](Self::average) down, if their Euclidean norm over all
    /// variables is above `limit`. It returns that norm, which has the same bits on every rank. If
    /// it is not finite, nothing is scaled.
    ///
    /// # Errors
    /// A bad argument unless `limit` is above zero, and a mismatch if the ranks' limits differ.
    ///
    /// # Cancel safety
    /// It is not safe to cancel: see [Dropping](Self#dropping).
    #[track_caller]
    pub fn clip(
        &mut self,
        gradients: &mut GradStore,
        limit: f64,
    ) -> impl Future<Output = Result<f64>> {
        self.comm.attribute_to_caller();
        async move {
            check_limit(&mut self.comm, "DataParallel::clip", limit)?;
            let squares = self.squares(gradients)?;
            self.begin("DataParallel::clip")?;
            let clipping = clipping(&mut self.comm, squares, limit).await;
            self.is_in_call = false;
            let (norm, factor) = clipping?;
            for own in self.own.iter().flatten() {
                if let Some((gradient, factor)) = gradients.get(own).zip(factor) {
                    gradients.insert(own, scaled(gradient, factor, gradient.dtype())?);
                }
            }
            Ok(norm)
        }
    }

    /// This rank's share of the sum of all squares.
    fn squares(&self, gradients: &GradStore) -> Result<f64> {
        let mut sum = Tensor::zeros((), DType::F64, self.variables[0].device())?;
        for gradient in self.own.iter().flatten().filter_map(|own| gradients.get(own)) {
            let share = match self.plan.is_sharded {
                true => 0..gradient.elem_count(),
                false => block(gradient.elem_count(), self.comm.rank(), self.comm.size()),
            };
            if !share.is_empty() {
                let share = gradient.flatten_all()?.narrow(0, share.start, share.len())?;
                sum = (sum + share.to_dtype(DType::F64)?.sqr()?.sum_all()?)?;
            }
        }
        sum.to_scalar()
    }
}
