//! Accepting connections, whoever else connects.
//!
//! A client that has not passed the [handshake] takes a slot: first one of those that wait for a hello,
//! and then one of those that wait for a proof of the secret. While the slots of either kind are full,
//! new clients stay in the kernel's backlog, which costs this process nothing and keeps their order. The
//! oldest slot is then cleared, as soon as its client has had a fair time to answer. A rank that is
//! dropped connects again. So strangers can neither keep ranks out nor use up memory or descriptors.
//!
//! A client whose proof is wrong leaves its slot taken for that fair time. This limits both the guesses
//! of the secret and the processor time that strangers get.

use std::collections::VecDeque;
use std::io;
use std::io::ErrorKind::{AddrInUse, AddrNotAvailable, PermissionDenied, TimedOut};
use std::net::SocketAddr;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use serde::de::DeserializeOwned;
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until};

use super::address::{Address, from_tcp_stream, new_tcp_socket};
use super::credentials::Credentials;
use super::handshake::{self, Hello};
use super::socket::Socket;
use crate::engine::WriteQueue;
use crate::os::{self, CloseOnFork};

/// The most slots of one kind. A process with few descriptors has a sixteenth of their number.
const MOST_SLOTS: usize = 64;
/// The fair time for a hello, which follows the connection at once.
const HELLO_TIME: Duration = Duration::from_millis(25);
/// The fair time for a proof, which takes a round trip.
const PROOF_TIME: Duration = Duration::from_millis(250);
/// For how long a client can keep a slot that nobody else wants.
const LONGEST_STAY: Duration = Duration::from_secs(10);

/// A client that has passed the handshake, and its first frame.
pub(crate) struct Accepted<T> {
    pub socket: Socket,
    pub request: T,
    /// The client's address, if it came over TCP.
    pub from: Option<SocketAddr>,
}

/// A listening socket that yields only clients which pass the handshake and then send a `T`.
pub(crate) struct Listener<T> {
    socket: ListeningSocket,
    credentials: Option<Credentials>,
    clients: FuturesUnordered<BoxFuture<'static, io::Result<Step<T>>>>,
    hellos: Slots,
    proofs: Slots,
    log: WriteQueue,
    /// Who last failed the handshake for a reason that a user can mend, and that reason.
    pub last_denial: Option<String>,
}

enum ListeningSocket {
    Unix(CloseOnFork<UnixListener>),
    Tcp(CloseOnFork<TcpListener>),
}

enum Step<T> {
    Greeted(Accepted<Hello>),
    Passed(Accepted<T>),
    Denied(String),
}

impl<T: DeserializeOwned + Send + 'static> Listener<T> {
    /// Must be called within the progress thread's runtime.
    pub fn open(address: &Address) -> io::Result<Listener<T>> {
        Ok(match address {
            Address::Unix(name) => {
                let socket = CloseOnFork::new(UnixListener::bind(format!("\0{name}"))?);
                Listener::new(ListeningSocket::Unix(socket), None)
            }
            Address::Tcp(route, credentials) => {
                Listener::open_at_any(route.first(), credentials.clone())?
            }
        })
    }

    /// Opens a TCP listener at the first of `addresses` that is free, under the same rule.
    pub fn open_at_any(
        addresses: impl IntoIterator<Item = SocketAddr>,
        credentials: Credentials,
    ) -> io::Result<Listener<T>> {
        let mut outcome = Err(AddrNotAvailable.into());
        for address in addresses {
            outcome = ListeningSocket::open_tcp(address);
            if !outcome.as_ref().is_err_and(|error| error.kind() == AddrInUse) {
                break;
            }
        }
        Ok(Listener::new(outcome?, Some(credentials)))
    }

    fn new(socket: ListeningSocket, credentials: Option<Credentials>) -> Listener<T> {
        Listener {
            socket,
            credentials,
            clients: FuturesUnordered::new(),
            hellos: Slots::new(HELLO_TIME),
            proofs: Slots::new(PROOF_TIME),
            log: WriteQueue::new(tokio::runtime::Handle::current()),
            last_denial: None,
        }
    }

    pub fn port(&self) -> Option<u16> {
        let ListeningSocket::Tcp(socket) = &self.socket else { return None };
        socket.local_addr().ok().map(|address| address.port())
    }

    /// Whether a client has connected and has not yet passed or failed the handshake.
    pub fn is_in_handshake(&self) -> bool {
        !self.clients.is_empty()
    }

    /// Waits for the next client. It is safe to cancel, and fails only if this process has run out
    /// of descriptors or memory.
    pub async fn accept(&mut self) -> io::Result<Accepted<T>> {
        loop {
            let next = async {
                // The runtime gets to see which clients have answered, and to serve the job.
                tokio::task::yield_now().await;
                self.hellos.make_room().await;
                self.proofs.make_room().await;
                self.socket.accept().await
            };
            tokio::select! {
                biased;
                Some(step) = self.clients.next() => match step {
                    Ok(Step::Greeted(client)) => self.await_proof(client),
                    Ok(Step::Passed(client)) => return Ok(client),
                    Ok(Step::Denied(denial)) => {
                        self.log.debug(|| format!("turned away {denial}"));
                        self.last_denial = Some(denial);
                    }
                    Err(error) => self.log.debug(|| format!("turned a client away: {error}")),
                },
                incoming = next => match incoming {
                    Ok((socket, from)) => self.await_hello(socket, from),
                    Err(error) if os::socket::is_shortage(&error) => return Err(error),
                    // Other errors concern only that one connection.
                    Err(_) => {}
                },
            }
        }
    }

    fn await_hello(&mut self, socket: Socket, from: Option<SocketAddr>) {
        let mut slot = self.hellos.take();
        let greeting = async move {
            let request = slot.hold(handshake::await_hello(&socket, from.is_none())).await?;
            Ok(Step::Greeted(Accepted { socket, request, from }))
        };
        self.clients.push(greeting.boxed());
    }

    fn await_proof(&mut self, Accepted { mut socket, request, from }: Accepted<Hello>) {
        let (mut slot, credentials) = (self.proofs.take(), self.credentials.clone());
        let proving = async move {
            let answering = handshake::answer_hello(&mut socket, request, credentials.as_ref());
            if let Err(error) = slot.hold(answering).await {
                drop(socket);
                sleep_until(slot.fair_until).await;
                return match from.filter(|_| error.kind() == PermissionDenied) {
                    Some(from) => {
                        Ok(Step::Denied(format!("{}: {error}", from.ip().to_canonical())))
                    }
                    None => Err(error),
                };
            }
            drop(slot);
            Ok(Step::Passed(Accepted { request: socket.receive().await?, socket, from }))
        };
        self.clients.push(proving.boxed());
    }
}

/// The slots of one kind.
struct Slots {
    /// Oldest first, each with the end of its fair time. Dropping a sender drops its client.
    taken: VecDeque<(Instant, oneshot::Sender<()>)>,
    count: usize,
    fair_time: Duration,
}

/// Dropping it frees it.
struct Slot {
    cleared: oneshot::Receiver<()>,
    fair_until: Instant,
}

impl Slots {
    fn new(fair_time: Duration) -> Slots {
        let count = (os::process::descriptor_limit() / 16).clamp(2, MOST_SLOTS);
        Slots { taken: VecDeque::new(), count, fair_time }
    }

    /// Waits until a slot is free, or can be cleared.
    async fn make_room(&mut self) {
        self.taken.retain(|(_, client)| !client.is_closed());
        while self.taken.len() >= self.count {
            sleep_until(self.taken[0].0).await;
            self.taken.pop_front();
        }
    }

    /// It never waits, so clients that come from other slots may take more than there are.
    fn take(&mut self) -> Slot {
        let ((client, cleared), fair_until) = (oneshot::channel(), Instant::now() + self.fair_time);
        self.taken.push_back((fair_until, client));
        Slot { cleared, fair_until }
    }
}

impl Slot {
    /// Does `work`, unless the slot is cleared first or the client stays too long.
    async fn hold<T>(&mut self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        tokio::select! {
            biased;
            outcome = work => outcome,
            _ = &mut self.cleared => Err(TimedOut.into()),
            () = sleep(LONGEST_STAY) => Err(TimedOut.into()),
        }
    }
}

impl ListeningSocket {
    fn open_tcp(address: SocketAddr) -> io::Result<ListeningSocket> {
        let socket = new_tcp_socket(address)?;
        if address.is_ipv6() {
            os::socket::accept_ipv4_too(&socket)?;
        }
        socket.bind(address)?;
        Ok(ListeningSocket::Tcp(CloseOnFork::new(socket.listen(4096)?)))
    }

    async fn accept(&self) -> io::Result<(Socket, Option<SocketAddr>)> {
        match self {
            ListeningSocket::Unix(socket) => {
                Ok((Socket::new(socket.accept().await?.0.into_std()?)?, None))
            }
            ListeningSocket::Tcp(socket) => {
                let (stream, from) = socket.accept().await?;
                Ok((from_tcp_stream(stream)?, Some(from)))
            }
        }
    }
}
