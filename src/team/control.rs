//! What ranks tell each other besides data. A healthy team says nothing between its start and end.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Fault(crate::fault::Message),
    /// The sender's UCX address. It ends what is said at once over a new link.
    Hello {
        address: Vec<u8>,
    },
    /// Asks the receiver to [connect](super::remote) through UCX, before the sender does.
    Connect,
    /// The answer to that.
    Connected,
    /// Asks the receiver to [send a probe](super::probe) through UCX.
    Probe,
    /// The answer to that.
    Probed,
    /// One of the two is about to close its UCX worker, and the sender will use it no more.
    Parting {
        has_farewell: bool,
    },
    /// To a newcomer: the team has agreed to take it in.
    Welcome,
    /// The sender goes on without the receiver, and so the end of their link is no death.
    Expelled,
}
