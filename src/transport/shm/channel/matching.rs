//! The transfers of one channel, and what an arriving packet does to them.

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::task::Waker;

use bytemuck::try_pod_read_unaligned;
use slab::Slab;
use strum::FromRepr;

use crate::buffer::{Memory, Regions, Span};
use crate::transport::keyed_queues::Queues;
use crate::transport::shm::ring::PacketHeader;
use crate::transport::transfer::{Outcome, TransferError};

/// The data of an RTS or a CTS.
pub(super) type Words = [u64; 4];

#[derive(Clone, Copy, FromRepr)]
#[repr(u16)]
pub(super) enum PacketKind {
    /// The header's word is the key, and the data is the message.
    Eager,
    /// The header's word is the key. The data is the message's length, the send's id, the message's
    /// offset if it can be read in place or else zero, and the sender's count of revocations.
    Rts,
    /// The header's word is the send's id, and the data begins with the receive's id.
    Cts,
    /// The header's word is the receive's id, and the data is the next piece of the message.
    Fragment,
    /// The header's word is the send's id.
    Fin,
}

/// Names a transfer: its index in the slab, under a serial number. A late packet for a cancelled
/// transfer thus does not reach the next transfer with that index.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct TransferId(pub u64);

impl TransferId {
    pub fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

pub(super) struct Entry {
    pub id: TransferId,
    pub key: u64,
    pub memory: Rc<Memory>,
    /// The length of the message, or of the buffer until a receive has matched.
    len: usize,
    /// What is left to move.
    pub span: Span,
    pub phase: Phase,
    pub waker: Option<Waker>,
}

pub(super) enum Phase {
    /// A send that waits for room in the ring.
    Unsent,
    /// A send that has written its RTS.
    Announced {
        is_in_place: bool,
    },
    /// A send that has had a CTS, and writes fragments.
    Streaming {
        receive: TransferId,
    },
    /// A receive that has not matched.
    Posted,
    /// A receive that copies from the sender's buffer into `whole`.
    Pulling {
        rts: Rts,
        whole: Span,
    },
    /// A receive that has yet to write its FIN, if it has the data, or else its CTS.
    Answering {
        send: TransferId,
        has_data: bool,
    },
    /// A receive that waits for fragments.
    Filling,
    Done(Outcome),
}

#[derive(Clone, Copy)]
pub(super) struct Rts {
    pub send: TransferId,
    len: usize,
    /// The offset of the data, and the sender's count of revocations when it sent the RTS.
    pub in_place: Option<[u64; 2]>,
}

pub(super) enum Unexpected {
    Eager(Vec<u8>),
    Rts(Rts),
}

#[derive(Default)]
pub(super) struct Transfers {
    pub entries: Slab<Entry>,
    serial: u32,
    /// The transfers that need nothing from the peer but room in the ring.
    pub runnable: VecDeque<TransferId>,
    pub posted: Queues<TransferId>,
    pub unexpected: Queues<Unexpected>,
    /// Whether the channel is in its rank's list of busy channels.
    pub is_listed: bool,
}

impl Transfers {
    #[inline]
    pub fn insert(
        &mut self,
        key: u64,
        memory: &Rc<Memory>,
        span: Span,
        phase: Phase,
    ) -> TransferId {
        self.serial = self.serial.wrapping_add(1);
        let id = TransferId(u64::from(self.serial) << 32 | self.entries.vacant_key() as u64);
        let memory = memory.clone();
        self.entries.insert(Entry { id, key, memory, len: span.len, span, phase, waker: None });
        id
    }

    /// `None` if the transfer has been cancelled.
    #[inline]
    pub fn entry(&mut self, id: TransferId) -> Option<&mut Entry> {
        self.entries.get_mut(id.index()).filter(|entry| entry.id == id)
    }

    /// Handles a packet that the ring has returned, with the address of its data.
    pub fn receive(&mut self, header: PacketHeader, data: *const u8) -> io::Result<()> {
        let (word, len) = (header.word, header.len as usize);
        // SAFETY: the ring checked the length, and the sender leaves the data alone.
        let bytes = unsafe { std::slice::from_raw_parts(data, len) };
        let words = || try_pod_read_unaligned::<Words>(bytes).or(Err(io::ErrorKind::InvalidData));
        match PacketKind::from_repr(header.kind).ok_or(io::ErrorKind::InvalidData)? {
            PacketKind::Eager => match self.posted.pop(word) {
                Some(id) => self.match_eager(id, bytes),
                None => self.unexpected.push(word, Unexpected::Eager(bytes.to_vec())),
            },
            PacketKind::Rts => {
                let [len, send, offset, revocations] = words()?;
                let in_place = (offset != 0).then_some([offset, revocations]);
                let rts = Rts { send: TransferId(send), len: len as usize, in_place };
                match self.posted.pop(word) {
                    Some(id) => self.match_rts(id, rts),
                    None => self.unexpected.push(word, Unexpected::Rts(rts)),
                }
            }
            PacketKind::Cts => {
                if let Some(entry) = self.entry(TransferId(word)) {
                    entry.phase = Phase::Streaming { receive: TransferId(words()?[0]) };
                    self.runnable.push_back(TransferId(word));
                }
            }
            PacketKind::Fragment => {
                if let Some(entry) = self.entry(TransferId(word)) {
                    // SAFETY: the ring checked the length, and the bytes are another rank's.
                    unsafe { entry.memory.fill(entry.span.slice(0..len), data) };
                    entry.moved_all_but(entry.span.slice(len..entry.span.len));
                }
            }
            PacketKind::Fin => self.entry(TransferId(word)).into_iter().for_each(Entry::succeed),
        }
        Ok(())
    }

    pub fn match_eager(&mut self, id: TransferId, message: &[u8]) {
        if let Some(entry) = self.entry(id)
            && entry.fit_to(message.len())
        {
            // SAFETY: the span is as long as the message, which is not in the operation's memory.
            unsafe { entry.memory.fill(entry.span, message.as_ptr()) };
            entry.succeed();
        }
    }

    pub fn match_rts(&mut self, id: TransferId, rts: Rts) {
        if let Some(entry) = self.entry(id)
            && entry.fit_to(rts.len)
        {
            entry.phase = match rts.in_place {
                Some(_) => Phase::Pulling { rts, whole: entry.span },
                None => Phase::Answering { send: rts.send, has_data: false },
            };
            self.runnable.push_back(id);
        }
    }
}

impl Entry {
    /// Narrows a receive to a message of `sent` bytes. If the message is too long, this fails the
    /// receive and returns false.
    fn fit_to(&mut self, sent: usize) -> bool {
        if sent > self.len {
            self.finish(Err(TransferError::TooLong { sent, capacity: self.len }));
            return false;
        }
        (self.len, self.span) = (sent, self.span.slice(0..sent));
        true
    }

    pub fn moved_all_but(&mut self, rest: Span) {
        self.span = rest;
        if rest.is_empty() {
            self.succeed();
        }
    }

    pub fn succeed(&mut self) {
        self.finish(Ok(self.len));
    }

    pub fn finish(&mut self, outcome: Outcome) {
        self.phase = Phase::Done(outcome);
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}
