//! The ways to get a first [`Comm`].

use std::fmt::Display;
use std::sync::Arc;

use tokio::sync::mpsc;

use super::Comm;
use super::doors::{claim_rank, keep_door, spread_roster};
use super::linking::{link_up, on_progress_thread};
use crate::bootstrap::rendezvous::{self, Roster};
use crate::bootstrap::timer::timeout;
use crate::bootstrap::{
    Address, Launch, Meeting, PeerInfo, announce_team, check_place, explained, require_network,
};
use crate::coll::ucc;
use crate::config::{Config, TransportChoice};
use crate::engine::Engine;
use crate::engine::progress_thread::ProgressThread;
use crate::error::{Error, Result};
use crate::fault::neighbours;
use crate::team::{Line, RankContext};
use crate::transport::ucx;

/// Each rank of a process keeps a table of all the others.
const MOST_LOCAL_RANKS: usize = 256;

/// # Starting
impl Comm {
    /// Joins the job that this process was started in, with settings from the `UNISONO_*` variables.
    ///
    /// It works under `unisono run`, torchrun, srun, and Open MPI's and MPICH's launchers. A process
    /// that was started alone is a team of one.
    ///
    /// # Errors
    /// [`Error::Config`] for a bad setting, if another job holds the rendezvous, or if another process
    /// has this rank, as a program that a rank starts finds. [`Error::Unavailable`] if UCX is needed
    /// and absent. [`Error::Timeout`] with the ranks that have not come within [`Config::timeout`].
    ///
    /// # Dropping
    /// Dropping the future gives up, and the other ranks get an error.
    pub async fn from_env() -> Result<Comm> {
        Comm::connect(Config::from_env()?).await
    }

    /// As [`from_env`](Self::from_env), with the given settings. The rank and the size of the job
    /// still come from the launcher.
    pub async fn connect(config: Config) -> Result<Comm> {
        let launch = Launch::from_env(&config)?;
        let conflict = launch.conflict.clone();
        Comm::connect_as(launch, config).await.map_err(|it| explained(it, conflict.as_deref()))
    }

    async fn connect_as(launch: Launch, config: Config) -> Result<Comm> {
        let meeting = Meeting::of(&launch, &config)?;
        let (timeout, deadline, join) = (config.timeout, config.deadline, launch.joins);
        if join && launch.size == 1 && config.job.is_none() && launch.rendezvous.is_none() {
            let problem =
                "there is no job to join. Set UNISONO_JOB or UNISONO_RENDEZVOUS as it has them";
            return Err(Error::config("UNISONO_JOIN", problem));
        }
        let claim =
            (launch.owns_rank && launch.size > 1).then(|| Address::of_launched_rank(&launch));
        let config = Config { job: Some(launch.job), join, ..config };
        let newborn = Newborn::new(config, launch.rank, launch.size)?;
        let info = newborn.open_doors(Some(&meeting))?;
        let roster = on_progress_thread(&newborn.engine.lock().state, async move |engine| {
            if let Some(address) = claim {
                claim_rank(&engine, &address).await?;
            }
            let roster = match join {
                true => rendezvous::visit(&meeting, &info, true, deadline).await?,
                false => rendezvous::meet(&meeting, &info, timeout).await?,
            };
            match roster {
                Some(roster) if join => Ok(roster),
                roster => spread_roster(&engine, roster, info.rank, timeout).await,
            }
        });
        newborn.link_up(roster.await?, join).await
    }

    /// Forms a team through an allgather of your own, such as MPI's or a key-value store's, in place
    /// of a launcher and a rendezvous.
    ///
    /// `allgather` is called twice. It takes this rank's bytes and returns all ranks', in rank
    /// order; their lengths differ.
    ///
    /// # Errors
    /// As [`from_env`](Self::from_env), and [`Error::System`] with the message of an error from
    /// `allgather`.
    pub async fn connect_through<F, E>(
        config: Config,
        rank: usize,
        size: usize,
        mut allgather: impl FnMut(Vec<u8>) -> F,
    ) -> Result<Comm>
    where
        F: Future<Output = Result<Vec<Vec<u8>>, E>>,
        E: Display,
    {
        let operation = || "connect_through".to_owned();
        check_place(rank, size).map_err(|problem| Error::InvalidArgument {
            rank,
            operation: operation(),
            problem,
        })?;
        let mut exchange = |info: Result<PeerInfo>| {
            let gathered =
                allgather(postcard::to_stdvec(&info).expect("a peer info can be encoded"));
            async move { read_infos(gathered.await.map_err(|error| error.to_string()), rank, size) }
        };
        // A rank that cannot go on still takes part, so that all get its error and none waits.
        let newborn = Newborn::new(config.clone(), rank, size);
        let infos = exchange(newborn.as_ref().map(Newborn::info).map_err(Clone::clone)).await?;
        let newborn = newborn?;
        let meeting = Meeting::without_rendezvous(&infos, &config);
        let info = meeting.and_then(|meeting| newborn.open_doors(meeting.as_ref()));
        let infos = exchange(info).await?;
        newborn.link_up(Roster { team: infos[0].identity, infos }, false).await
    }

    /// A team of `size` ranks in this process, to be used from its tasks or threads, with settings
    /// from the `UNISONO_*` variables.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] unless `size` is 1 to 256, and as [`from_env`](Self::from_env).
    pub fn local(size: usize) -> Result<Vec<Comm>> {
        Comm::local_with(vec![Config::from_env()?; size.min(MOST_LOCAL_RANKS + 1)])
    }

    /// As [`local`](Self::local), with one rank for each of `configs`.
    pub fn local_with(configs: impl IntoIterator<Item = Config>) -> Result<Vec<Comm>> {
        let configs = Vec::from_iter(configs);
        let size = configs.len();
        if !(1..=MOST_LOCAL_RANKS).contains(&size) {
            let problem = format!(
                "a process takes 1 to {MOST_LOCAL_RANKS} ranks. Start more with `unisono run`"
            );
            return Err(Error::InvalidArgument {
                rank: 0,
                operation: "Comm::local".into(),
                problem,
            });
        }
        let ranks = configs
            .into_iter()
            .enumerate()
            .map(|(rank, config)| Newborn::new(Config { is_local: true, ..config }, rank, size));
        let ranks = ranks.collect::<Result<Vec<_>>>()?;
        let infos = ranks.iter().map(|rank| rank.open_doors(None)).collect::<Result<Vec<_>>>()?;
        PeerInfo::check_terms(&infos)?;
        let inboxes: Vec<_> = ranks.iter().map(Newborn::open_inbox).collect();
        for pair in (0..size).flat_map(|a| (0..a).map(move |b| [(a, b), (b, a)])) {
            let line =
                |to: usize, from: usize| Line::Local(infos[to].identity, inboxes[from].clone());
            let ((a, b), _) = pair.into();
            if ranks[a].engine.lock().state.is_shm_peer(&infos[b]) {
                let [first, second] = pair.map(|(to, from)| {
                    ranks[from].engine.update(|context| context.offer_to(&infos[to]))
                });
                for ((to, from), offer) in pair.into_iter().zip([first?, second?]) {
                    let (info, line) = (infos[from].clone(), line(to, from));
                    ranks[to].engine.update(|context| context.add_shm_peer(info, line, offer))?;
                }
                continue;
            }
            for (to, from) in pair {
                let hello = ranks[from].engine.update(|context| context.hello())?;
                ranks[to].engine.update(|context| {
                    context.add_remote(infos[from].clone(), line(to, from))?;
                    context.receive(infos[from].identity, hello);
                    Ok::<_, Error>(())
                })?;
            }
        }
        let roster = Roster { team: infos[0].identity, infos };
        ranks.into_iter().map(|rank| rank.form(&roster)).collect()
    }
}

/// Loads UCC if a rule names it. A process has one UCX, so unless the user has chosen one, UCC's own
/// must come first.
pub(crate) fn load_ucc(config: &Config) -> Result<()> {
    if config.algorithms.name_ucc() {
        config.ucx_library.as_deref().map(|chosen| ucx::describe(Some(chosen))).transpose()?;
        ucc::load(config.ucc_library.as_deref())?;
    }
    Ok(())
}

fn read_infos(
    gathered: Result<Vec<Vec<u8>>, String>,
    rank: usize,
    size: usize,
) -> Result<Vec<PeerInfo>> {
    let failed =
        |cause: String| Error::system(format_args!("the allgather given to rank {rank}"), cause);
    let decode = |bytes: &Vec<u8>| {
        postcard::from_bytes::<Result<PeerInfo>>(bytes)
            .map_err(|_| failed("it changed the bytes".into()))?
    };
    let infos = gathered.map_err(failed)?.iter().map(decode).collect::<Result<Vec<_>>>()?;
    let places: Vec<_> = infos.iter().map(|info| (info.rank, info.size)).collect();
    if !places.iter().copied().eq((0..size).map(|rank| (rank, size))) {
        return Err(failed(format!(
            "it should return ranks 0 to {} of {size}, in order, not {places:?}",
            size - 1
        )));
    }
    PeerInfo::check_terms(&infos).map(|()| infos)
}

/// A rank context that has no team yet. Dropped, it shuts down.
struct Newborn {
    engine: Arc<Engine<RankContext>>,
    progress_thread: Arc<ProgressThread>,
    has_team: bool,
}

impl Newborn {
    fn new(config: Config, rank: usize, size: usize) -> Result<Newborn> {
        let info = PeerInfo::new(&config, rank, size)?;
        let config = config.tuned();
        load_ucc(&config)?;
        let progress_thread = ProgressThread::get()
            .map_err(|error| Error::system("starting the progress thread", error))?;
        let wants_ucx = config.transport == TransportChoice::Ucx;
        let newborn = Newborn {
            engine: RankContext::start(config, info, &progress_thread)?,
            progress_thread,
            has_team: false,
        };
        if wants_ucx {
            newborn.engine.update(|context| context.ucx().map(drop))?;
        }
        Ok(newborn)
    }

    fn info(&self) -> PeerInfo {
        self.engine.lock().state.info.borrow().clone()
    }

    /// Returns this rank's peer info, complete with its address.
    fn open_doors(&self, meeting: Option<&Meeting>) -> Result<PeerInfo> {
        let _inside = self.progress_thread.runtime.enter();
        self.engine.lock().state.meeting.replace(meeting.cloned());
        keep_door(&self.engine, &Address::of_rank(&self.info()))?;
        if let Some(meeting) = meeting
            && let Some(address) = meeting.listening(0)
        {
            let port = keep_door(&self.engine, &address)?;
            self.engine.update(|context| {
                let info = &mut *context.info.borrow_mut();
                (info.port, info.ip) = (port, meeting.own_ip());
            });
        }
        Ok(self.info())
    }

    /// The way in for control messages from ranks of this process.
    fn open_inbox(&self) -> mpsc::UnboundedSender<(u64, crate::team::Message)> {
        let ((inbox, mut messages), engine) = (mpsc::unbounded_channel(), self.engine.clone());
        self.engine.lock().state.spawn(async move {
            while let Some((from, message)) = messages.recv().await {
                engine.update(|context| context.receive(from, message));
            }
        });
        inbox
    }

    async fn link_up(self, roster: Roster, joins: bool) -> Result<Comm> {
        announce_team();
        let linking = self.engine.update(|context| {
            let towards = context.meeting.borrow().as_ref().and_then(Meeting::ip);
            require_network(&context.config, &roster.infos, towards)?;
            let identity = context.info.borrow().identity;
            let rank = roster.infos.iter().position(|info| info.identity == identity);
            let rank =
                rank.ok_or_else(|| Error::system("connecting", "the roster lacks this rank"))?;
            // The rendezvous has filled in the address at which it saw this rank.
            context.info.borrow_mut().ip = roster.infos[rank].ip;
            let watched = neighbours(rank, roster.infos.len()).collect();
            let (infos, patience) = (roster.infos.clone(), context.config.timeout);
            let mut welcome = context.is_welcome.subscribe();
            Ok::<_, Error>(on_progress_thread(context, async move |engine| {
                link_up(&engine, &infos, watched, patience).await?;
                let welcomed = timeout(patience, welcome.wait_for(|&it| it || !joins)).await;
                welcomed.map(drop).map_err(|_| {
                    Error::system("joining", "the team lost a rank while it was growing. Try again")
                })
            }))
        })?;
        linking.await?;
        self.form(&roster)
    }

    fn form(mut self, roster: &Roster) -> Result<Comm> {
        let core = self.engine.lock();
        let team = core.state.form_first(roster)?;
        self.has_team = true;
        Ok(Comm::of(&core.state, team))
    }
}

impl Drop for Newborn {
    fn drop(&mut self) {
        if !self.has_team && !self.engine.generation.is_inherited() {
            self.engine.lock().state.shut_down();
        }
    }
}
