//! The one background thread of the process.
//!
//! The thread runs a single-threaded tokio runtime. For each engine, one task waits for the engine's
//! [alarm](super::Alarm), drives the engine if no other thread does, and ticks its watchdog. The
//! control channels between ranks are tasks of the same runtime. The thread must never block, or all
//! of the process's ranks would fall silent. Work that may block goes to the runtime's blocking pool.

use std::cell::Cell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use futures::channel::oneshot;
use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Builder, Handle};
use tokio::time::{Instant, sleep_until};

use super::{Engine, State};
use crate::os::{self, ForkGeneration};

/// The period of the watchdog, which checks unfinished operations for lateness.
pub(crate) const WATCH: Duration = Duration::from_millis(20);

/// The thread ends when this is dropped, and the drop waits for that. So the last `Arc` of it must
/// never be dropped under an engine's lock.
pub(crate) struct ProgressThread {
    pub runtime: Handle,
    thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    generation: ForkGeneration,
}

/// How long an idle blocking thread waits for more work. At its end, the progress thread waits as long
/// for blocking threads that are still in a user's code.
const KEEP_ALIVE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Application,
    ProgressThread,
    Blocking,
}

thread_local!(static ROLE: Cell<Role> = const { Cell::new(Role::Application) });

/// Whether this thread is the progress thread, which must not wait for anything.
pub(crate) fn is_current() -> bool {
    ROLE.get() == Role::ProgressThread
}

/// Runs `work`, which may block: in the blocking pool if this is the progress thread, or else here.
pub(crate) fn keep_off(work: impl FnOnce() + Send + 'static) {
    // Without a runtime the progress thread is ending, and has nothing left to watch.
    match is_current().then(Handle::try_current) {
        Some(Ok(runtime)) => {
            let work: Box<dyn FnOnce() + Send> = Box::new(work);
            // Tokio panics if it can start no thread, and keeps the work for the next one.
            let _ = catch_unwind(AssertUnwindSafe(|| runtime.spawn_blocking(work)));
        }
        _ => work(),
    }
}

impl ProgressThread {
    /// The running thread, or a new one if there is none.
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
        let (hand_over, handle) = oneshot::channel();
        // The runtime is built on its own thread, as it may not be dropped inside the caller's.
        let thread = std::thread::Builder::new().name("unisono".into()).spawn(move || {
            ROLE.set(Role::ProgressThread);
            let mut builder = Builder::new_current_thread();
            builder.thread_name("unisono-blocking").thread_keep_alive(KEEP_ALIVE);
            builder.on_thread_start(|| ROLE.set(Role::Blocking));
            match builder.enable_io().enable_time().build() {
                Ok(runtime) => {
                    super::budget::learn_task_wakers(&runtime);
                    let _ = hand_over.send(Ok(runtime.handle().clone()));
                    let _ = runtime.block_on(stopped);
                    runtime.shutdown_timeout(KEEP_ALIVE);
                }
                Err(error) => drop(hand_over.send(Err(error))),
            }
        })?;
        let runtime = super::block_on(handle).map_err(io::Error::other)??;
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
            if ROLE.get() == Role::Application {
                let _ = thread.join();
            }
        }
    }
}

impl<S> Engine<S> {
    /// The progress thread's task for this engine.
    pub(crate) fn progress_task(
        self: Arc<Self>,
        progress_thread: &ProgressThread,
    ) -> io::Result<impl Future<Output = ()> + use<S>>
    where
        S: State,
    {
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
                has_more = self.handle_wakeup(&mut watched_at);
                if has_more {
                    // Linux often wakes a thread on a busy CPU, and takes milliseconds to move it to
                    // an idle one. The caller's computation would stand still meanwhile.
                    os::move_off_cpu(self.alarm.callers_cpu.load(Relaxed));
                }
            }
        })
    }

    /// Handles one wake-up. Returns whether there is more to do at once.
    fn handle_wakeup(&self, watched_at: &mut Option<Instant>) -> bool
    where
        S: State,
    {
        let had_event = self.alarm.acknowledge();
        let now = Instant::now();
        let elapsed = now - *watched_at.get_or_insert(now);
        // If only the timer has expired, a thread that holds the lock is left alone. That thread sets
        // the alarm again when it unlocks.
        let must_lock = had_event || elapsed >= WATCH;
        self.alarm.adapt(false);
        let core = if must_lock { Some(self.core.lock()) } else { self.core.try_lock() };
        let Some(mut core) = core.map(|core| self.locked(core)) else { return false };
        core.is_progress_thread = true;
        if elapsed >= WATCH {
            // Time during which this process was itself stopped is not held against its peers.
            core.state.watch(elapsed.min(25 * WATCH));
            *watched_at = Some(now);
        }
        let has_more = core.progress(had_event);
        if !core.executor.is_busy() {
            *watched_at = None;
        }
        has_more
    }
}
