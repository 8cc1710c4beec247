//! Hints to `unisono run`, which cannot see from outside what has become of a rank's team.

use std::os::unix::net::UnixDatagram;

use super::PeerInfo;
use super::launch::UNNAMED;
use super::launcher_address::{RUN_FAILURES, RUN_RESTARTS, launcher_address};
use crate::os::variable;

/// Says that this rank's team has failed because of `culprit`. Under other launchers nobody listens.
pub(crate) fn blame(own: &PeerInfo, culprit: usize) {
    // The program may have other jobs too, whose ranks are not the launcher's.
    let is_launched = variable("UNISONO_JOB").as_deref().unwrap_or(UNNAMED) == own.job;
    if let Some(id) = variable(RUN_FAILURES).filter(|_| is_launched) {
        send(&id, &format!(" {} {culprit}", own.rank));
    }
}

/// Says that all ranks have met, so that a rank which is started again from now on has to join.
pub(crate) fn announce_team() {
    if let Some(id) = variable(RUN_RESTARTS) {
        send(&id, "");
    }
}

fn send(id: &str, text: &str) {
    let Some((launcher, proof)) = launcher_address(id) else { return };
    let send = || {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.send_to_addr(format!("{proof}{text}").as_bytes(), &launcher)
    };
    let _ = send();
}
