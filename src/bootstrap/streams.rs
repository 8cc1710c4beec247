//! Authenticated TCP streams between ranks, on which a transport carries data.
//!
//! A stream comes in through the port that the rank has for control connections. Its handshake rests on
//! a random key, which the rank has given its peers along with its address. The two ends then tell each other, under encryption, whether they trust the network that the
//! stream runs on. Only if both do, what follows is plain. So ranks that differ in their settings agree
//! on the safer one, and nobody on the way can turn the encryption off.
//!
//! The ranks of a job on one machine have no such port. A rank there opens one on loopback when it first
//! needs it.

use std::io;
use std::io::ErrorKind::AddrNotAvailable;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::info::PeerInfo;
use super::network::AddressBook;
use super::requests::{Request, StreamRequest};
use crate::config::{Config, EncryptChoice, NamedDevices};
use crate::control::{Address, Cipher, Credentials, Listener, PeerId, Route, Socket};
use crate::os::network::{Interface, interfaces};
use crate::os::{self, CloseOnFork};

/// A connected socket that does not block, and on which nothing has been read ahead.
pub(crate) struct DataStream {
    pub socket: CloseOnFork<OwnedFd>,
    /// Both ends have one, or neither.
    pub cipher: Option<Cipher>,
    /// The interface that has this end's address, for error messages.
    pub interface: String,
}

/// What a peer needs to open streams to a rank.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StreamAddress {
    /// The rank's interfaces that the user has named one by one, but for loopback.
    pub rails: Vec<Interface>,
    /// The listener's address for ranks on its machine.
    local: SocketAddr,
    key: [u8; 32],
}

/// A rank's end of all its streams. Its futures must run on the progress thread.
#[derive(Clone)]
pub(crate) struct Streams(Arc<Shared>);

type Incoming = (PeerId, u64, DataStream);

struct Shared {
    identity: PeerId,
    key: [u8; 32],
    config: Config,
    runtime: Handle,
    /// Looked up on first use, because most jobs open no stream.
    named: LazyLock<NamedDevices, Box<dyn FnOnce() -> NamedDevices + Send>>,
    /// The job's addresses and this rank's peer info, if the rank has a port for control connections.
    listening: OnceLock<(AddressBook, PeerInfo)>,
    /// Otherwise the port on loopback, and the task that serves it.
    loopback: Mutex<Option<(StreamAddress, JoinSet<()>)>>,
    arrivals: mpsc::UnboundedSender<Incoming>,
    incoming: tokio::sync::Mutex<mpsc::UnboundedReceiver<Incoming>>,
}

impl Streams {
    pub fn new(identity: PeerId, config: &Config, runtime: &Handle) -> Streams {
        let ((arrivals, incoming), list) = (mpsc::unbounded_channel(), config.named_network());
        Streams(Arc::new(Shared {
            identity,
            key: os::random(),
            config: config.clone(),
            runtime: runtime.clone(),
            named: LazyLock::new(Box::new(move || NamedDevices::here(list.as_deref()))),
            listening: OnceLock::new(),
            loopback: Mutex::default(),
            arrivals,
            incoming: incoming.into(),
        }))
    }

    /// The key with which peers open streams to this rank.
    pub fn key(&self) -> [u8; 32] {
        self.0.key
    }

    /// Says that the rank `own` has a TCP listener, whose server calls [`answer`](Self::answer).
    pub fn use_listener(&self, addresses: &AddressBook, own: &PeerInfo) {
        self.0.listening.get_or_init(|| (addresses.clone(), own.clone()));
    }

    pub fn address(&self) -> io::Result<StreamAddress> {
        if let Some((addresses, PeerInfo { port: Some(port), ips, .. })) = self.0.listening.get() {
            let NamedDevices { devices, is_explicit } = &*self.0.named;
            let is_rail = |it: &&Interface| *is_explicit && ips.contains(&it.ips[0]);
            let rails = devices.interfaces.iter().filter(is_rail).cloned().collect();
            return Ok(StreamAddress {
                rails,
                local: (addresses.loopback(), *port).into(),
                key: self.0.key,
            });
        }
        match &mut *self.0.loopback.lock() {
            Some((address, _)) => Ok(address.clone()),
            none => Ok(none.insert(self.listen_on_loopback()?).0.clone()),
        }
    }

    fn listen_on_loopback(&self) -> io::Result<(StreamAddress, JoinSet<()>)> {
        let (_inside, key) = (self.0.runtime.enter(), self.0.key);
        let (ip, config) = (IpAddr::from(Ipv4Addr::LOCALHOST), &self.0.config);
        let credentials = Credentials::from_key(key).for_rank(self.0.identity);
        let addresses = config.ports_to_try().map(|port| (ip, port).into());
        let opened = Listener::open_at_any(addresses, credentials);
        let mut listener = opened.map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => io::Error::other(config.no_port(error)),
            _ => error,
        })?;
        let local = SocketAddr::new(ip, listener.port().ok_or(AddrNotAvailable)?);
        let (shared, mut server) = (Arc::downgrade(&self.0), JoinSet::new());
        server.spawn(async move {
            loop {
                match (listener.accept().await, shared.upgrade()) {
                    (Ok(client), Some(shared)) => {
                        if let Request::Stream(request) = client.request {
                            Streams(shared).answer(client.socket, request).await;
                        }
                    }
                    // The client stays in the backlog until there is a descriptor for it.
                    _ => tokio::time::sleep(Duration::from_millis(100)).await,
                }
            }
        });
        Ok((StreamAddress { rails: Vec::new(), local, key }, server))
    }

    /// Closes the port on loopback, if there is one.
    pub fn close(&self) {
        self.0.loopback.lock().iter_mut().for_each(|(_, server)| server.abort_all());
    }

    /// Opens a stream to `peer`, which gets `label` with it. It runs over the peer's rail of that
    /// number, counted round, or else the way of control connections. There is no time limit, and
    /// `ConnectionRefused` means that the peer has gone.
    pub async fn open(
        &self,
        peer: &PeerInfo,
        at: &StreamAddress,
        rail: usize,
        label: u64,
    ) -> io::Result<DataStream> {
        let route = self.route_to(peer, at, rail).ok_or(AddrNotAvailable)?;
        let credentials = Credentials::from_key(at.key).for_rank(peer.identity);
        let socket = Address::Tcp(route, credentials).connect().await?;
        let (from, may_be_plain) = (self.0.identity, self.may_be_plain(socket.local_ip()?));
        socket.send(&Request::Stream(StreamRequest { from, label, may_be_plain })).await?;
        let is_plain = socket.receive::<bool>().await? && may_be_plain;
        DataStream::new(socket, is_plain)
    }

    fn route_to(&self, peer: &PeerInfo, at: &StreamAddress, rail: usize) -> Option<Route> {
        let apart = self.0.listening.get().filter(|(_, own)| own.machine != peer.machine);
        let Some((addresses, own)) = apart else { return Some(at.local.into()) };
        let Some(rail) = rail.checked_rem(at.rails.len()) else {
            return addresses.route_to(peer, own);
        };
        let all = at.rails[rail].ips.iter().map(|&ip| (ip, at.local.port()).into());
        Some(Route::any_of(all.collect(), true))
    }

    /// Answers a [`Request::Stream`]. A peer whose stream breaks meanwhile notices that itself.
    pub async fn answer(&self, socket: Socket, request: StreamRequest) {
        let answering = async {
            let is_plain = request.may_be_plain && self.may_be_plain(socket.local_ip()?);
            socket.send(&is_plain).await?;
            DataStream::new(socket, is_plain)
        };
        if let Ok(stream) = answering.await {
            let _ = self.0.arrivals.send((request.from, request.label, stream));
        }
    }

    /// Waits for the next stream that a peer has opened. Returns the peer and the label too.
    pub async fn accept(&self) -> Incoming {
        self.0.incoming.lock().await.recv().await.expect("the sender is in the same struct")
    }

    /// Whether this rank lets data travel plain on a stream whose end here has the address `ip`.
    fn may_be_plain(&self, ip: IpAddr) -> bool {
        match self.0.config.encrypt {
            EncryptChoice::True => false,
            EncryptChoice::False => true,
            EncryptChoice::Auto if ip.is_loopback() => self.0.config.named_network().is_some(),
            EncryptChoice::Auto => {
                self.0.named.devices.interfaces.iter().any(|it| it.ips.contains(&ip))
            }
        }
    }
}

impl DataStream {
    fn new(socket: Socket, is_plain: bool) -> io::Result<DataStream> {
        let ip = socket.local_ip()?;
        let interface = match ip.is_loopback() {
            true => Some("lo".into()),
            false => interfaces().into_iter().find(|it| it.ips.contains(&ip)).map(|it| it.name),
        };
        let (socket, cipher) = socket.into_parts();
        let interface = interface.unwrap_or_else(|| ip.to_string());
        Ok(DataStream { socket, cipher: cipher.filter(|_| !is_plain), interface })
    }
}
