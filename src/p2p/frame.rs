//! The frames that two matchers exchange.
//!
//! Each direction between two ranks is one ordered stream of frames. A frame is an [`Envelope`],
//! followed by the data if the message is eager. A packet of the transport holds one frame or more.

use bytemuck::{CheckedBitPattern, NoUninit};

use super::credit::{ALLOWANCE, cost_of};
use crate::call::ElementType;
use crate::transport::shm::Channel;

/// The longest eager message. Copying so much costs less than a second transfer does.
pub(super) const EAGER_LIMIT: usize = 16 << 10;
/// The longest packet.
pub(super) const PACKET: usize = EAGER_LIMIT + size_of::<Envelope>();
// The fast path sends a packet in one slot of a ring.
const _: () = assert!(PACKET <= Channel::ALWAYS_EAGER);

/// The first five kinds are messages, and the others control their flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(u16)]
pub(super) enum Kind {
    /// The data follows the envelope.
    Eager,
    /// The sender has started a transfer of the data, under a key made from the serial number.
    Pushed,
    /// A request to send. The sender starts that transfer when it gets `Clear`.
    Rendezvous,
    /// As `Rendezvous`, for data on a GPU.
    Device,
    /// The message is above `max_message`. It has no data, and makes its receive fail.
    TooLarge,
    /// Says nothing but the credit that every envelope carries.
    Credit,
    /// Sends with this tag have begun to wait for credit.
    Blocked,
    /// `len` receives are posted for this tag. `element` is the last serial number that has arrived.
    Posted,
    /// Clear to send the message whose serial number is in `tag`.
    Clear,
    /// The message whose serial number is in `tag` will never be received, and its send may end.
    Decline,
}

/// It is 32 bytes long, so that with 8 bytes of data it fits the first cache line of a ring's slot.
#[derive(Clone, Copy, Debug, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub(super) struct Envelope {
    pub tag: u64,
    /// The length of the message in bytes.
    pub len: u64,
    pub element: u32,
    /// The low bits of the frame's number in its stream.
    pub serial: u32,
    /// The cost of all messages that the frame's sender has consumed from the opposite stream.
    pub credit: u32,
    pub kind: Kind,
    /// Nonzero while the frame's sender has sends that wait for credit.
    pub is_blocked: u16,
}

impl Envelope {
    /// The last three fields are filled in when the frame is sent.
    #[inline]
    pub fn new(kind: Kind, tag: u64, len: usize, element: u32) -> Envelope {
        Envelope { tag, len: len as u64, element, serial: 0, credit: 0, kind, is_blocked: 0 }
    }

    /// The envelope of a message in host memory, with the protocol that its length calls for.
    #[inline]
    pub fn of_message(tag: u64, len: usize, element: &ElementType) -> Envelope {
        let kind = match len {
            ..=EAGER_LIMIT => Kind::Eager,
            _ if len <= ALLOWANCE => Kind::Pushed,
            _ => Kind::Rendezvous,
        };
        Envelope::new(kind, tag, len, short_code(element))
    }

    /// Splits the first frame off a packet: its envelope, its eager data, and the rest.
    #[inline]
    pub fn parse(packet: &[u8]) -> Option<(Envelope, &[u8], &[u8])> {
        let (envelope, rest) = packet.split_at_checked(size_of::<Envelope>())?;
        let envelope: Envelope = bytemuck::checked::try_pod_read_unaligned(envelope).ok()?;
        let eager = if envelope.kind == Kind::Eager { envelope.len() } else { 0 };
        let (data, rest) = rest.split_at_checked(eager)?;
        Some((envelope, data, rest))
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// The credit that the message takes until a receive has matched it.
    #[inline]
    pub fn cost(&self) -> u32 {
        cost_of(if matches!(self.kind, Kind::Eager | Kind::Pushed) { self.len() } else { 0 })
    }

    /// Whether the message has the element type of `own`, and lies where that call's buffer does.
    #[inline]
    pub fn has_type(&self, own: &ElementType, is_on_device: bool) -> bool {
        self.element == short_code(own) && (self.kind == Kind::Device) == is_on_device
    }
}

/// A built-in type's code is small and stays as it is. The top bit marks the others.
#[inline]
pub(crate) fn short_code(element: &ElementType) -> u32 {
    let code = element.code();
    code as u32 | ((code >> 63) as u32) << 31
}
