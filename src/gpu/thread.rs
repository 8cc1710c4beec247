//! The launch thread, which makes a team's calls to CUDA and NCCL on behalf of the engine.
//!
//! Any CUDA call can block for as long as the GPU is busy, and the engine must stay free to notice
//! a dead peer or a deadline. So each team that uses a GPU has one thread for those calls. The
//! engine sends it *commands*, which are closures over the team's [`Device`]. The thread starts
//! them in order, polls those that wait for the GPU, and wakes the engine when one has finished.
//!
//! When an operation fails, the GPU may still be using its buffers. An [`AbortGuard`] then stops
//! the thread, which aborts NCCL and waits for the GPU, and it quarantines the buffers until then.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, CudaStream};
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::select;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::call::Locations;
use super::communicator::{PendingCommunicator, SharedCommunicator, spawn, team_has_ended};
use super::cuda::{DeferredDrop, DeviceLocation, failure};
use super::device::Device;
use super::timeline::TimelinePoint;
use crate::buffer::Memory;
use crate::engine::progress_thread::WATCH;
use crate::engine::{Doorbell, Source, until};
use crate::error::{Error, Fallible, Fault, Result};
use crate::group::Group;

/// How long the thread spins after a command before it sleeps. Waking it takes about 100 µs.
const SPIN: Duration = Duration::from_millis(1);
/// After that it sleeps for this fraction of the time since the command, up to `LONGEST_SLEEP`.
const SLEEP_DIVISOR: u32 = 16;
const LONGEST_SLEEP: Duration = Duration::from_millis(2);
/// How often an idle thread releases mappings and registrations of buffers that have been freed.
const CLEANUP_INTERVAL: Duration = Duration::from_secs(1);

/// The thread calls a command again and again, until the command returns true.
type Command = Box<dyn FnMut(&SharedDevice) -> bool + Send>;

/// What the thread does between the polls of a command, and until the next command.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Polling {
    Spin,
    /// For calls that the user's thread launches. A spinning thread would slow NCCL down there.
    Sleep,
}

/// The state that the launch thread shares with the engine and with callers that enqueue.
pub(super) struct SharedDevice {
    /// Holds an error before the device is open, if opening failed, and after it has closed.
    device: Mutex<Result<Device>>,
    communicator: Arc<SharedCommunicator>,
    doorbell: Arc<Doorbell>,
    /// Set before anything is done to release the GPU. It publishes no data.
    is_stopped: Arc<AtomicBool>,
    /// The device has closed, so the GPU has finished all of the team's work.
    has_ended: AtomicBool,
    /// A command has finished since the engine last looked.
    has_news: AtomicBool,
    is_engine_asleep: AtomicBool,
    /// An unfinished command has made progress. Only the launch thread uses this.
    has_progressed: AtomicBool,
}

impl SharedDevice {
    pub fn lock(&self) -> Result<MappedMutexGuard<'_, Device>> {
        MutexGuard::try_map(self.device.lock(), |device| device.as_mut().ok())
            .map_err(|closed| closed.as_ref().err().expect("the device is not open").clone())
    }

    /// The device, unless a caller is enqueuing. Waiting for the lock would slow that caller down.
    fn try_lock(&self) -> Option<MappedMutexGuard<'_, Device>> {
        MutexGuard::try_map(self.device.try_lock()?, |device| device.as_mut().ok()).ok()
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Acquire) // pairs with `run`
    }

    /// Stopping releases streams whether or not their work was done, so no result counts after it.
    fn check_running(&self) -> Fallible {
        if self.is_stopped.load(Relaxed) { Err(team_has_ended().into()) } else { Ok(()) }
    }

    /// A command calls this to keep the thread spinning.
    pub fn note_progress(&self) {
        self.has_progressed.store(true, Relaxed);
    }

    /// Makes the engine poll its operations, waking it if it is asleep.
    fn notify_engine(&self) {
        self.has_news.store(true, SeqCst); // this and the next pair with `arm`
        if self.is_engine_asleep.swap(false, SeqCst) {
            self.doorbell.ring();
        }
    }

    /// As `notify_engine`, but also if the engine is not parked because a caller has just left it.
    pub fn wake_engine(&self) {
        self.has_news.store(true, SeqCst); // pairs with `progress`
        self.doorbell.ring();
    }

    fn run(
        &self,
        open: impl FnOnce() -> Result<Device>,
        inbox: mpsc::Receiver<(Polling, Command)>,
    ) {
        // A panic drops the commands, and their futures then report an error.
        let _ = catch_unwind(AssertUnwindSafe(|| {
            *self.device.lock() = open();
            self.serve(inbox);
        }));
        drop(std::mem::replace(&mut *self.device.lock(), Err(team_has_ended())));
        self.has_ended.store(true, Release); // pairs with `has_ended`
        self.wake_engine();
    }

    fn serve(&self, inbox: mpsc::Receiver<(Polling, Command)>) {
        let (mut unfinished, mut active_at) = (Vec::<Command>::new(), Instant::now());
        let (mut polling, mut cleaned_at) = (Polling::Spin, active_at);
        let is_clean = || self.try_lock().is_some_and(|device| !device.holds_users_memory());
        while !self.is_stopped.load(Relaxed) {
            let next = match active_at.elapsed() {
                idle if idle < SPIN && polling == Polling::Spin => inbox.try_recv().ok(),
                _ if unfinished.is_empty() && is_clean() => inbox.recv().ok(),
                _ if unfinished.is_empty() => inbox.recv_timeout(CLEANUP_INTERVAL).ok(),
                idle => inbox.recv_timeout(LONGEST_SLEEP.min(idle.max(SPIN) / SLEEP_DIVISOR)).ok(),
            };
            // New commands come first, so that a shared GPU gets all of them in one time slice.
            if let Some((wanted, mut command)) = next {
                polling = wanted;
                unfinished.extend((!command(self)).then_some(command));
                active_at = Instant::now();
            } else if unfinished.extract_if(.., |command| command(self)).count() > 0
                || self.has_progressed.swap(false, Relaxed)
            {
                active_at = Instant::now();
            } else if unfinished.is_empty() && cleaned_at.elapsed() >= CLEANUP_INTERVAL {
                self.try_lock().iter_mut().for_each(|device| device.release_users_memory());
                cleaned_at = Instant::now();
            } else {
                std::thread::yield_now();
            }
        }
    }
}

/// The engine's handle on the launch thread.
pub(super) struct LaunchThread {
    pub shared: Arc<SharedDevice>,
    /// Where the communicator arrives once the thread has stopped, for the team after `shrink`.
    /// If this has been dropped by then, the communicator is aborted instead.
    pub revoked_communicator: Cell<Option<PendingCommunicator>>,
    /// UCX has been given device memory, so it may let a peer write there even after an abort.
    pub has_used_ucx: Cell<bool>,
    rank: usize,
    commands: mpsc::Sender<(Polling, Command)>,
    /// The memory of failed calls that the GPU may still use. It is kept until the thread has
    /// ended.
    used_by_gpu: RefCell<Vec<Rc<Memory>>>,
    /// The memory of failed calls that peers may still write to. It is kept until the team is
    /// dropped, which happens once all of them have left.
    writable_by_peers: RefCell<Vec<Rc<Memory>>>,
}

impl LaunchThread {
    pub fn start(group: &Group, context: Arc<CudaContext>) -> Fallible<Rc<LaunchThread>> {
        let (context, (communicator, revoked)) =
            (DeferredDrop::new(context), SharedCommunicator::new());
        let shared = Arc::new(SharedDevice {
            device: Mutex::new(Err(team_has_ended())),
            communicator: communicator.into(),
            doorbell: group.executor().alarm.doorbell.clone(),
            is_stopped: Arc::default(),
            has_ended: false.into(),
            has_news: false.into(),
            is_engine_asleep: false.into(),
            has_progressed: false.into(),
        });
        let ((commands, inbox), own, config) =
            (mpsc::channel(), shared.clone(), group.local.config.clone());
        let spawned = spawn(move || {
            let (communicator, is_stopped) = (own.communicator.clone(), own.is_stopped.clone());
            own.run(|| Device::open(&context, config, communicator, is_stopped), inbox)
        });
        spawned.map_err(|error| Fault::system("start a thread", error))?;
        let thread = Rc::new(LaunchThread {
            shared,
            revoked_communicator: Some(revoked).into(),
            has_used_ucx: false.into(),
            rank: group.rank,
            commands,
            used_by_gpu: RefCell::default(),
            writable_by_peers: RefCell::default(),
        });
        group.executor().add_source(thread.clone());
        Ok(thread)
    }

    /// Runs `work` on the thread, after all earlier commands have started. If it fails, the next
    /// [`synchronize`](Self::synchronize) reports that.
    pub fn submit(&self, work: impl FnOnce(&mut Device) -> Fallible + Send + 'static) {
        let mut work = Some(work);
        self.send(Polling::Spin, move |shared| {
            if let Some((mut device, work)) = shared.lock().ok().zip(work.take())
                && device.fault.is_none()
            {
                device.fault = work(&mut device).err();
            }
            true
        });
    }

    /// As [`submit`](Self::submit), for work that goes onto the team's stream.
    pub fn launch(&self, work: impl FnOnce(&mut Device, &CudaStream) -> Fallible + Send + 'static) {
        self.submit(|device| {
            let stream = device.stream();
            work(device, &stream)
        });
    }

    /// As [`submit`](Self::submit), with a result. The command is sent at once, and dropping the
    /// future does not reliably cancel it.
    pub fn call<T: Send + 'static, F: FnOnce(&mut Device) -> Fallible<T> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Fallible<T>> + use<T, F> {
        let mut work = Some(work);
        self.poll(Polling::Spin, move |shared| {
            let mut device = shared.lock()?;
            device.check()?;
            work.take().map(|work| work(&mut device)).transpose()
        })
    }

    /// Calls `look` on the thread until it returns a value or an error, or the future is dropped.
    pub fn poll<
        T: Send + 'static,
        F: FnMut(&SharedDevice) -> Fallible<Option<T>> + Send + 'static,
    >(
        &self,
        polling: Polling,
        mut look: F,
    ) -> impl Future<Output = Fallible<T>> + use<T, F> {
        let (reply, answer) = oneshot::channel();
        let (mut reply, rank) = (Some(reply), self.rank);
        self.send(polling, move |shared| {
            if let Some(found) = look(shared).transpose() {
                let found = found.and_then(|found| shared.check_running().map(|()| found));
                reply.take().map(|reply| reply.send(found));
                shared.notify_engine();
            }
            reply.as_ref().is_none_or(oneshot::Sender::is_canceled)
        });
        async move {
            let found = answer.await.unwrap_or_else(|_| Err(team_has_ended().into()));
            found.map_err(|fault| name_rank(fault, rank))
        }
    }

    /// Ends when the GPU has finished what all earlier commands put on the team's stream.
    pub fn synchronize(&self) -> impl Future<Output = Fallible> + use<> {
        let mut mark = None;
        self.poll(Polling::Spin, move |shared| {
            let mut device = shared.lock()?;
            let mark = match &mark {
                Some(mark) => mark,
                None => mark.insert(device.mark()?),
            };
            Ok(device.has_passed(mark)?.then_some(()))
        })
    }

    /// Waits for the work that was on the streams of owned buffers when their call was made.
    pub async fn wait_for_buffers(&self, locations: &Locations) -> Fallible {
        if locations.iter().all(DeviceLocation::was_ready) {
            return Ok(());
        }
        let locations = locations.clone();
        let ready = self.poll(Polling::Spin, move |_| {
            let is_ready = locations.iter().try_fold(true, |all, it| Ok(all && it.is_ready()?));
            Ok(is_ready.map_err(failure("earlier work on a buffer"))?.then_some(()))
        });
        ready.await
    }

    /// Waits for the user's stream to reach `point`. The engine reads the counter itself. The
    /// thread only wakes a parked engine, and reports a failure of the GPU or of NCCL.
    pub async fn wait_for_point(&self, point: &TimelinePoint) -> Fallible {
        if !point.is_reached() {
            let (watched, mut checked_at) = (point.clone(), Instant::now());
            let reported = self.poll(Polling::Sleep, move |shared| {
                if checked_at.elapsed() > WATCH {
                    shared.communicator.check()?;
                    // A caller that holds the device may be waiting in CUDA for this very point.
                    if let Some(device) = shared.try_lock() {
                        device.check().and_then(|()| device.check_context())?;
                    }
                    checked_at = Instant::now();
                }
                Ok(watched.is_reached().then_some(()))
            });
            let seen = until(|| point.is_reached()).map(Ok);
            select(seen, pin!(reported)).await.factor_first().0?;
        }
        self.shared.check_running()
    }

    /// Ends NCCL's kernels, and makes the thread wait for the GPU, free everything and exit.
    pub fn stop(&self) {
        if !self.shared.is_stopped.swap(true, Relaxed) {
            let communicator = self.shared.communicator.clone();
            // The launch thread would do this too, but it may be blocked behind those kernels.
            let _ = spawn(move || communicator.end());
            self.send(Polling::Sleep, |_| true);
        }
    }

    /// Stops the thread and waits for it. If it ends within `timeout`, the quarantine ends too.
    pub async fn join(&self, group: &Group, timeout: Duration) {
        self.stop();
        select(until(|| self.shared.has_ended()), group.local.after(timeout)).await;
        if self.shared.has_ended() {
            self.used_by_gpu.take();
        }
    }

    pub fn has_quarantined_memory(&self) -> bool {
        !self.used_by_gpu.borrow().is_empty()
    }

    /// A thread that has ended drops the command.
    fn send(&self, polling: Polling, command: impl FnMut(&SharedDevice) -> bool + Send + 'static) {
        let _ = self.commands.send((polling, Box::new(command)));
    }
}

impl Drop for LaunchThread {
    fn drop(&mut self) {
        self.stop();
        // The thread did not end in time, so the GPU may use these buffers for ever.
        std::mem::forget(self.used_by_gpu.take());
    }
}

impl Source for LaunchThread {
    fn progress(&self) -> bool {
        let has_news = &self.shared.has_news;
        has_news.load(Relaxed) && has_news.swap(false, SeqCst)
    }

    fn arm(&self) -> bool {
        self.shared.is_engine_asleep.store(true, SeqCst); // both pair with `notify_engine`
        !self.shared.has_news.load(SeqCst)
    }

    fn disarm(&self) {
        self.shared.is_engine_asleep.store(false, Relaxed);
    }
}

/// Held while an operation has work on the GPU. Unless it has been disarmed, dropping it stops the
/// launch thread and quarantines the buffers that it protects.
pub(super) struct AbortGuard<'a> {
    /// `None` once the guard is disarmed.
    thread: Option<&'a LaunchThread>,
    memory: Option<Rc<Memory>>,
    is_registered: bool,
}

impl<'a> AbortGuard<'a> {
    pub fn new(thread: &'a LaunchThread) -> Self {
        AbortGuard { thread: Some(thread), memory: None, is_registered: false }
    }

    /// From now on the team's stream, or a peer's, may use the buffers of `memory`. If they are
    /// registered with NCCL, peers may also write to them.
    pub fn protect(&mut self, memory: &Rc<Memory>, is_registered: bool) {
        (self.memory, self.is_registered) = (Some(memory.clone()), is_registered);
    }

    pub fn disarm(mut self) {
        self.thread = None;
    }
}

impl Drop for AbortGuard<'_> {
    fn drop(&mut self) {
        let Some(thread) = self.thread else { return };
        if self.is_registered || thread.has_used_ucx.get() {
            thread.writable_by_peers.borrow_mut().extend(self.memory.clone());
        }
        thread.used_by_gpu.borrow_mut().extend(self.memory.take());
        thread.stop();
    }
}

/// All ranks will report this fault, so its message must say on which rank it happened.
pub(super) fn name_rank(mut fault: Box<Fault>, rank: usize) -> Box<Fault> {
    match &mut *fault {
        Fault::Other(Error::Unavailable { problem, .. }) => {
            *problem = format!("as rank {rank} found, {problem}")
        }
        Fault::Other(Error::System { operation, .. }) => {
            *operation = format!("{operation} on rank {rank}")
        }
        _ => {}
    }
    fault
}
