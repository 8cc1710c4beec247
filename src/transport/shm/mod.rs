//! The shared-memory transport, for the ranks of one host.
//!
//! Each rank owns a [segment](crate::os::Segment) of shared memory. When two ranks connect, they pass
//! each other the descriptors of their segments and doorbells over their Unix socket. A rank writes only
//! its own segment, apart from the [pair buffers](pair_buffers). Every flag thus has a single writer and
//! no lock lives in shared memory, so a rank that is killed leaves nothing half done.
//!
//! A [`Channel`] matches keyed messages over a [ring] of packets in each direction. The
//! collectives in `coll/shm` send no messages, but share the [flags], the [doorbell] protocol and the
//! pair buffers.

mod channel;
pub(crate) mod doorbell;
pub(crate) mod flags;
mod header;
pub(crate) mod location;
pub(crate) mod mapped;
pub(crate) mod pair_buffers;
mod ring;
mod transport;

pub(crate) use channel::Channel;
pub(crate) use header::ShmPeer;
pub(crate) use transport::Shm;
