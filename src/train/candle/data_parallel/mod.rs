//! [`DataParallel`]: an optimiser for a model of which every rank has a copy.
//!
//! A step has three parts. `accumulate` adds a micro-batch's gradients to this rank's sums.
//! `average` joins the sums into buckets and reduces each (`averaging`). `step` runs the wrapped
//! optimiser. If that is sharded, it was made on flat copies of this rank's parts of the variables,
//! and the step ends by allgathering those into the model (`shards`). For narrow floats it was made on
//! `f32` copies (`masters`).

mod averaging;
mod masters;
mod shards;

use std::any::type_name;
use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::backprop::GradStore;
use candle_core::{Device, Result, Tensor, Var};
use candle_nn::{AdamW, Optimizer, VarMap};

use super::stream_order::in_stream_order;
use super::widening::widened;
use crate::api::Sequence;
use crate::train::checks::{invalid, refuse};
use crate::train::compression::Compressor;
use crate::train::join::Participation;
use crate::train::plan::{BucketPlan, DataType};
use crate::train::{Joined, Options, Parameter, Traffic};
use crate::{Comm, Reduce};

/// Wraps one of candle's optimisers, so that it learns from the mean of all ranks' gradients.
///
/// ```
/// use candle_core::{Result, Tensor};
/// use candle_nn::{AdamW, VarMap};
/// use unisono::train::{Sampler, candle::DataParallel};
///
/// async fn train(varmap: &VarMap, loss_of: impl Fn(&[usize]) -> Result<Tensor>) -> Result<()> {
///     let mut comm = unisono::Comm::from_env().await?;
///     let mut optimizer = DataParallel::<AdamW>::new(&mut comm, varmap, Default::default()).await?;
///     let sampler = Sampler::new(&mut comm, 60_000, 256, 1).await?;
///     for step in 0..sampler.steps(3) {
///         let share = sampler.share(step);
///         optimizer.backward_step(&(loss_of(&share.samples)? * share.weight)?).await?;
///     }
///     Ok(())
/// }
/// ```
///
/// For a variable of 16 or 8 bits, the optimiser gets an `f32` copy, its master weights. Steps that
/// are too small for the variable add up there.
///
/// candle has no hook for a finished gradient, so averaging starts after `backward`. A variable that gets
/// no gradient is each rank's own, except for the running statistics of candle's `BatchNorm`.
///
/// The `async` methods are collective. They run in a team of their own, so other collectives may be
/// made between them in any order.
///
/// # Errors
/// candle's, and the team's, which [`team_error`](super::team_error) finds. To go on after a lost
/// rank, [`shrink`](Comm::shrink) the `Comm` and make a new one. Survivors may be a step apart, and
/// a sharded step may have reached only some variables.
///
/// # Dropping
/// A future of these that is dropped may have made only some of its calls. This rank would then
/// be out of step or have other weights, so later calls fail. Make a new `DataParallel` then.
pub struct DataParallel<O> {
    comm: Comm,
    plan: BucketPlan,
    compressor: Option<Compressor>,
    /// The model's float variables, in the order of their names.
    variables: Vec<Var>,
    /// What this rank updates of each variable: the variable itself, or if sharded a flat copy of
    /// this rank's part, or `None` if that part is empty.
    own: Vec<Option<Var>>,
    /// What the optimiser has of each: the same, or for a narrow float its master weights.
    optimized: Vec<Option<Var>>,
    /// This step's sum of gradients for each variable. The tensors are fresh (see `storage`), so
    /// one that fills a bucket can be reduced without a copy. A sum of several narrow gradients is
    /// in `f32`.
    sums: Vec<Option<Tensor>>,
    participation: Participation,
    /// The model's map, to notice a variable that is added to it later.
    varmap: VarMap,
    /// How many steps have followed the last `finish`, if its caller got several buckets.
    steps_on_buckets: Option<usize>,
    optimizer: O,
    /// Set during a call that must not stop halfway. It stays set if that call's future is dropped.
    is_in_call: bool,
    /// Set if a stream from `finish` was dropped while it waited for a bucket.
    dropped_stream: Arc<AtomicBool>,
}

impl<O: Optimizer> DataParallel<O> {
    /// Checks that all ranks have the same variables, gives them rank 0's values, and makes the
    /// optimiser. The model must be built by now: a gradient of a later variable is an error.
    ///
    /// # Errors
    /// A mismatch with the first difference, if the ranks' variables or options differ. A bad
    /// argument if there is no float variable, or they are on several devices.
    ///
    /// # Cancel safety
    /// It is not safe to cancel. It makes several collectives, and dropping the future leaves out the
    /// rest. Ranks that go on with those get a mismatch, which ends the team.
    pub async fn new(comm: &mut Comm, varmap: &VarMap, config: O::Config) -> Result<Self> {
        DataParallel::with_options(comm, varmap, config, Options::default()).await
    }

    /// As [`new`](Self::new), with sharding, compression or another size of bucket.
    ///
    /// # Cancel safety
    /// It is not safe to cancel. It makes several collectives, and dropping the future leaves out the
    /// rest. Ranks that go on with those get a mismatch, which ends the team.
    pub async fn with_options(
        comm: &mut Comm,
        varmap: &VarMap,
        config: O::Config,
        options: Options,
    ) -> Result<Self> {
        let on_gpu = by_name(varmap).into_iter().find(|it| it.1.device().is_cuda());
        let device = on_gpu.map_or(Device::Cpu, |it| it.1.device().clone());
        let calls = Sequence::begin(comm, "a DataParallel::new that was dropped");
        let made =
            in_stream_order(&device, DataParallel::make(calls.comm, varmap, config, options)).await;
        calls.end();
        made
    }

    async fn make(
        comm: &mut Comm,
        varmap: &VarMap,
        config: O::Config,
        options: Options,
    ) -> Result<Self> {
        let (floats, others): (Vec<_>, Vec<_>) =
            by_name(varmap).into_iter().partition(|(_, variable)| variable.dtype().is_float());
        let parameters = Vec::from_iter(floats.iter().map(|(name, variable)| {
            let (dtype, parameter) = (variable.dtype(), Parameter::new(name, variable.dims()));
            (parameter, DataType { name: dtype.as_str(), width: dtype.size_in_bytes() })
        }));
        let plan = BucketPlan::new(comm, "DataParallel::new", parameters, options).await?;
        for (_, variable) in floats.iter().chain(&others) {
            variable.set(&comm.broadcast_tensor(variable, 0).await?)?;
        }
        let compressor = Compressor::new(comm, options.compression).await?;
        let comm = comm.split_internal(0).await?;

        let device = floats[0].1.device();
        if let Some((name, _)) = floats.iter().find(|(_, it)| !it.device().same_device(device)) {
            let first = &floats[0].0;
            let problem = format!("{name:?} is on another device than {first:?}. Give a rank one");
            Err(invalid(&comm, "DataParallel::new", problem))?;
        }
        let variables = Vec::from_iter(floats.into_iter().map(|(_, variable)| variable));
        let own = variables.iter().enumerate().map(|(parameter, variable)| {
            plan.piece(parameter, variable)?.map(|piece| Var::from_tensor(&piece)).transpose()
        });
        let own = own.collect::<Result<Vec<_>>>()?;
        let optimized = own.iter().map(|own| own.as_ref().map(masters::for_optimizer).transpose());
        let optimized = optimized.collect::<Result<Vec<_>>>()?;
        let optimizer = O::new(optimized.iter().flatten().cloned().collect(), config)?;
        let sums = vec![None; variables.len()];
        Ok(DataParallel {
            comm,
            plan,
            compressor,
            participation: Participation::default(),
            varmap: varmap.clone(),
            steps_on_buckets: None,
            variables,
            own,
            optimized,
            sums,
            optimizer,
            is_in_call: false,
            dropped_stream: Arc::default(),
        })
    }

    /// Lets ranks have different numbers of batches, as
    /// [`Gradients::join`](crate::train::Gradients::join) does.
    ///
    /// Each rank gives its next batch, or `None` if it has run out. The result is `None` on all
    /// ranks once all have run out. Until then every rank takes the step, with or without a batch,
    /// and the step's mean is over the ranks that had one.
    ///
    /// ```
    /// use candle_core::{Result, Tensor};
    /// use candle_nn::AdamW;
    /// use unisono::train::candle::DataParallel;
    ///
    /// async fn epoch(
    ///     optimizer: &mut DataParallel<AdamW>,
    ///     mut batches: impl Iterator<Item = Tensor>,
    ///     loss_of: impl Fn(Tensor) -> Result<Tensor>,
    /// ) -> Result<()> {
    ///     while let Some(joined) = optimizer.join(batches.next()).await? {
    ///         if let Some(batch) = joined.batch {
    ///             optimizer.accumulate(&loss_of(batch)?)?;
    ///         }
    ///         let gradients = optimizer.average().await?;
    ///         optimizer.step(&gradients).await?;
    ///     }
    ///     Ok(())
    /// }
    /// ```
    ///
    /// # Cancel safety
    /// It is not safe to cancel: see [Dropping](Self#dropping).
    #[track_caller]
    pub fn join<B>(&mut self, batch: Option<B>) -> impl Future<Output = Result<Option<Joined<B>>>> {
        self.comm.attribute_to_caller();
        async move {
            self.begin("DataParallel::join")?;
            let has_gradients = self.sums.iter().any(Option::is_some);
            let joining = self.participation.join(&mut self.comm, batch, has_gradients);
            let joined =
                in_stream_order(self.variables[0].device(), async { Ok(joining.await?) }).await;
            self.is_in_call = false;
            joined
        }
    }

    /// [`accumulate`](Self::accumulate), [`average`](Self::average) and [`step`](Self::step).
    ///
    /// # Cancel safety
    /// It is not safe to cancel: see [Dropping](Self#dropping).
    #[track_caller]
    pub fn backward_step(&mut self, loss: &Tensor) -> impl Future<Output = Result<()>> {
        self.comm.attribute_to_caller();
        async move {
            self.accumulate(loss)?;
            let gradients = self.average_all().await?;
            self.apply(&gradients).await
        }
    }

    /// Adds the gradients of `loss` to this rank's. Nothing is sent, so a step may have any number
    /// of micro-batches, or none, and ranks may differ in it. Floats of 16 and 8 bits add up in
    /// `f32`, and the sum is rounded once.
    ///
    /// # Errors
    /// A bad argument if the loss depends on a variable that the map got after [`new`](Self::new),
    /// or if this rank gave [`join`](Self::join) no batch. Nothing is added then.
    pub fn accumulate(&mut self, loss: &Tensor) -> Result<()> {
        // `backward` makes each gradient by adding to zeros of its own.
        self.add_with(&loss.backward()?, |fresh| Ok(fresh.detach()))
    }

    /// As [`accumulate`](Self::accumulate), with a copy of gradients that you have computed.
    ///
    /// # Errors
    /// A bad argument if a gradient has another shape, type or device than its variable, and as
    /// for `accumulate`.
    pub fn add(&mut self, gradients: &GradStore) -> Result<()> {
        self.add_with(gradients, |gradient| gradient.detach().force_contiguous())
    }

    fn add_with(
        &mut self,
        gradients: &GradStore,
        fresh: fn(&Tensor) -> Result<Tensor>,
    ) -> Result<()> {
        self.check_gradients(gradients)?;
        for (sum, variable) in self.sums.iter_mut().zip(&self.variables) {
            let Some(gradient) = gradients.get(variable) else { continue };
            *sum = Some(match sum {
                Some(sum) => (widened(sum)? + widened(&gradient.detach())?)?,
                None => fresh(gradient)?,
            });
        }
        Ok(())
    }

    fn check_gradients(&self, gradients: &GradStore) -> Result<()> {
        let call = "DataParallel::add";
        self.participation.check_counted().map_err(|it| invalid(&self.comm, call, it))?;
        // The caller may hold the map's lock, so waiting for it could hang.
        if let Ok(map) = self.varmap.data().try_lock() {
            let ids: HashSet<_> = self.variables.iter().map(|variable| variable.id()).collect();
            let is_late = |it: &Var| !ids.contains(&it.id()) && gradients.get(it).is_some();
            let late = map.iter().filter(|(_, it)| it.dtype().is_float() && is_late(it));
            if let Some(name) = late.map(|(name, _)| name).min() {
                let problem = format!(
                    "{name:?} was made after the DataParallel, which would never train it. \
                     Build the model first"
                );
                Err(invalid(&self.comm, call, problem))?;
            }
        }
        for (parameter, variable) in self.variables.iter().enumerate() {
            if let Some(gradient) = gradients.get(variable) {
                self.check_like(call, parameter, gradient, variable)?;
            }
        }
        Ok(())
    }

    /// Makes the optimiser take a step. If sharded, the ranks then exchange their parts of the
    /// weights.
    ///
    /// # Cancel safety
    /// It is not safe to cancel: see [Dropping](Self#dropping).
    #[track_caller]
    pub fn step(&mut self, gradients: &GradStore) -> impl Future<Output = Result<()>> {
        self.comm.attribute_to_caller();
        self.apply(gradients)
    }

    /// As `step`, without attributing the calls to the line that called it.
    async fn apply(&mut self, gradients: &GradStore) -> Result<()> {
        let call = "DataParallel::step";
        // `O` need not be `'static`, so it has no `TypeId`.
        if self.steps_on_buckets > Some(0) && type_name::<O>() == type_name::<AdamW>() {
            let problem = "AdamW counts its calls to correct its bias, so it cannot take a step \
                           for each bucket. Give it all gradients at once, from `average`";
            Err(refuse(&mut self.comm, call, problem))?;
        }
        self.begin(call)?;
        self.steps_on_buckets = self.steps_on_buckets.map(|steps| steps + 1);
        let stepped = match self.plan.is_sharded {
            true => self.sharded_step(gradients).await,
            false => self.step_optimizer(gradients),
        };
        self.is_in_call = false;
        stepped
    }

    /// Starts a call that must not stop halfway, and fails if an earlier one did. The caller clears
    /// `is_in_call` when the call has ended.
    fn begin(&mut self, call: &str) -> Result<()> {
        if std::mem::replace(&mut self.is_in_call, true) || self.dropped_stream.load(Relaxed) {
            let problem = "an earlier call was dropped halfway, so the ranks may differ. \
                           Await each to its end, or make a new DataParallel on all ranks";
            Err(refuse(&mut self.comm, call, problem))?;
        }
        Ok(())
    }
}

impl<O> DataParallel<O> {
    /// The optimiser, to set its learning rate or to reach its state.
    pub fn optimizer(&mut self) -> &mut O {
        &mut self.optimizer
    }

    /// What this rank has sent to other hosts under [compression](Options::compression).
    pub fn traffic(&self) -> Traffic {
        self.compressor.as_ref().map(Compressor::traffic).unwrap_or_default()
    }

    /// For each flag, whether any rank has set it. Collective.
    async fn on_any_rank(&mut self, flags: Vec<bool>) -> Result<Vec<bool>> {
        let flags = Vec::from_iter(flags.into_iter().map(u8::from));
        let any = self.comm.allreduce(flags, Reduce::Or);
        let any = in_stream_order(self.variables[0].device(), async { Ok(any.await?) }).await?;
        Ok(any.into_iter().map(|it| it != 0).collect())
    }

    /// Fails unless `given` has the shape, the type and the device of `model`.
    fn check_like(
        &self,
        call: &str,
        parameter: usize,
        given: &Tensor,
        model: &Tensor,
    ) -> Result<()> {
        let [given, model] =
            [given, model].map(|it| (it.dims(), it.dtype(), it.device().location()));
        if given != model {
            let name = &self.plan.parameters[parameter].name;
            Err(invalid(&self.comm, call, format!("got {given:?} for {name:?}. Give {model:?}")))?;
        }
        Ok(())
    }
}

impl<O> fmt::Debug for DataParallel<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataParallel").field("comm", &self.comm).finish_non_exhaustive()
    }
}

/// The map's variables, sorted by name, because the map's own order differs between processes. A
/// variable with two names is listed once.
fn by_name(varmap: &VarMap) -> Vec<(String, Var)> {
    let map = varmap.data().lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let (mut variables, mut seen) = (Vec::from_iter(map.clone()), HashSet::new());
    variables.sort_by(|first, second| first.0.cmp(&second.0));
    variables.retain(|(_, variable)| seen.insert(variable.id()));
    variables
}
