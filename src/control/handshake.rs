//! The handshake with which every control connection begins.
//!
//! The client sends a hello: a magic string, the protocol version and a random challenge. The server
//! answers with a hello of its own. Over a Unix socket that is all, because the kernel tells each end
//! which user the other is. Over TCP the client then sends a keyed hash of both challenges, and the
//! server answers with its own hash only if the client's was right. A stranger therefore gets nothing
//! against which to try guesses of the secret.
//!
//! Every part has a fixed length, so a stranger cannot make a rank allocate. The server always speaks
//! last, so a client that has finished the handshake knows that the server will not drop it. The
//! frames that follow are neither authenticated nor encrypted.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use super::credentials::{Credentials, Side};
use super::socket::Socket;
use crate::os;

const MAGIC: &[u8; 8] = b"unisono\n";
/// The version of all that ranks exchange: messages, fingerprints and the layout of shared memory.
const PROTOCOL: u32 = 5;

/// `credentials` are for TCP. An error of the kind `PermissionDenied` will not go away by retrying.
pub(super) async fn handshake(
    socket: &Socket,
    side: Side,
    credentials: Option<&Credentials>,
) -> io::Result<()> {
    let refuse = |reason: String| Err(io::Error::new(io::ErrorKind::PermissionDenied, reason));
    if credentials.is_none() {
        let user = os::socket::other_end(socket.as_fd().as_raw_fd())?.user;
        if user != os::process::user_id() {
            return refuse(format!(
                "the other end belongs to user {user}. Run all ranks as one user"
            ));
        }
    }
    let mine = os::random::<32>();
    let hello = [MAGIC.as_slice(), &PROTOCOL.to_le_bytes(), &mine].concat();
    if side == Side::Client {
        socket.write_all(&hello).await?;
    }
    if socket.read_array().await? != *MAGIC {
        return refuse("another program is listening there. Choose another port".into());
    }
    let protocol = u32::from_le_bytes(socket.read_array().await?);
    let theirs = socket.read_array().await?;
    if side == Side::Server {
        socket.write_all(&hello).await?;
    }
    if protocol != PROTOCOL {
        return refuse(format!(
            "the other end speaks protocol version {protocol}, and this one {PROTOCOL}. \
             Build all ranks with the same version of unisono"
        ));
    }
    let Some(credentials) = credentials else { return Ok(()) };
    let (challenges, other) = match side {
        Side::Client => ([mine, theirs], Side::Server),
        Side::Server => ([theirs, mine], Side::Client),
    };
    if side == Side::Client {
        socket.write_all(credentials.proof(side, &challenges).as_bytes()).await?;
    }
    // `Hash` compares in constant time.
    let is_proven = credentials.proof(other, &challenges) == socket.read_array::<32>().await?;
    if side == Side::Server {
        let proof = if is_proven { credentials.proof(side, &challenges).into() } else { [0; 32] };
        socket.write_all(&proof).await?;
    }
    match is_proven {
        true => Ok(()),
        false => refuse(
            "the two ends differ in their secret or their job. Set UNISONO_SECRET alike on all \
             machines, or copy ~/.config/unisono/secret to them"
                .into(),
        ),
    }
}
