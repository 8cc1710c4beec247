//! Everything that one rank has, for all of its teams.

mod calls;
mod peers;
mod teams;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::AbortHandle;

pub(crate) use self::calls::Reply;
use super::control::News;
use super::{Message, Peer, Report, Team, parting};
use crate::bootstrap::rendezvous::Roster;
use crate::bootstrap::{Meeting, PeerId, PeerInfo, check_devices};
use crate::buffer::Heap;
use crate::coll::shm::RankBlock;
use crate::config::Config;
use crate::engine::progress_thread::{ProgressThread, WATCH};
use crate::engine::{Engine, State};
use crate::error::{Error, Reason, Result};
use crate::group::LocalRank;
use crate::observe::Trace;
use crate::transport::shm::{Host, Place};
use crate::transport::ucx::Worker;

/// How long a rank's last act waits for peers to take in what it sent them through UCX.
const FAREWELL: Duration = Duration::from_secs(5);

/// News, after its sender, its team and the sender's rank there.
type Early = (Rc<Peer>, u64, usize, News);

pub(crate) struct RankContext {
    pub local: Rc<LocalRank>,
    /// Where newcomers call. `None` for ranks that met by their own means, on one machine.
    pub meeting: RefCell<Option<Meeting>>,
    /// Where the first team's roster arrives.
    pub roster: watch::Sender<Option<Roster>>,
    /// Signals each peer that is met or lost, and keeps the last failure to make a link.
    pub linking: watch::Sender<Result<()>>,
    /// Whether a running team has taken this rank in.
    pub is_welcome: watch::Sender<bool>,
    pub engine: Weak<Engine<RankContext>>,
    pub progress_thread: Weak<ProgressThread>,
    runtime: Handle,
    host: RefCell<Option<Rc<Host>>>,
    ucx: RefCell<Option<Rc<Worker>>>,
    peers: RefCell<FxHashMap<PeerId, Rc<Peer>>>,
    /// Former peers that may still be running, and so may call.
    cut_off: RefCell<FxHashSet<PeerId>>,
    /// The news of teams that this rank has left, for the peers that are not linked yet.
    partings: RefCell<Vec<Message>>,
    /// Where a shared-memory peer was told to look for this rank's messages, until it becomes a peer.
    places: RefCell<FxHashMap<PeerId, Place>>,
    /// A team that this rank has left stays until all linked ranks have, as they may still read its control block.
    teams: RefCell<Slab<Rc<Team>>>,
    team_keys: RefCell<FxHashMap<u64, usize>>,
    active_teams: Cell<usize>,
    /// Whether a sound team has ended since one last failed. Peers may still need its data.
    has_served: Cell<bool>,
    /// While teams are forming, news of unknown ones is kept: a peer may be quicker.
    forming: Cell<usize>,
    early: RefCell<Vec<Early>>,
    /// When, by that clock, UCX was last seen to move anything, and a user's code to be running.
    network_moved_at: Cell<Duration>,
    callback_ran_at: Cell<Duration>,
    tasks: RefCell<Option<Vec<AbortHandle>>>,
}

impl std::ops::Deref for RankContext {
    type Target = LocalRank;

    #[inline]
    fn deref(&self) -> &LocalRank {
        &self.local
    }
}

impl RankContext {
    pub fn start(
        config: Config,
        info: PeerInfo,
        progress_thread: &Arc<ProgressThread>,
    ) -> Result<Arc<Engine<RankContext>>> {
        let rank = info.rank;
        let failed = |error| Error::system(format_args!("starting rank {rank}"), error);
        let heap = Heap::new().map_err(failed)?;
        let trace = config.trace.as_deref().map(|path| {
            let problem =
                |error| Reason::new(format!("cannot trace to {}: {error}", path.display()), error);
            Trace::open(path, info.rank, &info.hostname, &progress_thread.runtime)
                .map_err(|error| Error::config("UNISONO_TRACE", problem(error)))
        });
        let trace = trace.transpose()?;
        let engine = Engine::new(progress_thread, |engine, executor| RankContext {
            local: Rc::new(LocalRank {
                config,
                info: info.into(),
                executor: executor.clone(),
                heap,
                trace: trace.map(Rc::new),
                clock: Cell::default(),
                last_tick: Cell::default(),
            }),
            meeting: RefCell::default(),
            roster: watch::Sender::new(None),
            linking: watch::Sender::new(Ok(())),
            is_welcome: watch::Sender::new(false),
            engine: engine.clone(),
            progress_thread: Arc::downgrade(progress_thread),
            runtime: progress_thread.runtime.clone(),
            host: RefCell::default(),
            ucx: RefCell::default(),
            peers: RefCell::default(),
            cut_off: RefCell::default(),
            partings: RefCell::default(),
            places: RefCell::default(),
            teams: RefCell::default(),
            team_keys: RefCell::default(),
            active_teams: Cell::new(0),
            has_served: Cell::new(false),
            // The first team.
            forming: Cell::new(1),
            early: RefCell::default(),
            network_moved_at: Cell::default(),
            callback_ran_at: Cell::default(),
            tasks: RefCell::new(Some(Vec::new())),
        })
        .map_err(failed)?;
        let tending = engine.clone().tend(progress_thread).map_err(failed)?;
        engine.lock().state.spawn(tending);
        Ok(engine)
    }

    /// Runs `task` on the progress thread until this rank context ends.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(tasks) = &mut *self.tasks.borrow_mut() {
            if tasks.len() == tasks.capacity() {
                tasks.retain(|task| !task.is_finished());
            }
            tasks.push(self.runtime.spawn(task).abort_handle());
        }
    }

    pub(super) fn network_idle_for(&self) -> Duration {
        self.now() - self.network_moved_at.get()
    }

    /// How long no operation has had to wait for a user's operator or codec.
    pub(super) fn free_of_callbacks_for(&self) -> Duration {
        self.now() - self.callback_ran_at.get()
    }

    fn system_error(&self, action: &str, cause: std::io::Error) -> Error {
        Error::system(format_args!("{action} on rank {}", self.info.borrow().rank), cause)
    }

    fn host(&self) -> Result<Rc<Host>> {
        let mut host = self.host.borrow_mut();
        if let Some(host) = &*host {
            return Ok(host.clone());
        }
        let started =
            Host::new(self.heap.clone(), self.executor.clone(), self.config.algorithms.clone());
        Ok(host
            .insert(started.map_err(|error| self.system_error("sharing memory", error))?)
            .clone())
    }

    pub fn ucx(&self) -> Result<Rc<Worker>> {
        let mut ucx = self.ucx.borrow_mut();
        if let Some(worker) = &*ucx {
            return Ok(worker.clone());
        }
        check_devices(&self.config)?;
        let worker =
            Worker::new(&self.config, self.info.borrow().identity, self.executor.alarm.clone())?;
        self.executor.add_source(worker.clone());
        Ok(ucx.insert(worker).clone())
    }

    pub fn is_shm_peer(&self, info: &PeerInfo) -> bool {
        self.info.borrow().is_shm_peer(info, &self.config)
    }

    pub fn new_rank_block(&self, size: usize) -> Result<Rc<RankBlock>> {
        RankBlock::new(&self.local, size)
    }

    pub fn report(&self) -> Report {
        let teams = self.teams.borrow();
        let active = teams.iter().map(|(_, team)| team).filter(|team| !team.has_left());
        Report {
            info: self.info.borrow().clone(),
            is_newcomer: self.config.join && !*self.is_welcome.borrow(),
            teams: active.map(|team| team.report()).collect(),
        }
    }

    /// The rank's last act.
    async fn wind_down(&self) {
        let worker = self.ucx.borrow().clone();
        if let Some(worker) = worker {
            let peers: Vec<_> = self.peers.borrow().values().cloned().collect();
            // A failed team must let go promptly, and its peers may be frozen.
            let patience = if self.has_served.get() { FAREWELL } else { 2 * WATCH };
            parting::part(&worker, &peers, self.after(patience), &self.executor).await;
        }
        self.shut_down();
    }

    /// Lets go of everything, and breaks the cycles through which the parts hold each other.
    pub fn shut_down(&self) {
        self.tasks.take().into_iter().flatten().for_each(|task| task.abort());
        self.teams.take();
        self.early.take();
        self.places.take();
        self.peers.take().values().for_each(|peer| peer.hang_up());
        self.executor.remove_sources();
        self.host.take();
        self.ucx.take();
    }

    pub(super) fn note_failure(&self) {
        self.has_served.set(false);
    }

    fn check_is_running(&self) -> Result<()> {
        match self.tasks.borrow().is_some() {
            true => Ok(()),
            false => Err(Error::system("linking up", "the rank has left")),
        }
    }
}

impl State for RankContext {
    fn watch(&self, elapsed: Duration) {
        self.clock.set(self.now() + elapsed);
        self.last_tick.set(elapsed);
        if self.ucx.borrow().as_ref().is_some_and(|worker| worker.has_moved.take()) {
            self.network_moved_at.set(self.now());
        }
        if self.executor.callbacks.are_awaited() {
            self.callback_ran_at.set(self.now());
        }
        self.teams.borrow().iter().for_each(|(_, team)| team.watch());
    }
}
