//! Telling a data network that has failed from a peer that is merely late.
//!
//! The control connections may run over another network than UCX does. If UCX's then drops all
//! packets, every rank still answers questions, and each would take the other for late until the
//! deadline. So a rank that has waited for a quarter of the timeout asks its peers, over their
//! control connections, to send it an empty message through UCX: a *probe*. The network has failed
//! if a peer says that it has sent one, and it has not come within half of the timeout.
//!
//! A probe may be queued behind a long transfer. So it counts as lost only if UCX has reported an
//! error for that peer, or has of late moved nothing at all.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use futures::FutureExt;

use super::{Message, Peer, RankContext};
use crate::buffer::Span;
use crate::engine::Executor;
use crate::transport::Wire;
use crate::transport::ucx::PROBE;

type Transfer = <Peer as Wire>::Transfer;

#[derive(Default)]
pub(super) struct Probing {
    /// The receive of the probe that this rank has asked for.
    awaited: RefCell<Option<Transfer>>,
    /// When the peer said that it had sent it, by the rank context's clock.
    sent_at: Cell<Option<Duration>>,
    /// The probe that this rank has last sent.
    sent: RefCell<Option<Transfer>>,
}

impl Probing {
    pub fn note_sent(&self, now: Duration) {
        self.sent_at.set(Some(now));
    }

    /// Whether a probe has been asked for, and has not come.
    pub fn is_awaited(&self) -> bool {
        let mut awaited = self.awaited.borrow_mut();
        awaited.take_if(|probe| probe.now_or_never().is_some());
        awaited.is_some()
    }
}

impl Peer {
    pub(super) fn send_probe(&self, executor: &Executor) {
        if self.remote().is_some() && !self.is_parting() {
            let probe = self.send(PROBE, &executor.requests.new_memory(), Span::EMPTY);
            self.probing.sent.replace(Some(probe));
            self.tell(Message::Probed);
        }
    }
}

impl RankContext {
    /// Probes the way from `rank` if it is time. Returns what is wrong with it, if anything is.
    pub(super) fn check_data_path(&self, peer: &Peer, may_probe: bool) -> Option<String> {
        let peer = Some(peer).filter(|peer| !peer.is_parting())?;
        let endpoint = peer.endpoint().filter(|it| it.is_used.get() || peer.is_connecting())?;
        let (now, timeout, probing) = (self.now(), self.config.timeout, &peer.probing);
        if !probing.is_awaited() {
            if may_probe {
                let probe = peer.recv(PROBE, &self.executor.requests.new_memory(), Span::EMPTY);
                probing.awaited.replace(Some(probe));
                probing.sent_at.take();
                peer.tell(Message::Probe);
            }
            return None;
        }
        let is_idle = self.network_idle_for() > timeout / 8;
        let is_lost = now - probing.sent_at.get()? > timeout / 2;
        (is_lost && (is_idle || endpoint.has_failed())).then(|| {
            format!(
                "it still answers, but none of its data arrives over the network {}",
                endpoint.network()
            )
        })
    }
}
