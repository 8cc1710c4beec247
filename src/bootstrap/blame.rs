//! A hint to `unisono run`, which cannot tell a rank that fails by itself from one that follows.

use std::os::unix::net::UnixDatagram;

use super::Card;
use super::launcher_address::launcher_address;

/// Says that this rank's team has failed because of `culprit`. Under other launchers nobody listens.
pub(crate) fn blame(own: &Card, culprit: usize) {
    let Some((launcher, proof)) = launcher_address(&own.job) else { return };
    let send = || {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.send_to_addr(format!("{proof} {} {culprit}", own.rank).as_bytes(), &launcher)
    };
    let _ = send();
}
