//! A send or receive with its element type erased.

use std::fmt::{self, Display};
use std::rc::Rc;

use futures::future::LocalBoxFuture;

use crate::buffer::{Memory, Span};
use crate::call::{Caller, ElementType};
use crate::error::Fallible;

/// The source of a receive that takes a message from any rank.
pub(crate) const ANY_SOURCE: usize = usize::MAX;

/// A call that sends, receives, or does both.
#[derive(Clone, Copy)]
pub(crate) struct P2pCall {
    pub element: ElementType,
    pub tag: u64,
    /// The destination and the data.
    pub send: Option<(usize, Span)>,
    /// The source, which may be [`ANY_SOURCE`], and where the data goes.
    pub recv: Option<(usize, RecvTarget)>,
    /// Whether the receiver allocates room for the message, which `max_message` therefore limits.
    pub is_unsized: bool,
    /// Whether the call has a [`DeviceTransfer`].
    pub is_on_device: bool,
    /// Whether the fast path has already done the sending half.
    pub is_sent: bool,
    pub caller: Caller,
}

/// Where a receive puts its message.
#[derive(Clone, Copy)]
pub(crate) enum RecvTarget {
    /// A buffer that the message must fill.
    Exactly(Span),
    /// A buffer that may be longer than the message.
    UpTo(Span),
    /// A new vector.
    Allocate,
}

impl RecvTarget {
    /// The part of the caller's buffer that a message of `len` bytes fills, if the length is right.
    #[inline]
    pub fn room_for(self, len: usize) -> Option<Span> {
        match self {
            RecvTarget::Exactly(span) if len == span.len => Some(span),
            RecvTarget::UpTo(span) if len <= span.len => Some(span.slice(0..len)),
            _ => None,
        }
    }
}

/// Moves the data of a call whose buffers are on a GPU. `key` names the message on the transport.
pub(crate) trait DeviceTransfer {
    fn send(self: Rc<Self>, rank: usize, key: u64, data: Span)
    -> LocalBoxFuture<'static, Fallible>;

    fn recv(self: Rc<Self>, rank: usize, key: u64, into: Span)
    -> LocalBoxFuture<'static, Fallible>;

    /// The device address of a span of the call's buffers.
    fn address(&self, span: Span) -> u64;

    /// Fills `into` from an address in the buffer of a dropped receive, which the memory keeps.
    fn copy(
        self: Rc<Self>,
        from: (Rc<Memory>, u64),
        into: Span,
    ) -> LocalBoxFuture<'static, Fallible>;
}

impl P2pCall {
    #[inline]
    pub fn name(&self) -> &'static str {
        match (self.send, self.recv) {
            (Some(_), Some(_)) => "sendrecv",
            (Some(_), None) => "send",
            (None, _) => "recv",
        }
    }

    /// The length of the longer buffer. A receive that allocates has none yet.
    #[inline]
    pub fn known_bytes(&self) -> usize {
        let received = match self.recv {
            Some((_, RecvTarget::Exactly(span) | RecvTarget::UpTo(span))) => span.len,
            _ => 0,
        };
        self.send.map_or(0, |(_, span)| span.len).max(received)
    }

    /// The destination and the source, as far as the call has them.
    #[inline]
    pub fn peers(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        self.send.map(|it| it.0).into_iter().chain(self.recv.map(|it| it.0))
    }
}

impl Display for P2pCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let P2pCall { element, tag, caller, .. } = self;
        let count = |span: Span| span.len / element.width.max(1);
        write!(f, "{}(", self.name())?;
        if let Some((peer, span)) = self.send {
            write!(f, "{} × {element} to rank {peer}, ", count(span))?;
        }
        if let Some((source, target)) = self.recv {
            match target {
                RecvTarget::Exactly(span) => write!(f, "{} × {element}", count(span))?,
                RecvTarget::UpTo(span) => write!(f, "up to {} × {element}", count(span))?,
                RecvTarget::Allocate => f.write_str("bytes")?,
            }
            match source {
                ANY_SOURCE => f.write_str(" from any rank, ")?,
                rank => write!(f, " from rank {rank}, ")?,
            }
        }
        f.write_str(if self.is_on_device { "on a GPU, " } else { "" })?;
        write!(f, "tag {tag}) at {caller}")
    }
}
