//! Where a listener is, and connecting to it.
//!
//! A TCP listener may have several addresses, of which only some work from here. They are tried in
//! order, and one that is slow to answer does not hold up the next. The first to pass the handshake is
//! used.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::io;
use std::io::ErrorKind::{
    AddrNotAvailable, BrokenPipe, ConnectionRefused, ConnectionReset, HostUnreachable,
    PermissionDenied, TimedOut, UnexpectedEof, WouldBlock,
};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::net::{TcpSocket, TcpStream, UnixStream, lookup_host};
use tokio::time::{Instant, sleep, timeout};

use super::credentials::Credentials;
use super::handshake;
use super::socket::Socket;
use crate::os::socket::{has_icmp_error, is_shortage, probe_when_idle, record_icmp_errors};

/// How long an address may be silent before the next is tried too. RFC 8305 recommends this.
const STAGGER: Duration = Duration::from_millis(250);
/// How long an address may be silent before all are tried afresh.
const CONNECT_LIMIT: Duration = Duration::from_secs(2);
/// How long a handshake may keep the other addresses waiting.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// For how long the name server's answer is reused. Ranks that wait dial far more often.
const ANSWER_LIFE: Duration = Duration::from_millis(250);
/// The first and the longest pause before a busy listener is tried again.
const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(100)];
/// A healthy job's control connections carry nothing for days, and clouds and NAT routers forget a
/// connection that has been idle for four minutes or more. The kernel sends a probe after a third of this
/// time. After all of it, the kernel ends a connection whose other machine has gone.
const LONGEST_OUTAGE: Duration = Duration::from_mins(10);
const NO_ANSWER: &str = "no answer";

#[derive(Clone)]
pub(crate) enum Address {
    /// A name in the abstract namespace.
    Unix(String),
    Tcp(Route, Credentials),
}

/// The address at which a listener has last been reached. Clones share it.
pub(crate) type Reached = Arc<Mutex<Option<SocketAddr>>>;

/// The ways to one TCP listener.
#[derive(Clone)]
pub(crate) struct Route {
    target: Target,
    pub reached: Reached,
}

#[derive(Clone)]
enum Target {
    /// `host:port`, and the name server's last answer.
    Name(String, Arc<Mutex<Option<Lookup>>>),
    /// `is_first_sure` says that the first address is known to lead to the listener's machine.
    Addresses { all: Vec<SocketAddr>, is_first_sure: bool },
}

#[derive(Clone)]
struct Lookup {
    time: Instant,
    found: Result<Vec<SocketAddr>, String>,
}

/// The addresses that have been tried, each with what happened last, for an error message.
#[derive(Default)]
pub(crate) struct Attempts(Mutex<BTreeMap<String, io::Error>>);

impl Address {
    /// Connects and does the handshake. It keeps trying while the listener is silent or too busy, so
    /// the caller needs a time limit. `ConnectionRefused` means that the listener is not there.
    pub async fn connect(&self) -> io::Result<Socket> {
        self.connect_noting(&Attempts::default()).await
    }

    /// As [`connect`](Self::connect). `attempts` is up to date even if the future is dropped.
    pub async fn connect_noting(&self, attempts: &Attempts) -> io::Result<Socket> {
        let mut pause = PAUSES[0];
        loop {
            let outcome = match self {
                Address::Unix(name) => {
                    attempts.begin(self, NO_ANSWER);
                    connect_unix(name).await.inspect_err(|error| attempts.note(self, error))
                }
                Address::Tcp(route, credentials) => {
                    route.connect(credentials, attempts).boxed().await
                }
            };
            match outcome {
                Err(error) if is_busy(&error) => sleep(pause).await,
                outcome => return outcome,
            }
            pause = PAUSES[1].min(2 * pause);
        }
    }
}

async fn connect_unix(name: &str) -> io::Result<Socket> {
    let mut socket = Socket::new(UnixStream::connect(format!("\0{name}")).await?.into_std()?)?;
    handshake::as_client(&mut socket, None).await.map(|()| socket)
}

/// A listener that is too busy has a full backlog, or drops a connection during the handshake.
fn is_busy(error: &io::Error) -> bool {
    matches!(error.kind(), WouldBlock | TimedOut | UnexpectedEof | ConnectionReset | BrokenPipe)
}

impl Route {
    /// The name is looked up whenever the route is used, so it need not resolve yet.
    pub fn named(host_and_port: &str) -> Route {
        match host_and_port.parse::<SocketAddr>() {
            Ok(address) => address.into(),
            Err(_) => Route::to(Target::Name(host_and_port.into(), Arc::default())),
        }
    }

    /// If the first address `is_first_sure` to lead to the listener's machine, a refusal there proves
    /// that the listener has gone. Otherwise only a refusal at every address does.
    pub fn any_of(all: Vec<SocketAddr>, is_first_sure: bool) -> Route {
        Route::to(Target::Addresses { all, is_first_sure })
    }

    /// Makes the route record the address that works in `reached`, which other routes may share.
    pub fn remembered_in(self, reached: Reached) -> Route {
        Route { reached, ..self }
    }

    fn to(target: Target) -> Route {
        Route { target, reached: Arc::default() }
    }

    /// The address to which a listener binds. A name has none.
    pub(super) fn first(&self) -> Option<SocketAddr> {
        let Target::Addresses { all, .. } = &self.target else { return None };
        all.first().copied()
    }

    async fn addresses(&self, attempts: &Attempts) -> io::Result<Vec<SocketAddr>> {
        let (name, last) = match &self.target {
            Target::Addresses { all, .. } => return Ok(all.clone()),
            Target::Name(name, last) => (name, last),
        };
        let recent = last.lock().clone().filter(|it| it.time.elapsed() < ANSWER_LIFE);
        let Lookup { found, .. } = match recent {
            Some(lookup) => lookup,
            None => {
                attempts.begin(name, "no answer from the name server");
                let found = match lookup_host(name).await {
                    Err(error) if is_shortage(&error) => return Err(error),
                    found => found.map(Vec::from_iter).map_err(|error| error.to_string()),
                };
                last.lock().insert(Lookup { time: Instant::now(), found }).clone()
            }
        };
        let found = found.map_err(io::Error::other).inspect_err(|it| attempts.note(name, it))?;
        attempts.0.lock().remove(name);
        Ok(found)
    }

    /// Tries each address once.
    async fn connect(&self, credentials: &Credentials, attempts: &Attempts) -> io::Result<Socket> {
        let all = self.addresses(attempts).await?;
        let is_first_sure = matches!(self.target, Target::Addresses { is_first_sure: true, .. });
        let limit = if all.len() > 1 { HANDSHAKE_LIMIT } else { Duration::MAX };
        let (mut untried, mut opening) = (all.iter(), FuturesUnordered::new());
        let mut errors = Vec::new();
        loop {
            opening.extend(untried.next().map(|&address| {
                attempts.begin(address, NO_ANSWER);
                within(CONNECT_LIMIT, open_tcp(address)).map(move |opened| (address, opened))
            }));
            let (address, opened) = tokio::select! {
                biased;
                Some(opened) = opening.next() => opened,
                () = sleep(STAGGER), if untried.len() > 0 => continue,
                else => break,
            };
            let shaking = async {
                let mut socket = opened?;
                handshake::as_client(&mut socket, Some(credentials)).await.map(|()| socket)
            };
            match within(limit, shaking).await.inspect_err(|error| attempts.note(address, error)) {
                Ok(socket) => {
                    *self.reached.lock() = Some(address);
                    return Ok(socket);
                }
                Err(error) if is_first_sure && address == all[0] && is_answer(&error) => {
                    return Err(error);
                }
                Err(error) => errors.push(error),
            }
        }
        Err(errors.into_iter().min_by_key(precedence).unwrap_or(AddrNotAvailable.into()))
    }
}

/// Whether the error came from the machine that was dialed, and so the way there works.
fn is_answer(error: &io::Error) -> bool {
    error.kind() == ConnectionRefused || error.kind() != TimedOut && is_busy(error)
}

/// Of the errors at a listener's addresses, the one with the lowest number is reported.
fn precedence(error: &io::Error) -> u8 {
    match error.kind() {
        PermissionDenied if error.raw_os_error().is_none() => 0,
        _ if is_shortage(error) => 1,
        _ if is_busy(error) => 2,
        ConnectionRefused => 4,
        _ => 3,
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(limit, work).await.unwrap_or_else(|_| Err(io::Error::new(TimedOut, NO_ANSWER)))
}

async fn open_tcp(address: SocketAddr) -> io::Result<Socket> {
    let socket = new_tcp_socket(address)?;
    // A failed `connect` closes its descriptor.
    let duplicate = socket.as_fd().try_clone_to_owned()?;
    record_icmp_errors(&socket, true);
    let stream = match socket.connect(address).await {
        // A machine refuses a closed port with a reset. A firewall's "port unreachable" gives the same
        // error, but if that counted as the peer's death, both sides of the firewall would go on.
        Err(error) if error.kind() == ConnectionRefused && has_icmp_error(duplicate) => {
            return Err(io::Error::new(HostUnreachable, "a firewall rejects the connection"));
        }
        connected => connected?,
    };
    record_icmp_errors(&stream, false);
    // If nobody listens on a local port in the ephemeral range, the kernel may pick that very port as
    // the source, and the socket connects to itself.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(ConnectionRefused.into());
    }
    from_tcp_stream(stream)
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
    probe_when_idle(&stream, LONGEST_OUTAGE);
    Socket::new(stream.into_std()?)
}

impl From<SocketAddr> for Route {
    fn from(address: SocketAddr) -> Route {
        Route::any_of(vec![address], true)
    }
}

impl Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Address::Unix(name) => write!(f, "@{name}"),
            Address::Tcp(Route { target: Target::Name(name, _), .. }, _) => name.fmt(f),
            Address::Tcp(Route { target: Target::Addresses { all, .. }, .. }, _) => {
                Vec::from_iter(all.iter().map(SocketAddr::to_string)).join(" or ").fmt(f)
            }
        }
    }
}

impl Attempts {
    /// Whether the last try at any of the addresses ended in an error of that kind. One that has not
    /// ended counts as `TimedOut`.
    pub fn has(&self, kind: io::ErrorKind) -> bool {
        self.0.lock().values().any(|error| error.kind() == kind)
    }

    fn begin(&self, address: impl Display, silence: &str) {
        self.0.lock().entry(address.to_string()).or_insert(io::Error::new(TimedOut, silence));
    }

    fn note(&self, address: impl Display, error: &io::Error) {
        let text = match error.kind() {
            UnexpectedEof => "the connection was closed during the handshake".into(),
            _ => error.to_string(),
        };
        self.0.lock().insert(address.to_string(), io::Error::new(error.kind(), text));
    }
}

impl Display for Attempts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let attempts = self.0.lock();
        let lines = attempts.iter().map(|(address, outcome)| format!("{address}: {outcome}"));
        Vec::from_iter(lines).join("; ").fmt(f)
    }
}
