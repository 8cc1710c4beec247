//! The TCP transport: keyed messages over nonblocking sockets, which the engine polls.
//!
//! **Streams.** Two ranks have one TCP connection, their *main stream*, from their first transfer on.
//! Between machines, their first long message opens more, spread over the named interfaces. A cloud
//! limits each flow, and one flow uses only one interface. With a single interface, a rank whose long
//! messages go to several peers in turn keeps to the main streams. A stream carries [frames](frame).
//!
//! **Messages.** Every message begins with an *envelope* on the main stream, so messages match in the
//! order in which they were sent, and both ranks can number them. The data follows in *fragments* on
//! any stream. Messages take turns fragment by fragment, so a long one holds up no other. With a
//! single stream, the first fragment is part of the envelope: a short message costs one write and one read.
//!
//! **Flow control.** An *eager* message is sent without waiting for its receive. If it comes first, the
//! receiver keeps it as an unexpected message. The sender may have [`WINDOW`](frame::WINDOW) bytes of
//! eager messages that no receive has matched, and every frame in the other direction carries the
//! running total of those that have been matched, the *credit*. A message that is long, or finds no
//! credit, goes by rendezvous: its envelope is an RTS (request to send), and its data waits for the
//! receiver's CTS (clear to send). So the receiver can always read on, and a key whose messages nobody
//! receives holds up no other.
//!
//! **Cancelling.** A dropped send writes no further fragment, and leaves a copy of the rest of any
//! frame that it has begun. Its message stays incomplete. A dropped receive has the rest of its message
//! skipped. So the streams stay whole, and no transfer uses its memory after it has been dropped.
//!
//! **Failing.** The end of a stream ends no transfer, because only the control channel can tell a dead
//! peer from a broken network. The rank stops writing to all of that peer's streams, and the
//! [probe](super::probe) that the watchdog soon asks for never arrives. A probe is a frame on every
//! stream, so it also finds one dead interface among several.
//!
//! **Closing.** A send ends when the kernel has its data, but closing a socket with unread input would
//! discard that data. So a rank that leaves waits until the peer's kernel has acknowledged all of it, and
//! tells the peer to read on meanwhile, even if it has no receive posted.

mod buffer;
mod connection;
mod dialing;
mod endpoint;
mod fast_path;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod incoming;
mod outgoing;
mod reader;
mod readiness;
mod stream;
#[cfg(test)]
mod tests;
mod transport;

pub(crate) use endpoint::TcpEndpoint;
pub(crate) use transport::Tcp;
