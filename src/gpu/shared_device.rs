//! The state that a team's [launch thread](super::thread) shares with the engine and with callers
//! that enqueue, and the loop in which that thread runs the engine's commands.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use cudarc::driver::CudaContext;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::communicator::{SharedCommunicator, spawn, team_has_ended};
use super::cuda::free_spare_events;
use super::device::Device;
use super::stream_backend::StreamBackend;
use crate::config::Config;
use crate::engine::{Doorbell, Source};
use crate::error::{Fallible, Result};

/// How long the thread spins after a command before it sleeps. Waking it takes about 100 µs.
const SPIN: Duration = Duration::from_millis(1);
/// After that it sleeps for this fraction of the time since the command, up to `LONGEST_SLEEP`.
const SLEEP_DIVISOR: u32 = 16;
const LONGEST_SLEEP: Duration = Duration::from_millis(2);
/// How often an idle thread releases the registrations of buffers that have been freed.
const CLEANUP_INTERVAL: Duration = Duration::from_secs(1);

/// The thread calls a command again and again, until the command returns true.
pub(super) type Command = Box<dyn FnMut(&SharedDevice) -> bool + Send>;

/// What the thread does between the polls of a command, and until the next command.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Polling {
    Spin,
    /// For calls that the user's thread launches. A spinning thread would slow NCCL down there.
    Sleep,
}

pub(super) struct SharedDevice {
    /// Holds an error before the device is open, if opening failed, and after it has closed.
    device: Mutex<Result<Device>>,
    pub communicator: Arc<SharedCommunicator>,
    kernels: OnceLock<Arc<dyn StreamBackend>>,
    /// A call has been captured, so the GPU may be waiting for a peer while no call is running.
    pub has_graphs: AtomicBool,
    doorbell: Arc<Doorbell>,
    /// Set before anything is done to release the GPU. It publishes no data.
    is_stopped: Arc<AtomicBool>,
    /// The GPU has finished all of the team's work, and gets no more.
    has_finished: AtomicBool,
    /// The device has been freed too.
    has_ended: AtomicBool,
    /// A command has finished since the engine last looked.
    has_news: AtomicBool,
    is_engine_asleep: AtomicBool,
    /// An unfinished command has made progress. Only the launch thread uses this.
    has_progressed: AtomicBool,
}

impl SharedDevice {
    pub fn new(doorbell: Arc<Doorbell>) -> SharedDevice {
        SharedDevice {
            device: Mutex::new(Err(team_has_ended())),
            communicator: Arc::default(),
            kernels: OnceLock::new(),
            has_graphs: false.into(),
            doorbell,
            is_stopped: Arc::default(),
            has_finished: false.into(),
            has_ended: false.into(),
            has_news: false.into(),
            is_engine_asleep: false.into(),
            has_progressed: false.into(),
        }
    }

    /// Gives the team what runs the calls for which the selector chooses `Kernels`.
    pub fn set_kernels(&self, kernels: Arc<dyn StreamBackend>) {
        self.kernels.get_or_init(|| kernels);
    }

    pub fn kernels(&self) -> &dyn StreamBackend {
        &**self.kernels.get().expect("the selector chooses kernels only if the team has them")
    }

    pub fn close_kernels(&self) {
        self.kernels.get().inspect(|kernels| kernels.close());
    }

    /// Ends the team's kernels and NCCL's. Returns false if that has been done before.
    pub fn stop(&self) -> bool {
        let is_first = !self.is_stopped.swap(true, Relaxed);
        if is_first {
            self.kernels.get().inspect(|kernels| kernels.abort());
            let communicator = self.communicator.clone();
            // The launch thread would do this too, but it may be blocked behind those kernels.
            let _ = spawn(move || communicator.end());
        }
        is_first
    }

    pub fn lock(&self) -> Result<MappedMutexGuard<'_, Device>> {
        MutexGuard::try_map(self.device.lock(), |device| device.as_mut().ok())
            .map_err(|closed| closed.as_ref().err().expect("the device is not open").clone())
    }

    /// The device, unless a caller is enqueuing. Waiting for the lock would slow that caller down.
    pub fn try_lock(&self) -> Option<MappedMutexGuard<'_, Device>> {
        MutexGuard::try_map(self.device.try_lock()?, |device| device.as_mut().ok()).ok()
    }

    pub fn has_finished(&self) -> bool {
        self.has_finished.load(Acquire) // pairs with `run`
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Acquire) // pairs with `run`
    }

    /// Stopping releases streams whether or not their work was done, so no result counts after it.
    pub fn check_running(&self) -> Fallible {
        if self.is_stopped.load(Relaxed) { Err(team_has_ended().into()) } else { Ok(()) }
    }

    /// Whether the engine is parked, or about to be. Only the engine may ask.
    pub fn is_engine_asleep(&self) -> bool {
        self.is_engine_asleep.load(Relaxed)
    }

    /// A command calls this to keep the thread spinning.
    pub fn note_progress(&self) {
        self.has_progressed.store(true, Relaxed);
    }

    /// Makes the engine poll its operations, waking it if it is asleep.
    pub fn notify_engine(&self) {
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

    /// The body of the launch thread.
    pub fn run(
        &self,
        (context, config): (&Arc<CudaContext>, Config),
        inbox: mpsc::Receiver<(Polling, Command)>,
    ) {
        let (communicator, is_stopped) = (self.communicator.clone(), self.is_stopped.clone());
        // A panic drops the commands, and their futures then report an error.
        let _ = catch_unwind(AssertUnwindSafe(|| {
            *self.device.lock() = Device::open(context, config, communicator, is_stopped);
            self.serve(inbox);
        }));
        let mut device = std::mem::replace(&mut *self.device.lock(), Err(team_has_ended()));
        let announce = |flag: &AtomicBool| {
            flag.store(true, Release); // pairs with `has_finished` and `has_ended`
            self.wake_engine();
        };
        device.iter_mut().for_each(Device::finish);
        announce(&self.has_finished);
        drop(device);
        self.close_kernels();
        free_spare_events(context);
        announce(&self.has_ended);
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

impl Source for SharedDevice {
    fn progress(&self) -> bool {
        self.has_news.load(Relaxed) && self.has_news.swap(false, SeqCst)
    }

    fn arm(&self) -> bool {
        self.is_engine_asleep.store(true, SeqCst); // both pair with `notify_engine`
        !self.has_news.load(SeqCst)
    }

    fn disarm(&self) {
        self.is_engine_asleep.store(false, Relaxed);
    }
}
