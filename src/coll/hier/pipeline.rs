//! The pipeline in which the three phases of a hierarchical collective overlap.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use futures::future::{TryMaybeDone, try_maybe_done};

use crate::error::Fallible;

/// The most segments that are between hosts at a time. An algorithm leaves the link idle while it
/// waits for a step to end, so it takes several segments to keep both directions busy.
pub(crate) const DEPTH: usize = 4;

/// Takes each of `count` segments through three phases. Up to `depth` segments are `between` hosts
/// at once. Meanwhile the host prepares the next segment and finishes the oldest, and all of its
/// ranks do so in the same order. So at most `depth + 1` consecutive segments are in the pipeline.
pub(crate) async fn pipeline(
    (count, depth): (usize, usize),
    before: impl AsyncFn(usize) -> Fallible,
    between: impl AsyncFn(usize) -> Fallible,
    after: impl AsyncFn(usize) -> Fallible,
) -> Fallible {
    let mut under_way = UnderWay(VecDeque::new());
    let depth = depth.min(count);
    for segment in 0..count + depth {
        if segment < count {
            under_way.alongside(before(segment)).await?;
        }
        if segment >= depth {
            under_way.finish_oldest().await?;
        }
        if segment < count {
            under_way.0.push_back(Box::pin(try_maybe_done(between(segment))));
        }
        if segment >= depth {
            under_way.alongside(after(segment - depth)).await?;
        }
    }
    Ok(())
}

/// The segments that are between hosts, oldest first.
struct UnderWay<F: Future<Output = Fallible>>(VecDeque<Pin<Box<TryMaybeDone<F>>>>);

impl<F: Future<Output = Fallible>> UnderWay<F> {
    /// Awaits `work`, and advances the segments meanwhile.
    async fn alongside(&mut self, work: impl Future<Output = Fallible>) -> Fallible {
        let mut work = pin!(work);
        poll_fn(|cx| {
            self.advance(cx)?;
            work.as_mut().poll(cx)
        })
        .await
    }

    async fn finish_oldest(&mut self) -> Fallible {
        let oldest = self.0.pop_front().expect("a segment is under way");
        let mut oldest = pin!(oldest);
        poll_fn(|cx| {
            let outcome = oldest.as_mut().poll(cx)?;
            self.advance(cx)?;
            outcome.map(Ok)
        })
        .await
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Fallible {
        self.0.iter_mut().try_for_each(|segment| match segment.as_mut().poll(cx) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => Ok(()),
        })
    }
}
