//! Taking part in tokio's cooperative scheduling, without depending on it.
//!
//! Tokio gives a task a budget of 128 operations for each poll, so that a loop of operations that
//! are ready at once cannot starve the other tasks. The budget is renewed only when the task returns
//! to the runtime. A task that waits in `futures::executor::block_on`, or that spins on
//! `now_or_never`, never does. So a future here yields at most once for a spent budget, and then
//! goes on regardless.

use std::future::poll_fn;
use std::pin::pin;
use std::ptr;
use std::sync::OnceLock;
use std::task::{Context, Poll, RawWakerVTable};

use tokio::runtime::Runtime;
use tokio::task::coop;

/// The vtable, which is what all wakers of tokio's tasks have in common.
static TASK_VTABLE: OnceLock<&'static RawWakerVTable> = OnceLock::new();

/// Learns from a task on `runtime` how to recognise the waker of any tokio task.
pub(super) fn learn_task_wakers(runtime: &Runtime) {
    let task = runtime.spawn(poll_fn(|cx| Poll::Ready(cx.waker().vtable())));
    if let Ok(vtable) = runtime.block_on(task) {
        TASK_VTABLE.get_or_init(|| vtable);
    }
}

/// Whether one future has already yielded for a spent budget.
#[derive(Default)]
pub(crate) struct Cooperation {
    has_yielded: bool,
}

impl Cooperation {
    /// Calls `poll`, unless the task must yield first. A result that is ready costs one unit.
    #[inline(always)]
    pub fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let unit = coop::poll_proceed(cx);
        if unit.is_pending() && !std::mem::replace(&mut self.has_yielded, true) {
            wake_unless_a_task(cx);
            return Poll::Pending;
        }
        let polled = poll(cx);
        if let (Poll::Ready(unit), Poll::Ready(_)) = (&unit, &polled) {
            unit.made_progress();
        }
        polled
    }
}

/// Has the task polled again after its runtime has seen to timers, sockets and other tasks.
/// A direct wake-up would put the task before tokio's timers. Outside tokio it is woken directly.
///
/// The wake-up never comes inside a nested `block_on`, so the caller must arrange for another.
pub(crate) fn yield_to_runtime(cx: &mut Context<'_>) {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
}

/// Yields once, and is woken on any executor.
pub(crate) fn yield_now() -> impl Future<Output = ()> {
    let mut has_yielded = false;
    poll_fn(move |cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        yield_to_runtime(cx);
        wake_unless_a_task(cx);
        Poll::Pending
    })
}

/// Tokio wakes a future that has yielded once the task is back in the runtime. That is certain to
/// happen only if the waker is the task's own, so any other is woken now.
#[cold]
fn wake_unless_a_task(cx: &Context<'_>) {
    if !TASK_VTABLE.get().is_some_and(|&vtable| ptr::eq(vtable, cx.waker().vtable())) {
        cx.waker().wake_by_ref();
    }
}
