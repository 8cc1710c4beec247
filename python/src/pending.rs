//! The calls of a team that nobody has been seen to wait for.
//!
//! Users drop `Work`s, and rely on a later `barrier`. So the team keeps each unfinished call, and its
//! later calls *retire* those that have ended: they copy staged results back, and let tensors go.

use std::collections::VecDeque;
use std::sync::Arc;

use pyo3::prelude::*;

use crate::call::Call;
use crate::waiting::Lock;

pub struct Pending(Lock<Queue>);

#[derive(Default)]
struct Queue {
    calls: VecDeque<Arc<Call>>,
    /// The length at which all calls are looked at. Otherwise only the oldest are, and one message that
    /// never comes would hold up the rest.
    next_sweep: usize,
}

/// The calls before a barrier, which have their results once the barrier has succeeded.
pub struct EarlierCalls {
    pub pending: Arc<Pending>,
    /// The CUDA event behind all that those calls have put on the side stream.
    pub side_event: Option<Py<PyAny>>,
}

impl EarlierCalls {
    pub fn deliver(&self, py: Python) -> PyResult<()> {
        self.pending.retire(py, true)?;
        self.side_event.iter().try_for_each(|it| it.call_method0(py, "synchronize").map(drop))
    }
}

impl Pending {
    pub fn new() -> Pending {
        Pending(Lock::new(Queue::default()))
    }

    pub fn push(&self, py: Python, call: Arc<Call>) -> PyResult<()> {
        self.0.lock(py)?.calls.push_back(call);
        Ok(())
    }

    /// Retires the oldest calls if they have ended, or if `is_thorough`, all that have.
    pub fn retire(&self, py: Python, is_thorough: bool) -> PyResult<()> {
        let (mut queue, mut ended) = (self.0.lock(py)?, Vec::new());
        if is_thorough || queue.calls.len() > queue.next_sweep {
            // Finding that out can be interrupted, so the calls stay in the queue meanwhile.
            let mut unfinished = Vec::new();
            for call in &queue.calls {
                let has_ended = if is_thorough { call.check_ended(py)? } else { call.has_ended() };
                if has_ended { &mut ended } else { &mut unfinished }.push(call.clone());
            }
            (queue.next_sweep, queue.calls) = (2 * unfinished.len() + 16, unfinished.into());
        }
        while let Some(call) = queue.calls.pop_front_if(|it| it.has_ended()) {
            ended.push(call);
        }
        drop(queue);
        // The call that this thread is making has nothing to do with a copy that fails. If the older
        // call is ever waited for, it tries the copy again and raises the error there.
        for error in ended.iter().filter_map(|call| call.retire(py).err()) {
            if !error.is_instance_of::<pyo3::exceptions::PyException>(py) {
                return Err(error);
            }
            error.write_unraisable(py, None);
        }
        Ok(())
    }

    /// Takes the outcomes of the calls that have ended, so that a failure becomes known. This needs
    /// no GIL, and leaves the calls in place, because dropping their tensors would.
    pub fn collect(&self) {
        self.0.try_lock().iter().flat_map(|it| &it.calls).for_each(|call| _ = call.has_ended());
    }

    /// Gives up the unfinished receives. Returns whether all calls have now ended.
    pub fn cancel_receives(&self, py: Python) -> PyResult<bool> {
        let calls = self.0.lock(py)?.calls.clone();
        calls.iter().try_fold(true, |all, call| Ok(call.cancel_receive(py)? && all))
    }
}
