//! Pipelining: how a long call is cut into segments, and shared between two lanes.
//!
//! A *lane* is an independent stream of messages within one operation, like a channel in NCCL. A
//! long call runs its algorithm twice at the same time, on one lane over the even segments and on
//! the other over the odd ones. While one lane folds or forwards a segment, the other receives the
//! next. An algorithm therefore loops over [`Lane::segments`] and needs no pipelining of its own.

use crate::buffer::Span;
use crate::call::Call;
use crate::coll::{CollectiveContext, Part};
use crate::error::{Fallible, Fault};
use crate::pattern::Ring;
use crate::select::{ALL, Algorithm, Direction, Method};

/// How many lanes an algorithm uses.
pub(crate) const LANES: usize = 2;

/// A call's data is cut only at multiples of this many bytes: whole elements if it is folded, and
/// any byte if it is only moved.
pub(crate) fn grain(call: &Call) -> usize {
    if call.collective.folds() { call.width.max(1) } else { 1 }
}

/// What an algorithm runs on: a context, the algorithm's parameters, and a share of the segments.
pub(super) struct Lane<'a, T> {
    pub ring: Ring,
    /// Data is cut only at multiples of this many bytes.
    pub grain: usize,
    pub radix: usize,
    pub window: usize,
    pub direction: Direction,
    context: &'a T,
    segment: usize,
    /// The lane takes segments `first`, `first + stride`, …
    first: usize,
    stride: usize,
}

impl<'a, T: CollectiveContext> Lane<'a, T> {
    /// A lane that takes every segment.
    pub fn new(context: &'a T, call: &Call, algorithm: Algorithm) -> Self {
        let ring = Ring { rank: context.rank(), size: context.size() };
        let Algorithm { method, radix, window, direction, segment } = algorithm;
        // A linear algorithm is a tree in which the root has all other ranks as its children.
        let radix = if method == Method::Linear { ALL } else { radix };
        Lane {
            ring,
            grain: grain(call),
            radix,
            window,
            direction,
            context,
            segment,
            first: 0,
            stride: 1,
        }
    }

    /// Two lanes that take alternate segments. `second` is the context of the second lane.
    pub fn split(&self, second: &'a T) -> [Self; LANES] {
        [(0, self.context), (1, second)].map(|(first, context)| Lane {
            context,
            first,
            stride: LANES,
            ..*self
        })
    }

    pub fn send(&self, peer: usize, data: Span) -> T::Transfer {
        self.context.send(peer, data)
    }

    pub fn recv(&self, peer: usize, into: Span) -> T::Transfer {
        self.context.recv(peer, into)
    }

    pub fn recv_part(&self, peer: usize, into: Span) -> T::Transfer {
        self.context.recv_part(peer, into)
    }

    pub async fn copy(&self, from: Span, into: Span) {
        if from != into && !into.is_empty() {
            self.context.copy(from, into).await;
        }
    }

    pub async fn copy_all(&self, copies: impl Iterator<Item = (Span, Span)>) {
        self.context.copy_all(copies).await;
    }

    /// Delivers the block that this rank sends to itself, checking its length as for any other.
    pub async fn keep(&self, block: Span, into: Span) -> Fallible {
        if block.len != into.len {
            let peer = self.ring.rank;
            return Err(Box::new(Fault::Length { peer, sent: block.len, expected: into.len }));
        }
        self.copy(block, into).await;
        Ok(())
    }

    /// Folds `parts` into `into`. An empty fold is skipped, because a barrier has no operator.
    pub async fn fold(&self, parts: &[Part], into: Span) {
        if !into.is_empty() {
            self.context.fold(parts, into).await;
        }
    }

    /// This lane's segments of `len` bytes. They are short enough for `slots` of them to fit in the
    /// lane's share of the scratch. All ranks must pass the same numbers.
    pub fn segments(&self, len: usize, slots: usize) -> Segments {
        self.stripes(len, 1, slots)
    }

    /// As [`Lane::segments`], where each segment is to be cut into `pieces`, and a slot holds one.
    pub fn stripes(&self, len: usize, pieces: usize, slots: usize) -> Segments {
        let limit = self.segment.min(self.context.scratch_limit() / LANES / slots.max(1));
        let elements = len.div_ceil(pieces * self.grain).min(limit / self.grain);
        let slot = self.grain * elements.max(usize::from(len > 0));
        // Even an empty call has a segment, so that its ranks meet and notice if they disagree.
        let count = if len == 0 { 1 } else { len.div_ceil(slot * pieces) };
        Segments { slot, len: slot * pieces, next: self.first, count, stride: self.stride }
    }

    /// Scratch for `slots` slots, which every segment reuses.
    pub fn scratch(&self, segments: &Segments, slots: usize) -> Fallible<Span> {
        match segments.slot * slots {
            len if len > 0 && segments.next < segments.count => self.context.scratch(len),
            _ => Ok(Span::EMPTY),
        }
    }
}

/// The segments that fall to one lane.
pub(super) struct Segments {
    slot: usize,
    len: usize,
    next: usize,
    count: usize,
    stride: usize,
}

impl Iterator for Segments {
    type Item = Segment;

    fn next(&mut self) -> Option<Segment> {
        let index = self.next;
        self.next += self.stride;
        (index < self.count).then_some(Segment { index, len: self.len })
    }
}

/// One segment, which is the same byte range of every vector or block in a call.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    index: usize,
    len: usize,
}

impl Segment {
    pub fn of(self, span: Span) -> Span {
        span.piece(self.index, self.len)
    }
}
