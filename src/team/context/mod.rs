//! Everything that one rank has for all of its teams.
//!
//! The context owns the table of teams and the rank's fault machine, and connects the layers below,
//! which cannot call each other. What happens to a peer comes up from the transports in [`peers`], and
//! what the fault machine concludes goes back down in [`faults`].
//!
//! A team forms in one of two ways. A split is a collective of its parent, in which the members tell
//! each other where their rank blocks are. The first team and the successor of a failed one have no
//! usable parent, so their members announce those places in control messages. The rank shuts down when
//! it has left its last team.

mod faults;
mod peers;
mod quarantine;
mod table;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::future::RemoteHandle;
use rustc_hash::FxHashSet;
use tokio::sync::watch;

use self::quarantine::Quarantine;
use self::table::TeamTable;
use super::Team;
use super::verdict::Verdict;
use crate::bootstrap::{MemberList, PeerId, PeerInfo, Streams};
use crate::buffer::Heap;
use crate::coll::shm::RankBlock;
use crate::config::Config;
use crate::control::Tasks;
use crate::engine::progress_thread::{ProgressThread, WATCH};
use crate::engine::{Engine, Pace, State, until};
use crate::error::{Error, Reason, Result};
use crate::fault::{Layer, Machine, Origin, View};
use crate::group::{Group, LocalRank, Owner};
use crate::observe::{Counters, Trace};
use crate::p2p::JobMessages;
use crate::transport::{Connector, Peer, Peers, Resources};

/// How long a rank that shuts down waits for its peers to receive what it has sent them.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct RankContext {
    pub local: Rc<LocalRank>,
    /// Whether a running team has taken this rank in, if it is a joiner.
    pub verdict: watch::Sender<Verdict>,
    /// Whether this rank's first team was one that ran before it came.
    pub has_joined: Cell<bool>,
    pub engine: Weak<Engine<RankContext>>,
    pub progress_thread: Weak<ProgressThread>,
    pub teams: TeamTable,
    pub job: Rc<JobMessages>,
    /// The figures of the teams that this rank has left.
    pub(super) former_teams: Counters,
    machine: RefCell<Machine>,
    quarantine: Quarantine,
    /// Whether the machine needs ticks, which come only while some task is active.
    needs_ticks: Rc<Cell<bool>>,
    /// The peers that may be joiners, and must be told that they are admitted if they connect.
    admitted: RefCell<FxHashSet<PeerId>>,
    /// The number of teams that this rank has not finished leaving.
    active_teams: Cell<usize>,
    /// Whether this rank has left a healthy team since one last failed. Peers may still need its data.
    has_left_healthy_team: Cell<bool>,
}

/// Held from when peers may know of a new team until this rank has formed it, or has failed to.
pub(crate) struct Forming(Rc<RankContext>);

impl Drop for Forming {
    fn drop(&mut self) {
        self.0.end_forming();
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
        let streams = Streams::new(info.identity, &config, &progress_thread.runtime);
        let engine = Engine::new(progress_thread, |engine, executor| {
            let local = {
                let (info, executor) = (Rc::new(RefCell::new(info)), executor.clone());
                let resources = Resources {
                    config: config.clone(),
                    info: info.clone(),
                    executor: executor.clone(),
                    heap: heap.clone(),
                    streams,
                    tasks: Tasks::new(progress_thread.runtime.clone()).into(),
                };
                let peers = Peers::new(resources);
                let (trace, clock) = (trace.map(Rc::new), Cell::default());
                Rc::new(LocalRank { config, info, peers, executor, heap, trace, clock })
            };
            RankContext {
                job: JobMessages::new(local.clone()),
                local,
                verdict: watch::Sender::new(Verdict::Pending),
                has_joined: Cell::new(false),
                engine: engine.clone(),
                progress_thread: Arc::downgrade(progress_thread),
                teams: TeamTable::default(),
                former_teams: Counters::new(0),
                machine: machine.into(),
                quarantine: Quarantine::default(),
                needs_ticks: Rc::default(),
                admitted: RefCell::default(),
                active_teams: Cell::new(0),
                has_left_healthy_team: Cell::new(false),
            }
        })
        .map_err(failed)?;
        let progress_task = engine.clone().progress_task(progress_thread).map_err(failed)?;
        engine.with(|context| {
            context.local.peers.events.get_or_init(|| Rc::downgrade(context) as _);
            context.local.peers.tasks.spawn(progress_task);
        });
        Ok(engine)
    }

    pub fn has_team(&self) -> bool {
        self.active_teams.get() > 0
    }

    fn note_verdict(&self, verdict: Verdict) {
        self.verdict.send_modify(|known| *known = verdict.max(*known));
    }

    /// Tells a joiner that it is in the team. A joiner is connected with few members, which may all be
    /// joiners too, so every member that knows of the decision tells it.
    fn admit(&self, joiner: &Peer) {
        match joiner.is_connected() {
            true => joiner.tell(&Verdict::Admitted),
            false => _ = self.admitted.borrow_mut().insert(joiner.info.identity),
        }
    }

    pub fn begin_forming(self: &Rc<Self>) -> Forming {
        self.keep_early_messages();
        Forming(self.clone())
    }

    /// As [`begin_forming`](Self::begin_forming), for a caller outside the engine's lock, which cannot
    /// hold the guard. It must call [`end_forming`](Self::end_forming) itself.
    pub fn keep_early_messages(&self) {
        self.machine.borrow_mut().begin_forming();
    }

    pub fn end_forming(&self) {
        self.machine.borrow_mut().end_forming();
        self.forget_lost_peers();
    }

    /// Forms the team for which this rank was started. Returns its key.
    pub fn form_first(self: &Rc<Self>, list: &MemberList) -> Result<usize> {
        let _first = Forming(self.clone());
        let members = self.members_of(&list.infos)?;
        if *self.verdict.borrow() == Verdict::Admitted {
            members.iter().flatten().for_each(|peer| self.admit(peer));
        }
        let key = self.form_announced(list.team, members, Origin::First)?;
        self.job.add_vacancies(&list.vacancies);
        Ok(key)
    }

    /// Each rank's peer, or `None` for this rank.
    pub fn members_of(&self, infos: &[PeerInfo]) -> Result<Vec<Option<Rc<Peer>>>> {
        let own = self.local.info.borrow().identity;
        let peer = |id| {
            self.local.peers.get(id).ok_or_else(|| Error::system("connecting", "a rank is missing"))
        };
        infos
            .iter()
            .map(|info| (info.identity != own).then(|| peer(info.identity)).transpose())
            .collect()
    }

    /// Forms a team without a collective in a parent. If the members share memory, they send each
    /// other the offsets of their rank blocks as control messages. Returns the team's key.
    pub fn form_announced(
        self: &Rc<Self>,
        id: u64,
        members: Vec<Option<Rc<Peer>>>,
        origin: Origin,
    ) -> Result<usize> {
        self.local.executor.pace.set(self.pace());
        self.job.add_members(&members);
        let shares_memory = members.iter().flatten().all(|peer| peer.shm_peer().is_some());
        let rank_block =
            shares_memory.then(|| RankBlock::new(&self.local, members.len())).transpose()?;
        let offset = rank_block.as_ref().map(|rank_block| rank_block.offset());
        let key = self.form(id, members, (origin, None), rank_block);
        if let Some(offset) = offset {
            let team = self.teams.get(key);
            team.set_rank_block(team.group.rank, offset);
            (0..team.group.size()).for_each(|it| team.group.send_control(it, Layer::Coll, &offset));
        }
        Ok(key)
    }

    /// Forms a team, and returns its key. `members` has `None` for this rank. If the members share
    /// memory, the team has a `rank_block`, and its calls wait for [`Team::set_rank_block`].
    pub fn form(
        self: &Rc<Self>,
        id: u64,
        members: Vec<Option<Rc<Peer>>>,
        (origin, owner): (Origin, Option<Owner>),
        rank_block: Option<Rc<RankBlock>>,
    ) -> usize {
        let group = Group::new(id, self.local.clone(), members, owner, Rc::downgrade(self) as _);
        let team = Team::start(self.clone(), group, rank_block);
        let key = self.teams.insert(team.clone());
        self.active_teams.update(|count| count + 1);
        let series =
            self.drive(|machine, view| machine.add_team(view, team.group.describe(origin)));
        team.series.get_or_init(|| series);
        key
    }

    /// Gives the fault machine an input, and carries out its outputs. An output may lead to a nested
    /// call, which takes over the rest of the outputs, so their order is kept.
    pub(super) fn drive<T>(&self, input: impl FnOnce(&mut Machine, &dyn View) -> T) -> T {
        let result = self.teams.view(|view| input(&mut self.machine.borrow_mut(), view));
        faults::carry_out_outputs(self);
        let needs_ticks = self.machine.borrow().needs_ticks();
        if !self.needs_ticks.replace(needs_ticks) && needs_ticks {
            let needs_ticks = self.needs_ticks.clone();
            self.local.spawn_unhurried(until(move || !needs_ticks.get()));
        }
        result
    }

    /// Runs `work` where sockets and timers work. Dropping the handle cancels it.
    pub(super) fn on_progress_thread<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> RemoteHandle<T> {
        let (Connector(engine), (work, result)) = (self.connector(), work.remote_handle());
        // The pass lets an operation that awaits the result see it.
        self.local.peers.tasks.spawn(work.map(move |()| engine.update(|_| ())));
        result
    }

    pub(super) fn connector(&self) -> Connector<RankContext> {
        Connector(self.engine.upgrade().expect("the context is reached through its engine"))
    }

    /// Whether this rank shares its cores or its threads with the peers that it has now.
    fn pace(&self) -> Pace {
        let peers = self.local.peers.all();
        let alive = || peers.iter().filter(|peer| !peer.is_lost());
        Pace {
            is_crowded: self.local.info.borrow().is_crowded_by(alive().map(|peer| &peer.info)),
            shares_threads: alive().any(|peer| peer.is_in_process()),
        }
    }

    /// Lost peers are kept while a team is forming, because its member list may name them.
    fn forget_lost_peers(&self) {
        if !self.machine.borrow().is_forming() {
            self.local.peers.forget_lost();
        }
    }

    /// Notes that this rank has left `team`. The rank shuts down with its last team.
    pub(super) async fn depart(&self, team: &Team) {
        self.active_teams.update(|count| count - 1);
        if !team.group.has_fault() {
            self.has_left_healthy_team.set(true);
        }
        if !self.has_team() {
            self.job.close().await;
            // After a failure the rank must let go promptly, and its peers may be frozen.
            let limit = if self.has_left_healthy_team.get() { CLOSE_TIMEOUT } else { 2 * WATCH };
            let end = self.local.now() + limit + WATCH;
            self.local.peers.close(&|| self.local.now() >= end).await;
            self.shut_down();
        }
    }

    /// Lets go of everything, and breaks the cycles through which the parts hold each other.
    pub(super) fn shut_down(&self) {
        self.teams.clear();
        self.quarantine.clear();
        self.job.shut_down();
        self.machine.take();
        self.needs_ticks.set(false);
        self.local.peers.shut_down();
        self.local.executor.remove_sources();
    }
}

impl State for RankContext {
    fn watch(&self, elapsed: Duration) {
        self.local.clock.set(self.local.now() + elapsed);
        for team in self.teams.joined() {
            team.messages.tick();
            team.keyed.tick();
        }
        let awaits_callback = self.local.executor.callbacks.are_awaited();
        let (now, awaited) = (self.local.now(), self.job.tick());
        self.drive(|machine, view| {
            machine.tick(view, now, awaits_callback);
            for (peer, suspicion) in awaited {
                machine.watch_peer(peer.info.identity, suspicion, || {
                    faults::data_network(&peer, &self.local)
                });
            }
        });
    }
}
