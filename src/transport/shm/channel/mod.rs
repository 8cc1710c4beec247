//! Keyed messages between two ranks of a host, over their [`Ring`](super::ring::Ring).
//!
//! A message that fits one slot of the ring or a pair buffer is sent *eagerly*, in one packet. If no
//! receive has been posted for its key, the receiver copies it to its queue of unexpected messages.
//!
//! A longer message goes by rendezvous, so that it takes no memory at a receiver that is not ready. The
//! sender announces it with an RTS (request to send). Once a receive has matched, there are two ways:
//!
//! - If the data lies in a `SharedBuf`, the RTS has its offset. The receiver copies straight from the
//!   sender's segment, and answers with a FIN.
//! - Otherwise the receiver answers with a CTS (clear to send), and the sender streams the data through
//!   the ring in fragments.
//!
//! A sender that cancels takes its buffer back without waiting for a reader, and counts a
//! [revocation](super::flags::Revocations). A receiver that sees the count move while it was copying
//! throws the copy away and sends a CTS, which only a send that is still running will answer.

mod fast_path;
mod matching;
mod protocol;

pub(crate) use protocol::Channel;
pub(super) use protocol::Channels;
