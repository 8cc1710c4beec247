//! Everything that one rank has, for all of its teams.

mod joining;
mod peers;
mod teams;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustc_hash::FxHashMap;
use slab::Slab;
use tokio::sync::watch;

use super::control::News;
use super::{Message, Peer, Report, Team};
use crate::bootstrap::PeerInfo;
use crate::buffer::Heap;
use crate::coll::shm::RankBlock;
use crate::config::Config;
use crate::control::{PeerId, Tasks};
use crate::engine::progress_thread::{ProgressThread, WATCH};
use crate::engine::{Engine, State};
use crate::error::{Error, Reason, Result};
use crate::group::LocalRank;
use crate::observe::Trace;
use crate::transport::{Peers, Resources};

/// How long a rank's last act waits for peers to take in what it sent them.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// News, after its sender, its team and the sender's rank there.
type Early = (Rc<Peer>, u64, usize, News);

pub(crate) struct RankContext {
    pub local: Rc<LocalRank>,
    /// Whether a running team has taken this rank in.
    pub is_welcome: watch::Sender<bool>,
    pub engine: Weak<Engine<RankContext>>,
    pub progress_thread: Weak<ProgressThread>,
    pub(super) asked_at: RefCell<FxHashMap<PeerId, Duration>>,
    pub(super) peer_waits: RefCell<FxHashMap<PeerId, Vec<super::cycles::Wait>>>,
    /// The news of teams that this rank has left, for the peers that are not linked yet.
    partings: RefCell<Vec<Message>>,
    /// A team that this rank has left stays until all linked ranks have, as they may still read its control block.
    teams: RefCell<Slab<Rc<Team>>>,
    team_keys: RefCell<FxHashMap<u64, usize>>,
    active_teams: Cell<usize>,
    /// Whether a sound team has ended since one last failed. Peers may still need its data.
    has_served: Cell<bool>,
    /// While teams are forming, news of unknown ones is kept: a peer may be quicker.
    forming: Cell<usize>,
    early: RefCell<Vec<Early>>,
    /// When, by the rank's clock, a user's code was last seen to be running.
    callback_ran_at: Cell<Duration>,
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
            local: {
                let (info, executor) = (Rc::new(RefCell::new(info)), executor.clone());
                let resources = Resources {
                    config: config.clone(),
                    info: info.clone(),
                    executor: executor.clone(),
                    heap: heap.clone(),
                };
                Rc::new(LocalRank {
                    config,
                    info,
                    peers: Peers::new(resources, Tasks::new(progress_thread.runtime.clone())),
                    executor,
                    heap,
                    trace: trace.map(Rc::new),
                    clock: Cell::default(),
                    last_tick: Cell::default(),
                })
            },
            is_welcome: watch::Sender::new(false),
            engine: engine.clone(),
            progress_thread: Arc::downgrade(progress_thread),
            asked_at: RefCell::default(),
            peer_waits: RefCell::default(),
            partings: RefCell::default(),
            teams: RefCell::default(),
            team_keys: RefCell::default(),
            active_teams: Cell::new(0),
            has_served: Cell::new(false),
            // The first team.
            forming: Cell::new(1),
            early: RefCell::default(),
            callback_ran_at: Cell::default(),
        })
        .map_err(failed)?;
        let tending = engine.clone().tend(progress_thread).map_err(failed)?;
        engine.with(|context| {
            context.local.peers.events.get_or_init(|| Rc::downgrade(context) as _);
            context.local.peers.tasks.spawn(tending);
        });
        Ok(engine)
    }

    pub fn has_team(&self) -> bool {
        self.active_teams.get() > 0
    }

    /// How long no operation has had to wait for a user's operator or codec.
    pub(super) fn free_of_callbacks_for(&self) -> Duration {
        self.now() - self.callback_ran_at.get()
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
        // A failed team must let go promptly, and its peers may be frozen.
        let limit = if self.has_served.get() { CLOSE_TIMEOUT } else { 2 * WATCH };
        let end = self.now() + limit + WATCH;
        self.local.peers.close(&|| self.now() >= end).await;
        self.shut_down();
    }

    /// Lets go of everything, and breaks the cycles through which the parts hold each other.
    pub fn shut_down(&self) {
        self.teams.take();
        self.early.take();
        self.local.peers.shut_down();
        self.executor.remove_sources();
    }

    pub(super) fn note_failure(&self) {
        self.has_served.set(false);
    }
}

impl State for RankContext {
    fn watch(&self, elapsed: Duration) {
        self.clock.set(self.now() + elapsed);
        self.last_tick.set(elapsed);
        if self.executor.callbacks.are_awaited() {
            self.callback_ran_at.set(self.now());
        }
        self.teams.borrow().iter().for_each(|(_, team)| team.watch());
    }
}
