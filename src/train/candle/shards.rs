//! Between whole tensors and the parts that a rank's optimiser has.

use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};
use candle_nn::Optimizer;

use super::DataParallel;
use super::storage::{Call, Patience, Pending, start};
use crate::train::checks::{invalid, refuse, withdraw};
use crate::train::plan::{Layout, Plan, block};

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

    /// The part of `whole` that this rank's optimiser has of the variable `name`.
    ///
    /// # Errors
    /// A bad argument if `whole` is unlike that variable, or this rank has no part of it.
    pub fn part_of(&self, name: &str, whole: &Tensor) -> Result<Tensor> {
        let call = "DataParallel::part_of";
        let found = self.plan.parameters.binary_search_by(|it| it.name.as_str().cmp(name)).ok();
        if let Some(parameter) = found {
            self.check_like(call, parameter, whole, &self.variables[parameter])?;
            if let Some(piece) = self.plan.piece(parameter, whole)? {
                return Ok(piece);
            }
        }
        Err(invalid(&self.comm, call, format!("this rank has no part of {name:?}. See `names`")))?
    }

    /// From one tensor like each of the optimiser's variables: whole tensors by name on the root, and
    /// none on the other ranks. Collective.
    ///
    /// # Errors
    /// A bad argument if there is no such root, or `parts` are unlike the optimiser's variables.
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
            self.own[parameter]
                .iter()
                .try_for_each(|own| self.check_like(call, parameter, part, own))
        });
        checked.inspect_err(|_| withdraw(&mut self.comm))?;

        if !self.plan.is_sharded {
            return self.gather_buckets(pieces, root).await;
        }
        self.begin(call)?;
        let all = self.gather_buckets(pieces, root).await;
        self.is_midway = false;
        all
    }

    async fn gather_buckets(
        &mut self,
        mut pieces: Vec<Option<Tensor>>,
        root: usize,
    ) -> Result<HashMap<String, Tensor>> {
        let mut all = HashMap::new();
        // One at a time, so that the other ranks never hold more than a bucket.
        for bucket in 0..self.plan.buckets.len() {
            let wholes = match self.plan.is_sharded {
                true => self.start_allgather(bucket, &pieces)?.await?,
                false => Vec::from_iter(
                    self.plan.buckets[bucket]
                        .members
                        .iter()
                        .filter_map(|it| Some((it.parameter, pieces[it.parameter].take()?))),
                ),
            };
            for (parameter, whole) in wholes.into_iter().filter(|_| self.comm.rank() == root) {
                all.insert(self.plan.parameters[parameter].name.clone(), whole);
            }
        }
        Ok(all)
    }

    pub(super) async fn sharded_step(&mut self, gradients: &GradStore) -> Result<()> {
        // Only these are written back, so what the model itself keeps in a variable survives.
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
        self.optimizer.step(gradients)?;

        let is_updated = self.on_any_rank(is_updated).await?;
        let pieces = Vec::from_iter(self.own.iter().map(|own| own.as_deref().cloned()));
        let mut pending = Vec::new();
        for bucket in self.plan.buckets_with(&is_updated) {
            pending.push(self.start_allgather(bucket, &pieces)?);
        }
        for wholes in pending {
            for (parameter, whole) in wholes.await? {
                if is_updated[parameter] {
                    self.variables[parameter].set(&whole)?;
                }
            }
        }
        Ok(())
    }

    /// From this rank's `pieces`, by parameter: the whole tensors of a bucket's members.
    fn start_allgather(
        &mut self,
        bucket: usize,
        pieces: &[Option<Tensor>],
    ) -> Result<Pending<Vec<(usize, Tensor)>>> {
        let layout = &self.plan.buckets[bucket];
        let model = &self.variables[layout.members[0].parameter];
        let fresh = Tensor::zeros(layout.own.len(), model.dtype(), model.device())?;
        let mut members = Vec::new();
        for member in &layout.members {
            if let Some(piece) = &pieces[member.parameter] {
                let offset = member.span.start.saturating_sub(layout.own.start);
                fresh.slice_set(&piece.detach().contiguous()?, 0, offset)?;
            }
            let shape = self.variables[member.parameter].shape().clone();
            members.push((member.parameter, member.span.start, shape));
        }
        let call = Call::Allgather(layout.counts(self.comm.size()));
        let flat = start(&mut self.comm, call, &fresh, &Patience::default())?;
        Ok(Box::pin(async move {
            let flat = flat.await?;
            let wholes = members.into_iter().map(|(parameter, start, shape)| {
                Ok((parameter, flat.narrow(0, start, shape.elem_count())?.reshape(shape)?))
            });
            wholes.collect()
        }))
    }

    fn owned(&self) -> impl Iterator<Item = usize> {
        (0..self.own.len()).filter(|&parameter| self.own[parameter].is_some())
    }
}

impl Plan {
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
        let has_any = |it: &Layout| it.members.iter().any(|member| flags[member.parameter]);
        (0..self.buckets.len()).filter(|&bucket| has_any(&self.buckets[bucket])).collect()
    }
}

impl Layout {
    /// The length of each rank's part, if sharded.
    pub(super) fn counts(&self, size: usize) -> Vec<usize> {
        (0..size).map(|rank| block(self.len, rank, size).len()).collect()
    }
}
