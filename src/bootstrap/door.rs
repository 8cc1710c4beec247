//! Listening and dialling.

use std::collections::{BTreeSet, VecDeque};
use std::fmt::{self, Display};
use std::io;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
use std::net::SocketAddr;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use serde::de::DeserializeOwned;
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};
use tokio::time::sleep;

use super::greeting::{Credentials, Side, greet};
use super::socket::is_shortage;
use super::{Launch, PeerInfo, Socket};
use crate::digest;
use crate::engine::WriteQueue;
use crate::os::CloseOnFork;

/// The most visitors that may be mid-greeting. One more turns the oldest away, so silent strangers
/// can neither keep ranks out nor use up descriptors. A rank that is turned away tries again.
const WAITING: usize = 128;

#[derive(Clone)]
pub(crate) enum Address {
    /// In the abstract namespace.
    Unix(String),
    Tcp(SocketAddr, Credentials),
}

impl Address {
    /// What the names of all of this user's doors begin with.
    fn prefix() -> String {
        format!("unisono/{}/", rustix::process::geteuid().as_raw())
    }

    /// What the names of ranks' doors begin with: those of one job, or all.
    fn prefix_of_ranks(job: Option<&str>) -> String {
        let job = job.map(|job| format!("{:016x}/", digest::chain(0, job)));
        format!("{}rank/{}", Address::prefix(), job.unwrap_or_default())
    }

    /// A rank's own door on its machine.
    pub fn of_rank(info: &PeerInfo) -> Address {
        Address::Unix(format!(
            "{}{:016x}",
            Address::prefix_of_ranks(Some(&info.job)),
            info.identity
        ))
    }

    /// The open doors of this user's ranks on this machine: those of one job, or all.
    pub fn of_live_ranks(job: Option<&str>) -> io::Result<Vec<Address>> {
        let (sockets, prefix) = (std::fs::read("/proc/net/unix")?, Address::prefix_of_ranks(job));
        let sockets = String::from_utf8_lossy(&sockets);
        let names = sockets.lines().filter_map(|line| Some(line.split_once(" @")?.1));
        // Each connection is listed under the name of its door.
        let names: BTreeSet<_> = names.filter(|name| name.starts_with(&prefix)).collect();
        Ok(names.into_iter().map(|name| Address::Unix(name.into())).collect())
    }

    pub(super) fn of_job(job: &str) -> Address {
        Address::Unix(format!("{}job/{:016x}", Address::prefix(), digest::chain(0, job)))
    }

    /// Where the process that has a launch's rank listens, so that no other takes the same rank.
    pub fn of_launched_rank(launch: &Launch) -> Address {
        let Launch { job, rendezvous, id, rank, size, .. } = launch;
        let key = digest::chain(0, (job, rendezvous, id, rank, size));
        Address::Unix(format!("{}taken/{key:016x}", Address::prefix()))
    }

    fn credentials(&self) -> Option<&Credentials> {
        match self {
            Address::Unix(_) => None,
            Address::Tcp(_, credentials) => Some(credentials),
        }
    }

    /// Connects and greets.
    pub async fn dial(&self) -> io::Result<Socket> {
        loop {
            let socket = match self {
                Address::Unix(name) => match UnixStream::connect(format!("\0{name}")).await {
                    // Its backlog is full.
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
                    stream => Some(Socket::new(stream?.into_std()?)?),
                },
                Address::Tcp(address, _) => Some(tcp_socket(connect(*address).await?)?),
            };
            if let Some(socket) = socket {
                match greet(&socket, Side::Visitor, self.credentials()).await {
                    // It was turned away in a crowd, or the door has closed.
                    Err(error)
                        if matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe) => {
                    }
                    greeted => return greeted.map(|()| socket),
                }
            }
            sleep(Duration::from_millis(2)).await;
        }
    }
}

impl Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Address::Unix(name) => write!(f, "@{name}"),
            Address::Tcp(address, _) => address.fmt(f),
        }
    }
}

/// Its port can be shared with a later listener, as the rendezvous's may be one that the kernel
/// also hands out for calls.
fn unbound(towards: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if towards.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    Ok(socket)
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = unbound(address)?.connect(address).await?;
    // With nobody listening on such a port, a call can get that very port and reach itself.
    match stream.local_addr()? == stream.peer_addr()? {
        true => Err(io::ErrorKind::ConnectionRefused.into()),
        false => Ok(stream),
    }
}

fn tcp_socket(stream: TcpStream) -> io::Result<Socket> {
    stream.set_nodelay(true)?;
    Socket::new(stream.into_std()?)
}

enum Listener {
    Unix(CloseOnFork<UnixListener>),
    Tcp(CloseOnFork<TcpListener>),
}

/// Someone who has passed the greeting and said what they want.
pub(crate) struct Visit<T> {
    pub socket: Socket,
    pub request: T,
    /// Where they called from, over TCP.
    pub from: Option<SocketAddr>,
}

/// A listener that lets through only those who may come in, with their first message, a `T`.
pub(crate) struct Door<T> {
    listener: Listener,
    credentials: Option<Credentials>,
    greetings: FuturesUnordered<BoxFuture<'static, Option<Visit<T>>>>,
    /// Dropping one turns its visitor away. Oldest first.
    tickets: VecDeque<tokio::sync::oneshot::Sender<()>>,
    log: WriteQueue,
}

impl<T: DeserializeOwned + Send + 'static> Door<T> {
    pub fn open(address: &Address) -> io::Result<Door<T>> {
        let listener = match address {
            Address::Unix(name) => {
                Listener::Unix(CloseOnFork::new(UnixListener::bind(format!("\0{name}"))?))
            }
            Address::Tcp(address, _) => {
                let socket = unbound(*address)?;
                if address.is_ipv6() {
                    rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
                }
                socket.bind(*address)?;
                Listener::Tcp(CloseOnFork::new(socket.listen(4096)?))
            }
        };
        let (greetings, tickets) = Default::default();
        let log = WriteQueue::new(tokio::runtime::Handle::current());
        Ok(Door { listener, credentials: address.credentials().cloned(), greetings, tickets, log })
    }

    pub fn port(&self) -> Option<u16> {
        let Listener::Tcp(listener) = &self.listener else { return None };
        listener.local_addr().ok().map(|address| address.port())
    }

    /// Cancel safe. Fails only if this process can take no more connections.
    pub async fn next(&mut self) -> io::Result<Visit<T>> {
        loop {
            tokio::select! {
                biased;
                Some(greeted) = self.greetings.next() => if let Some(visit) = greeted {
                    return Ok(visit);
                },
                accepted = self.listener.accept() => match accepted {
                    Ok((socket, from)) => self.begin_greeting(socket, from),
                    Err(error) if is_shortage(&error) => return Err(error),
                    // That connection's own trouble.
                    Err(_) => tokio::task::yield_now().await,
                },
            }
        }
    }

    fn begin_greeting(&mut self, socket: Socket, from: Option<SocketAddr>) {
        self.tickets.retain(|ticket| !ticket.is_closed());
        if self.tickets.len() == WAITING {
            self.tickets.pop_front();
        }
        let (ticket, turned_away) = tokio::sync::oneshot::channel();
        self.tickets.push_back(ticket);
        let (credentials, log) = (self.credentials.clone(), self.log.clone());
        let greeting = async move {
            tokio::select! {
                greeted = greet(&socket, Side::Keeper, credentials.as_ref()) => {
                    greeted.inspect_err(|error| log.debug(|| format!("turned {from:?} away: {error}"))).ok()?;
                }
                _ = turned_away => return None,
            }
            Some(Visit { request: socket.receive().await.ok()?, socket, from })
        };
        self.greetings.push(greeting.boxed());
    }
}

impl Listener {
    async fn accept(&self) -> io::Result<(Socket, Option<SocketAddr>)> {
        match self {
            Listener::Unix(listener) => {
                Ok((Socket::new(listener.accept().await?.0.into_std()?)?, None))
            }
            Listener::Tcp(listener) => {
                let (stream, from) = listener.accept().await?;
                Ok((tcp_socket(stream)?, Some(from)))
            }
        }
    }
}
