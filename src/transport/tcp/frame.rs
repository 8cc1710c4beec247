//! The frames on a stream. Each is a header of 32 bytes, and then as much data as the header says.

use std::io;

/// How many bytes of eager messages a rank holds for one peer before their receives are posted.
pub(super) const WINDOW: u64 = 4 << 20;
pub(super) const HEADER: usize = 32;

/// What an eager message of `len` bytes takes of the window. Even an empty one takes memory to keep.
pub(super) fn cost_of(len: usize) -> u64 {
    (len as u64).saturating_add(128)
}

/// A message's `serial` is the number of envelopes that its sender had sent before.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Frame {
    /// The envelope of a message of `len` bytes. The frame's data is the start of the message.
    Eager {
        key: u64,
        len: usize,
    },
    /// The envelope of a message whose data waits for a `Cts`.
    Rts {
        key: u64,
        len: usize,
    },
    Cts {
        serial: u64,
    },
    /// The frame's data is that of a message, from `offset` on.
    Fragment {
        serial: u64,
        offset: usize,
    },
    /// Has no other purpose than to carry its header's credit.
    Credit,
    /// One part of a probe that is sent on so many `streams`.
    Probe {
        streams: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Header {
    pub frame: Frame,
    /// The length of the data that follows.
    pub len: usize,
    /// The total cost of the receiver's eager messages that the sender of this frame no longer holds.
    pub credit: u64,
}

impl Header {
    #[inline]
    pub fn encode(self) -> [u8; HEADER] {
        let (kind, first, second) = match self.frame {
            Frame::Eager { key, len } => (1, key, len),
            Frame::Rts { key, len } => (2, key, len),
            Frame::Cts { serial } => (3, serial, 0),
            Frame::Fragment { serial, offset } => (4, serial, offset),
            Frame::Credit => (5, 0, 0),
            Frame::Probe { streams } => (6, 0, streams),
        };
        let words = [(self.len as u64) << 8 | kind, self.credit, first, second as u64];
        bytemuck::cast(words.map(u64::to_le))
    }

    #[inline]
    pub fn decode(bytes: [u8; HEADER]) -> io::Result<Header> {
        let [head, credit, first, second] = bytemuck::cast::<_, [u64; 4]>(bytes).map(u64::from_le);
        let (len, second) = ((head >> 8) as usize, second as usize);
        let frame = match (head as u8, len) {
            (1, _) => Frame::Eager { key: first, len: second },
            (2, 0) => Frame::Rts { key: first, len: second },
            (3, 0) => Frame::Cts { serial: first },
            (4, _) => Frame::Fragment { serial: first, offset: second },
            (5, 0) => Frame::Credit,
            (6, 0) => Frame::Probe { streams: second },
            _ => return Err(violation("an unknown frame")),
        };
        Ok(Header { frame, len, credit })
    }
}

/// The error for a stream that has brought `what`, which the protocol forbids.
pub(super) fn violation(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it brought {what}"))
}
