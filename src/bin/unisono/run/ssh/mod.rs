//! `unisono run --hosts`: starting a job's ranks on several hosts, over ssh.
//!
//! ```text
//! launcher
//! └─ coordinator            in the supervisor's place: ends the job, and names the cause
//!    └─ ssh ...             one for each host
//!       ┆ agent             on the host, in the launcher's place
//!       ┆ └─ supervisor
//!       ┆    └─ rank ...
//! ```
//!
//! The command that ssh runs is a constant, so no shell ever reads a user's text, and no list of
//! processes shows it. The program, its arguments, its variables and the secret all go through ssh's
//! stdin, in a [tunnel](mod@tunnel) that also carries signals, input and output.
//!
//! The coordinator sends each agent its part of the job, and waits until all are ready. So no rank
//! starts if a host cannot be reached. The agents tell it their addresses, from which it chooses the
//! rendezvous, and then it starts them all.
//!
//! An agent kills its ranks when the tunnel closes or falls silent. So nothing is left running, whether
//! the launcher is killed, ssh is killed, or the network fails. The coordinator is never suspended with
//! the launcher, and so keeps the tunnels alive through a Ctrl-Z.

mod agent;
mod coordinator;
mod session;
mod tunnel;

use std::ffi::OsString;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::agent::serve_as_agent;
pub(super) use self::coordinator::coordinate;
use super::job::Job;
use super::link::{Order, Report};

/// An agent writes a line of this and its version before its first frame. What comes before that line
/// is from the login shell's files.
const GREETING: &str = "unisono agent ";
const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The least time that a login may take, or pass until an agent has its first message.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
enum ToAgent {
    Prepare(Box<Assignment>),
    Start { rendezvous: Option<String> },
    Order(Order),
}

#[derive(Serialize, Deserialize)]
struct Assignment {
    job: Job,
    directory: OsString,
    /// The ports among which to find one for the rendezvous. Port 0 lets the kernel choose.
    ports: Option<RangeInclusive<u16>>,
    /// For how long the tunnel may be silent.
    timeout: Duration,
}

#[derive(Serialize, Deserialize)]
enum FromAgent {
    Ready(Location),
    Report(Report),
    /// The host's ranks have ended, and all their output has been sent. This is the supervisor's
    /// status, or why the agent has failed.
    Ended(Result<u8, String>),
}

/// What a host knows of where it is.
#[derive(Serialize, Deserialize)]
struct Location {
    hostname: String,
    /// The same for hosts that share their loopback interface.
    machine: String,
    /// The addresses of ssh's client and server, as the server sees them.
    client_ip: Option<IpAddr>,
    server_ip: Option<IpAddr>,
    /// The port that is kept for the rendezvous, if one was asked for.
    port: Option<u16>,
}

/// For the fuzzer: reads `bytes` as either end of a tunnel does.
#[cfg(fuzzing)]
pub(super) async fn read_session(bytes: &[u8]) {
    let (tunnel, _) = tunnel::Tunnel::<()>::open(tokio::io::sink(), Vec::new());
    let (sinks, mut rest) = ([tunnel.sink(0, tokio::io::sink()).0], [bytes; 2]);
    while tunnel.receive::<ToAgent>(&mut rest[0], &sinks, LOGIN_TIMEOUT).await.is_ok() {}
    while tunnel.receive::<FromAgent>(&mut rest[1], &sinks, LOGIN_TIMEOUT).await.is_ok() {}
}
