//! A team's operations on device memory.
//!
//! A [collective] goes through NCCL, or [natively](native) by the host's algorithms over a [wire]
//! between GPUs, or over [pods], as its team found when it [connected](connect). The engine starts
//! it once all ranks have their data, unless its caller has launched it [ahead].
//!
//! Calls to CUDA and NCCL can block, so the engine makes none, and leaves them to the [issuer].

mod ahead;
mod collective;
mod communicator;
mod connect;
mod copies;
mod device;
mod issuer;
mod layout;
mod lineage;
mod messages;
mod native;
mod permuting;
mod pods;
mod route;
mod turns;
mod ucx;
mod wire;
mod work;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUcontext;
use futures::future::select;
use rustc_hash::FxHashMap;

pub(crate) use self::ahead::{Clearance, Launcher};
use self::issuer::{Issuer, Pace, Station};
use self::layout::Layout;
use self::lineage::{Bequest, Heirloom};
pub(crate) use self::permuting::Permuting;
pub use self::route::GpuRoute;
pub(crate) use self::work::Work;
use super::Team;
use crate::buffer::{Claim, Memory};
use crate::config::{Config, GpuChoice};
use crate::digest;
use crate::engine::{RequestId, until};
use crate::error::Fallible;
use crate::gpu::cuda::{OffProgressThread, failure};

/// How long an error is kept back for the GPU to let go of the failed call's buffers.
const RECLAIMING: Duration = Duration::from_secs(1);

/// The buffers of a call, in the order of their regions. There is at least one.
pub(crate) type Claims = Arc<OffProgressThread<smallvec::SmallVec<[Claim; 2]>>>;

#[derive(Default)]
pub(crate) struct Gpu {
    /// That of the team's first device buffer.
    pub context: OnceCell<CUcontext>,
    /// The way that the latest collective took.
    pub path: Cell<Option<GpuChoice>>,
    /// The way that long messages take to each rank that has been sent one.
    pub routes: RefCell<FxHashMap<usize, GpuRoute>>,
    issuer: OnceCell<Rc<Issuer>>,
    layout: OnceCell<Layout>,
    can_all_map: OnceCell<bool>,
    /// The unfinished collectives, in order.
    works: RefCell<VecDeque<Arc<Work>>>,
    /// The memory of calls that were given up while the GPU may have been using it.
    stranded: RefCell<Vec<Rc<Memory>>>,
    /// Such memory that peers may write to as well. It is kept until they have left the team.
    forfeited: RefCell<Vec<Rc<Memory>>>,
    /// Whether UCX has been given device memory, which it may let a peer write to.
    is_open_to_ucx: Cell<bool>,
    /// The communicator that the team was left, until it connects, and the one that it will leave.
    heirloom: Cell<Option<Heirloom>>,
    estate: Cell<Option<Bequest>>,
    /// How many splits have been called, and how many of those have ended.
    divisions: Cell<u64>,
    divisions_ended: Cell<u64>,
}

impl Gpu {
    pub fn work(&self, request: RequestId) -> Option<Arc<Work>> {
        self.works.borrow().iter().rfind(|work| work.request == request).cloned()
    }

    pub fn station(&self) -> Option<Arc<Station>> {
        self.issuer.get().map(|issuer| issuer.station.clone())
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // The issuer has not ended in time, so the GPU may never be off these buffers.
        std::mem::forget(self.stranded.take());
    }
}

/// Unless the operation passes, dropping this ends the team's use of its GPU, and so aborts NCCL.
struct Risk {
    team: Rc<Team>,
    exposed: Option<Rc<Memory>>,
    /// Peers may write to what is exposed.
    is_registered: bool,
    has_passed: bool,
}

impl Risk {
    fn new(team: &Rc<Team>) -> Risk {
        Risk { team: team.clone(), exposed: None, is_registered: false, has_passed: false }
    }

    /// From now on the issuer's stream, or a peer's, may be using the buffers of `memory`.
    fn expose(&mut self, memory: Rc<Memory>) {
        self.exposed = Some(memory);
    }

    fn pass(&mut self) {
        self.has_passed = true;
    }
}

impl Drop for Risk {
    fn drop(&mut self) {
        let gpu = &self.team.gpu;
        if let Some(issuer) = gpu.issuer.get().filter(|_| !self.has_passed) {
            if self.is_registered || gpu.is_open_to_ucx.get() {
                gpu.forfeited.borrow_mut().extend(self.exposed.clone());
            }
            gpu.stranded.borrow_mut().extend(self.exposed.take());
            issuer.stop();
        }
    }
}

impl Issuer {
    async fn await_earlier_work(&self, claims: &Claims) -> Fallible {
        if claims.iter().all(Claim::was_ready) {
            return Ok(());
        }
        let claims = claims.clone();
        self.watch(Pace::Eager, move |_| {
            let is_ready = claims.iter().try_fold(true, |all, claim| Ok(all && claim.is_ready()?));
            Ok(is_ready.map_err(failure("earlier work on a buffer"))?.then_some(()))
        })
        .await
    }
}

impl Team {
    /// The settings, with the native path chosen if the team has turned out to take it.
    pub fn gpu_config(&self) -> Config {
        let config = self.context.config.clone();
        let is_native = self.gpu.layout.get().is_some_and(|it| !it.has_nccl || it.pods.is_some());
        Config { gpu: if is_native { GpuChoice::Native } else { config.gpu }, ..config }
    }

    /// Whether the job has ranks on other machines, or may get some.
    pub fn spans_machines(&self) -> bool {
        self.context.info.borrow().port.is_some()
    }

    /// The same for the ranks of one process.
    fn process(&self) -> u64 {
        let info = self.context.info.borrow();
        digest::chain(1, (&info.machine, info.pid))
    }

    /// How many of the ranks before this one have the same GPUs around them.
    pub fn place_among_gpus(&self) -> usize {
        let own = self.context.info.borrow();
        let earlier = (0..self.rank).filter_map(|rank| self.peer(rank));
        earlier.filter(|peer| peer.info.computer() == own.computer()).count()
    }

    /// The first call starts it, on the GPU of its buffers.
    fn issuer(&self, claims: &Claims) -> Fallible<&Issuer> {
        if let Some(issuer) = self.gpu.issuer.get() {
            return Ok(issuer);
        }
        let issuer =
            Issuer::start(self, OffProgressThread::new(claims[0].stream.context().clone()))?;
        Ok(self.gpu.issuer.get_or_init(|| issuer))
    }

    /// Lets a failed collective hand its buffers back, if the GPU is off them soon.
    pub(super) async fn reclaim_from_gpu(&self) {
        if !self.gpu.stranded.borrow().is_empty() {
            self.end_issuer(RECLAIMING).await;
        }
    }

    /// Frees the communicator, the stream and the thread, and then what the GPU was still using.
    pub(super) async fn release_gpu(&self) {
        let heirloom = self.gpu.heirloom.take().map(|heirloom| heirloom.bequest);
        let bequests = heirloom.into_iter().chain(self.gpu.estate.take());
        let aborts = Vec::from_iter(bequests.filter_map(|mut bequest| bequest.renounce()));
        let patience = self.context.config.timeout;
        self.end_issuer(patience).await;
        select(until(|| aborts.iter().all(|it| it.is_finished())), self.context.after(patience))
            .await;
        self.gpu.issuer.get().inspect(|issuer| self.executor().remove_source(&***issuer));
    }

    async fn end_issuer(&self, patience: Duration) {
        let Some(issuer) = self.gpu.issuer.get() else { return };
        issuer.stop();
        select(until(|| issuer.station.has_ended()), self.context.after(patience)).await;
        if issuer.station.has_ended() {
            self.gpu.stranded.take();
        }
    }
}
