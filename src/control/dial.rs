//! Asking a peer's listener for a lasting connection.
//!
//! The dialer sends a request that names both ranks, and the peer sends a [`Reply`]. Two ranks may
//! dial each other at the same moment. Each then sees the other's request while it is dialing
//! itself, and only the rank with the higher identity accepts, so exactly one connection remains.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::address::Address;
use super::connection::Connection;

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reply {
    Accepted,
    /// Usually the peer's own dial is the one that counts. The dialer tries again if none arrives.
    NotNow,
    /// The port belongs to another rank by now, so the wanted one has ended.
    WrongRank,
}

impl Reply {
    pub fn send(self, connection: &Connection) {
        connection.send_frame(&self, None);
    }
}

pub(crate) enum DialError {
    /// The connection is no longer needed.
    Unwanted,
    /// The peer's listener is gone.
    PeerEnded,
    /// Whoever has the peer's address has failed the handshake.
    Denied(io::Error),
}

/// Dials `address` until the peer accepts `request`, with growing pauses in between. Errors that
/// may pass go to `report`. There is no time limit, because whoever waits for the peer has one.
pub(crate) async fn dial(
    address: Option<&Address>,
    request: &impl Serialize,
    is_wanted: impl Fn() -> bool,
    report: impl Fn(io::Error),
) -> Result<Arc<Connection>, DialError> {
    let mut pause = FIRST_PAUSE;
    while is_wanted() {
        let attempt = async {
            let socket = address.ok_or(ErrorKind::AddrNotAvailable)?.connect().await?;
            socket.send(request).await?;
            io::Result::Ok((socket.receive().await?, socket))
        };
        match attempt.await {
            Ok((Reply::Accepted, socket)) => return Ok(Connection::new(socket)),
            Ok((Reply::NotNow, _)) => {}
            Ok((Reply::WrongRank, _)) => return Err(DialError::PeerEnded),
            Err(error) => match (error.kind(), error.raw_os_error()) {
                (ErrorKind::ConnectionRefused, _) => return Err(DialError::PeerEnded),
                (ErrorKind::PermissionDenied, None) => return Err(DialError::Denied(error)),
                _ => report(error),
            },
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
    Err(DialError::Unwanted)
}
