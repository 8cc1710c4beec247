//! Everything that one rank has, for all of its teams.

mod faults;
mod joining;
mod peers;
mod teams;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::watch;

use self::teams::TeamTable;
use super::Report;
use crate::bootstrap::PeerInfo;
use crate::buffer::Heap;
use crate::coll::shm::RankBlock;
use crate::config::Config;
use crate::control::Tasks;
use crate::engine::progress_thread::{ProgressThread, WATCH};
use crate::engine::{Engine, State};
use crate::error::{Error, Reason, Result};
use crate::fault::Machine;
use crate::group::LocalRank;
use crate::observe::Trace;
use crate::transport::{Peers, Resources};

/// How long a rank's last act waits for peers to take in what it sent them.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct RankContext {
    pub local: Rc<LocalRank>,
    /// Whether a running team has taken this rank in.
    pub is_welcome: watch::Sender<bool>,
    pub engine: Weak<Engine<RankContext>>,
    pub progress_thread: Weak<ProgressThread>,
    teams: RefCell<TeamTable>,
    machine: RefCell<Machine>,
    active_teams: Cell<usize>,
    /// Whether a sound team has ended since one last failed. Peers may still need its data.
    has_served: Cell<bool>,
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
        let machine = Machine::new(info.identity, WATCH, config.timeout, config.deadline);
        let engine = Engine::new(progress_thread, |engine, executor| RankContext {
            local: {
                let (info, executor) = (Rc::new(RefCell::new(info)), executor.clone());
                let resources = Resources {
                    config: config.clone(),
                    info: info.clone(),
                    executor: executor.clone(),
                    heap: heap.clone(),
                };
                let peers = Peers::new(resources, Tasks::new(progress_thread.runtime.clone()));
                let (trace, clock) = (trace.map(Rc::new), Cell::default());
                Rc::new(LocalRank { config, info, peers, executor, heap, trace, clock })
            },
            is_welcome: watch::Sender::new(false),
            engine: engine.clone(),
            progress_thread: Arc::downgrade(progress_thread),
            teams: RefCell::default(),
            machine: machine.into(),
            active_teams: Cell::new(0),
            has_served: Cell::new(false),
        })
        .map_err(failed)?;
        let tending = engine.clone().progress_task(progress_thread).map_err(failed)?;
        engine.with(|context| {
            context.local.peers.events.get_or_init(|| Rc::downgrade(context) as _);
            context.local.peers.tasks.spawn(tending);
        });
        Ok(engine)
    }

    pub fn has_team(&self) -> bool {
        self.active_teams.get() > 0
    }

    pub fn new_rank_block(&self, size: usize) -> Result<Rc<RankBlock>> {
        RankBlock::new(&self.local, size)
    }

    pub fn report(&self) -> Report {
        Report {
            info: self.info.borrow().clone(),
            is_joiner: self.config.join && !*self.is_welcome.borrow(),
            teams: self.teams_where(|_| true).iter().filter_map(|team| team.report()).collect(),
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
        self.machine.take();
        self.local.peers.shut_down();
        self.executor.remove_sources();
    }
}

impl State for RankContext {
    fn watch(&self, elapsed: Duration) {
        self.clock.set(self.now() + elapsed);
        self.teams_where(|_| true).iter().for_each(|team| team.messages.tick());
        let awaits_callback = self.executor.callbacks.are_awaited();
        self.drive(|machine, view| machine.tick(view, self.now(), awaits_callback));
    }
}
