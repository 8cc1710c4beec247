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
use std::pin::pin;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, CudaStream};
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::select;

use super::call::Locations;
use super::communicator::{spawn, team_has_ended};
use super::cuda::{DeferredDrop, DeviceLocation, failure};
use super::device::Device;
use super::shared_device::Command;
pub(super) use super::shared_device::{Polling, SharedDevice};
use super::timeline::TimelinePoint;
use crate::buffer::Memory;
use crate::engine::progress_thread::WATCH;
use crate::engine::{Source, until};
use crate::error::{Error, Fallible, Fault};
use crate::group::Group;

/// How often an engine that does not park looks at a point before the launch thread does too.
const UNWATCHED_LOOKS: u32 = 1 << 14;

/// The engine's handle on the launch thread.
pub(super) struct LaunchThread {
    pub shared: Arc<SharedDevice>,
    /// UCX has been given device memory, so it may let a peer write there even after an abort.
    pub has_used_ucx: Cell<bool>,
    group: Rc<Group>,
    commands: mpsc::Sender<(Polling, Command)>,
    /// The memory of failed calls that the GPU may still use. It is kept until the thread has
    /// ended.
    used_by_gpu: RefCell<Vec<Rc<Memory>>>,
    /// The memory of failed calls that peers may still write to. It is kept until the team is
    /// dropped, which happens once all of them have left.
    writable_by_peers: RefCell<Vec<Rc<Memory>>>,
}

impl LaunchThread {
    pub fn start(group: &Rc<Group>, context: Arc<CudaContext>) -> Fallible<Rc<LaunchThread>> {
        let shared = Arc::new(SharedDevice::new(group.executor().alarm.doorbell.clone()));
        let (context, config) = (DeferredDrop::new(context), group.local.config.clone());
        let ((commands, inbox), own) = (mpsc::channel(), shared.clone());
        let spawned = spawn(move || own.run((&context, config), inbox));
        spawned.map_err(|error| Fault::system("start a thread", error))?;
        let thread = Rc::new(LaunchThread {
            shared,
            has_used_ucx: false.into(),
            group: group.clone(),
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
        let (mut reply, rank) = (Some(reply), self.group.rank);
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
        self.watch_point(point, Polling::Sleep).await
    }

    /// As [`wait_for_point`](Self::wait_for_point), with a choice of what the thread does meanwhile.
    pub async fn watch_point(&self, point: &TimelinePoint, polling: Polling) -> Fallible {
        // Waking the thread takes longer than a short call, so it is left alone for a start.
        let looks = Cell::new(0);
        let needs_thread =
            || self.shared.is_engine_asleep() || looks.replace(looks.get() + 1) > UNWATCHED_LOOKS;
        until(|| point.is_reached() || needs_thread()).await;
        if !point.is_reached() {
            let (watched, mut checked_at) = (point.clone(), Instant::now());
            let reported = self.poll(polling, move |shared| {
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

    /// Ends the team's kernels, and makes the thread wait for the GPU, free everything and exit.
    pub fn stop(&self) {
        if self.shared.stop() {
            self.send(Polling::Sleep, |_| true);
        }
    }

    /// Stops the thread and waits until it `has_come_so_far`. If the GPU finishes within `timeout`,
    /// the quarantine ends.
    pub async fn join(&self, has_come_so_far: fn(&SharedDevice) -> bool, timeout: Duration) {
        self.stop();
        select(until(|| has_come_so_far(&self.shared)), self.group.local.after(timeout)).await;
        if self.shared.has_finished() {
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
        // A replayed graph has no operation whose failure would stop the thread.
        if self.shared.has_graphs.load(Relaxed)
            && self.group.has_fault()
            && self.group.forbids(self.group.recorder.borrow().completed + 1)
        {
            self.stop();
        }
        self.shared.progress()
    }

    fn arm(&self) -> bool {
        self.shared.arm()
    }

    fn disarm(&self) {
        self.shared.disarm();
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
