//! The messages that come from one peer, and the receives that they match. There is no I/O here.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::frame::{Frame, WINDOW, cost_of, violation};
use crate::buffer::{Memory, Regions, Span};
use crate::transport::keyed_queues::Queues;
use crate::transport::transfer::{Completion, Outcome, TransferError};

/// Credit that no other frame has carried gets a frame of its own once it is this much.
const UNREPORTED: u64 = WINDOW / 4;
/// A discarded key's messages may still be on their way, so this many such keys are remembered.
const DISCARDED_KEYS: usize = 256;

#[derive(Default)]
pub(super) struct Incoming {
    receives: Slab<Receive>,
    unfinished: usize,
    posted: Queues<usize>,
    /// By serial number, the messages that are unexpected or whose receives still wait for data.
    messages: FxHashMap<u64, Message>,
    unexpected: Queues<u64>,
    discarded: VecDeque<u64>,
    next_serial: u64,
    /// The serial numbers of the messages for which a CTS is due.
    cleared: VecDeque<u64>,
    /// The cost of the unexpected eager messages.
    held: u64,
    credit: u64,
    reported_credit: u64,
}

struct Receive {
    key: u64,
    memory: Rc<Memory>,
    into: Span,
    /// The serial number of the message that it has matched.
    message: Option<u64>,
    completion: Completion,
}

struct Message {
    len: usize,
    missing: usize,
    place: Place,
}

/// Where a message's data goes.
enum Place {
    /// The message is eager and unexpected. The buffer reaches to the last byte that has been asked for.
    Buffer(Vec<u8>),
    /// The message is an unexpected RTS, so its data is still with the sender.
    Sender,
    Receive(usize),
}

impl Incoming {
    /// Posts a receive, and returns its index.
    #[inline]
    pub fn post(&mut self, key: u64, memory: &Rc<Memory>, into: Span) -> usize {
        let (memory, completion) = (memory.clone(), Completion::default());
        let index = self.receives.insert(Receive { key, memory, into, message: None, completion });
        self.unfinished += 1;
        match self.unexpected.pop(key) {
            None => self.posted.push(key, index),
            Some(serial) => {
                let Message { len, missing, place } = self.take_unexpected(serial);
                let start = if let Place::Buffer(bytes) = &place { &bytes[..] } else { &[] };
                self.start(index, serial, len, missing, start);
            }
        }
        index
    }

    /// Takes an envelope, and returns the message's serial number.
    #[inline]
    pub fn open(&mut self, key: u64, len: usize, is_eager: bool) -> io::Result<u64> {
        if is_eager && cost_of(len) > WINDOW - self.held {
            return Err(violation("a message without credit"));
        }
        let serial = self.next_serial;
        self.next_serial += 1;
        if let Some(index) = self.posted.pop(key) {
            self.admit(serial, len, is_eager);
            self.start(index, serial, len, len, &[]);
        } else if self.discarded.contains(&key) {
            self.admit(serial, len, is_eager);
        } else {
            self.held += if is_eager { cost_of(len) } else { 0 };
            let place =
                if is_eager { Place::Buffer(Vec::with_capacity(len)) } else { Place::Sender };
            self.messages.insert(serial, Message { len, missing: len, place });
            self.unexpected.push(key, serial);
        }
        Ok(serial)
    }

    /// Counts an eager message that the fast path has taken straight from the stream.
    #[inline]
    pub fn note_taken(&mut self, len: usize) {
        self.next_serial += 1;
        self.credit += cost_of(len);
    }

    #[inline]
    pub fn has_unexpected(&self, key: u64) -> bool {
        self.unexpected.len() > 0 && self.unexpected.has(key)
    }

    /// Lets the sender go on, now that its message needs no room here. A message that no receive can
    /// take is admitted too, so that its send ends.
    #[inline]
    fn admit(&mut self, serial: u64, len: usize, is_eager: bool) {
        match is_eager {
            true => self.credit += cost_of(len),
            false => self.cleared.push_back(serial),
        }
    }

    fn take_unexpected(&mut self, serial: u64) -> Message {
        let message = self.messages.remove(&serial).expect("an unexpected message is kept");
        let is_eager = matches!(message.place, Place::Buffer(_));
        self.held -= if is_eager { cost_of(message.len) } else { 0 };
        self.admit(serial, message.len, is_eager);
        message
    }

    /// Matches a receive with a message. What has arrived of the message lies within `start`.
    #[inline]
    fn start(&mut self, index: usize, serial: u64, len: usize, missing: usize, start: &[u8]) {
        let Receive { memory, into, message, .. } = &mut self.receives[index];
        *message = Some(serial);
        if len > into.len {
            let error = TransferError::TooLong { sent: len, capacity: into.len };
            return self.finish(index, Err(error));
        }
        if !start.is_empty() {
            memory.write(into.slice(0..start.len()), start);
        }
        match missing {
            0 => self.finish(index, Ok(len)),
            _ => {
                _ = self
                    .messages
                    .insert(serial, Message { len, missing, place: Place::Receive(index) })
            }
        }
    }

    #[inline]
    fn finish(&mut self, index: usize, outcome: Outcome) {
        self.unfinished -= 1;
        self.receives[index].completion.finish(outcome);
    }

    /// Whether the envelope of that message has come. Its fragments on other streams may be quicker.
    pub fn has_opened(&self, serial: u64) -> bool {
        serial < self.next_serial
    }

    /// Where that `range` of a message goes, or `None` if it is to be skipped.
    #[inline]
    pub fn place_of(&mut self, serial: u64, range: Range<usize>) -> io::Result<Option<&mut [u8]>> {
        let Some(message) = self.messages.get_mut(&serial) else { return Ok(None) };
        if range.end > message.len || range.len() > message.missing {
            return Err(violation("more data than its message has"));
        }
        Ok(Some(match &mut message.place {
            Place::Sender => return Err(violation("data that was not asked for")),
            Place::Buffer(bytes) => {
                bytes.resize(bytes.len().max(range.end), 0);
                &mut bytes[range]
            }
            Place::Receive(index) => {
                let Receive { memory, into, .. } = &self.receives[*index];
                let span = into.slice(range);
                // SAFETY: `address` checks the span, and the receive has the sole use of it. Staging
                // cannot move it while the result borrows this value.
                unsafe { std::slice::from_raw_parts_mut(memory.address(span), span.len) }
            }
        }))
    }

    /// Notes that `count` bytes have been written where [`place_of`](Self::place_of) said.
    #[inline]
    pub fn note_arrival(&mut self, serial: u64, count: usize) {
        let Some(message) = self.messages.get_mut(&serial) else { return };
        message.missing -= count;
        if let Message { len, missing: 0, place: Place::Receive(index) } = *message {
            self.messages.remove(&serial);
            self.finish(index, Ok(len));
        }
    }

    /// Ends the oldest posted receive for `key`, as an empty message would.
    pub fn signal(&mut self, key: u64) {
        self.posted.pop(key).into_iter().for_each(|index| self.finish(index, Ok(0)));
    }

    pub fn discard(&mut self, key: u64) {
        while let Some(serial) = self.unexpected.pop(key) {
            self.take_unexpected(serial);
        }
        if !self.discarded.contains(&key) {
            self.discarded.truncate(DISCARDED_KEYS - 1);
            self.discarded.push_front(key);
        }
    }

    #[inline]
    pub fn completion(&mut self, index: usize) -> &mut Completion {
        &mut self.receives[index].completion
    }

    /// Forgets a receive, and cancels it if it is unfinished.
    #[inline]
    pub fn release(&mut self, index: usize) {
        if !self.receives[index].completion.has_ended() {
            self.unfinished -= 1;
            self.withdraw(index);
        }
        self.receives.remove(index);
    }

    fn withdraw(&mut self, index: usize) {
        match self.receives[index] {
            Receive { message: Some(serial), .. } => _ = self.messages.remove(&serial),
            Receive { key, .. } => self.posted.remove(key, &index),
        }
    }

    pub fn fail_all(&mut self, error: impl Fn() -> TransferError) {
        let unfinished = self.receives.iter().filter(|(_, it)| !it.completion.has_ended());
        for index in Vec::from_iter(unfinished.map(|(index, _)| index)) {
            self.withdraw(index);
            self.finish(index, Err(error()));
        }
    }

    #[inline]
    pub fn is_awaited(&self) -> bool {
        self.unfinished > 0
    }

    /// Whether [`next_answer`](Self::next_answer) has a frame.
    #[inline]
    pub fn has_answer(&self) -> bool {
        !self.cleared.is_empty() || self.credit - self.reported_credit >= UNREPORTED
    }

    #[inline]
    pub fn next_answer(&mut self) -> Option<Frame> {
        let has_answer = self.has_answer();
        has_answer
            .then(|| self.cleared.pop_front().map_or(Frame::Credit, |serial| Frame::Cts { serial }))
    }

    /// The credit for a header that is about to be sent.
    #[inline]
    pub fn report_credit(&mut self) -> u64 {
        self.reported_credit = self.credit;
        self.credit
    }

    /// The bytes that are allocated for unexpected messages.
    #[cfg(any(test, fuzzing))]
    pub fn unexpected_bytes(&self) -> usize {
        let bytes =
            |it: &Message| if let Place::Buffer(it) = &it.place { it.capacity() } else { 0 };
        self.messages.values().map(bytes).sum()
    }
}
