//! [`Finished`]: a step's buckets as they come back.

use std::fmt;
use std::future::poll_fn;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::{FutureExt, Stream};

use super::Float;
use super::checks::{invalid, refuse};
use super::clipping::{check_limit, clipping, sum_of_squares};
use super::gradients::Bucket;
use super::plan::{Layout, Plan, block};
use crate::{Comm, Error, Result};

/// The mean gradient of a parameter, or of this rank's part of it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Piece<'a, T> {
    /// The parameter's place in the registered list.
    pub parameter: usize,
    /// Which of its elements these are: [`Gradients::own`](super::Gradients::own).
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
    plan: &'a Plan,
    /// Those that have not been given yet.
    rest: &'a mut [Bucket<T>],
    /// What `clip` failed with.
    failure: Option<Error>,
}

impl<'a, T: Float> Finished<'a, T> {
    pub(super) fn new(comm: &'a mut Comm, plan: &'a Plan, rest: &'a mut [Bucket<T>]) -> Self {
        Finished { comm, plan, rest, failure: None }
    }

    /// Waits for all buckets, and scales the mean gradient down if its Euclidean norm over all
    /// parameters is above `limit`. Collective.
    ///
    /// It returns the norm before scaling, which has the same bits on every rank. If that is not
    /// finite, nothing is scaled: drop the stream to skip the step.
    ///
    /// # Errors
    /// The team's failure, or [`Error::InvalidArgument`] if a bucket has already been taken or
    /// `limit` is not above zero. [`Error::Mismatch`] if the ranks' limits differ.
    ///
    /// # Dropping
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
            poll_fn(|cx| self.poll_home(index, cx)).await?;
            // Even where all ranks have the whole mean, each need read only its share.
            let share = block(layout.len, self.comm.rank(), self.comm.size());
            squares += sum_of_squares(&self.rest[index].mean().0[share]);
        }
        // The error stays if this future is dropped.
        let problem = "it was dropped halfway, so the ranks' gradients may differ. \
                       Await it to its end";
        self.failure = Some(invalid(self.comm, call, problem));
        let clipping = clipping(self.comm, squares, limit).await;
        self.failure = None;
        let (norm, factor) = clipping?;
        if let Some(factor) = factor {
            for (bucket, layout) in self.rest.iter_mut().zip(&self.plan.buckets) {
                let own = &mut bucket.mean().0[layout.own.clone()];
                own.iter_mut().for_each(|value| *value = T::nearest(value.widen() * factor));
            }
        }
        Ok(norm)
    }

    fn poll_home(&mut self, index: usize, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let bucket = &mut self.rest[index];
        if let Bucket::Away(mean) = bucket {
            let mean = ready!(mean.poll_unpin(cx));
            *bucket = mean.map(Bucket::Home).unwrap_or_else(|error| {
                self.failure = Some(error);
                Bucket::Missing
            });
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
        if let Err(error) = ready!(this.poll_home(0, cx)) {
            this.rest = &mut [];
            return Poll::Ready(Some(Err(error)));
        }
        let layout = &this.plan.buckets[this.plan.buckets.len() - this.rest.len()];
        Poll::Ready(this.rest.split_off_first_mut().map(|bucket| Ok(bucket.pieces(layout))))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.rest.len().min(1), Some(self.rest.len()))
    }
}

impl<T: Float> Bucket<T> {
    fn mean(&mut self) -> (&mut [T], &[u8]) {
        let Bucket::Home((mean, present)) = self else { unreachable!("it has been awaited") };
        (mean, present)
    }

    fn pieces(&mut self, layout: &Layout) -> Vec<Piece<'_, T>> {
        let (mean, present) = self.mean();
        let mut own = &mut mean[layout.own.clone()];
        let pieces = layout.members.iter().zip(present).filter_map(|(member, &present)| {
            let range = member.part(&layout.own);
            let gradient = own.split_off_mut(..range.len()).expect("the members fill the bucket");
            let piece = Piece { parameter: member.parameter, range, gradient };
            (present != 0 && !piece.range.is_empty()).then_some(piece)
        });
        pieces.collect()
    }
}

impl<T> fmt::Debug for Finished<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Finished").field("left", &self.rest.len()).finish_non_exhaustive()
    }
}
