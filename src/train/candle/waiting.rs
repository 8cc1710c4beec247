//! [`WaitMode`]: whether a tensor's collective is awaited, blocked on, or enqueued on its stream.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use candle_core::Result;
use futures::FutureExt;
use parking_lot::Mutex;

use crate::Op;

/// Switches that change how the futures of tensors' collectives get the results of their [`Op`]s.
/// Blocking on such a future from outside would need an executor, and one executor cannot run inside
/// another.
#[derive(Clone, Default)]
pub struct WaitMode(Arc<Mutex<Switches>>);

#[derive(Default)]
struct Switches {
    blocks: bool,
    /// While calls are enqueued, the completions of those that have been.
    completions: Option<Vec<Op<()>>>,
}

impl WaitMode {
    pub fn set_blocking(&self, blocks: bool) {
        self.0.lock().blocks = blocks;
    }

    /// From now on, a call that can be put on its GPU's stream at once is put there, and gives its
    /// buffers back unchecked. So this must be followed by [`confirm`](Self::confirm).
    pub fn enqueue(&self) {
        self.0.lock().completions.get_or_insert_default();
    }

    /// Ends the enqueuing, and waits for the completions of the calls that were enqueued.
    pub fn confirm(&self) -> impl Future<Output = Result<()>> + use<> {
        let (mode, completions) = (self.clone(), self.0.lock().completions.take());
        async move {
            for completion in completions.unwrap_or_default() {
                mode.await_op(completion).await?;
            }
            Ok(())
        }
    }

    /// Enqueues `op`, blocks on it or awaits it, as the switches say.
    pub fn await_op<T>(&self, op: Op<T>) -> impl Future<Output = Result<T>> + use<T> {
        let (mode, mut op) = (self.clone(), Some(self.enqueue_if_asked(op)));
        poll_fn(move |cx| {
            let blocks = mode.0.lock().blocks;
            match op.take_if(|_| blocks) {
                Some(op) => Poll::Ready(Ok(mode.enqueue_if_asked(op).wait()?)),
                None => op.as_mut().expect("it has not ended").poll_unpin(cx).map_err(Into::into),
            }
        })
    }

    fn enqueue_if_asked<T>(&self, op: Op<T>) -> Op<T> {
        let Switches { blocks, completions: Some(completions) } = &mut *self.0.lock() else {
            return op;
        };
        let (op, completion) = op.enqueued_if_prompt(*blocks);
        completions.extend(completion);
        op
    }
}
