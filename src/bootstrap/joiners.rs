//! The rendezvous of a running team, at which joiners wait.
//!
//! A joiner dials the rendezvous until a rank holds it, registers, and waits for an answer. If its
//! connection ends without one, it dials again.
//!
//! A team that takes joiners in has one of its ranks [hold](admit) the rendezvous. That rank gives each
//! joiner a rank in the job, and answers with the member list.
//!
//! A rank that only wants to know who is waiting [looks](look): it listens for a moment, and answers
//! nobody. On one machine it has an address of its own for that, which joiners dial too. Between
//! machines joiners know only the rendezvous, at which only one process can listen. So a rank that
//! admits first waits for a look to end, and that does not count against its time.

use std::collections::BTreeSet;
use std::io::ErrorKind::AddrInUse;
use std::pin::pin;
use std::time::Duration;

use tokio::time::sleep;

use super::info::{MemberList, PeerInfo};
use super::network::AddressBook;
use super::rendezvous::{
    Client, LONGEST_PAUSE, Registration, accept, answer, listen_error, register,
};
use crate::control::Listener;
use crate::control::timer::{expiry, timeout};
use crate::error::Result;
use crate::os::socket::{address_in_use, is_closed};

/// For how long a look listens. Joiners dial several times meanwhile.
const LOOK: Duration = LONGEST_PAUSE.saturating_mul(5);
/// For how long at least a rank that admits waits for the address, if another process has it.
const LONGEST_LOOK: Duration = Duration::from_secs(2);

/// Waits at the rendezvous for at most `limit`, until a team sends this joiner its member list.
pub(crate) async fn wait(
    addresses: &AddressBook,
    own: &PeerInfo,
    limit: Duration,
) -> Result<Option<MemberList>> {
    let registration = Registration::new(addresses, own, true);
    let announcing = async {
        while let Some(monitor) = addresses.monitor() {
            if let Ok(socket) = monitor.connect().await {
                _ = socket.send(&registration).await.and(socket.receive::<()>().await);
            }
            sleep(LONGEST_PAUSE).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        list = register(addresses, own, true, limit) => list,
        never = announcing => never,
    }
}

/// What a team that takes joiners in offers them.
pub(crate) struct Offer {
    /// The next team, so far without the joiners.
    pub list: MemberList,
    pub room: usize,
    pub wait: Duration,
}

/// Holds the rendezvous until the offer's room is full or its wait has passed. Sends the joiners the
/// list with themselves appended, within `limit`, and returns them. `live_ranks` gives the ranks of the
/// job that processes hold at that moment.
pub(crate) async fn admit(
    addresses: &AddressBook,
    own: &PeerInfo,
    Offer { mut list, room, wait }: Offer,
    live_ranks: impl Fn() -> BTreeSet<usize>,
    limit: Duration,
) -> Result<Vec<PeerInfo>> {
    let mut listener = open(addresses, wait.max(LONGEST_LOOK)).await?;
    let mut expiry = pin!(expiry(wait));
    // `recover` takes only those for whom the team has a vacancy. The others dial again.
    let place = |clients: &mut Vec<Client>| {
        let taken = live_ranks().into_iter().chain(list.infos.iter().map(|it| it.rank)).collect();
        let offered = list.survivors.is_some().then_some(&list.vacancies[..]);
        let mut infos = Vec::from_iter(clients.iter().map(|client| client.info.clone()));
        assign_ranks(&mut infos, taken, offered);
        clients.retain(|client| infos.iter().any(|info| info.identity == client.info.identity));
        infos
    };
    let (mut clients, mut infos) = (Vec::<Client>::new(), Vec::new());
    while clients.len() < room {
        let client = tokio::select! {
            client = accept(&mut listener, &addresses.launch, true) => Some(client?),
            () = &mut expiry => None,
        };
        let is_over = client.is_none();
        if let Some(client) = client {
            match PeerInfo::check_settings(&[own.clone(), client.info.clone()]) {
                Ok(()) => clients.push(client),
                Err(error) => answer(&[client], Err(error.into()), limit).await,
            }
        }
        // A joiner that has died while it waited leaves its place to the next.
        clients.retain(|client| !is_closed(&client.socket));
        infos = place(&mut clients);
        if is_over {
            break;
        }
    }
    drop(listener);
    list.infos.extend_from_slice(&infos);
    answer(&clients, Ok(Some(list)), limit).await;
    Ok(infos)
}

async fn open(addresses: &AddressBook, limit: Duration) -> Result<Listener<Registration>> {
    let opening = async {
        loop {
            match Listener::open(&addresses.rendezvous_listener()) {
                Err(error) if error.kind() == AddrInUse => sleep(LONGEST_PAUSE / 4).await,
                opened => return opened,
            }
        }
    };
    let opened = timeout(limit, opening).await.unwrap_or_else(|_| Err(address_in_use()));
    opened.map_err(|error| listen_error(addresses, error))
}

/// Listens for a moment, and returns the joiners that register and could be admitted. Finds nobody if
/// another process has the address.
pub(crate) async fn look(addresses: &AddressBook, own: &PeerInfo) -> Vec<PeerInfo> {
    let address = addresses.monitor().unwrap_or_else(|| addresses.rendezvous_listener());
    let Ok(mut listener) = Listener::open(&address) else { return Vec::new() };
    // The clients are kept until the listener has closed, so that each registers only once.
    let mut clients = Vec::new();
    let gathering = async {
        while let Ok(client) = accept(&mut listener, &addresses.launch, true).await {
            clients.push(client);
        }
    };
    _ = timeout(LOOK, gathering).await;
    drop(listener);
    let infos = clients.into_iter().map(|client| client.info);
    infos.filter(|info| PeerInfo::check_settings(&[own.clone(), info.clone()]).is_ok()).collect()
}

/// Gives each joiner a rank in the job that is not `taken`. A joiner keeps the rank that its launcher
/// gave it if that is free, and otherwise gets the lowest that is. If only some ranks are `offered`,
/// this removes the joiners that get none of them.
pub(crate) fn assign_ranks(
    joiners: &mut Vec<PeerInfo>,
    mut taken: BTreeSet<usize>,
    offered: Option<&[usize]>,
) {
    let is_offered = |rank: &usize| offered.is_none_or(|ranks| ranks.contains(rank));
    let displaced = Vec::from_iter(joiners.extract_if(.., |joiner| !taken.insert(joiner.rank)));
    joiners.retain(|joiner| is_offered(&joiner.rank));
    let last = offered.map_or(usize::MAX, |ranks| ranks.iter().copied().max().unwrap_or(0));
    let free = (0..=last).filter(|rank| !taken.contains(rank) && is_offered(rank));
    for (mut joiner, rank) in displaced.into_iter().zip(free) {
        joiner.rank = rank;
        joiners.push(joiner);
    }
}
