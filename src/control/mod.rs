//! Control connections: the sockets over which ranks exchange everything but their data.
//!
//! Each rank has a [`Listener`] on an abstract Unix socket, which leaves no file behind. Only a job
//! that spans machines also listens on a TCP port. Every connection begins with a
//! [handshake] that keeps other users and other jobs out, and then carries
//! length-prefixed frames (see [`Socket`]), which over TCP are always encrypted.
//!
//! Two ranks share at most one lasting [`Connection`]. The layers above use it through a [`Channel`],
//! which [dials](mod@dial) when it first has something to send, so a large job makes only the
//! connections that it needs. A channel delivers [`Message`]s in order. When the peer's process
//! ends, the kernel closes the connection, and that is how a rank learns of a death at once.
//!
//! The ranks of a host connect at the start, and ranks that are 1, 4, 16, 64 … apart in a team connect when
//! it forms. Any other two connect when they first exchange data, when one suspects the other of silence,
//! or when they are parent and child in the tree of a `shrink` or a `grow`.
//!
//! This module knows nothing of teams or of what the messages mean. Sockets are served by tokio on
//! the progress thread, while a `Channel` belongs to the state under the engine's lock.

mod address;
mod channel;
mod cipher;
mod connection;
mod credentials;
mod dial;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod handshake;
mod listener;
mod message;
pub(crate) mod socket;
mod tasks;
#[cfg(test)]
mod tests;
pub(crate) mod timer;

pub(crate) use address::{Address, Attempts, Reached, Route};
pub(crate) use channel::{Channel, Inbox};
pub(crate) use cipher::Cipher;
pub(crate) use connection::Connection;
pub(crate) use credentials::Credentials;
pub(crate) use dial::{DialError, Reply, dial};
#[cfg(test)]
pub(crate) use handshake::cipher_pair;
pub(crate) use listener::Listener;
pub(crate) use message::{ControlMessage, Message, PeerId, SharedMemory, Topic};
pub(crate) use socket::Socket;
pub(crate) use tasks::Tasks;
