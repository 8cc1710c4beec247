//! Steps in which only some ranks have data, as with PyTorch's `Join`.
//!
//! In each call of `join` the ranks count, with one allreduce, how many have a batch. A rank
//! without a batch still takes part in the step's collectives, with zeros. The mean over all ranks
//! is then scaled up to the mean over those that had data.

use super::checks::refuse;
use crate::{Comm, Reduce, Result};

/// What [`Gradients::join`](super::Gradients::join) gives while any rank has a batch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Joined<B> {
    /// This rank's batch. A rank without one adds no gradient, and takes the rest of the step.
    pub batch: Option<B>,
    /// How many ranks gave a batch to this call: at least one. Divide the sum of their losses by it.
    pub ranks_with_data: usize,
}

/// Which ranks count in the mean of the present step.
#[derive(Clone, Copy, Default)]
pub(super) struct Participation {
    /// Whether this rank has had a batch in any call of `join` in this step.
    has_data: bool,
    /// How many ranks have had one. Zero stands for a step without `join`, in which all count.
    ranks_with_data: usize,
    /// Set while `join` waits for the counts. It stays set if that future is dropped.
    is_unknown: bool,
}

impl Participation {
    /// Collective. `has_gradients` tells whether this rank has added any in this step already.
    pub async fn join<B>(
        &mut self,
        comm: &mut Comm,
        batch: Option<B>,
        has_gradients: bool,
    ) -> Result<Option<Joined<B>>> {
        self.has_data |= batch.is_some() || has_gradients;
        self.is_unknown = true;
        let own = Vec::from([batch.is_some(), self.has_data].map(usize::from));
        let counts = comm.allreduce(own, Reduce::Sum).await;
        self.is_unknown = false;
        let counts = counts?;
        self.ranks_with_data = counts[1];
        Ok((counts[0] > 0).then_some(Joined { batch, ranks_with_data: counts[0] }))
    }

    /// Fails if the peers leave this rank out of their divisor, so that it must add no gradient.
    pub fn check_counted(&self) -> Result<(), &'static str> {
        match self.has_data || self.ranks_with_data == 0 {
            true => Ok(()),
            false => Err("this rank gave `join` no batch, so it does not count in this step's \
                          mean. Give `join` a batch, or add no gradient"),
        }
    }

    /// The factor from the mean over all ranks to the mean over those with data, unless it is 1.
    pub fn factor(&self, comm: &mut Comm, call: &str) -> Result<Option<f64>> {
        if self.is_unknown {
            let problem = "a call of `join` was dropped, so this rank does not know how many \
                           ranks have data. Await it to its end";
            return Err(refuse(comm, call, problem));
        }
        let is_uneven = (1..comm.size()).contains(&self.ranks_with_data);
        Ok(is_uneven.then(|| comm.size() as f64 / self.ranks_with_data as f64))
    }
}
