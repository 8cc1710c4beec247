//! What a client can ask of a rank's listener, and the clients that a starting rank runs.

use std::io::{self, ErrorKind};
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::info::{MemberList, PeerInfo, connect_timeout, lost_while_connecting};
use super::launch::Launch;
use super::names;
use super::network::{AddressBook, listener_of};
use crate::control::timer::timeout;
use crate::control::{Address, Attempts, Listener, PeerId};
use crate::error::{Error, Reason, Result};
use crate::os::process::ancestor_ids;
use crate::os::socket::{abstract_names, is_shortage};

/// To how many ranks each rank passes the member list on.
const FAN_OUT: usize = 8;
/// How long the process that has claimed a rank gets to say who it is.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(2);

/// The first frame on a connection to a rank's listener.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Asks the rank `to` for a lasting control connection. The answer is a `control::Reply`.
    Connect { from: Box<PeerInfo>, to: PeerId },
    /// Asks for the rank's report to `unisono status`.
    Status,
    /// Asks for a [`Claimant`].
    Claimant,
    /// Delivers the first team's member list. There is no answer.
    MemberList(MemberList),
    /// Makes this connection a stream for data. The answer says whether the data will be plain.
    Stream(StreamRequest),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StreamRequest {
    pub from: PeerId,
    /// Tells the streams of one pair of ranks apart.
    pub label: u64,
    pub may_be_plain: bool,
}

/// The process that has claimed a rank.
#[derive(Serialize, Deserialize)]
pub(crate) struct Claimant {
    pub pid: u32,
    pub has_team: bool,
}

async fn ask<T: DeserializeOwned>(address: &Address, request: Request) -> io::Result<T> {
    let socket = address.connect().await?;
    socket.send(&request).await?;
    socket.receive().await
}

pub(crate) async fn ask_status<T: DeserializeOwned>(address: &Address) -> io::Result<T> {
    ask(address, Request::Status).await
}

/// Marks this process's rank as taken, for as long as the returned listener is served.
///
/// A program that a rank starts inherits the rank's variables. At the rendezvous it would wait in
/// vain, or fail the job as a second claim to the rank, so it is refused here. An unrelated process
/// that comes before the team has formed does go on to the rendezvous: the two may belong to jobs that
/// nothing tells apart, and then neither job must form. The same process may connect again.
pub(crate) async fn claim_rank(launch: &Launch) -> Result<Option<Listener<Request>>> {
    if !launch.role.owns_rank() || launch.size == 1 {
        return Ok(None);
    }
    let address = names::rank_claim(launch);
    let claiming = async {
        loop {
            match Listener::open(&address) {
                Ok(listener) => return Ok(Some(listener)),
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                Err(error) => {
                    return Err(Error::system(format_args!("listening on {address}"), error));
                }
            }
            if let Ok(claimant) = ask(&address, Request::Claimant).await {
                return check_claimant(launch.rank, claimant).map(|()| None);
            }
            // The claimant is ending, and its address is about to be free.
            sleep(Duration::from_millis(2)).await;
        }
    };
    timeout(CLAIM_TIMEOUT, claiming).await.unwrap_or(Ok(None))
}

/// Whether a process of this machine has claimed the rank of `launch`.
pub(crate) fn is_rank_taken(launch: &Launch) -> bool {
    let Address::Unix(name) = names::rank_claim(launch) else { return false };
    abstract_names(&name).is_ok_and(|names| !names.is_empty())
}

fn check_claimant(rank: usize, Claimant { pid, has_team }: Claimant) -> Result<()> {
    if pid == std::process::id() || (!has_team && ancestor_ids().all(|it| it != pid)) {
        return Ok(());
    }
    let problem = format!(
        "rank {rank} is taken by process {pid}, whose launcher's variables this process has too. \
         Start it without them, use `Comm::local`, or give its job another name in UNISONO_JOB"
    );
    Err(Error::config("RANK", problem))
}

/// Whether a job of this name has a team on this machine. A rank that does not answer may be in one.
pub(super) async fn runs_on_this_machine(job: &str) -> bool {
    for listener in names::live_ranks(Some(job)).unwrap_or_default() {
        let answer = timeout(CLAIM_TIMEOUT, ask::<Claimant>(&listener, Request::Claimant)).await;
        if answer.map_or(true, |answer| answer.is_ok_and(|it| it.has_team)) {
            return true;
        }
    }
    false
}

/// Waits for the member list from this rank's parent in a tree, and passes it on to the children.
/// If rank 0 sent the list to all ranks itself, its work would grow with the square of the job.
pub(crate) async fn spread_member_list(
    list: impl Future<Output = Option<MemberList>>,
    own: &PeerInfo,
    addresses: &AddressBook,
    limit: Duration,
) -> Result<MemberList> {
    let parent = own.rank.saturating_sub(1) / FAN_OUT;
    let list = timeout(limit, list).await.ok().flatten();
    let list = list
        .ok_or_else(|| connect_timeout(vec![parent], limit).with_finding(unreached(own, parent)))?;
    let request = Request::MemberList(list.clone());
    let send_to = async |child: &PeerInfo| {
        let (address, attempts) = (listener_of(child, own, Some(addresses)), Attempts::default());
        let sending = async {
            let address = address.ok_or(ErrorKind::AddrNotAvailable)?;
            address.connect_noting(&attempts).await?.send(&request).await
        };
        (timeout(limit, sending).await, attempts)
    };
    let children_of = |rank: usize| {
        let children = list.infos.iter().skip(FAN_OUT * rank + 1).take(FAN_OUT);
        children.map(|child| send_to(child).map(move |sent| (child, sent)))
    };
    let mut sends = FuturesUnordered::from_iter(children_of(own.rank));
    while let Some((child, (sent, attempts))) = sends.next().await {
        let finding = || unreachable(own, child, &attempts);
        match sent.map_err(|_| connect_timeout(vec![child.rank], limit).with_finding(finding()))? {
            Ok(()) => {}
            // The child has died, which the ranks find out when they connect.
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                sends.extend(children_of(child.rank));
            }
            Err(error) if is_shortage(&error) => return Err(Error::system("connecting", error)),
            Err(error) => return Err(lost_while_connecting(child, Reason::new(finding(), error))),
        }
    }
    drop(sends);
    Ok(list)
}

/// If `error` is a timeout while `own` was connecting with the ranks of `infos`, dials the first of the
/// missing ones once more, and adds what that shows.
pub(crate) async fn explain_timeout(
    error: Error,
    infos: &[PeerInfo],
    own: &PeerInfo,
    addresses: Option<&AddressBook>,
) -> Error {
    let Error::Timeout { ranks, .. } = &error else { return error };
    let peer =
        ranks.iter().filter_map(|&rank| infos.get(rank)).find(|it| it.machine != own.machine);
    let Some((peer, address)) = peer.and_then(|it| Some((it, listener_of(it, own, addresses)?)))
    else {
        return error;
    };
    let attempts = Attempts::default();
    match timeout(Duration::from_secs(1), address.connect_noting(&attempts)).await {
        Ok(Ok(_)) => error.with_finding(unreached(own, peer.rank)),
        _ => error.with_finding(unreachable(own, peer, &attempts)),
    }
}

const PORTS_ADVICE: &str = "Ranks must reach each other on any port, or on those in UNISONO_PORTS";

fn unreachable(own: &PeerInfo, peer: &PeerInfo, attempts: &Attempts) -> String {
    let [own, peer] = [own, peer].map(|it| format!("{} on {}", it.rank, it.hostname));
    format!("Rank {own} cannot reach rank {peer}: it has tried {attempts}. {PORTS_ADVICE}")
}

fn unreached(own: &PeerInfo, peer: usize) -> String {
    let (rank, host) = (own.rank, &own.hostname);
    let port = own.port.map(|port| format!(", which listens on port {port}. {PORTS_ADVICE}"));
    format!(
        "All ranks have met, but rank {peer} has not reached rank {rank} on {host}{}",
        port.unwrap_or_default()
    )
}
