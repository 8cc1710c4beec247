//! `f32` master weights for variables of narrower floats.
//!
//! A step often changes a weight by less than the last bit of a 16-bit float, and would be lost. So the
//! optimiser gets an `f32` copy of such a variable, which is rounded into the variable after each step.

use candle_core::backprop::GradStore;
use candle_core::{Result, Var};
use candle_nn::Optimizer;

use super::DataParallel;
use crate::train::candle::widening::widened;

/// What the optimiser gets for this rank's part of a variable: that itself, or its master weights.
pub(super) fn for_optimizer(own: &Var) -> Result<Var> {
    // A variable that is wide already comes back as it is.
    Var::from_tensor(&widened(own)?)
}

impl<O: Optimizer> DataParallel<O> {
    /// Steps the optimiser on the `gradients` of this rank's parts of the variables.
    pub(super) fn step_optimizer(&mut self, gradients: &GradStore) -> Result<()> {
        let pairs = self.own.iter().flatten().zip(self.optimized.iter().flatten());
        if pairs.clone().all(|(own, optimized)| own.id() == optimized.id()) {
            return self.optimizer.step(gradients);
        }
        let (mut wide, mut narrow) = (GradStore::default(), Vec::new());
        for (own, optimized) in pairs {
            let Some(gradient) = gradients.get(own) else { continue };
            wide.insert(optimized, widened(gradient)?);
            if own.id() != optimized.id() {
                // An element that is not its rounded master has been set, as loading weights does.
                let (master, latest) = (optimized.detach(), widened(&own.detach())?);
                let is_kept = widened(&master.to_dtype(own.dtype())?)?.eq(&latest)?;
                optimized.set(&is_kept.where_cond(&master, &latest)?)?;
                narrow.push((own, optimized));
            }
        }
        self.optimizer.step(&wide)?;
        narrow
            .into_iter()
            .try_for_each(|(own, master)| own.set(&master.detach().to_dtype(own.dtype())?))
    }
}
