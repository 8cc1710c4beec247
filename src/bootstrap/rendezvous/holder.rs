//! The listener at the rendezvous, and the processes that have registered with it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use tokio::time::Instant;

use super::messages::{Answer, Hello, Registration};
use crate::bootstrap::info::PeerInfo;
use crate::bootstrap::launch_id::LaunchId;
use crate::control::timer::timeout;
use crate::control::{Address, Listener, PeerId, Socket};
use crate::error::{Error, Result};
use crate::os::socket::{is_closed, probe_when_idle};

/// After this much silence, the kernel ends a connection at the rendezvous. A machine that loses power
/// closes none, and its rank may soon be started again elsewhere.
pub(super) const LONGEST_SILENCE: Duration = Duration::from_secs(6);

pub(crate) struct Holder {
    listener: Listener<Hello>,
    own: PeerInfo,
    pub(super) clients: Clients,
}

/// The registered processes, by the rank that each claims and by its identity.
#[derive(Default)]
pub(crate) struct Clients(pub(super) BTreeMap<(usize, PeerId), Client>);

pub(super) struct Client {
    pub registration: Registration,
    pub presence: Presence,
}

pub(super) enum Presence {
    Connected(Socket),
    /// The client has been [told](Answer::Noted) to come back, and counts as gone after this time.
    ExpectedBy(Instant),
}

/// Who has come to the holder.
pub(crate) enum Arrival {
    /// It is in the holder's [`Clients`] under this key.
    Rank((usize, PeerId)),
    Team(LaunchId, Socket),
    /// The holder has dialed the rendezvous, and has reached its own listener.
    Itself,
}

impl Holder {
    pub fn open(address: &Address, own: &PeerInfo) -> io::Result<Holder> {
        Ok(Holder {
            listener: Listener::open(address)?,
            own: own.clone(),
            clients: Clients::default(),
        })
    }

    /// Waits for the next arrival. A rank of another launch than `launch` is refused. It is safe to cancel.
    pub async fn accept(&mut self, launch: &LaunchId) -> Result<Arrival> {
        loop {
            let accepted = self.listener.accept().await;
            let accepted = accepted.map_err(|it| Error::system("holding the rendezvous", it))?;
            let (socket, mut registration) = match accepted.request {
                Hello::Team(launch) => return Ok(Arrival::Team(launch, accepted.socket)),
                Hello::Rank(registration) => (accepted.socket, *registration),
            };
            // An answer fits in the empty socket, so the client cannot hold the job up.
            if registration.info.identity == self.own.identity {
                _ = socket.send(&Answer::Itself).await;
                return Ok(Arrival::Itself);
            }
            if let Err(refusal) = registration.check_launch(launch) {
                _ = socket.send(&Answer::Refused(refusal.into())).await;
                continue;
            }
            let info = &mut registration.info;
            let from = accepted.from.filter(|_| info.machine != self.own.machine);
            info.ip = from.map(|it| it.ip().to_canonical());
            probe_when_idle(&socket, LONGEST_SILENCE);
            let key = (info.rank, info.identity);
            self.clients
                .0
                .insert(key, Client { registration, presence: Presence::Connected(socket) });
            return Ok(Arrival::Rank(key));
        }
    }

    /// Registers the clients that connect within `time`. A handshake takes several round trips, so those
    /// that have begun by then may finish, until `longest` has passed. A team that dials wants the rendezvous
    /// for itself, and ends the wait at once.
    pub async fn accept_for(&mut self, launch: &LaunchId, time: Duration, longest: Duration) {
        let start = Instant::now();
        while start.elapsed() < if self.listener.is_in_handshake() { longest } else { time } {
            if let Ok(Err(_) | Ok(Arrival::Team(..))) = timeout(time / 5, self.accept(launch)).await {
                return;
            }
        }
    }

    /// Why the listener last denied a client.
    pub(super) fn last_denial(&self) -> Option<String> {
        self.listener.last_denial.clone()
    }

    /// Forgets the clients that have gone, and returns those that can be answered now.
    pub fn waiting(&mut self) -> Vec<Registration> {
        self.clients.0.retain(|_, client| !client.is_gone());
        let connected = self.clients.0.values().filter(|client| client.socket().is_some());
        connected.map(|client| client.registration.clone()).collect()
    }

    /// Answers the clients with these `identities`, and forgets them.
    pub async fn answer(&mut self, identities: &[PeerId], answer: &Answer, limit: Duration) {
        self.clients.answer(identities, answer, limit).await;
    }

    /// Closes the listener, so that the address is free for whatever an answered client does next.
    pub fn close(self) -> Clients {
        self.clients
    }
}

impl Clients {
    /// A client that has gone meanwhile is missed later, when the ranks connect.
    pub async fn answer(&mut self, identities: &[PeerId], answer: &Answer, limit: Duration) {
        let identities = BTreeSet::from_iter(identities);
        let clients = Vec::from_iter(self.0.extract_if(.., |key, _| identities.contains(&key.1)));
        let sockets = clients.iter().filter_map(|(_, client)| client.socket());
        futures::future::join_all(sockets.map(|it| timeout(limit, it.send(answer)))).await;
    }
}

impl Client {
    pub fn socket(&self) -> Option<&Socket> {
        let Presence::Connected(socket) = &self.presence else { return None };
        Some(socket)
    }

    pub fn is_gone(&self) -> bool {
        match &self.presence {
            Presence::Connected(socket) => is_closed(socket),
            Presence::ExpectedBy(time) => *time < Instant::now(),
        }
    }
}
