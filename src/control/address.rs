//! Where a listener is, and connecting to it.

use std::fmt::{self, Display};
use std::io;
use std::io::ErrorKind::{
    BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof, WouldBlock,
};
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpSocket, TcpStream, UnixStream};
use tokio::time::sleep;

use super::credentials::{Credentials, Side};
use super::handshake::handshake;
use super::socket::Socket;

#[derive(Clone)]
pub(crate) enum Address {
    /// A name in the abstract namespace.
    Unix(String),
    Tcp(SocketAddr, Credentials),
}

impl Address {
    pub(super) fn credentials(&self) -> Option<&Credentials> {
        match self {
            Address::Unix(_) => None,
            Address::Tcp(_, credentials) => Some(credentials),
        }
    }

    /// Connects and does the handshake. It keeps trying while the listener is too busy, which shows
    /// as a full backlog or as a connection that is dropped during the handshake.
    pub async fn connect(&self) -> io::Result<Socket> {
        let is_dropped = |kind| matches!(kind, UnexpectedEof | ConnectionReset | BrokenPipe);
        loop {
            match self.open_socket().await {
                Ok(socket) => match handshake(&socket, Side::Client, self.credentials()).await {
                    Err(error) if is_dropped(error.kind()) => {}
                    outcome => return outcome.map(|()| socket),
                },
                Err(error) if error.kind() == WouldBlock => {}
                Err(error) => return Err(error),
            }
            sleep(Duration::from_millis(2)).await;
        }
    }

    async fn open_socket(&self) -> io::Result<Socket> {
        match self {
            Address::Unix(name) => {
                Socket::new(UnixStream::connect(format!("\0{name}")).await?.into_std()?)
            }
            Address::Tcp(address, _) => {
                let stream = new_tcp_socket(*address)?.connect(*address).await?;
                // If nobody listens on a local port in the ephemeral range, the kernel may pick that
                // very port as the source, and the socket connects to itself.
                if stream.local_addr()? == stream.peer_addr()? {
                    return Err(ConnectionRefused.into());
                }
                from_tcp_stream(stream)
            }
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

/// Outgoing sockets get `SO_REUSEADDR` too. The rendezvous's port may lie in the ephemeral range,
/// and a connection that happens to have that port must not keep rank 0 from listening on it.
pub(super) fn new_tcp_socket(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    Ok(socket)
}

pub(super) fn from_tcp_stream(stream: TcpStream) -> io::Result<Socket> {
    stream.set_nodelay(true)?;
    Socket::new(stream.into_std()?)
}
