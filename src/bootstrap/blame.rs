//! A hint to `unisono run`, which cannot tell a rank that fails by itself from one that follows.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use super::Card;

/// Says that this rank's team has failed because of `culprit`. Under other launchers nobody listens.
pub(crate) fn blame(own: &Card, culprit: &Card) {
    // Anyone can see the socket's name, so the other half of the job's id vouches for the sender.
    let Some((name, proof)) = own.job.split_at_checked(16) else { return };
    let send = || {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        let launcher = SocketAddr::from_abstract_name(format!("unisono/launcher/{name}"))?;
        socket.send_to_addr(format!("{proof} {} {}", own.rank, culprit.rank).as_bytes(), &launcher)
    };
    let _ = send();
}
