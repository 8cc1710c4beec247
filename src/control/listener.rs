//! Accepting connections.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use serde::de::DeserializeOwned;
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::oneshot;

use super::address::{Address, from_tcp_stream, new_tcp_socket};
use super::credentials::{Credentials, Side};
use super::handshake::handshake;
use super::socket::Socket;
use crate::engine::WriteQueue;
use crate::os::{self, CloseOnFork};

/// The most clients that may be in their handshake at once. One more makes the listener drop the
/// oldest, so clients that stay silent can neither keep ranks out nor use up descriptors. A rank
/// that is dropped connects again.
const MOST_HANDSHAKES: usize = 128;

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
    handshakes: FuturesUnordered<BoxFuture<'static, Option<Accepted<T>>>>,
    /// One for each unfinished handshake, oldest first. Dropping one drops its client.
    cancellers: VecDeque<oneshot::Sender<()>>,
    log: WriteQueue,
}

enum ListeningSocket {
    Unix(CloseOnFork<UnixListener>),
    Tcp(CloseOnFork<TcpListener>),
}

impl<T: DeserializeOwned + Send + 'static> Listener<T> {
    /// Must be called within the progress thread's runtime.
    pub fn open(address: &Address) -> io::Result<Listener<T>> {
        Ok(Listener {
            socket: ListeningSocket::open(address)?,
            credentials: address.credentials().cloned(),
            handshakes: FuturesUnordered::new(),
            cancellers: VecDeque::new(),
            log: WriteQueue::new(tokio::runtime::Handle::current()),
        })
    }

    pub fn port(&self) -> Option<u16> {
        let ListeningSocket::Tcp(socket) = &self.socket else { return None };
        socket.local_addr().ok().map(|address| address.port())
    }

    /// Waits for the next client. It is safe to cancel, and fails only if this process has run out
    /// of descriptors or memory.
    pub async fn accept(&mut self) -> io::Result<Accepted<T>> {
        loop {
            tokio::select! {
                biased;
                Some(outcome) = self.handshakes.next() => if let Some(accepted) = outcome {
                    return Ok(accepted);
                },
                incoming = self.socket.accept() => match incoming {
                    Ok((socket, from)) => self.begin_handshake(socket, from),
                    Err(error) if os::socket::is_shortage(&error) => return Err(error),
                    // Other errors concern only that one connection.
                    Err(_) => tokio::task::yield_now().await,
                },
            }
        }
    }

    fn begin_handshake(&mut self, socket: Socket, from: Option<SocketAddr>) {
        self.cancellers.retain(|canceller| !canceller.is_closed());
        if self.cancellers.len() == MOST_HANDSHAKES {
            self.cancellers.pop_front();
        }
        let (canceller, cancelled) = oneshot::channel();
        self.cancellers.push_back(canceller);
        let (credentials, log) = (self.credentials.clone(), self.log.clone());
        let admission = async move {
            let outcome = tokio::select! {
                outcome = handshake(&socket, Side::Server, credentials.as_ref()) => outcome,
                _ = cancelled => return None,
            };
            outcome
                .inspect_err(|error| log.debug(|| format!("turned {from:?} away: {error}")))
                .ok()?;
            Some(Accepted { request: socket.receive().await.ok()?, socket, from })
        };
        self.handshakes.push(admission.boxed());
    }
}

impl ListeningSocket {
    fn open(address: &Address) -> io::Result<ListeningSocket> {
        Ok(match address {
            Address::Unix(name) => {
                ListeningSocket::Unix(CloseOnFork::new(UnixListener::bind(format!("\0{name}"))?))
            }
            Address::Tcp(address, _) => {
                let socket = new_tcp_socket(*address)?;
                if address.is_ipv6() {
                    os::socket::accept_ipv4_too(&socket)?;
                }
                socket.bind(*address)?;
                ListeningSocket::Tcp(CloseOnFork::new(socket.listen(4096)?))
            }
        })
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
