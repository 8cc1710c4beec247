//! [`TeamGpu`]: one team's state for its calls on a GPU, from its first call until it leaves.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUcontext;

use super::call::{GpuCall, Locations};
use super::connect::{connect, spans_machines};
use super::cuda::DeviceLocation;
use super::kernels;
use super::native::{GpuRoute, Routes};
use super::thread::{LaunchThread, SharedDevice};
use super::timeline::Enqueued;
use super::topology::{GpuTopology, MAX_RANKS};
use crate::call::Collective;
use crate::coll::Operation;
use crate::config::{Config, GpuChoice};
use crate::error::{Error, Fallible, Fault, Result};
use crate::group::Group;
use crate::select::{self, GpuQuery, Gpus, Implementation, Query, Topology, agreed_bytes};

/// How long a failed call's error is held back for the GPU to stop using the call's buffers.
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(1);
/// How long after NCCL's sockets a dying process may close its others, while the driver cleans up.
const PEER_EXIT_DELAY: Duration = Duration::from_secs(2);

/// Ended calls are dropped in batches of up to so many, because that may take another thread.
const ENDED_BATCH: usize = 64;

type EndedCall = (Arc<GpuCall>, Option<Enqueued>);

/// This state costs nothing until the team's first call on a GPU, and lives under the engine's
/// lock.
pub(crate) struct TeamGpu {
    pub(super) group: Rc<Group>,
    /// The CUDA context of the team's first device buffer, which all later ones must be in.
    context: OnceCell<CUcontext>,
    pub(super) thread: OnceCell<Rc<LaunchThread>>,
    /// Known once the first collective has connected.
    pub(super) topology: OnceCell<GpuTopology>,
    /// Whether the library's own kernels work, once a collective has wanted them.
    kernels: OnceCell<Result<()>>,
    pub(super) routes: Routes,
    /// The path that the latest collective took.
    pub(super) path: Cell<Option<GpuChoice>>,
    /// The unfinished collectives, in the order of their calls.
    pub(super) calls: RefCell<VecDeque<Arc<GpuCall>>>,
    /// Collectives that have ended, and whose destructors are yet to run.
    ended: RefCell<Vec<EndedCall>>,
    /// How many of the next collectives all ranks are known to have made alike and finished.
    pub(super) confirmed: Cell<usize>,
}

impl TeamGpu {
    pub fn new(group: Rc<Group>) -> Rc<TeamGpu> {
        Rc::new(TeamGpu {
            group,
            context: OnceCell::new(),
            thread: OnceCell::new(),
            topology: OnceCell::new(),
            kernels: OnceCell::new(),
            routes: Routes::default(),
            path: Cell::new(None),
            calls: RefCell::default(),
            ended: RefCell::default(),
            confirmed: Cell::new(0),
        })
    }

    pub fn path(&self) -> Option<GpuChoice> {
        self.path.get()
    }

    pub fn route(&self, rank: usize) -> Option<GpuRoute> {
        self.routes.by_rank.borrow().get(&rank).copied()
    }

    /// How many lower ranks are on this computer, and so see the same GPUs.
    pub fn local_rank(&self) -> usize {
        let own = self.group.local.info.borrow();
        let lower = (0..self.group.rank).filter_map(|rank| self.group.peer(rank));
        lower.filter(|peer| peer.info.computer() == own.computer()).count()
    }

    /// The arguments with which to load NCCL for its allocator. They choose the native path if the
    /// team has turned out not to use NCCL across all of its ranks.
    pub fn allocator_settings(&self) -> (Config, bool) {
        let mut config = self.group.local.config.clone();
        if self.topology.get().is_some_and(|it| !it.has_nccl || it.pods.count() > 1) {
            config.gpu = GpuChoice::Native;
        }
        (config, spans_machines(&self.group))
    }

    /// Whether the GPU can no longer be using any buffer of this team's calls.
    pub fn has_stopped(&self) -> bool {
        self.thread.get().is_none_or(|thread| thread.shared.has_finished())
    }

    /// Whether all `locations` are in the team's context, which the first of all decides.
    pub(super) fn accepts(&self, locations: &[DeviceLocation]) -> bool {
        let context = |location: &DeviceLocation| location.stream.context().cu_ctx();
        locations.iter().all(|it| context(it) == *self.context.get_or_init(|| context(it)))
    }

    /// The launch thread, which the first call starts on the GPU of its buffers.
    pub(super) fn start_thread(&self, locations: &Locations) -> Fallible<&LaunchThread> {
        if let Some(thread) = self.thread.get() {
            return Ok(thread);
        }
        let thread = LaunchThread::start(&self.group, locations[0].stream.context().clone())?;
        Ok(self.thread.get_or_init(|| thread))
    }

    /// Connects the team, unless an earlier collective has done so.
    pub(super) async fn connect(
        &self,
        host: &Operation<'_>,
        thread: &LaunchThread,
    ) -> Fallible<&GpuTopology> {
        if let Some(topology) = self.topology.get() {
            return Ok(topology);
        }
        let topology = connect(host, thread).await?;
        Ok(self.topology.get_or_init(|| topology))
    }

    fn has_kernels(&self) -> bool {
        self.kernels.get().is_some_and(Result::is_ok)
    }

    /// Whether `call` has to wait for [`connect_kernels`](Self::connect_kernels).
    pub(super) fn lacks_kernels_for(&self, topology: &GpuTopology, call: &GpuCall) -> bool {
        !self.has_kernels() && self.select_for_graph(topology, call) == Implementation::Kernels
    }

    /// Connects the library's own kernels, if `call` is the first that could want them, if only in a
    /// graph. The selector counts on them until that has failed. The error is for a call that has no
    /// other way.
    pub(super) async fn connect_kernels(
        &self,
        host: &Operation<'_>,
        topology: &GpuTopology,
        call: &GpuCall,
    ) -> Fallible {
        if !self.lacks_kernels_for(topology, call) {
            return Ok(());
        }
        if self.kernels.get().is_none() {
            let thread = self.thread.get().expect("the team has connected");
            let connected = match topology.suits_kernels {
                true => Box::pin(kernels::connect(host, thread, topology)).await?,
                false => Err(Error::unavailable(
                    "a collective with counts on the GPU",
                    format!("it takes at most {MAX_RANKS} ranks, which share one host's memory"),
                )),
            };
            self.kernels.get_or_init(|| connected);
        }
        match self.kernels.get() {
            Some(Err(error)) if self.lacks_kernels_for(topology, call) => Err(error.clone().into()),
            _ => Ok(()),
        }
    }

    /// Asks the selector. `is_enqueued` and `is_long` say whether that holds on any rank.
    pub(super) fn select(
        &self,
        topology: &GpuTopology,
        call: &GpuCall,
        facts: (bool, bool),
    ) -> Implementation {
        self.select_among(topology.summary(&self.group.local.config), call, facts)
    }

    /// A graph cannot wait for the host, however much quicker that would be.
    pub(super) fn select_for_graph(
        &self,
        topology: &GpuTopology,
        call: &GpuCall,
    ) -> Implementation {
        let gpus = Gpus { take_turns: false, ..topology.summary(&self.group.local.config) };
        self.select_among(gpus, call, (true, true))
    }

    fn select_among(
        &self,
        gpus: Gpus,
        call: &GpuCall,
        (is_enqueued, is_long): (bool, bool),
    ) -> Implementation {
        let (config, size) = (&self.group.local.config, self.group.size());
        let is_local = call.permute.as_ref().is_some_and(|it| it.schedule.is_local);
        let query = Query {
            folds_once: call.call.folds_once,
            is_mean: call.is_mean(),
            device: Some(GpuQuery {
                is_enqueued,
                is_long,
                is_permute: call.permute.is_some(),
                is_local,
                has_device_counts: call.device_counts.is_some(),
            }),
            ..Query::new(call.call.collective, agreed_bytes(&call.call, size))
        };
        let has_kernels = self.kernels.get().map_or(gpus.has_kernels, Result::is_ok);
        let gpus = Gpus { has_kernels, ..gpus };
        let topology = Topology { size, gpus, ..Topology::default() };
        select::select(&config.algorithms, &query, &topology)
    }

    /// Ends with an error once the kernels' board shows that a peer has died. A killed process closes
    /// its sockets only after the driver has cleaned up, which can take far longer.
    pub(super) async fn watch_peers(&self, collective: Collective) -> Fallible {
        loop {
            self.group.local.after(Duration::ZERO).await;
            if let Some(thread) = self.thread.get().filter(|_| self.has_kernels()) {
                // The peer is certain to have died, so no better explanation needs waiting for.
                let record = |lost: &Fault| self.group.record_fault(lost.clone(), collective);
                thread.shared.kernels().check_alive().inspect_err(|lost| record(lost))?;
            }
        }
    }

    /// Holds back an error of NCCL or CUDA for a while. It may only be the effect of a peer's
    /// death, and the report of that death, which names the peer, makes the better error.
    pub(super) async fn delay_secondary_error(&self, outcome: Fallible) -> Fallible {
        if outcome.as_ref().is_err_and(|fault| matches!(**fault, Fault::System(_))) {
            self.group.local.after(PEER_EXIT_DELAY).await;
        }
        outcome
    }

    /// Takes the first collective out of `calls`.
    pub(super) fn end_first_call(&self) {
        let (mut calls, mut ended) = (self.calls.borrow_mut(), self.ended.borrow_mut());
        let call = calls.pop_front().expect("a call is unfinished");
        // Only the drop releases a stream that waits for a call which the engine never took.
        let untaken = call.end();
        let is_due = untaken.is_some() || calls.is_empty() || ended.len() >= ENDED_BATCH;
        ended.push((call, untaken));
        if is_due {
            // Dropping these calls CUDA, which may wait for a stream that only the engine can release.
            self.group.executor().requests.discard(Box::new(std::mem::take(&mut *ended)));
        }
    }

    /// Waits briefly for the GPU to stop using a failed call's buffers, so that they can be
    /// returned.
    pub async fn reclaim_buffers(&self) {
        if let Some(thread) = self.thread.get().filter(|thread| thread.has_quarantined_memory()) {
            thread.join(SharedDevice::has_finished, RECLAIM_TIMEOUT).await;
        }
    }

    /// Frees the communicators, the streams and the thread, because this rank is leaving the team.
    pub async fn leave(&self) {
        if let Some(thread) = self.thread.get() {
            thread.join(SharedDevice::has_ended, self.group.local.config.timeout).await;
            self.group.executor().remove_source(&**thread);
        }
    }
}
