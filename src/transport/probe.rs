//! Telling a data network that has failed from a peer that is merely late.
//!
//! The control channel may run over another network than the data. If the data's network drops all
//! packets, every rank still answers the watchdog's questions, and each would take the other for late
//! until the deadline. So a rank that has waited for a while asks its peer, over the control channel,
//! to send it an empty message through the transport: a *probe*. The network has failed if the peer
//! says that it has sent the probe, and the probe has not come within half of the timeout.
//!
//! A probe may be queued behind a long transfer. So it counts as lost only if the transport has given
//! the connection up, or has moved nothing at all for an eighth of the timeout.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use futures::FutureExt;
use serde::{Deserialize, Serialize};

use super::interface::DataPath;
use super::transfer::Transfer;
use crate::control::{ControlMessage, Topic};

pub(super) const PROBE_KEY: u64 = 2;

#[derive(Serialize, Deserialize)]
pub(crate) enum ProbeMessage {
    /// Asks the receiver to send a probe.
    Send,
    /// The answer to `Send`.
    Sent,
}

impl ControlMessage for ProbeMessage {
    const TOPIC: Topic = Topic(b'o');
}

/// The probes between this rank and one peer. Times are by the rank's clock.
#[derive(Default)]
pub(super) struct Probe {
    /// The receive of the probe that this rank has asked for.
    incoming: RefCell<Option<Transfer>>,
    /// The last probe that this rank has sent. Dropping it would cancel it.
    outgoing: RefCell<Option<Transfer>>,
    /// Whether the peer has said that it sent the incoming probe, and when that was first noticed.
    is_sent: Cell<bool>,
    sent_at: Cell<Option<Duration>>,
    /// The transport's activity count, and when it was first seen at that value.
    activity: Cell<(u64, Duration)>,
}

impl Probe {
    pub fn expect(&self, receive: Transfer) {
        self.incoming.replace(Some(receive));
        self.is_sent.set(false);
        self.sent_at.set(None);
    }

    pub fn keep_outgoing(&self, send: Transfer) {
        self.outgoing.replace(Some(send));
    }

    pub fn note_sent(&self) {
        self.is_sent.set(true);
    }

    /// Whether a probe has been asked for and has not come.
    pub fn is_awaited(&self) -> bool {
        let mut incoming = self.incoming.borrow_mut();
        incoming.take_if(|receive| receive.now_or_never().is_some());
        incoming.is_some()
    }

    pub fn is_lost(&self, path: &DataPath, now: Duration, timeout: Duration) -> bool {
        self.activity
            .update(|last| if last.0 == path.activity { last } else { (path.activity, now) });
        self.sent_at.update(|sent_at| sent_at.or(self.is_sent.get().then_some(now)));
        let is_overdue = self.sent_at.get().is_some_and(|sent_at| now - sent_at > timeout / 2);
        let is_idle = now - self.activity.get().1 > timeout / 8;
        self.is_awaited() && is_overdue && (is_idle || path.has_failed)
    }
}
