//! A message call with its element type erased.

use std::fmt::{self, Display};
use std::rc::Rc;

use futures::future::LocalBoxFuture;

use crate::buffer::Span;
use crate::call::Caller;
use crate::call::ElementType;
use crate::error::Fallible;

/// A call that sends, receives, or does both.
#[derive(Clone, Copy)]
pub(crate) struct P2pCall {
    pub element: ElementType,
    pub tag: u64,
    pub send: Option<(usize, Span)>,
    pub recv: Option<(usize, RecvTarget)>,
    /// Whether the receiver does not know the length, which is therefore limited. The point-to-point call then
    /// makes a `Result<Bytes>`.
    pub is_unsized: bool,
    /// Whether it has a [`DeviceTransfer`].
    pub is_on_device: bool,
    /// Whether an attempt has done its sending half.
    pub is_sent: bool,
    pub caller: Caller,
}

#[derive(Clone, Copy)]
pub(crate) enum RecvTarget {
    Into(Span),
    Whatever,
}

/// Moves an point-to-point call's data where that is on a GPU. The sender first waits for one byte under the
/// message's own key: zero if the message is thrown away.
pub(crate) trait DeviceTransfer {
    fn send(self: Rc<Self>, rank: usize, key: u64, data: Span)
    -> LocalBoxFuture<'static, Fallible>;

    fn recv(self: Rc<Self>, rank: usize, key: u64, into: Span)
    -> LocalBoxFuture<'static, Fallible>;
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

    /// The length of its longer buffer, or zero for a message that has yet to tell its length.
    pub fn known_bytes(&self) -> usize {
        let received = if let Some((_, RecvTarget::Into(span))) = self.recv { span.len } else { 0 };
        self.send.map_or(0, |(_, span)| span.len).max(received)
    }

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
        match self.recv {
            Some((peer, RecvTarget::Into(span))) => {
                write!(f, "{} × {element} from rank {peer}, ", count(span))?
            }
            Some((peer, RecvTarget::Whatever)) => write!(f, "bytes from rank {peer}, ")?,
            None => {}
        }
        f.write_str(if self.is_on_device { "on a GPU, " } else { "" })?;
        write!(f, "tag {tag}) at {caller}")
    }
}
