//! [`Descriptor`]: everything that a caller says about one call, as run-time values.

use std::fmt::{self, Debug, Display};
use std::panic::Location;

use super::{Collective, Counts, ElementType, Resume};
use crate::buffer::RawBuffer;
use crate::element::Element;
use crate::reduce::{AnyOperator, Operator, Reduce};

/// One collective, send or receive, with its element type and operator as run-time values.
///
/// Every typed method of [`Comm`](crate::Comm) builds one of these, and
/// [`Comm::issue`](crate::Comm::issue) takes one directly. Building checks nothing: a descriptor
/// that lacks an argument, or has one too many, is refused when it is issued. Each [`Collective`]
/// lists the arguments that it takes.
#[must_use = "a descriptor does nothing until it is issued"]
pub struct Descriptor<'a> {
    pub(crate) kind: CallKind,
    pub(crate) element: Option<ElementType>,
    pub(crate) operator: Option<AnyOperator>,
    pub(crate) root: Option<usize>,
    pub(crate) send_counts: Option<&'a Counts>,
    pub(crate) recv_counts: Option<&'a Counts>,
    /// No buffer, the only buffer, or the send buffer and the receive buffer.
    pub(crate) buffers: [Option<RawBuffer>; 2],
    pub(crate) caller: Caller,
    /// What the fast path has already done for this call.
    pub(crate) resume: Resume,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum CallKind {
    Collective(Collective),
    Message(Route),
}

/// The peers and the tag of a send, a receive, or both at once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub to: Option<usize>,
    pub from: Option<Source>,
    pub tag: u64,
}

/// Which message a receive takes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Source {
    /// One from this rank that fills the buffer.
    Exactly(usize),
    /// One from this rank that fits the buffer.
    UpTo(usize),
    /// One from any rank that fits the buffer.
    Any,
}

impl Source {
    #[inline]
    pub fn rank(self) -> Option<usize> {
        match self {
            Source::Exactly(rank) | Source::UpTo(rank) => Some(rank),
            Source::Any => None,
        }
    }
}

impl CallKind {
    /// The name of the typed method, which errors use for the call.
    pub fn name(self) -> &'static str {
        match self {
            CallKind::Collective(collective) => collective.into(),
            CallKind::Message(Route { to: None, .. }) => "recv",
            CallKind::Message(Route { from: None, .. }) => "send",
            CallKind::Message(_) => "sendrecv",
        }
    }
}

// The builders are part of the fast path: once they are inlined into a typed method, the fields are
// constants to the compiler.
impl<'a> Descriptor<'a> {
    #[inline(always)]
    #[track_caller]
    fn new(kind: CallKind) -> Self {
        Descriptor {
            kind,
            element: None,
            operator: None,
            root: None,
            send_counts: None,
            recv_counts: None,
            buffers: [None, None],
            caller: Caller::here(),
            resume: Resume::default(),
        }
    }

    /// A collective, so far without arguments.
    #[inline(always)]
    #[track_caller]
    pub fn collective(collective: Collective) -> Self {
        Descriptor::new(CallKind::Collective(collective))
    }

    /// A send to rank `to`. It takes an element type and one buffer.
    #[inline(always)]
    #[track_caller]
    pub fn send(to: usize, tag: u64) -> Self {
        Descriptor::new(CallKind::Message(Route { to: Some(to), from: None, tag }))
    }

    /// A receive from rank `from`. It takes an element type and one buffer.
    #[inline(always)]
    #[track_caller]
    pub fn recv(from: usize, tag: u64) -> Self {
        Descriptor::receiving(Source::Exactly(from), tag)
    }

    /// A receive from any rank, of a message that may be shorter than the buffer. It takes an element
    /// type and one buffer. [`Comm::issue_recv`](crate::Comm::issue_recv) tells what has come.
    #[track_caller]
    pub fn recv_any(tag: u64) -> Self {
        Descriptor::receiving(Source::Any, tag)
    }

    #[inline(always)]
    #[track_caller]
    pub(crate) fn receiving(source: Source, tag: u64) -> Self {
        Descriptor::new(CallKind::Message(Route { to: None, from: Some(source), tag }))
    }

    /// A send and a receive at once. It takes an element type and two buffers.
    #[inline(always)]
    #[track_caller]
    pub fn sendrecv(to: usize, from: usize, tag: u64) -> Self {
        Descriptor::new(CallKind::Message(Route {
            to: Some(to),
            from: Some(Source::Exactly(from)),
            tag,
        }))
    }

    /// Sets the type of the buffers' elements.
    #[inline(always)]
    pub fn element(mut self, element: ElementType) -> Self {
        self.element = Some(element);
        self
    }

    /// Sets the operator of a reduction or a scan.
    #[inline(always)]
    pub fn operator(self, operator: Reduce) -> Self {
        Descriptor { operator: Some(AnyOperator::BuiltIn(operator)), ..self }
    }

    /// Sets the root.
    #[inline(always)]
    pub fn root(mut self, root: usize) -> Self {
        self.root = Some(root);
        self
    }

    /// Says where each rank's block lies in the send buffer.
    #[inline(always)]
    pub fn send_counts(mut self, counts: &'a Counts) -> Self {
        self.send_counts = Some(counts);
        self
    }

    /// Says where each rank's block lies in the receive buffer.
    #[inline(always)]
    pub fn recv_counts(mut self, counts: &'a Counts) -> Self {
        self.recv_counts = Some(counts);
        self
    }

    /// Gives the call one buffer: that of a send, of a receive, or of a collective in place.
    pub fn buffer(mut self, buffer: RawBuffer) -> Self {
        self.buffers = [Some(buffer), None];
        self
    }

    /// Gives the call a buffer to read and another to write.
    pub fn buffers(mut self, send: RawBuffer, recv: RawBuffer) -> Self {
        self.buffers = [Some(send), Some(recv)];
        self
    }

    /// Sets what errors, traces and `unisono status` show as the place of the call, such as
    /// `"train.py:12"`. The default is the line of Rust that made the descriptor.
    ///
    /// The flight recorder keeps the label after the call has ended, and copies nothing. A binding
    /// therefore leaks one string for each of its callers' lines, and looks it up for later calls.
    pub fn label(mut self, label: &'static str) -> Self {
        self.caller = Caller::Label(label);
        self
    }

    /// A collective on elements of type `T`.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn of<T: Element>(collective: Collective) -> Self {
        Descriptor::collective(collective).element(ElementType::of::<T>())
    }

    /// A collective that folds elements of type `T`, perhaps with a user's function.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn folding<T: Element>(collective: Collective, operator: Operator<T>) -> Self {
        Descriptor { operator: Some(operator.erase()), ..Descriptor::of::<T>(collective) }
    }
}

impl Debug for Descriptor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Descriptor({} at {})", self.kind.name(), self.caller)
    }
}

/// Where in the user's program a call was made.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Caller {
    Line(&'static Location<'static>),
    /// A binding's name for a place in a program that is not written in Rust.
    Label(&'static str),
}

impl Caller {
    #[inline(always)]
    #[track_caller]
    pub fn here() -> Caller {
        Caller::Line(Location::caller())
    }
}

impl Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Caller::Line(line) => Display::fmt(line, f),
            Caller::Label(label) => f.write_str(label),
        }
    }
}
