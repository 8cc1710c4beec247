//! Moving the weights themselves, through the buckets that are idle between steps.

use std::ops::Range;

use super::{Gradients, Progress};
use crate::train::Float;
use crate::train::checks::refuse;
use crate::{Comm, Op, Result, SharedBuf};

/// # Weights
///
/// These are collective, and are called between steps. `tensors` has one slice for each parameter,
/// in the registered order: the weights, or anything of their shape, such as an optimiser's state.
/// Other lengths, or a step under way, give [`Error::InvalidArgument`](crate::Error::InvalidArgument).
/// After a fault, or if the future is dropped, some tensors may have their new values and others
/// their old ones. After a dropped future, steps fail until one of these calls has moved all tensors.
impl<T: Float> Gradients<T> {
    /// Gives every rank the root's `tensors`.
    ///
    /// # Cancel safety
    /// It is not safe to cancel: see [Weights](Self#weights).
    pub async fn broadcast(&mut self, tensors: &mut [impl AsMut<[T]>], root: usize) -> Result<()> {
        self.check_tensors("Gradients::broadcast", tensors)?;
        let is_root = self.comm.rank() == root;
        let source = |len, _| if is_root { 0..len } else { 0..0 };
        self.exchange(tensors, source, |comm, bucket| comm.broadcast(bucket, root)).await
    }

    /// Gives every rank the parts of `tensors` that the others [own](Self::own). Call it on the
    /// weights after each [sharded](crate::train::Options::sharded) update. Without sharding it does nothing.
    ///
    /// # Cancel safety
    /// It is not safe to cancel: see [Weights](Self#weights).
    pub async fn allgather(&mut self, tensors: &mut [impl AsMut<[T]>]) -> Result<()> {
        self.check_tensors("Gradients::allgather", tensors)?;
        if !self.plan.is_sharded {
            return Ok(());
        }
        self.exchange(tensors, |_, own| own, |comm, bucket| comm.allgather_in_place(bucket)).await
    }

    /// Copies `tensors` into the buckets, makes `call` on each bucket, and copies the results back.
    /// Given a bucket's length and the part that this rank owns, `source` says which part this rank
    /// supplies.
    async fn exchange(
        &mut self,
        tensors: &mut [impl AsMut<[T]>],
        source: impl Fn(usize, Range<usize>) -> Range<usize>,
        call: impl Fn(&mut Comm, SharedBuf<T>) -> Op<SharedBuf<T>>,
    ) -> Result<()> {
        let mut pending = Vec::new();
        for (bucket, layout) in self.buckets.iter_mut().zip(&self.plan.buckets) {
            let mut buffer = bucket.take(&self.comm)?;
            for entry in &layout.entries {
                let part = entry.part(&source(layout.len, layout.own.clone()));
                let values = &tensors[entry.parameter].as_mut()[part.clone()];
                buffer[entry.span.clone()][part].copy_from_slice(values);
            }
            pending.push(call(&mut self.comm, buffer));
        }
        // The flag stays set if this future is dropped.
        let was_dropped = std::mem::replace(&mut self.has_partial_weights, true);
        for (index, pending) in pending.into_iter().enumerate() {
            let buffer = pending.await.inspect_err(|_| self.has_partial_weights = was_dropped)?;
            for entry in &self.plan.buckets[index].entries {
                tensors[entry.parameter].as_mut().copy_from_slice(&buffer[entry.span.clone()]);
            }
            self.buckets[index].put(buffer);
        }
        self.has_partial_weights = false;
        Ok(())
    }

    fn check_tensors(&mut self, call: &str, tensors: &mut [impl AsMut<[T]>]) -> Result<()> {
        let (given, expected) = (tensors.len(), self.progress.len());
        let problem = if self.progress.iter().any(|it| *it != Progress::default()) {
            Some("the buckets hold gradients. Call it after `finish`".into())
        } else if given != expected {
            Some(format!("got {given} tensors for {expected} parameters. Give one for each"))
        } else {
            let mut tensors = tensors.iter_mut().enumerate();
            tensors.find_map(|(parameter, tensor)| {
                self.length_problem(parameter, tensor.as_mut().len())
            })
        };
        problem.map_or(Ok(()), |problem| Err(refuse(&mut self.comm, call, problem)))
    }
}
