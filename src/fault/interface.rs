use std::fmt::Display;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A layer above the machine that sends control messages of its own within a team.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Layer {
    P2p,
    Coll,
    Gpu,
}

/// An unfinished send or receive, as the watchdog sees it.
pub(crate) struct PendingMessage<'a> {
    pub call: &'a dyn Display,
    /// The ranks at its other ends.
    pub peers: &'a [usize],
    pub issued_at: Duration,
    /// The deadline that the user has given this call, if any.
    pub deadline: Option<Duration>,
    /// A peer that has left the team without its half of this message, which can thus never finish.
    pub abandoned_by: Option<usize>,
}
