//! A rank from its start until it has its first team.
//!
//! The steps are the same however the ranks meet: make the [`RankContext`], open the listeners, get the
//! member list, connect with the peers that must be connected in advance, and form the team. What needs
//! sockets or timers runs on the progress thread, so the caller needs no runtime.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use tokio::sync::watch;
use tokio::time::sleep;

use super::context::RankContext;
use super::preload::preload;
use super::report::Report;
use super::verdict::Verdict;
use crate::bootstrap::rendezvous::Outcome;
use crate::bootstrap::{
    self, AddressBook, Claimant, Launch, MemberList, PeerInfo, Request, Role, rendezvous,
};
use crate::config::{Config, TransportChoice};
use crate::control::timer::timeout;
use crate::control::{Address, Listener, Socket};
use crate::engine::Engine;
use crate::engine::progress_thread::ProgressThread;
use crate::error::{Error, Result};
use crate::fault::neighbours;
use crate::os::warn_user;
use crate::transport::{Connector, ucx};

/// How often a joiner registers, if each time the team loses a rank or a joiner while admitting it.
const MOST_ATTEMPTS: usize = 10;
/// For how long a joiner waits for the team's decision once it has seen a rank on its list go.
const DOUBT: Duration = Duration::from_secs(1);

/// A rank that has no team yet. If it is dropped like that, it shuts down.
pub(crate) struct StartingRank {
    server: Server,
    progress_thread: Arc<ProgressThread>,
    has_team: bool,
}

impl StartingRank {
    pub fn new(config: Config, rank: usize, size: usize) -> Result<StartingRank> {
        preload(&config)?;
        let mut info = PeerInfo::new(&config, rank, size)?;
        match ucx::Rdma::if_relevant(&config) {
            Some(ucx::Rdma::Usable(_)) => info.uses_rdma = true,
            Some(unusable @ ucx::Rdma::Unusable { .. }) if rank == 0 => warn_user(unusable),
            _ => {}
        }
        let config = config.with_merged_rules();
        let progress_thread = ProgressThread::get()
            .map_err(|error| Error::system("starting the progress thread", error))?;
        let is_transport_forced = config.transport != TransportChoice::Auto;
        let engine = RankContext::start(config, info.clone(), &progress_thread)?;
        let server = Server { engine, member_list: watch::Sender::new(None) };
        let rank = StartingRank { server, progress_thread, has_team: false };
        if is_transport_forced {
            // The user hears at once if that transport cannot start, even in a team of one.
            rank.update(|context| context.local.peers.transports.towards(&info).map(drop))?;
        }
        Ok(rank)
    }

    /// Starts the rank that `config` or the launcher names, and connects it with its job.
    pub async fn launch(config: Config) -> Result<(StartingRank, MemberList)> {
        let launch = Launch::from_env(&config)?;
        let rendezvous = launch.rendezvous.clone();
        let is_on_one_machine = bootstrap::stays_on_one_machine(rendezvous.as_deref());
        let config = Config { rendezvous, is_on_one_machine, ..config };
        // Reading the secret starts a thread.
        preload(&config)?;
        let conflict = launch.conflict.clone();
        let launching = async {
            let mut attempts = 1..MOST_ATTEMPTS;
            loop {
                let (rank, list, joins) =
                    StartingRank::register(launch.clone(), config.clone()).await?;
                match rank.connect(&list, joins).await {
                    // A joiner starts afresh, as the team may know its first identity as lost.
                    Err(Error::PeerLost { .. }) if joins && attempts.next().is_some() => {}
                    Err(error) => return Err(error),
                    Ok(()) => {
                        rank.update(|context| context.has_joined.set(joins));
                        return Ok((rank, list));
                    }
                }
            }
        };
        launching.await.map_err(|error| bootstrap::explained(error, conflict.as_deref()))
    }

    /// Starts the rank, and gets the member list. The last value says whether that is a running team's.
    async fn register(launch: Launch, config: Config) -> Result<(StartingRank, MemberList, bool)> {
        let addresses = AddressBook::resolve(&launch, &config).await?;
        let joins = launch.role != Role::Member;
        if joins && launch.size == 1 && config.job.is_none() && launch.rendezvous.is_none() {
            let problem =
                "there is no job to join. Set UNISONO_JOB or UNISONO_RENDEZVOUS as it has them";
            return Err(Error::config("UNISONO_JOIN", problem));
        }
        let config = Config { job: Some(launch.job.clone()), join: joins, ..config };
        let rank = StartingRank::new(config.clone(), launch.rank, launch.size)?;
        let (own, server) = (rank.listen(Some(addresses.clone()))?, rank.server.clone());
        let meeting = async move {
            if let Some(claim) = bootstrap::claim_rank(&launch).await? {
                server.serve(claim);
            }
            // In a large job the holder keeps no connection over which to answer this rank.
            let outcome = tokio::select! {
                outcome = rendezvous::meet(&launch, &addresses, &own, &config).boxed() => outcome?,
                list = server.member_list_unless(None) => Outcome::Forms(list),
            };
            let list = match outcome {
                Outcome::Joins(list) => return Ok((list, true)),
                Outcome::Forms(list) => server.member_list_unless(list),
            };
            let spreading = bootstrap::spread_member_list(list, &own, &addresses, config.timeout);
            spreading.await.map(|list| (list, false))
        };
        let (list, joins) = rank.update(|context| context.on_progress_thread(meeting)).await?;
        Ok((rank, list, joins))
    }

    /// Starts one rank for each of `configs`, and connects them all with each other.
    pub fn in_process(configs: Vec<Config>) -> Result<(Vec<StartingRank>, MemberList)> {
        let size = configs.len();
        let start = |(rank, config)| {
            StartingRank::new(
                Config { is_in_process: true, is_on_one_machine: true, ..config },
                rank,
                size,
            )
        };
        let ranks = configs.into_iter().enumerate().map(start).collect::<Result<Vec<_>>>()?;
        let infos = ranks.iter().map(|rank| rank.listen(None)).collect::<Result<Vec<_>>>()?;
        PeerInfo::check_settings(&infos)?;
        let connectors = Vec::from_iter(ranks.iter().map(|rank| rank.server.connector()));
        Connector::connect_in_process(&connectors, &infos)?;
        Ok((ranks, MemberList::first(infos)))
    }

    fn update<T: Send>(&self, change: impl FnOnce(&RankContext) -> T + Send) -> T {
        self.server.engine.update(|context| change(context))
    }

    pub fn info(&self) -> PeerInfo {
        self.update(|context| context.local.peers.own_info())
    }

    /// Opens the rank's listeners. Returns its peer info, which now says where they are.
    pub fn listen(&self, addresses: Option<AddressBook>) -> Result<PeerInfo> {
        let _inside = self.progress_thread.runtime.enter();
        let (mut own, config) = (self.info(), self.update(|it| it.local.config.clone()));
        self.server.listen(&bootstrap::rank_listener(&own))?;
        if let Some(addresses) = addresses {
            let streams = self.update(|it| it.local.peers.transports.resources.streams.clone());
            let listener = addresses.listen(&mut own, streams.key(), &config)?;
            self.update(|context| {
                if own.port.is_some() {
                    streams.use_listener(&addresses, &own);
                }
                context.local.info.replace(own);
                context.local.peers.addresses.get_or_init(|| addresses);
            });
            listener.into_iter().for_each(|listener| self.server.serve(listener));
        }
        Ok(self.info())
    }

    /// Connects with the ranks in `list` that this one needs from the start. A rank that `joins` then
    /// waits until the running team has agreed to take it in.
    pub fn connect(&self, list: &MemberList, joins: bool) -> BoxFuture<'static, Result<()>> {
        bootstrap::announce_team();
        let (infos, connector) = (list.infos.clone(), self.server.connector());
        let connecting = self.update(|context| {
            let (local, size) = (&context.local, infos.len());
            bootstrap::require_network(&local.config, &infos)?;
            let own = &mut *local.info.borrow_mut();
            let rank = infos.iter().position(|info| info.identity == own.identity);
            let rank =
                rank.ok_or_else(|| Error::system("connecting", "the member list lacks this rank"))?;
            // The rendezvous has filled in the address at which it saw this rank, and may have given a
            // joiner another rank in the job.
            own.ip = infos[rank].ip;
            (own.rank, own.uses_rdma) = (infos[rank].rank, infos[rank].uses_rdma);
            let (limit, verdict) = (local.config.timeout, context.verdict.subscribe());
            let (own, addresses) = (own.clone(), local.peers.addresses.get().cloned());
            Ok::<_, Error>(context.on_progress_thread(async move {
                let neighbours = Vec::from_iter(neighbours(rank, size));
                let explain = |error| bootstrap::explain_timeout(error, &infos, &own, addresses.as_ref());
                let connecting = connector.connect_all(&infos, &neighbours, limit);
                let connecting = connecting.or_else(|error| explain(error).map(Err));
                match joins {
                    true => tokio::select! {
                        admitted = await_admission(connecting, verdict, &infos[0], limit) => admitted,
                        never = dial_the_silent(&connector) => match never {},
                    },
                    false => connecting.await,
                }
            }))
        });
        async { connecting?.await }.boxed()
    }

    /// Forms the first team, and returns the handle that `make` builds from the team's key.
    pub fn form<T: Send>(
        mut self,
        list: &MemberList,
        make: fn(&RankContext, usize) -> T,
    ) -> Result<T> {
        let handle = self
            .server
            .engine
            .with(|context| context.form_first(list).map(|team| make(context, team)));
        self.has_team = handle.is_ok();
        handle
    }
}

/// The team's ranks on a joiner's host dial the joiner. If the rank that answered it has died before
/// telling them, none ever will. So the joiner soon dials them itself, and thus finds that rank dead.
async fn dial_the_silent(connector: &Connector<RankContext>) -> Infallible {
    sleep(DOUBT).await;
    connector.0.update(|context| {
        context.local.peers.all().iter().filter(|peer| peer.is_near()).for_each(|it| it.connect());
    });
    std::future::pending().await
}

/// Waits until a joiner has connected and the team of `first` has admitted it. Giving up is always
/// safe, because a team that does admit the joiner then takes it for a rank that has died.
async fn await_admission(
    connecting: impl Future<Output = Result<()>>,
    mut verdict: watch::Receiver<Verdict>,
    first: &PeerInfo,
    limit: Duration,
) -> Result<()> {
    let refused = || {
        let reason = "its team lost a rank or a joiner while it was growing. Try again";
        Err(bootstrap::lost_while_connecting(first, reason))
    };
    tokio::select! {
        connected = connecting => connected?,
        _ = async { drop(verdict.wait_for(|&it| it == Verdict::Refused).await) } => return refused(),
    }
    for (least, limit) in [(Verdict::Doubtful, limit), (Verdict::Refused, DOUBT)] {
        _ = timeout(limit, async { drop(verdict.wait_for(|&it| it >= least).await) }).await;
    }
    if *verdict.borrow() == Verdict::Admitted { Ok(()) } else { refused() }
}

impl Drop for StartingRank {
    fn drop(&mut self) {
        if !self.has_team && !self.server.engine.generation.is_inherited() {
            self.server.engine.with(|context| context.shut_down());
        }
    }
}

/// Answers the [`Request`]s that come to a rank's listeners, for as long as the rank lasts.
#[derive(Clone)]
struct Server {
    engine: Arc<Engine<RankContext>>,
    member_list: watch::Sender<Option<MemberList>>,
}

impl Server {
    fn connector(&self) -> Connector<RankContext> {
        Connector(self.engine.clone())
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.engine.with(|context| context.local.peers.tasks.spawn(task));
    }

    fn listen(&self, address: &Address) -> Result<()> {
        let listener = Listener::open(address)
            .map_err(|error| Error::system(format_args!("listening on {address}"), error))?;
        self.serve(listener);
        Ok(())
    }

    fn serve(&self, mut listener: Listener<Request>) {
        let this = self.clone();
        self.spawn(async move {
            loop {
                match listener.accept().await {
                    Ok(client) => this.spawn(this.clone().answer(client.socket, client.request)),
                    Err(error) => {
                        this.engine.update(|context| {
                            let resources = &context.local.peers.transports.resources;
                            let error = resources.system_error("taking a connection", error);
                            context.local.peers.fail_to_connect(None, error);
                        });
                        sleep(Duration::from_millis(100)).await;
                    }
                }
            }
        });
    }

    /// A client that does not wait for its answer is no concern of this rank's.
    async fn answer(self, socket: Socket, request: Request) {
        match request {
            Request::Connect { from, to } => self.connector().accept(socket, &from, to).await,
            Request::Status => drop(socket.send(&self.engine.with(|it| Report::of(it))).await),
            Request::Claimant => {
                let has_team = self.engine.with(|context| context.has_team());
                drop(socket.send(&Claimant { pid: std::process::id(), has_team }).await);
            }
            Request::MemberList(list) => drop(self.member_list.send_replace(Some(list))),
            Request::Stream(request) => {
                let streams =
                    self.engine.with(|it| it.local.peers.transports.resources.streams.clone());
                streams.answer(socket, request).await;
            }
        }
    }

    /// Waits for the member list to come to a listener, unless it is `known` already.
    async fn member_list_unless(&self, known: Option<MemberList>) -> Option<MemberList> {
        if known.is_none() {
            let _ = self.member_list.subscribe().wait_for(Option::is_some).await;
        }
        known.or_else(|| self.member_list.send_replace(None))
    }
}
