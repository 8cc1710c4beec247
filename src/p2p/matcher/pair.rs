//! A matcher's state for one other rank.

use std::borrow::Cow;
use std::rc::Rc;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use rustc_hash::FxHashMap;
use slab::Slab;

use crate::buffer::{Memory, Span};
use crate::engine::RequestId;
use crate::error::Fallible;
use crate::p2p::credit::{ReceiveWindow, SendWindow};
use crate::p2p::frame::{Envelope, Kind};
use crate::p2p::scope::Totals;
use crate::p2p::stream::Stream;

/// What a receive learns about its message. That is enough to put the message back.
#[derive(Clone, Copy)]
pub(crate) struct Receipt {
    pub source: usize,
    /// In bytes.
    pub len: usize,
    pub(super) tag: u64,
    pub element: u32,
    /// The message's place in the order in which messages have arrived.
    pub(super) order: u64,
}

impl Receipt {
    /// The message's key in the unexpected queue.
    pub(super) fn key(&self) -> (u64, usize, u64) {
        (self.tag, self.source, self.order)
    }
}

/// A message whose envelope has arrived.
pub(super) struct Message<'a> {
    pub receipt: Receipt,
    pub kind: Kind,
    /// The credit that is due to the sender once the message has been matched.
    pub cost: u32,
    pub data: Data<'a>,
}

/// Where the data of a message is.
pub(super) enum Data<'a> {
    Here(Cow<'a, [u8]>),
    /// No transfer has been started for the frame with this serial number.
    AtSender(u64),
    /// The key of the transfer in [`Pair::inbound`].
    Arriving(usize),
    /// At this address on a GPU, in the buffer of a dropped receive, which the memory keeps.
    OnDevice(Rc<Memory>, u64),
}

/// A transfer of a message's data to this rank. It runs to its end even if its receive is dropped.
pub(super) struct Inbound {
    pub receipt: Receipt,
    pub memory: Rc<Memory>,
    pub span: Span,
    /// Whether `span` is a vector of the matcher's own, and not the buffer of a receive.
    pub is_allocated: bool,
    /// The receive that has matched the message now. It need not be the one that owns `memory`.
    pub receiver: Option<RequestId>,
    /// The address of `span`, if that is on a GPU.
    pub on_device: Option<u64>,
    /// Whether the data comes from a dropped receive's buffer, and so has been counted already.
    pub is_copy: bool,
}

impl Inbound {
    pub fn new(
        receipt: Receipt,
        (memory, span): (Rc<Memory>, Span),
        is_allocated: bool,
        receiver: Option<RequestId>,
    ) -> Inbound {
        Inbound { receipt, memory, span, is_allocated, receiver, on_device: None, is_copy: false }
    }
}

/// Whose transfer it is.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Send(RequestId),
    Inbound(usize),
}

#[derive(Default)]
pub(super) struct Pair {
    /// `None` if the other rank is this one.
    pub stream: Option<Stream>,
    pub send_window: SendWindow<RequestId>,
    pub receive_window: ReceiveWindow,
    /// Set while the matcher looks whether credit for a new send has arrived.
    pub wants_credit: bool,
    /// The sends that wait for `Clear`, by the serial numbers of their envelopes.
    pub announced: FxHashMap<u64, RequestId>,
    pub inbound: Slab<Inbound>,
    pub transfers: FuturesUnordered<LocalBoxFuture<'static, (Purpose, Fallible)>>,
    /// How many posted receives name this rank.
    pub posted: usize,
    pub totals: Totals,
    pub frames_arrived: u64,
    pub messages_arrived: u64,
    /// How many sends the other rank has made in all, once it is closing or has left.
    pub last_send: Option<u64>,
    /// The other rank's totals, once it has left.
    pub final_totals: Option<Totals>,
    pub is_told_of_closing: bool,
    /// Until this time, messages are taken in although no receive is posted for them.
    pub drains_until: Duration,
    /// Whether anything has gone out or come in since the last tick of the watchdog.
    pub has_moved: bool,
    /// Whether the rank is in the matcher's list of those to poll.
    pub is_active: bool,
    pub is_broken: bool,
}

impl Pair {
    /// Completes the envelope of the next frame, which [`Self::count_frame`] must then count.
    #[inline]
    pub fn stamp(&self, envelope: Envelope) -> Envelope {
        Envelope {
            serial: (self.totals.frames + 1) as u32,
            credit: self.receive_window.credit(),
            is_blocked: self.send_window.is_blocked().into(),
            ..envelope
        }
    }

    /// Whether the other rank has never been connected with this one, and so has sent it nothing.
    pub fn is_unlinked(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| !stream.peer.is_linked())
    }

    /// Returns the frame's serial number.
    #[inline]
    pub fn count_frame(&mut self) -> u64 {
        self.receive_window.note_reported();
        self.totals.frames += 1;
        self.totals.frames
    }

    /// Whether `envelope` is that of the next frame in the incoming stream.
    #[inline]
    pub fn is_next(&self, envelope: &Envelope) -> bool {
        envelope.serial == (self.frames_arrived + 1) as u32
    }

    /// Takes in what every frame says about flow control. Returns the frame's serial number.
    #[inline]
    pub fn count_arrival(&mut self, envelope: &Envelope) -> u64 {
        self.send_window.set_credit(envelope.credit);
        self.receive_window.is_sender_blocked = envelope.is_blocked != 0;
        self.frames_arrived += 1;
        self.frames_arrived
    }

    /// Whether a call of this rank waits for a frame from that one in particular.
    #[inline]
    pub fn awaits_frames(&self) -> bool {
        self.posted > 0 || self.send_window.is_blocked() || !self.announced.is_empty()
    }

    #[inline]
    pub fn is_flushed(&self) -> bool {
        self.stream.as_ref().is_none_or(Stream::is_flushed)
    }

    /// Whether frames or data have been handed to the transport and have not gone yet.
    pub fn is_sending(&self) -> bool {
        !self.is_flushed() || self.transfers.len() > self.inbound.len()
    }

    /// Whether the other rank will send no further message.
    pub fn has_sent_all(&self) -> bool {
        self.last_send == Some(self.messages_arrived)
    }
}
