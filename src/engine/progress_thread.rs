//! The one background thread of the process. It sleeps in one epoll, tends the engines that no
//! task is driving, and runs the connections between ranks.

use std::cell::Cell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use futures::channel::oneshot;
use parking_lot::Mutex;
use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Builder, Handle};
use tokio::time::{Instant, sleep_until};

use super::{Engine, State};
use crate::os::ForkGeneration;

/// How often unfinished operations are checked for lateness.
pub(crate) const WATCH: Duration = Duration::from_millis(20);

/// A share in the thread, which ends with the last one. Never drop it under an engine's lock.
pub(crate) struct ProgressThread {
    pub runtime: Handle,
    thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    generation: ForkGeneration,
}

/// How long a blocking thread stays for more work, and how long the progress thread waits at its end for
/// those that are still in a user's code.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Users,
    ProgressThread,
    Blocking,
}

thread_local!(static ROLE: Cell<Role> = const { Cell::new(Role::Users) });

/// Whether this thread is the progress thread, which must not wait for anything.
pub(crate) fn is_current() -> bool {
    ROLE.get() == Role::ProgressThread
}

/// Runs `work`, which may block, on this thread unless that is the progress thread.
pub(crate) fn keep_off(work: impl FnOnce() + Send + 'static) {
    // Without a runtime the progress thread is ending, and has nothing left to watch.
    match is_current().then(Handle::try_current) {
        Some(Ok(runtime)) => {
            // Tokio panics if it can start no thread, and keeps the work for the next one.
            let _ = catch_unwind(AssertUnwindSafe(|| runtime.spawn_blocking(work)));
        }
        _ => work(),
    }
}

impl ProgressThread {
    pub fn get() -> io::Result<Arc<ProgressThread>> {
        static RUNNING: Mutex<Weak<ProgressThread>> = Mutex::new(Weak::new());
        let mut running = RUNNING.lock();
        if let Some(progress_thread) = running.upgrade().filter(|it| !it.generation.is_inherited())
        {
            return Ok(progress_thread);
        }
        let progress_thread = Arc::new(ProgressThread::start()?);
        *running = Arc::downgrade(&progress_thread);
        Ok(progress_thread)
    }

    fn start() -> io::Result<ProgressThread> {
        let (stop, stopped) = oneshot::channel();
        let (hand_over, handle) = std::sync::mpsc::channel();
        // The runtime is built on its own thread, as it may not be dropped inside the caller's.
        let thread = std::thread::Builder::new().name("unisono".into()).spawn(move || {
            ROLE.set(Role::ProgressThread);
            let mut builder = Builder::new_current_thread();
            builder.thread_name("unisono-blocking").thread_keep_alive(LINGER);
            builder.on_thread_start(|| ROLE.set(Role::Blocking));
            match builder.enable_io().enable_time().build() {
                Ok(runtime) => {
                    super::budget::learn_task_wakers(&runtime);
                    let _ = hand_over.send(Ok(runtime.handle().clone()));
                    let _ = runtime.block_on(stopped);
                    runtime.shutdown_timeout(LINGER);
                }
                Err(error) => drop(hand_over.send(Err(error))),
            }
        })?;
        let runtime = handle.recv().map_err(io::Error::other)??;
        Ok(ProgressThread {
            runtime,
            thread: Some((stop, thread)),
            generation: ForkGeneration::here(),
        })
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        if self.generation.is_inherited() {
            std::mem::forget(self.thread.take());
        } else if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            if ROLE.get() == Role::Users {
                let _ = thread.join();
            }
        }
    }
}

impl<S: State> Engine<S> {
    /// The progress thread's task for this engine.
    pub fn tend(
        self: Arc<Self>,
        progress_thread: &ProgressThread,
    ) -> io::Result<impl Future<Output = ()> + use<S>> {
        let _inside = progress_thread.runtime.enter();
        // SAFETY: an alarm owns its descriptor, and never changes it.
        let alarm =
            unsafe { AsyncFd::register_with_interest(self.alarm.clone(), Interest::READABLE) }?;
        Ok(async move {
            let mut watched_at = None::<Instant>;
            let mut has_more = false;
            loop {
                let next_watch = watched_at.map(|at| at + WATCH);
                tokio::select! {
                    biased;
                    () = tokio::task::yield_now(), if has_more => {}
                    Ok(mut ready) = alarm.readable(), if !has_more => ready.clear_ready(),
                    () = sleep_until(next_watch.unwrap_or_else(Instant::now)), if next_watch.is_some() => {}
                    else => return,
                }
                has_more = self.look(&mut watched_at);
                if has_more {
                    step_aside_from(self.alarm.callers_cpu.load(Relaxed));
                }
            }
        })
    }

    /// Returns whether there is more to do at once.
    fn look(&self, watched_at: &mut Option<Instant>) -> bool {
        let was_rung = self.alarm.acknowledge();
        let now = Instant::now();
        let elapsed = now - *watched_at.get_or_insert(now);
        // On a mere tick, a thread that holds the lock is left alone: it sets the alarm again.
        let must_look = was_rung || elapsed >= WATCH;
        self.alarm.adapt(false);
        let core = if must_look { Some(self.core.lock()) } else { self.core.try_lock() };
        let Some(mut core) = core.map(|core| self.locked(core)) else { return false };
        core.is_watched = true;
        if elapsed >= WATCH {
            // Time during which this process was itself stopped is not held against its peers.
            core.state.watch(elapsed.min(25 * WATCH));
            *watched_at = Some(now);
        }
        let has_more = core.help(was_rung);
        if !core.executor.is_busy() {
            *watched_at = None;
        }
        has_more
    }
}

/// Linux often wakes a thread on a busy CPU, and takes milliseconds to move it to an idle one. The
/// caller's computation, or its runtime's other tasks, would stand still meanwhile.
fn step_aside_from(cpu: usize) {
    if sched_getcpu() == cpu
        && let Ok(allowed) = sched_getaffinity(None)
        && allowed.count() > 1
    {
        let mut others = allowed;
        others.unset(cpu);
        // If it fails, the thread stays where it may be.
        let _ = sched_setaffinity(None, &others).and_then(|()| sched_setaffinity(None, &allowed));
    }
}
