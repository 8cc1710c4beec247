//! The sends to one peer, and the frames that they become. There is no I/O here.

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::frame::{Frame, WINDOW, cost_of, violation};
use crate::buffer::{Memory, Span};
use crate::transport::transfer::{Completion, TransferError};

/// The longest eager message. A longer one would leave too little of the window for the others.
const LONGEST_EAGER: usize = WINDOW as usize / 2;
/// The most data in a frame, and so the most that one message makes another wait for.
const FRAGMENT: usize = 256 << 10;
/// With several streams, a message is cut into fragments of this length if it has at least two.
pub(super) const STRIPE: usize = 64 << 10;

/// How messages are cut into frames.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    /// The number of streams that carry fragments.
    pub streams: usize,
    pub is_encrypted: bool,
}

impl Cut {
    /// A frame is encrypted whole before it is written, and a short one is still in the cache by then.
    fn longest(self) -> usize {
        if self.is_encrypted { STRIPE } else { FRAGMENT }
    }
}

/// The data of one frame.
pub(super) struct Piece {
    /// The index of the send that it belongs to.
    pub send: usize,
    pub memory: Rc<Memory>,
    pub span: Span,
}

#[derive(Default)]
pub(super) struct Outgoing {
    sends: Slab<Send>,
    unfinished: usize,
    /// The sends whose envelopes are due, oldest first.
    unannounced: VecDeque<usize>,
    /// The sends that wait for a CTS, by serial number.
    announced: FxHashMap<u64, usize>,
    /// The sends that may write fragments. They take turns.
    streaming: VecDeque<usize>,
    next_serial: u64,
    /// The total cost of the eager messages, and how much of that the receiver has given back.
    charged: u64,
    credit: u64,
}

struct Send {
    key: u64,
    serial: u64,
    memory: Rc<Memory>,
    data: Span,
    /// How many bytes have been given to streams, and how many of those the kernel has taken.
    taken: usize,
    written: usize,
    completion: Completion,
}

impl Outgoing {
    /// Starts a send, and returns its index.
    #[inline]
    pub fn start(&mut self, key: u64, memory: &Rc<Memory>, data: Span) -> usize {
        let (memory, completion) = (memory.clone(), Completion::default());
        let send = Send { key, serial: 0, memory, data, taken: 0, written: 0, completion };
        let index = self.sends.insert(send);
        self.unannounced.push_back(index);
        self.unfinished += 1;
        index
    }

    /// Whether more credit would let a message of `len` bytes go eagerly.
    #[inline]
    pub fn lacks_credit(&self, len: usize) -> bool {
        len <= LONGEST_EAGER && self.charged - self.credit + cost_of(len) > WINDOW
    }

    /// Counts the envelope of an eager message of `len` bytes, unless that message cannot be eager.
    #[inline]
    pub fn charge(&mut self, len: usize) -> bool {
        let is_eager = len <= LONGEST_EAGER && !self.lacks_credit(len);
        if is_eager {
            self.charged += cost_of(len);
            self.next_serial += 1;
        }
        is_eager
    }

    #[inline]
    pub fn next_envelope(&mut self, cut: Cut) -> Option<(Frame, Option<Piece>)> {
        let index = self.unannounced.pop_front()?;
        let Send { key, data: Span { len, .. }, .. } = self.sends[index];
        self.sends[index].serial = self.next_serial;
        if !self.charge(len) {
            self.announced.insert(self.next_serial, index);
            self.next_serial += 1;
            return Some((Frame::Rts { key, len }, None));
        }
        let first = if is_striped(len, cut.streams) { 0 } else { cut.longest() };
        Some((Frame::Eager { key, len }, Some(self.take_piece(index, first))))
    }

    #[inline]
    pub fn next_fragment(&mut self, cut: Cut) -> Option<(Frame, Option<Piece>)> {
        let index = self.streaming.pop_front()?;
        let Send { serial, taken: offset, data, .. } = self.sends[index];
        let most = (data.len / cut.streams).next_multiple_of(STRIPE).clamp(STRIPE, cut.longest());
        Some((Frame::Fragment { serial, offset }, Some(self.take_piece(index, most))))
    }

    #[inline]
    fn take_piece(&mut self, index: usize, most: usize) -> Piece {
        let Send { memory, data, taken, .. } = &mut self.sends[index];
        let span = data.slice(*taken..data.len.min(*taken + most));
        *taken += span.len;
        if *taken < data.len {
            self.streaming.push_back(index);
        }
        Piece { send: index, memory: memory.clone(), span }
    }

    /// Notes that the kernel has taken the whole frame of `piece`.
    #[inline]
    pub fn note_written(&mut self, piece: Piece) {
        let send = &mut self.sends[piece.send];
        send.written += piece.span.len;
        // An empty envelope may still be on its way when other streams have finished its message.
        if send.written == send.data.len && !send.completion.has_ended() {
            self.unfinished -= 1;
            send.completion.finish(Ok(send.written));
        }
    }

    /// Takes a CTS. Its send may have been cancelled.
    pub fn clear(&mut self, serial: u64) {
        self.streaming.extend(self.announced.remove(&serial));
    }

    /// Takes a header's credit. Frames on different streams may bring totals out of order.
    #[inline]
    pub fn note_credit(&mut self, credit: u64) -> io::Result<()> {
        if credit > self.charged {
            return Err(violation("credit for messages that were never sent"));
        }
        self.credit = self.credit.max(credit);
        Ok(())
    }

    #[inline]
    pub fn completion(&mut self, index: usize) -> &mut Completion {
        &mut self.sends[index].completion
    }

    /// Forgets a send, and cancels it if it is unfinished. No stream may still have a piece of it.
    #[inline]
    pub fn release(&mut self, index: usize) {
        if !self.sends.remove(index).completion.has_ended() {
            self.unfinished -= 1;
            self.unannounced.retain(|&it| it != index);
            self.announced.retain(|_, &mut it| it != index);
            self.streaming.retain(|&it| it != index);
        }
    }

    pub fn fail_all(&mut self, error: impl Fn() -> TransferError) {
        (self.unannounced, self.announced, self.streaming, self.unfinished) = Default::default();
        let unfinished = self.sends.iter_mut().filter(|(_, it)| !it.completion.has_ended());
        unfinished.for_each(|(_, send)| send.completion.finish(Err(error())));
    }

    #[inline]
    pub fn is_awaited(&self) -> bool {
        self.unfinished > 0
    }

    #[inline]
    pub fn has_frames(&self) -> bool {
        !self.unannounced.is_empty() || !self.streaming.is_empty()
    }
}

/// Whether a message of `len` bytes is spread over that many `streams`.
pub(super) fn is_striped(len: usize, streams: usize) -> bool {
    streams > 1 && len >= 2 * STRIPE
}
