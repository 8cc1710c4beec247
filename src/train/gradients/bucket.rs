//! [`Bucket`]: the memory of one bucket, which a collective owns while it runs.

use std::task::{Context, Poll, ready};

use futures::FutureExt;
use futures::future::BoxFuture;

use crate::{Comm, Element, Result, SharedBuf};

/// A bucket's mean, and for each of its entries whether any rank had a gradient.
pub(super) type Mean<T> = (SharedBuf<T>, Vec<u8>);

pub(super) struct Bucket<T> {
    /// The elements in the buffer, with the padding that makes all ranks' shards equal.
    len: usize,
    state: State<T>,
}

enum State<T> {
    Idle(Mean<T>),
    InFlight(BoxFuture<'static, Result<Mean<T>>>),
    /// The memory has been taken out, or went with a collective that failed.
    Missing,
}

impl<T: Element> Bucket<T> {
    pub fn new(comm: &Comm, len: usize) -> Result<Self> {
        Ok(Bucket { len, state: State::Idle((comm.alloc(len)?, Vec::new())) })
    }

    /// Takes the memory out. If the bucket is still in flight because nobody awaited it, the old
    /// memory is left to the detached collective, and new memory is allocated.
    pub fn take(&mut self, comm: &Comm) -> Result<SharedBuf<T>> {
        if let State::Idle((buffer, _)) = std::mem::replace(&mut self.state, State::Missing) {
            return Ok(buffer);
        }
        comm.alloc(self.len)
    }

    pub fn put(&mut self, buffer: SharedBuf<T>) {
        self.state = State::Idle((buffer, Vec::new()));
    }

    /// The memory, for a new step's gradients. It is allocated anew as for [`take`](Self::take).
    pub fn memory(&mut self, comm: &Comm) -> Result<&mut [T]> {
        let buffer = self.take(comm)?;
        self.put(buffer);
        Ok(self.mean().0)
    }

    /// Keeps the collective that has been given the memory.
    pub fn start(&mut self, mean: BoxFuture<'static, Result<Mean<T>>>) {
        self.state = State::InFlight(mean);
    }

    /// Waits for the collective, if one is in flight. An error is given only once.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if let State::InFlight(mean) = &mut self.state {
            let mean = ready!(mean.poll_unpin(cx));
            self.state = State::Missing;
            self.state = State::Idle(mean?);
        }
        Poll::Ready(Ok(()))
    }

    /// The [`Mean`], once [`poll`](Self::poll) has succeeded.
    pub fn mean(&mut self) -> (&mut [T], &[u8]) {
        let State::Idle((mean, present)) = &mut self.state else { unreachable!("not awaited") };
        (mean, present)
    }
}
