//! [`Request`]: the untyped half of an [`Op`](super::Op), which is compiled once.

use std::sync::Arc;
use std::task::Waker;
use std::thread;
use std::time::Duration;

use crate::buffer::KeepAlive;
use crate::engine::{AnyOutput, Engine, RequestId, Turn};
use crate::error::Error;
use crate::p2p::{Delivery, Receipt};
use crate::team::RankContext;

/// A caller's handle on an operation that has been issued. It has no destructor: its owner must
/// take the outcome or detach.
pub(super) enum Request {
    Running(Arc<Engine<RankContext>>, RequestId),
    /// The operation has failed, but a transfer that cannot be cancelled still uses its buffers. The
    /// engine keeps the request until the buffers have been handed over.
    Draining(Arc<Engine<RankContext>>, RequestId, Box<Error>),
    Ended(Result<AnyOutput, Box<Error>>),
    /// A receive that finished on the fast path.
    Received(Arc<Engine<RankContext>>, UnseenMessage),
    /// The outcome has been taken, or the call finished on the fast path.
    Finished,
}

/// A message that is in the caller's buffer, and goes back to its team if the `Op` is dropped.
pub(super) struct UnseenMessage {
    /// The team's id. Its key may be another team's by the time of the drop.
    pub team: u64,
    pub receipt: Receipt,
    /// The address of the buffer, which the `Op` holds.
    pub data: usize,
}

impl Request {
    pub fn failed(error: Error) -> Request {
        Request::Ended(Err(error.into()))
    }

    /// Where the operation is, unless it is known to have ended. In a forked child it ends here.
    pub fn running(&mut self) -> Option<(&Engine<RankContext>, RequestId)> {
        if matches!(self, Request::Running(engine, _) if engine.generation.is_inherited()) {
            *self = Request::failed(Error::forked());
        }
        let Request::Running(engine, id) = self else { return None };
        Some((engine, *id))
    }

    pub fn is_finished(&self) -> bool {
        let Request::Running(engine, id) = self else { return true };
        engine.generation.is_inherited()
            || engine.drive(|core| core.executor.requests.is_complete(*id))
    }

    /// What a receive that has succeeded knows about its message.
    #[inline]
    pub fn receipt(&self) -> Option<Receipt> {
        match self {
            Request::Ended(Ok(Some(output))) => Some(output.downcast_ref::<Delivery>()?.receipt),
            _ => None,
        }
    }

    pub fn set_deadline(&mut self, deadline: Duration) {
        if let Some((engine, id)) = self.running() {
            engine.drive(|core| core.executor.requests.set_deadline(id, deadline));
        }
    }

    /// Takes a turn at driving the engine. The call's borrowed buffers must still be alive, as they
    /// are for as long as its `Op` is.
    pub fn advance(&mut self, waker: &Waker) -> Turn {
        let Some((engine, id)) = self.running() else { return Turn::Complete };
        let polled = engine.drive(|core| match core.poll(id, waker) {
            // SAFETY: the `Op` that owns this request holds the borrows.
            Turn::Complete => Ok(unsafe { core.executor.requests.take_outcome(id) }),
            turn => Err(turn),
        });
        *self = match (polled, &*self) {
            (Err(turn), _) => return turn,
            (Ok((Err(error), true)), Request::Running(engine, _)) => {
                Request::Draining(engine.clone(), id, error)
            }
            (Ok((outcome, _)), _) => Request::Ended(outcome),
        };
        Turn::Complete
    }

    /// Blocks this thread until the operation has ended.
    ///
    /// This is not an executor's `block_on`, because it must also work inside one, and must not
    /// spend a tokio task's budget.
    pub fn wait(&mut self) {
        let mut waker = None;
        loop {
            match self.advance(waker.as_ref().unwrap_or(Waker::noop())) {
                Turn::Complete => return,
                Turn::Yield => {}
                Turn::Sleep if waker.is_some() => thread::park(),
                Turn::Sleep => waker = Some(crate::engine::thread_waker()),
            }
        }
    }

    /// The outcome of an operation that has ended. If a transfer still uses the buffers, `give_up`
    /// is called, and the engine keeps what that returns.
    pub fn take_outcome(
        &mut self,
        give_up: &mut dyn FnMut() -> Vec<KeepAlive>,
    ) -> Result<AnyOutput, Box<Error>> {
        if let Request::Draining(..) = self {
            self.detach(give_up());
        }
        match std::mem::replace(self, Request::Finished) {
            Request::Ended(outcome) => outcome,
            Request::Draining(_, _, error) => Err(error),
            _ => panic!("an Op was polled after it had finished"),
        }
    }

    /// Gives back a message that the fast path has received. Its buffer must still be in the `Op`.
    pub fn return_message(&self) {
        if let Request::Received(engine, UnseenMessage { team, receipt, data }) = self
            && !engine.generation.is_inherited()
        {
            let data = std::ptr::with_exposed_provenance::<u8>(*data);
            // SAFETY: the receive has written so many bytes there, and nothing has touched them since.
            let data = unsafe { std::slice::from_raw_parts(data, receipt.len) }.to_vec();
            engine.update(|context| {
                context.teams.by_id(*team).inspect(|team| team.messages.take_back(*receipt, data));
            });
        }
    }

    /// Lets the operation go on without this handle. The engine keeps `buffers` until it ends.
    pub fn detach(&self, buffers: Vec<KeepAlive>) {
        if let Request::Running(engine, id) | Request::Draining(engine, id, _) = self
            && !engine.generation.is_inherited()
        {
            engine.drive(|core| core.detach(*id, buffers));
        }
    }
}
