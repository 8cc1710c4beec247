//! [`Gradients`]: filling the buckets, and starting each as soon as it may.

use std::fmt;
use std::ops::{DerefMut, Range};

use futures::FutureExt;
use futures::future::{BoxFuture, try_join};

use super::checks::{invalid, refuse};
use super::compression::Compressor;
use super::float::accumulate;
use super::join::Participation;
use super::plan::{Kind, Plan};
use super::{Finished, Float, Joined, Options, Parameter, Traffic};
use crate::api::Sequence;
use crate::{Buffer, Comm, Reduce, Result, SharedBuf};

/// A model's gradients, on their way to being averaged over the ranks.
///
/// They gather in buckets of shared memory, which are made once and which ranks on the same host
/// read in place. A bucket starts when its parameters are [ready](Self::ready) and the buckets
/// before it have started. It then advances in the background. The first bucket holds the last
/// parameters, so list them in the order of the forward pass. Ranks may supply them in any order.
///
/// It has a team of its own, so other collectives may be made at any point of a step.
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
    pub(super) comm: Comm,
    pub(super) plan: Plan,
    pub(super) buckets: Vec<Bucket<T>>,
    compressor: Option<Compressor>,
    /// This step's, by parameter.
    pub(super) marks: Vec<Mark>,
    /// By parameter, this step's sum in `f32`. Empty unless `T` is narrow and has had two terms.
    wide_sums: Vec<Vec<f32>>,
    participation: Participation,
    /// Whether a `broadcast` or an `allgather` was dropped before it had written all tensors.
    pub(super) has_partial_weights: bool,
    /// How many buckets have started in this step.
    started: usize,
    /// How many parameters, from the last one back, are all ready.
    ready_from_the_back: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Mark {
    /// Otherwise its place in the bucket holds something stale.
    has_sum: bool,
    is_ready: bool,
}

/// A bucket's mean, and for each member whether any rank had a gradient.
pub(super) type Mean<T> = (SharedBuf<T>, Vec<u8>);

pub(super) enum Bucket<T> {
    Home(Mean<T>),
    Away(BoxFuture<'static, Result<Mean<T>>>),
    /// Its memory is not made yet, or went with an operation that failed or was dropped.
    Missing,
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
    /// # Dropping
    /// It makes several calls, and dropping it leaves out the rest. Ranks that go on with those
    /// get a mismatch, which ends the team.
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
        let kind = Kind { name: T::NAME, width: size_of::<T>() };
        let parameters = parameters.into_iter().map(|parameter| (parameter, kind)).collect();
        let plan = Plan::new(comm, "Gradients::register", parameters, options).await?;
        let mut gradients = Gradients {
            compressor: Compressor::new(comm, options.compression).await?,
            comm: comm.split_internal(0).await?,
            buckets: plan.buckets.iter().map(|_| Bucket::Missing).collect(),
            marks: vec![Mark::default(); plan.parameters.len()],
            wide_sums: vec![Vec::new(); plan.parameters.len()],
            participation: Participation::default(),
            has_partial_weights: false,
            started: 0,
            ready_from_the_back: 0,
            plan,
        };
        for bucket in 0..gradients.buckets.len() {
            gradients.memory(bucket)?;
        }
        Ok(gradients)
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
    /// # Dropping
    /// Dropping it loses the batch, and this rank's step then fails.
    #[track_caller]
    pub fn join<B>(&mut self, batch: Option<B>) -> impl Future<Output = Result<Option<Joined<B>>>> {
        self.comm.attribute_to_caller();
        self.count_batches(batch)
    }

    async fn count_batches<B>(&mut self, batch: Option<B>) -> Result<Option<Joined<B>>> {
        if self.marks.iter().any(|mark| mark.is_ready) {
            let problem = "a parameter is ready already. End the step with `finish` first";
            return Err(refuse(&mut self.comm, "Gradients::join", problem));
        }
        let has_gradients = self.marks.iter().any(|mark| mark.has_sum);
        self.participation.join(&mut self.comm, batch, has_gradients).await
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
        if let Some(problem) = self.misfit(parameter, gradient.len()) {
            return Err(invalid(&self.comm, call, problem));
        }
        self.participation.check_counted().map_err(|it| invalid(&self.comm, call, it))?;
        let mut buffer = self.take(bucket)?;
        match self.marks[parameter].has_sum {
            true => accumulate(&mut buffer[span], &mut self.wide_sums[parameter], gradient),
            false => buffer[span].copy_from_slice(gradient),
        }
        self.put(bucket, buffer);
        self.marks[parameter].has_sum = true;
        Ok(())
    }

    /// This rank's gradient of a parameter, where it lies in its bucket: zeros, or the step's sum
    /// so far. A backward pass that writes here saves the copy that [`add`](Self::add) makes.
    /// The slice has only the precision of `T`, so give micro-batches of `bf16` or `f16` to `add`.
    pub fn in_place(&mut self, parameter: usize) -> Result<&mut [T]> {
        let call = "Gradients::in_place";
        let (bucket, span) = self.locate(call, parameter)?;
        self.participation.check_counted().map_err(|it| invalid(&self.comm, call, it))?;
        if !self.marks[parameter].has_sum {
            self.memory(bucket)?[span.clone()].fill(T::zeroed());
            self.marks[parameter].has_sum = true;
        }
        Ok(&mut self.memory(bucket)?[span])
    }

    /// Says that this rank will add no more to a parameter in this step, and starts the buckets
    /// that waited only for it. Call it for one that gets no gradient too, or it holds them up
    /// until [`finish`](Self::finish).
    #[track_caller]
    pub fn ready(&mut self, parameter: usize) -> Result<()> {
        self.comm.attribute_to_caller();
        self.locate("Gradients::ready", parameter)?;
        self.marks[parameter].is_ready = true;
        let rest = self.marks.iter().rev().skip(self.ready_from_the_back);
        self.ready_from_the_back += rest.take_while(|mark| mark.is_ready).count();
        let last_unready = self.marks.len().checked_sub(self.ready_from_the_back + 1);
        let full = last_unready.map_or(self.buckets.len(), |it| self.plan.homes[it].0);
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
        self.marks.fill(Mark::default());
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

    fn start_next(&mut self) -> Result<()> {
        let index = self.started;
        let call = "a step of Gradients";
        if self.has_partial_weights {
            let problem = "a `broadcast` or an `allgather` was dropped halfway, so the ranks' \
                           weights may differ. Await it to its end, or repeat it on all ranks";
            return Err(refuse(&mut self.comm, call, problem));
        }
        let factor = self.participation.factor(&mut self.comm, call)?;
        let mut buffer = self.take(index)?;
        let members = &self.plan.buckets[index].members;
        let present = Vec::from_iter(members.iter().map(|member| {
            let has_sum = self.marks[member.parameter].has_sum;
            if !has_sum {
                buffer[member.span.clone()].fill(T::zeroed());
            }
            u8::from(has_sum)
        }));
        let present = self.comm.allreduce(present, Reduce::Or);
        let mean = match factor {
            None => self.start_mean(index, buffer),
            Some(factor) => self.start_scaled_mean(index, buffer, factor),
        };
        self.buckets[index] = Bucket::Away(try_join(mean, present).boxed());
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

    /// Starts on `factor` times the mean. Narrow floats travel as `f32`, because their mean over
    /// all ranks could underflow, and would be rounded a second time.
    fn start_scaled_mean(
        &mut self,
        bucket: usize,
        mut buffer: SharedBuf<T>,
        factor: f64,
    ) -> BoxFuture<'static, Result<SharedBuf<T>>> {
        if T::IS_NARROW {
            let wide = Vec::from_iter(buffer.iter().map(|value| value.widen() as f32));
            let mean = self.start_mean(bucket, wide);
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
            mean.iter_mut().for_each(|value| *value = T::nearest(value.widen() * factor));
            Ok(mean)
        })
    }

    /// The bucket of a parameter that may still be added to, and where it lies there.
    fn locate(&self, call: &str, parameter: usize) -> Result<(usize, Range<usize>)> {
        let problem = match self.marks.get(parameter) {
            None => {
                format!("there is no parameter {parameter}. Name one below {}", self.marks.len())
            }
            Some(Mark { is_ready: true, .. }) => format!(
                "{:?} is already ready. Use `add` for all micro-batches but the last, \
                 and end each step with `finish`",
                self.plan.parameters[parameter].name
            ),
            Some(_) => {
                let (bucket, place) = self.plan.homes[parameter];
                return Ok((bucket, self.plan.buckets[bucket].members[place].span.clone()));
            }
        };
        Err(invalid(&self.comm, call, problem))
    }

    /// What is wrong with `len` values for this parameter.
    pub(super) fn misfit(&self, parameter: usize, len: usize) -> Option<String> {
        let Parameter { name, shape } = &self.plan.parameters[parameter];
        let expected: usize = shape.iter().product();
        let problem =
            || format!("{name:?} has shape {shape:?}, but got {len} values. Give {expected}");
        (len != expected).then(problem)
    }

    /// A bucket's memory. One that was never awaited is left to its operation, and made anew.
    pub(super) fn take(&mut self, bucket: usize) -> Result<SharedBuf<T>> {
        if let Bucket::Home((buffer, _)) =
            std::mem::replace(&mut self.buckets[bucket], Bucket::Missing)
        {
            return Ok(buffer);
        }
        let parts = if self.plan.is_sharded { self.comm.size() } else { 1 };
        self.comm.alloc(self.plan.buckets[bucket].len.next_multiple_of(parts))
    }

    pub(super) fn put(&mut self, bucket: usize, buffer: SharedBuf<T>) {
        self.buckets[bucket] = Bucket::Home((buffer, Vec::new()));
    }

    fn memory(&mut self, bucket: usize) -> Result<&mut [T]> {
        let buffer = self.take(bucket)?;
        self.put(bucket, buffer);
        let Bucket::Home((buffer, _)) = &mut self.buckets[bucket] else { unreachable!() };
        Ok(buffer)
    }
}

impl<T> fmt::Debug for Gradients<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gradients")
            .field("parameters", &self.marks.len())
            .field("buckets", &self.buckets.len())
            .field("started", &self.started)
            .finish_non_exhaustive()
    }
}
