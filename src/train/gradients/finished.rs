//! [`Finished`]: the stream of a step's averaged buckets.

use std::fmt;
use std::future::poll_fn;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::Stream;

use super::bucket::Bucket;
use crate::train::Float;
use crate::train::checks::{invalid, refuse};
use crate::train::clipping::{check_limit, clipping, scale, sum_of_squares};
use crate::train::plan::{BucketLayout, BucketPlan, block};
use crate::{Comm, Error, Result};

/// The mean gradient of a parameter, or of this rank's part of it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Piece<'a, T> {
    /// The parameter's place in the registered list.
    pub parameter: usize,
    /// Which of the parameter's elements these are, as [`Gradients::own`](super::Gradients::own)
    /// gives them.
    pub range: Range<usize>,
    /// Their mean over the ranks, in the bucket itself.
    pub gradient: &'a mut [T],
}

/// A stream of a step's buckets, in the order in which they started. Later ones go on meanwhile, so
/// the optimiser can work on each as it comes.
///
/// A parameter for which no rank had a gradient is left out, as it would be on one rank. After an
/// error the stream ends.
///
/// # Dropping
/// Dropping it discards the buckets that it has not given. The peers still get this rank's part.
#[must_use = "the buckets are averaged anyway, but their means and their errors are lost"]
pub struct Finished<'a, T> {
    comm: &'a mut Comm,
    plan: &'a BucketPlan,
    /// The buckets that the stream has not given yet.
    rest: &'a mut [Bucket<T>],
    /// The error of a bucket or of `clip`, which the stream must give in place of any gradient.
    failure: Option<Error>,
}

impl<'a, T: Float> Finished<'a, T> {
    pub(super) fn new(comm: &'a mut Comm, plan: &'a BucketPlan, rest: &'a mut [Bucket<T>]) -> Self {
        Finished { comm, plan, rest, failure: None }
    }

    /// Waits for all buckets, and scales the mean gradient down if its Euclidean norm over all
    /// parameters is above `limit`. Collective.
    ///
    /// The result is the norm before scaling, which has the same bits on every rank. If the norm is
    /// not finite, nothing is scaled: drop the stream to skip the step.
    ///
    /// # Errors
    /// The team's failure, or [`Error::InvalidArgument`] if a bucket has already been taken or
    /// `limit` is not above zero. [`Error::Mismatch`] if the ranks' limits differ.
    ///
    /// # Cancel safety
    /// If it is dropped while it waits for the buckets, it can be called again. If it is dropped
    /// later, the peers may have scaled their gradients, so this rank's stream gives an error.
    pub async fn clip(&mut self, limit: f64) -> Result<f64> {
        let call = "Finished::clip";
        if self.rest.len() != self.plan.buckets.len() {
            return Err(refuse(self.comm, call, "a bucket has been taken already. Clip first"));
        }
        check_limit(self.comm, call, limit)?;
        let mut squares = 0.0;
        for (index, layout) in self.plan.buckets.iter().enumerate() {
            poll_fn(|cx| self.poll_bucket(index, cx)).await?;
            // Even if all ranks have the whole mean, each needs to read only its share.
            let share = block(layout.len, self.comm.rank(), self.comm.size());
            squares += sum_of_squares(&self.rest[index].mean().0[share]);
        }
        // The error is set beforehand, so that it stays if this future is dropped.
        let problem = "it was dropped halfway, so the ranks' gradients may differ. \
                       Await it to its end";
        self.failure = Some(invalid(self.comm, call, problem));
        let clipping = clipping(self.comm, squares, limit).await;
        self.failure = None;
        let (norm, factor) = clipping?;
        if let Some(factor) = factor {
            for (bucket, layout) in self.rest.iter_mut().zip(&self.plan.buckets) {
                scale(&mut bucket.mean().0[layout.own.clone()], factor);
            }
        }
        Ok(norm)
    }

    fn poll_bucket(&mut self, index: usize, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if let Err(error) = ready!(self.rest[index].poll(cx)) {
            self.failure = Some(error);
        }
        Poll::Ready(self.failure.clone().map_or(Ok(()), Err))
    }
}

impl<'a, T: Float> Stream for Finished<'a, T> {
    type Item = Result<Vec<Piece<'a, T>>>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        if this.rest.is_empty() {
            return Poll::Ready(None);
        }
        if let Err(error) = ready!(this.poll_bucket(0, cx)) {
            this.rest = &mut [];
            return Poll::Ready(Some(Err(error)));
        }
        let layout = &this.plan.buckets[this.plan.buckets.len() - this.rest.len()];
        Poll::Ready(this.rest.split_off_first_mut().map(|bucket| Ok(pieces(bucket, layout))))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.rest.len().min(1), Some(self.rest.len()))
    }
}

/// Divides this rank's part of a finished bucket among the parameters that have a gradient.
fn pieces<'a, T: Float>(bucket: &'a mut Bucket<T>, layout: &BucketLayout) -> Vec<Piece<'a, T>> {
    let (mean, present) = bucket.mean();
    let mut own = &mut mean[layout.own.clone()];
    let pieces = layout.entries.iter().zip(present).filter_map(|(entry, &present)| {
        let range = entry.part(&layout.own);
        let gradient = own.split_off_mut(..range.len()).expect("the entries fill the bucket");
        let piece = Piece { parameter: entry.parameter, range, gradient };
        (present != 0 && !piece.range.is_empty()).then_some(piece)
    });
    pieces.collect()
}

impl<T> fmt::Debug for Finished<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Finished").field("left", &self.rest.len()).finish_non_exhaustive()
    }
}
