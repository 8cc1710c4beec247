//! Messages between the ranks of one host, through shared memory.

mod channel;
pub(crate) mod doorbell;
pub(crate) mod flags;
pub(crate) mod host;
pub(crate) mod location;
pub(crate) mod pair_buffers;
mod ring;

pub(crate) use channel::Channel;
pub(crate) use host::{Host, ShmPeer};
