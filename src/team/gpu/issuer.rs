//! The thread that makes a team's calls to CUDA and NCCL, and watches its GPU.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use cudarc::driver::CudaContext;
use futures::channel::oneshot;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::communicator::TeamCommunicator;
use super::device::Device;
use super::lineage::Bequest;
use crate::engine::{Doorbell, Source};
use crate::error::{Error, Fallible, Fault, Result};
use crate::gpu::cuda::OffProgressThread;
use crate::team::Team;

/// For how long after an eager order the thread stays awake. Waking it takes some 100 µs.
const SPIN: Duration = Duration::from_millis(1);
/// After that it sleeps for this part of the time that has passed, up to `LONGEST_NAP`.
const NAP_DIVISOR: u32 = 16;
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// How often it looks for memory to let go of.
const TIDYING: Duration = Duration::from_secs(1);

/// It is called again and again, until it returns true. First calls come in the order of giving.
type Order = Box<dyn FnMut(&Station) -> bool + Send>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pace {
    /// The thread spins, for this order and for the next.
    Eager,
    /// It sleeps between looks. A thread that spins slows NCCL's calls on other threads.
    Calm,
}

/// What the thread shares with the engine, and with a caller that launches on its own stream.
pub(crate) struct Station {
    device: Mutex<Result<Device>>,
    pub(super) communicator: Arc<TeamCommunicator>,
    doorbell: Arc<Doorbell>,
    /// It brings no data with it, and is set before anything is done to release the GPU.
    pub(super) is_stopped: Arc<AtomicBool>,
    /// The GPU has finished with all that it was given.
    has_ended: AtomicBool,
    has_news: AtomicBool,
    is_armed: AtomicBool,
    /// An unfinished order has got further. Only the thread uses it.
    is_stirred: AtomicBool,
}

impl Station {
    pub(super) fn device(&self) -> Result<MappedMutexGuard<'_, Device>> {
        MutexGuard::try_map(self.device.lock(), |device| device.as_mut().ok())
            .map_err(|closed| closed.as_ref().err().expect("it is not open").clone())
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Acquire) // pairs with `live`
    }

    /// Stopping lets streams go on whether or not their work was done.
    pub(super) fn check_running(&self) -> Fallible {
        if self.is_stopped.load(Relaxed) { Err(closed().into()) } else { Ok(()) }
    }

    /// Keeps the thread awake. For its orders to call.
    pub(super) fn stir(&self) {
        self.is_stirred.store(true, Relaxed);
    }

    /// The device, unless a caller is launching. Waiting for it would slow that caller.
    pub(super) fn device_if_free(&self) -> Option<MappedMutexGuard<'_, Device>> {
        MutexGuard::try_map(self.device.try_lock()?, |device| device.as_mut().ok()).ok()
    }

    /// Has the engine look at its operations, if it is asleep.
    fn notify(&self) {
        self.has_news.store(true, SeqCst); // this and the next pair with `arm`
        if self.is_armed.swap(false, SeqCst) {
            self.doorbell.ring();
        }
    }

    /// As `notify`, and if a caller has left the engine too.
    pub(super) fn summon(&self) {
        self.has_news.store(true, SeqCst); // pairs with `progress`
        self.doorbell.ring();
    }

    fn live(&self, open: impl FnOnce() -> Result<Device>, inbox: mpsc::Receiver<(Pace, Order)>) {
        // After a panic the orders are dropped, which their givers report.
        let _ = catch_unwind(AssertUnwindSafe(|| {
            *self.device.lock() = open();
            self.serve(inbox);
        }));
        drop(std::mem::replace(&mut *self.device.lock(), Err(closed())));
        self.has_ended.store(true, Release); // pairs with `has_ended`
        self.summon();
    }

    fn serve(&self, inbox: mpsc::Receiver<(Pace, Order)>) {
        let (mut orders, mut latest) = (Vec::<Order>::new(), Instant::now());
        let (mut pace, mut tidied_at) = (Pace::Eager, latest);
        let is_tidy = || self.device_if_free().is_some_and(|it| !it.holds_others_memory());
        while !self.is_stopped.load(Relaxed) {
            let order = match latest.elapsed() {
                idle if idle < SPIN && pace == Pace::Eager => inbox.try_recv().ok(),
                _ if orders.is_empty() && is_tidy() => inbox.recv().ok(),
                _ if orders.is_empty() => inbox.recv_timeout(TIDYING).ok(),
                idle => inbox.recv_timeout(LONGEST_NAP.min(idle.max(SPIN) / NAP_DIVISOR)).ok(),
            };
            // New orders come first, so that the GPU gets them in one turn.
            if let Some((wanted, mut order)) = order {
                pace = wanted;
                orders.extend((!order(self)).then_some(order));
                latest = Instant::now();
            } else if orders.extract_if(.., |order| order(self)).count() > 0
                || self.is_stirred.swap(false, Relaxed)
            {
                latest = Instant::now();
            } else if orders.is_empty() && tidied_at.elapsed() >= TIDYING {
                self.device_if_free().iter_mut().for_each(|device| device.tidy());
                tidied_at = Instant::now();
            } else {
                std::thread::yield_now();
            }
        }
    }
}

pub(super) fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name("unisono-gpu".into()).spawn(work)
}

pub(super) fn closed() -> Error {
    Error::system("using the GPU", "the team has ended")
}

/// The engine's handle on the thread.
pub(super) struct Issuer {
    rank: usize,
    orders: mpsc::Sender<(Pace, Order)>,
    pub station: Arc<Station>,
}

impl Issuer {
    pub fn start(
        team: &Team,
        context: OffProgressThread<Arc<CudaContext>>,
    ) -> Fallible<Rc<Issuer>> {
        let (estate, bequest) = Bequest::pending();
        team.gpu.estate.set(Some(bequest));
        let station = Arc::new(Station {
            device: Mutex::new(Err(closed())),
            communicator: TeamCommunicator::absent(estate).into(),
            doorbell: team.executor().alarm.doorbell.clone(),
            is_stopped: Arc::default(),
            has_ended: false.into(),
            has_news: false.into(),
            is_armed: false.into(),
            is_stirred: false.into(),
        });
        let (orders, inbox) = mpsc::channel();
        let (own, config) = (station.clone(), team.context.config.clone());
        let spawned = spawn(move || own.live(|| Device::open(&context, config, &own), inbox));
        spawned.map_err(|error| Fault::system("start a thread", error))?;
        let issuer = Rc::new(Issuer { rank: team.rank, orders, station });
        team.executor().add_source(issuer.clone());
        Ok(issuer)
    }

    /// Has the thread do `work`, after all that it was given earlier. A failure is reported by the
    /// next [`flush`](Self::flush).
    pub fn tell(&self, work: impl FnOnce(&mut Device) -> Fallible + Send + 'static) {
        let mut work = Some(work);
        self.give(
            Pace::Eager,
            Box::new(move |station| {
                if let Some((mut device, work)) = station.device().ok().zip(work.take())
                    && device.fault.is_none()
                {
                    device.fault = work(&mut device).err();
                }
                true
            }),
        );
    }

    /// As [`tell`](Self::tell), with an answer. Dropping the future may or may not cancel the work.
    pub fn ask<T: Send + 'static, F: FnOnce(&mut Device) -> Fallible<T> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Fallible<T>> + use<T, F> {
        let mut work = Some(work);
        self.watch(Pace::Eager, move |station| {
            let mut device = station.device()?;
            device.check()?;
            work.take().map(|work| work(&mut device)).transpose()
        })
    }

    /// Has the thread `look` until it finds something, or the future is dropped.
    pub fn watch<T: Send + 'static, F: FnMut(&Station) -> Fallible<Option<T>> + Send + 'static>(
        &self,
        pace: Pace,
        mut look: F,
    ) -> impl Future<Output = Fallible<T>> + use<T, F> {
        let (reply, answer) = oneshot::channel();
        let (mut reply, rank) = (Some(reply), self.rank);
        self.give(
            pace,
            Box::new(move |station| {
                if let Some(found) = look(station).transpose() {
                    let found = found.and_then(|found| station.check_running().map(|()| found));
                    reply.take().map(|reply| reply.send(found));
                    station.notify();
                }
                reply.as_ref().is_none_or(oneshot::Sender::is_canceled)
            }),
        );
        async move {
            let found = answer.await.unwrap_or_else(|_| Err(closed().into()));
            found.map_err(|fault| attribute(fault, rank))
        }
    }

    /// Ends when the GPU has finished the work of all earlier orders.
    pub fn flush(&self) -> impl Future<Output = Fallible> + use<> {
        let mut mark = None;
        self.watch(Pace::Eager, move |station| {
            let mut device = station.device()?;
            let mark = match &mark {
                Some(mark) => mark,
                None => mark.insert(device.mark()?),
            };
            Ok(device.has_passed(mark)?.then_some(()))
        })
    }

    /// Ends NCCL's kernels, and has the thread wait for the GPU, free all that it holds and end.
    pub fn stop(&self) {
        if !self.station.is_stopped.swap(true, Relaxed) {
            let communicator = self.station.communicator.clone();
            // The thread ends it too, but may be in a call that waits for those kernels.
            let _ = spawn(move || communicator.end());
            self.give(Pace::Calm, Box::new(|_| true));
        }
    }

    /// A thread that has ended drops the order.
    fn give(&self, pace: Pace, order: Order) {
        let _ = self.orders.send((pace, order));
    }
}

impl Drop for Issuer {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Source for Issuer {
    fn progress(&self) -> bool {
        let has_news = &self.station.has_news;
        has_news.load(Relaxed) && has_news.swap(false, SeqCst)
    }

    fn arm(&self) -> bool {
        self.station.is_armed.store(true, SeqCst); // this and the next pair with `notify`
        !self.station.has_news.load(SeqCst)
    }

    fn disarm(&self) {
        self.station.is_armed.store(false, Relaxed);
    }
}

/// All ranks will report this fault, so it must say whose it is.
pub(super) fn attribute(mut fault: Box<Fault>, rank: usize) -> Box<Fault> {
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
