//! Converting between whole tensors and the parts of them that a sharded optimiser has.

use std::collections::HashMap;
use std::convert::identity;

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Shape, Tensor};
use candle_nn::Optimizer;

use super::DataParallel;
use crate::train::candle::storage::{Pending, TensorCall, WaitMode, start};
use crate::train::candle::stream_order::in_stream_order;
use crate::train::candle::widening::{wide, widened};
use crate::train::checks::{invalid, refuse};
use crate::train::plan::{BucketLayout, BucketPlan, Entry, block};

/// # Saving and restoring the optimiser
///
/// These turn state that has the shapes of the optimiser's variables, such as Adam's moments, into
/// whole tensors and back. A checkpoint of those fits any number of ranks, sharded or not.
impl<O: Optimizer> DataParallel<O> {
    /// The names of the optimiser's variables, in the order in which it got them. If sharded, each
    /// is a flat part of the variable with that name, and a rank may have no part of some.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.owned().map(|parameter| &*self.plan.parameters[parameter].name)
    }

    /// The part of `whole` that this rank's optimiser has of the variable `name`. For a narrow variable
    /// the part is in `f32`, as the master weights are, and `whole` may have either type.
    ///
    /// # Errors
    /// A bad argument if `whole` is unlike that variable, or this rank has no part of it.
    pub fn part_of(&self, name: &str, whole: &Tensor) -> Result<Tensor> {
        let call = "DataParallel::part_of";
        let found = self.plan.parameters.binary_search_by(|it| it.name.as_str().cmp(name)).ok();
        if let Some(parameter) = found {
            let variable = &self.variables[parameter];
            // Only the type of a master is needed, so a view of one element stands for it.
            let master = Tensor::zeros((), wide(variable.dtype()), variable.device())?;
            let like = if whole.dtype() == variable.dtype() {
                variable
            } else {
                &master.broadcast_as(variable.shape())?
            };
            self.check_like(call, parameter, whole, like)?;
            if let Some(piece) = self.plan.piece(parameter, whole)? {
                return widened(&piece);
            }
        }
        Err(invalid(&self.comm, call, format!("this rank has no part of {name:?}. See `names`")))?
    }

    /// Gathers state from all ranks. `parts` has one tensor like each of the optimiser's variables.
    /// The root gets the whole tensors by name, and the other ranks an empty map. Collective.
    ///
    /// # Errors
    /// A bad argument if there is no such root, or `parts` are unlike the optimiser's variables.
    ///
    /// # Cancel safety
    /// It is not safe to cancel: see [Dropping](Self#dropping).
    pub async fn gather(
        &mut self,
        parts: &[Tensor],
        root: usize,
    ) -> Result<HashMap<String, Tensor>> {
        let call = "DataParallel::gather";
        let (given, expected, size) = (parts.len(), self.owned().count(), self.comm.size());
        if given != expected || root >= size {
            let problem = format!(
                "got {given} tensors and root {root}. Give {expected}, and a root below {size}"
            );
            Err(refuse(&mut self.comm, call, problem))?;
        }
        let mut pieces = vec![None; self.variables.len()];
        let checked = self.owned().zip(parts).try_for_each(|(parameter, part)| {
            pieces[parameter] = Some(part.clone());
            self.optimized[parameter]
                .iter()
                .try_for_each(|own| self.check_like(call, parameter, part, own))
        });
        checked.inspect_err(|_| self.comm.withdraw())?;

        let is_root = self.comm.rank() == root;
        if !self.plan.is_sharded {
            let named = self.names().map(str::to_owned).zip(parts.iter().cloned());
            return Ok(named.filter(|_| is_root).collect());
        }
        self.begin(call)?;
        let gathering = async {
            let mut all = HashMap::new();
            // One bucket at a time, so that the other ranks never hold more than that.
            for bucket in 0..self.plan.buckets.len() {
                let wholes =
                    self.start_allgather(bucket, &pieces, wide, &WaitMode::default())?.await?;
                for (parameter, whole) in wholes.into_iter().filter(|_| is_root) {
                    all.insert(self.plan.parameters[parameter].name.clone(), whole);
                }
            }
            Ok(all)
        };
        let all = gathering.await;
        self.is_in_call = false;
        all
    }

    /// Has the optimiser update this rank's shards, and allgathers them into the model's variables.
    pub(super) async fn sharded_step(&mut self, gradients: &GradStore) -> Result<()> {
        // Only variables with a gradient are written back, so a value that the model itself keeps
        // in a variable survives.
        let mut is_updated = vec![false; self.variables.len()];
        for (parameter, own) in self.own.iter().enumerate() {
            if let Some(own) = own.as_ref().filter(|own| gradients.get(own).is_some())
                && let Some(latest) = self.plan.piece(parameter, &self.variables[parameter])?
            {
                // The variable may have been set since the last step, as loading weights does.
                own.set(&latest)?;
                is_updated[parameter] = true;
            }
        }
        self.step_optimizer(gradients)?;

        let is_updated = self.on_any_rank(is_updated).await?;
        let pieces = Vec::from_iter(self.own.iter().map(|own| own.as_deref().cloned()));
        let (mut pending, mode) = (Vec::new(), WaitMode::default());
        mode.enqueue();
        for bucket in self.plan.buckets_with(&is_updated) {
            pending.push(self.start_allgather(bucket, &pieces, identity, &mode)?);
        }
        in_stream_order(self.variables[0].device(), mode.confirm()).await?;
        for wholes in pending {
            for (parameter, whole) in wholes.await? {
                if is_updated[parameter] {
                    self.variables[parameter].set(&whole)?;
                }
            }
        }
        Ok(())
    }

    /// Starts to allgather the whole tensors of a bucket's parameters. `pieces` has this rank's
    /// part of each parameter, in the type that `dtype` gives for the variable's.
    fn start_allgather(
        &mut self,
        bucket: usize,
        pieces: &[Option<Tensor>],
        dtype: fn(DType) -> DType,
        mode: &WaitMode,
    ) -> Result<Pending<Vec<(usize, Tensor)>>> {
        let layout = &self.plan.buckets[bucket];
        let model = &self.variables[layout.entries[0].parameter];
        let fresh = Tensor::zeros(layout.own.len(), dtype(model.dtype()), model.device())?;
        let mut entries = Vec::new();
        for entry in &layout.entries {
            if let Some(piece) = &pieces[entry.parameter] {
                fresh.slice_set(&piece.detach().contiguous()?, 0, layout.offset_in_own(entry))?;
            }
            let shape = self.variables[entry.parameter].shape().clone();
            entries.push((entry.parameter, entry.span.start, shape));
        }
        let call = TensorCall::Allgather(layout.counts(self.comm.size()));
        let flat = start(&mut self.comm, call, &fresh, mode)?;
        Ok(Box::pin(async move {
            let flat = flat.await?;
            let whole = |(parameter, offset, shape)| Ok((parameter, view(&flat, offset, &shape)?));
            entries.into_iter().map(whole).collect()
        }))
    }

    fn owned(&self) -> impl Iterator<Item = usize> {
        (0..self.own.len()).filter(|&parameter| self.own[parameter].is_some())
    }
}

impl BucketPlan {
    /// What this rank's optimiser has of a tensor in a parameter's shape.
    pub(super) fn piece(&self, parameter: usize, whole: &Tensor) -> Result<Option<Tensor>> {
        let own = self.own(parameter);
        match self.is_sharded {
            false => Ok(Some(whole.clone())),
            true if own.is_empty() => Ok(None),
            true => whole.detach().flatten_all()?.narrow(0, own.start, own.len()).map(Some),
        }
    }

    /// The buckets in which any parameter is flagged.
    pub(super) fn buckets_with(&self, flags: &[bool]) -> Vec<usize> {
        let has_any = |it: &BucketLayout| it.entries.iter().any(|entry| flags[entry.parameter]);
        (0..self.buckets.len()).filter(|&bucket| has_any(&self.buckets[bucket])).collect()
    }
}

/// The elements of `flat` from `offset` on, in `shape`.
pub(super) fn view(flat: &Tensor, offset: usize, shape: &Shape) -> Result<Tensor> {
    flat.narrow(0, offset, shape.elem_count())?.reshape(shape)
}

impl BucketLayout {
    /// Where this rank's part of an entry starts, within this rank's part of the bucket.
    pub(super) fn offset_in_own(&self, entry: &Entry) -> usize {
        entry.span.start.saturating_sub(self.own.start)
    }

    /// The length of each rank's part, if sharded.
    pub(super) fn counts(&self, size: usize) -> Vec<usize> {
        (0..size).map(|rank| block(self.len, rank, size).len()).collect()
    }
}
