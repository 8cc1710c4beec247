//! The rendezvous, at which the ranks of a job exchange their peer infos.
//!
//! Rank 0 *holds* the rendezvous: it listens at an address that all ranks know. Every other rank dials
//! until that listener is there, *registers* with its peer info, and waits. The holder refuses a rank
//! of another launch, and checks that the rest agree on the job's size and on the settings that must
//! match. When all ranks have come, the holder closes its listener and answers each. A failure is sent
//! to all, so that every rank reports the same cause. After a success the member list itself
//! [travels down a tree](super::spread_member_list).
//!
//! A running team holds the rendezvous again for [joiners](super::joiners), which register in the same
//! way.

use std::collections::BTreeMap;
use std::io::ErrorKind::{AddrInUse, ConnectionRefused, PermissionDenied};
use std::pin::pin;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::info::{MemberList, PeerInfo, connect_timeout};
use super::launch_id::LaunchId;
use super::network::AddressBook;
use crate::control::timer::{expiry, timeout};
use crate::control::{Listener, Socket};
use crate::error::{Error, Result, WireResult};
use crate::os::socket::{address_in_use, is_closed, is_shortage};

/// The longest pause between two tries to reach the rendezvous.
pub(super) const LONGEST_PAUSE: Duration = Duration::from_millis(10);

/// The holder's answer. `None` means that the member list will come to the rank's own listener.
pub(crate) type Answer = WireResult<Option<MemberList>>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Registration {
    info: PeerInfo,
    is_joiner: bool,
    launch: LaunchId,
    is_restartable: bool,
}

impl Registration {
    pub(super) fn new(addresses: &AddressBook, own: &PeerInfo, is_joiner: bool) -> Registration {
        let (launch, is_restartable) = (addresses.launch.clone(), addresses.is_restartable);
        Registration { info: own.clone(), is_joiner, launch, is_restartable }
    }
}

/// A rank that has registered and waits for its answer.
pub(super) struct Client {
    pub info: PeerInfo,
    is_restartable: bool,
    pub socket: Socket,
}

/// Waits for the next rank of the wanted kind. A rank of another launch is refused. One of the other
/// kind is dropped, and will dial again.
pub(super) async fn accept(
    listener: &mut Listener<Registration>,
    launch: &LaunchId,
    wants_joiners: bool,
) -> Result<Client> {
    loop {
        let accepted = listener.accept().await;
        let accepted = accepted.map_err(|error| Error::system("holding the rendezvous", error))?;
        let Registration { mut info, is_joiner, launch: theirs, is_restartable } = accepted.request;
        if let Err(refusal) = launch.check(&theirs) {
            // The answer fits in the empty socket, so the client cannot hold the job up.
            let _ = accepted.socket.send(&Answer::Err(refusal.into())).await;
        } else if is_joiner == wants_joiners {
            info.ip = accepted.from.map(|it| it.ip().to_canonical()).filter(|ip| !ip.is_loopback());
            return Ok(Client { info, is_restartable, socket: accepted.socket });
        }
    }
}

/// A client that has gone meanwhile is missed later, when the ranks connect.
pub(super) async fn answer(clients: &[Client], answer: Answer, limit: Duration) {
    let sends = clients.iter().map(|client| timeout(limit, client.socket.send(&answer)));
    futures::future::join_all(sends).await;
}

pub(super) fn listen_error(addresses: &AddressBook, error: std::io::Error) -> Error {
    Error::system(format_args!("listening on {}", addresses.rendezvous_listener()), error)
}

/// Takes part in the rendezvous of a job's first team. Only rank 0 gets the member list here.
pub(crate) async fn meet(
    addresses: &AddressBook,
    own: &PeerInfo,
    limit: Duration,
) -> Result<Option<MemberList>> {
    if own.size == 1 {
        return Ok(Some(MemberList::first(vec![own.clone()])));
    }
    let listener = if own.rank == 0 { open(addresses, limit).await? } else { None };
    // A second rank 0 registers like any other rank, and the holder then says what is wrong.
    let Some(listener) = listener else { return register(addresses, own, false, limit).await };
    let mut clients = Vec::new();
    let list = gather(listener, &addresses.launch, own, &mut clients, limit).await;
    answer(&clients, list.as_ref().map(|_| None).map_err(|it| it.clone().into()), limit).await;
    list.map(Some)
}

/// Opens the rendezvous. Returns `None` if another process listens there already.
async fn open(addresses: &AddressBook, limit: Duration) -> Result<Option<Listener<Registration>>> {
    let opening = async {
        loop {
            match Listener::open(&addresses.rendezvous_listener()) {
                Err(error) if error.kind() == AddrInUse => {}
                opened => return opened.map(Some),
            }
            match addresses.rendezvous.connect().await {
                // Some program's outgoing connection has the port, and may soon be done.
                Err(error) if error.kind() == ConnectionRefused => sleep(LONGEST_PAUSE).await,
                _ => return Ok(None),
            }
        }
    };
    let opened = timeout(limit, opening).await.unwrap_or_else(|_| Err(address_in_use()));
    opened.map_err(|error| listen_error(addresses, error))
}

/// Waits until every rank has registered. The listener is closed before any rank is answered, so the
/// address is free if the same processes form another team at once.
async fn gather(
    mut listener: Listener<Registration>,
    launch: &LaunchId,
    own: &PeerInfo,
    clients: &mut Vec<Client>,
    limit: Duration,
) -> Result<MemberList> {
    let mut infos = BTreeMap::from([(0, own.clone())]);
    let mut expiry = pin!(expiry(limit));
    while infos.len() < own.size {
        let client = tokio::select! {
            client = accept(&mut listener, launch, false) => clients.push_mut(client?),
            () = &mut expiry => {
                let missing = (0..own.size).filter(|rank| !infos.contains_key(rank));
                return Err(connect_timeout(missing.collect(), limit));
            }
        };
        let PeerInfo { rank, size, .. } = client.info;
        if size != own.size || rank >= size {
            let problem = format!("it is {} on rank 0 but {size} on rank {rank}", own.size);
            return Err(Error::config("WORLD_SIZE", problem));
        }
        if infos.insert(rank, client.info.clone()).is_some() || infos.len() == own.size {
            // A rank that has died while it waited does not count if its launcher starts it again.
            clients.retain(|client| !(client.is_restartable && is_closed(&client.socket)));
            infos = by_rank([own].into_iter().chain(clients.iter().map(|client| &client.info)))?;
        }
    }
    let infos = Vec::from_iter(infos.into_values());
    PeerInfo::check_settings(&infos)?;
    Ok(MemberList::first(infos))
}

/// Fails if two processes claim one rank.
fn by_rank<'a>(infos: impl Iterator<Item = &'a PeerInfo>) -> Result<BTreeMap<usize, PeerInfo>> {
    let mut ranks = BTreeMap::new();
    for info @ PeerInfo { rank, .. } in infos {
        if let Some(twin) = ranks.insert(*rank, info.clone()) {
            let [one, other] =
                [&twin, info].map(|it| format!("process {} on {}", it.pid, it.hostname));
            let problem = format!("both {one} and {other} claim rank {rank}. Give each its own");
            return Err(Error::config("RANK", problem));
        }
    }
    Ok(ranks)
}

/// Dials until the rendezvous is open, registers, and waits for the answer.
pub(crate) async fn register(
    addresses: &AddressBook,
    own: &PeerInfo,
    is_joiner: bool,
    limit: Duration,
) -> Result<Option<MemberList>> {
    let registration = Registration::new(addresses, own, is_joiner);
    let (start, mut expiry) = (Instant::now(), pin!(expiry(limit)));
    loop {
        let connected = tokio::select! {
            biased;
            () = &mut expiry => break,
            connected = addresses.rendezvous.connect() => connected,
        };
        match connected {
            Ok(socket) => {
                // The holder's time limit began earlier, so the holder gives up first, and its answer
                // names the ranks that are missing.
                let answer = async {
                    socket.send(&registration).await.and(socket.receive::<Answer>().await)
                };
                match timeout(limit.saturating_add(Duration::from_secs(1)), answer).await {
                    Ok(Ok(answer)) => return Ok(answer?),
                    Ok(Err(_)) => {}
                    Err(_) => break,
                }
            }
            Err(error) if error.kind() == PermissionDenied || is_shortage(&error) => {
                let operation =
                    format_args!("connecting rank {} to {}", own.rank, addresses.rendezvous);
                return Err(Error::system(operation, error));
            }
            Err(_) => {}
        }
        sleep((start.elapsed() / 4).min(LONGEST_PAUSE)).await;
    }
    if !is_joiner {
        return Err(connect_timeout(vec![0], limit));
    }
    Err(Error::late(
        vec![0],
        "joining a team that calls `grow` or `recover`",
        limit,
        "UNISONO_DEADLINE",
    ))
}
