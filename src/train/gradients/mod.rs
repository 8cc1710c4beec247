//! [`Gradients`]: averaging gradients in buckets, overlapped with the backward pass.
//!
//! In a step the user adds gradients into the buckets, and marks each parameter ready. Collectives
//! must be issued in the same order on all ranks, so a bucket starts only when all of its
//! parameters are ready and all earlier buckets have started. Starting a bucket issues two
//! collectives: an `Or` that finds out which of its parameters have a gradient on any rank, and the
//! mean itself. `finish` starts the remaining buckets, and returns a stream that awaits them in
//! order.

mod bucket;
mod finished;
mod weights;

use std::fmt;
use std::ops::{DerefMut, Range};

use futures::FutureExt;
use futures::future::{BoxFuture, try_join};

use self::bucket::Bucket;
pub use self::finished::{Finished, Piece};
use super::checks::{invalid, refuse};
use super::clipping::scale;
use super::compression::Compressor;
use super::float::{accumulate, widened};
use super::join::Participation;
use super::plan::{BucketPlan, DataType};
use super::{Float, Joined, Options, Parameter, Traffic};
use crate::api::Sequence;
use crate::{Buffer, Comm, Reduce, Result, SharedBuf};

/// Averages a model's gradients over the ranks.
///
/// The gradients are collected in buckets of shared memory, which are allocated once, and which
/// ranks on the same host read in place. A bucket starts when its parameters are
/// [ready](Self::ready) and the buckets before it have started. It then advances in the background.
/// The first bucket holds the last parameters, so list them in the order of the forward pass. Ranks
/// may supply gradients in any order.
///
/// The buckets have a team of their own, so other collectives may be made at any point of a step.
///
/// # Errors
/// A method that names a parameter gives [`Error::InvalidArgument`], and changes nothing, if there
/// is no such parameter or it is already ready. A fault of the team shows in [`Finished`]. To go on
/// after one, [`shrink`](Comm::shrink) the `Comm` and register again.
///
/// # Dropping
/// Dropping it detaches the buckets that have started, and leaves its team.
///
/// [`Error::InvalidArgument`]: crate::Error::InvalidArgument
pub struct Gradients<T> {
    comm: Comm,
    plan: BucketPlan,
    buckets: Vec<Bucket<T>>,
    compressor: Option<Compressor>,
    /// Each parameter's progress in this step.
    progress: Vec<Progress>,
    /// Each parameter's sum in `f32`. It is empty unless `T` is narrow, and the parameter has had
    /// two terms in this step.
    wide_sums: Vec<Vec<f32>>,
    participation: Participation,
    /// Whether a `broadcast` or an `allgather` was dropped before it had written all tensors.
    has_partial_weights: bool,
    /// How many buckets have started in this step.
    started: usize,
    /// How many parameters, from the last one back, are all ready. The count spares `ready` a scan
    /// of those.
    ready_from_the_back: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Progress {
    /// Whether the parameter has a gradient. If not, its place in the bucket holds stale values.
    has_sum: bool,
    is_ready: bool,
}

impl<T: Float> Gradients<T> {
    /// Makes the buckets for a model. Collective.
    ///
    /// # Errors
    /// [`Error::Mismatch`](crate::Error::Mismatch) with the first difference, if the ranks' names,
    /// shapes, order, element types or options differ. `comm` stays usable after that, and after
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) for an empty list or a repeated name.
    /// [`Error::System`](crate::Error::System) if the buckets do not fit in memory.
    ///
    /// # Cancel safety
    /// Registering makes several collectives, and dropping the future leaves out the rest. Ranks
    /// that go on with those get a mismatch, which ends the team.
    pub async fn register(
        comm: &mut Comm,
        parameters: impl IntoIterator<Item = Parameter>,
        options: Options,
    ) -> Result<Gradients<T>> {
        let calls = Sequence::begin(comm, "a Gradients::register that was dropped");
        let gradients = Gradients::make(calls.comm, parameters, options).await;
        calls.end();
        gradients
    }

    async fn make(
        comm: &mut Comm,
        parameters: impl IntoIterator<Item = Parameter>,
        options: Options,
    ) -> Result<Gradients<T>> {
        let data = DataType { name: T::NAME, width: size_of::<T>() };
        let parameters = parameters.into_iter().map(|parameter| (parameter, data)).collect();
        let plan = BucketPlan::new(comm, "Gradients::register", parameters, options).await?;
        let compressor = Compressor::new(comm, options.compression).await?;
        let comm = comm.split_internal(0).await?;
        let shards = if plan.is_sharded { comm.size() } else { 1 };
        let buckets =
            plan.buckets.iter().map(|it| Bucket::new(&comm, it.len.next_multiple_of(shards)));
        Ok(Gradients {
            buckets: buckets.collect::<Result<_>>()?,
            progress: vec![Progress::default(); plan.parameters.len()],
            wide_sums: vec![Vec::new(); plan.parameters.len()],
            participation: Participation::default(),
            has_partial_weights: false,
            started: 0,
            ready_from_the_back: 0,
            comm,
            plan,
            compressor,
        })
    }

    /// Lets ranks have different numbers of batches. Collective.
    ///
    /// Each rank gives its next batch, or `None` if it has run out. The result is `None` on all
    /// ranks once all have run out. Until then every rank takes the step, with or without a batch,
    /// so all keep the same weights and optimiser state. The step's mean is over the ranks that
    /// had a batch. A step may have several calls, one for each micro-batch: a rank then counts if
    /// it had a batch in any of them.
    ///
    /// ```
    /// # use futures::TryStreamExt;
    /// # use unisono::train::{Gradients, Options, Parameter};
    /// # futures::executor::block_on(async {
    /// # let mut comm = unisono::Comm::local(1)?.remove(0);
    /// # let parameters = [Parameter::new("weight", [1])];
    /// # let mut gradients = Gradients::register(&mut comm, parameters, Options::default()).await?;
    /// let (mut weight, mut batches) = (0.0, [1.0_f32, 2.0].into_iter());
    /// while let Some(joined) = gradients.join(batches.next()).await? {
    ///     if let Some(batch) = joined.batch {
    ///         gradients.hand_over(0, &[batch])?;
    ///     }
    ///     for piece in gradients.finish()?.try_concat().await? {
    ///         weight -= piece.gradient[0];
    ///     }
    /// }
    /// assert_eq!(weight, -3.0);
    /// # unisono::Result::<()>::Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// The team's failure, or [`Error::InvalidArgument`](crate::Error::InvalidArgument) if a
    /// parameter is ready already. A rank that does not count gets that error if it adds a gradient.
    ///
    /// # Cancel safety
    /// Dropping it loses the batch, and this rank's step then fails.
    #[track_caller]
    pub fn join<B>(&mut self, batch: Option<B>) -> impl Future<Output = Result<Option<Joined<B>>>> {
        self.comm.attribute_to_caller();
        async move {
            if self.progress.iter().any(|it| it.is_ready) {
                let problem = "a parameter is ready already. End the step with `finish` first";
                return Err(refuse(&mut self.comm, "Gradients::join", problem));
            }
            let has_gradients = self.progress.iter().any(|it| it.has_sum);
            self.participation.join(&mut self.comm, batch, has_gradients).await
        }
    }

    /// [`add`](Self::add), and then [`ready`](Self::ready).
    #[track_caller]
    pub fn hand_over(&mut self, parameter: usize, gradient: &[T]) -> Result<()> {
        self.add(parameter, gradient)?;
        self.ready(parameter)
    }

    /// Adds to this rank's gradient of a parameter, which starts each step at zero. Nothing is
    /// sent, so a step may have any number of micro-batches, and ranks may differ in it.
    ///
    /// `bf16` and `f16` add up in `f32`, and the sum is rounded once. For that, a parameter that is
    /// added to twice in a step keeps an `f32` for each element from then on.
    pub fn add(&mut self, parameter: usize, gradient: &[T]) -> Result<()> {
        let call = "Gradients::add";
        let (bucket, span) = self.locate(call, parameter)?;
        if let Some(problem) = self.length_problem(parameter, gradient.len()) {
            return Err(invalid(&self.comm, call, problem));
        }
        self.participation.check_counted().map_err(|it| invalid(&self.comm, call, it))?;
        let sum = &mut self.buckets[bucket].memory(&self.comm)?[span];
        match std::mem::replace(&mut self.progress[parameter].has_sum, true) {
            true => accumulate(sum, &mut self.wide_sums[parameter], gradient),
            false => sum.copy_from_slice(gradient),
        }
        Ok(())
    }

    /// This rank's gradient of a parameter, where it lies in its bucket: zeros, or the step's sum
    /// so far. A backward pass that writes here saves the copy that [`add`](Self::add) makes.
    /// The slice has only the precision of `T`, so give micro-batches of `bf16` or `f16` to `add`.
    pub fn in_place(&mut self, parameter: usize) -> Result<&mut [T]> {
        let call = "Gradients::in_place";
        let (bucket, span) = self.locate(call, parameter)?;
        self.participation.check_counted().map_err(|it| invalid(&self.comm, call, it))?;
        let sum = &mut self.buckets[bucket].memory(&self.comm)?[span];
        if !std::mem::replace(&mut self.progress[parameter].has_sum, true) {
            sum.fill(T::zeroed());
        }
        Ok(sum)
    }

    /// Declares that this rank will add no more to a parameter in this step, and starts the buckets
    /// that waited only for that parameter. Call it also for a parameter that gets no gradient,
    /// which would otherwise hold the buckets up until [`finish`](Self::finish).
    #[track_caller]
    pub fn ready(&mut self, parameter: usize) -> Result<()> {
        self.comm.attribute_to_caller();
        self.locate("Gradients::ready", parameter)?;
        self.progress[parameter].is_ready = true;
        let rest = self.progress.iter().rev().skip(self.ready_from_the_back);
        self.ready_from_the_back += rest.take_while(|it| it.is_ready).count();
        let last_unready = self.progress.len().checked_sub(self.ready_from_the_back + 1);
        let full = last_unready.map_or(self.buckets.len(), |it| self.plan.entry(it).0);
        while self.started < full {
            self.start_next()?;
        }
        Ok(())
    }

    /// Ends the step: starts the buckets that are left, and gives all of them as a stream.
    /// Collective.
    ///
    /// A rank without a gradient for a parameter counts as zero in its mean. A rank that gave
    /// [`join`](Self::join) no batch does not count.
    ///
    /// # Errors
    /// [`Error::System`](crate::Error::System) if a bucket that was never awaited cannot be made anew.
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) after a dropped [`join`](Self::join),
    /// [`broadcast`](Self::broadcast) or [`allgather`](Self::allgather).
    #[track_caller]
    pub fn finish(&mut self) -> Result<Finished<'_, T>> {
        self.comm.attribute_to_caller();
        while self.started < self.buckets.len() {
            self.start_next()?;
        }
        (self.started, self.ready_from_the_back) = (0, 0);
        self.progress.fill(Progress::default());
        self.wide_sums.iter_mut().for_each(Vec::clear);
        self.participation = Participation::default();
        Ok(Finished::new(&mut self.comm, &self.plan, &mut self.buckets))
    }

    /// The elements of a parameter that this rank gets the mean of, and keeps optimiser state for:
    /// all of them, unless [sharded](Options::sharded).
    ///
    /// # Panics
    /// If there is no such parameter.
    pub fn own(&self, parameter: usize) -> Range<usize> {
        self.plan.own(parameter)
    }

    /// What this rank has sent to other hosts under [compression](Options::compression).
    pub fn traffic(&self) -> Traffic {
        self.compressor.as_ref().map(Compressor::traffic).unwrap_or_default()
    }

    /// Issues the collectives of the first bucket that has not started.
    fn start_next(&mut self) -> Result<()> {
        let index = self.started;
        let call = "a step of Gradients";
        if self.has_partial_weights {
            let problem = "a `broadcast` or an `allgather` was dropped halfway, so the ranks' \
                           weights may differ. Await it to its end, or repeat it on all ranks";
            return Err(refuse(&mut self.comm, call, problem));
        }
        let factor = self.participation.factor(&mut self.comm, call)?;
        let mut buffer = self.buckets[index].take(&self.comm)?;
        let entries = &self.plan.buckets[index].entries;
        let present = Vec::from_iter(entries.iter().map(|entry| {
            let has_sum = self.progress[entry.parameter].has_sum;
            if !has_sum {
                buffer[entry.span.clone()].fill(T::zeroed());
            }
            u8::from(has_sum)
        }));
        let present = self.comm.allreduce(present, Reduce::Or);
        let mean = match factor {
            None => self.start_mean(index, buffer),
            Some(factor) => self.start_scaled_mean(index, buffer, factor),
        };
        self.buckets[index].start(try_join(mean, present).boxed());
        self.started += 1;
        Ok(())
    }

    fn start_mean<U: Float, B>(&mut self, bucket: usize, buffer: B) -> BoxFuture<'static, Result<B>>
    where
        B: Buffer<Item = U> + DerefMut<Target = [U]> + 'static,
    {
        match (&self.compressor, self.plan.is_sharded) {
            (Some(compressor), _) => compressor.average(bucket, buffer).boxed(),
            (None, true) => self.comm.reduce_scatter_in_place(buffer, Reduce::Avg).boxed(),
            (None, false) => self.comm.allreduce(buffer, Reduce::Avg).boxed(),
        }
    }

    /// Starts to compute `factor` times the mean. Narrow floats travel as `f32`, because their mean
    /// over all ranks could underflow, and would be rounded a second time.
    fn start_scaled_mean(
        &mut self,
        bucket: usize,
        mut buffer: SharedBuf<T>,
        factor: f64,
    ) -> BoxFuture<'static, Result<SharedBuf<T>>> {
        if T::IS_NARROW {
            let mean = self.start_mean(bucket, widened(&buffer));
            return Box::pin(async move {
                let mean = mean.await?;
                for (value, mean) in buffer.iter_mut().zip(mean) {
                    *value = T::nearest(f64::from(mean) * factor);
                }
                Ok(buffer)
            });
        }
        let mean = self.start_mean(bucket, buffer);
        Box::pin(async move {
            let mut mean = mean.await?;
            scale(&mut mean, factor);
            Ok(mean)
        })
    }

    /// A parameter's bucket and its elements there. Fails if the parameter does not exist or is
    /// ready.
    fn locate(&self, call: &str, parameter: usize) -> Result<(usize, Range<usize>)> {
        let problem = match self.progress.get(parameter) {
            None => {
                format!("there is no parameter {parameter}. Name one below {}", self.progress.len())
            }
            Some(Progress { is_ready: true, .. }) => format!(
                "{:?} is already ready. Use `add` for all micro-batches but the last, \
                 and end each step with `finish`",
                self.plan.parameters[parameter].name
            ),
            Some(_) => {
                let (bucket, entry) = self.plan.entry(parameter);
                return Ok((bucket, entry.span.clone()));
            }
        };
        Err(invalid(&self.comm, call, problem))
    }

    /// Describes the problem if the parameter does not have `len` elements.
    fn length_problem(&self, parameter: usize, len: usize) -> Option<String> {
        let Parameter { name, shape, .. } = &self.plan.parameters[parameter];
        let expected: usize = shape.iter().product();
        let problem =
            || format!("{name:?} has shape {shape:?}, but got {len} values. Give {expected}");
        (len != expected).then(problem)
    }
}

impl<T> fmt::Debug for Gradients<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gradients")
            .field("parameters", &self.progress.len())
            .field("buckets", &self.buckets.len())
            .field("started", &self.started)
            .finish_non_exhaustive()
    }
}
