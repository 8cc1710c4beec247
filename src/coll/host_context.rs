//! The [`CollectiveContext`] over host memory and the team's transports.

use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Instant;

use futures::FutureExt;
use smallvec::SmallVec;

use super::context::{CollectiveContext, Part};
use super::shm::{ControlBlock, ShmCollective};
use super::{algo, hier, ucc};
use crate::buffer::{Memory, Regions, Span};
use crate::call::Call;
use crate::engine::QUANTUM;
use crate::error::Fallible;
use crate::group::Group;
use crate::permute::{HostTiling, Permute};
use crate::reduce::Reducer;
use crate::select::{Query, agreed_bytes};
use crate::transport::{Peer, expect_length};

/// How many lanes an operation may use.
const LANES: u8 = (algo::LANES * hier::DEPTH) as u8;

/// The key under which a collective sends its messages on one lane.
#[inline]
pub(super) fn message_key(fingerprint: u64, lane: u8) -> u64 {
    fingerprint.wrapping_add(lane.into())
}

/// All keys under which the collective with that fingerprint sends messages.
pub(crate) fn message_keys(fingerprint: u64) -> impl Iterator<Item = u64> {
    (0..LANES).map(move |lane| message_key(fingerprint, lane))
}

pub(super) fn query(call: &Call, reducer: Option<&Reducer>, size: usize) -> Query {
    Query {
        folds_once: call.folds_once,
        is_mean: reducer.is_some_and(Reducer::is_mean),
        suits_ucc: !call.collective.folds() || ucc::arithmetic(call, reducer).is_some(),
        ..Query::new(call.collective, agreed_bytes(call, size))
    }
}

/// What a backend gets for one call on host memory. [`CollectiveContext`] has the methods that
/// send, receive, copy and fold.
#[derive(Clone, Copy)]
pub(crate) struct HostContext<'a> {
    pub group: &'a Group,
    /// The operation's buffers and scratch, to which the spans of a [`Call`] refer.
    pub memory: &'a Rc<Memory>,
    /// A digest of this operation and all earlier ones. It tags every message, so that ranks whose
    /// calls differ never receive each other's data.
    pub fingerprint: u64,
    pub reducer: Option<&'a Reducer>,
    /// The size of an element.
    pub(super) width: usize,
    pub(super) lane: u8,
}

impl<'a> HostContext<'a> {
    pub fn is_mean(&self) -> bool {
        self.reducer.is_some_and(Reducer::is_mean)
    }

    /// What the selector needs to know about `call`, when `size` ranks make it.
    pub fn query(&self, call: &Call, size: usize) -> Query {
        query(call, self.reducer, size)
    }

    /// This operation on a control block in shared memory.
    pub(super) fn on(&self, control_block: &'a ControlBlock) -> ShmCollective<'a, Memory> {
        let HostContext { memory, reducer, fingerprint, .. } = *self;
        ShmCollective::new(control_block, memory, reducer, fingerprint)
    }

    /// Carries out a strided copy within this rank, and yields to the engine as it goes.
    pub(super) async fn permute_locally(
        &self,
        copy: &Permute,
        [from, into]: [Span; 2],
        tiling: HostTiling,
    ) {
        for slice in copy.quanta() {
            self.memory.permute(&slice, from, into, tiling);
            if slice.is_long() {
                self.group.executor().yield_now().await;
            }
        }
    }

    #[inline]
    fn transfer(
        &self,
        rank: usize,
        len: usize,
        start: impl FnOnce(&Peer, u64) -> crate::transport::Transfer,
    ) -> Transfer<'a> {
        let peer = self.group.peer(rank).expect("algorithms send only to other ranks");
        self.group.executor().note_progress();
        let transfer = start(peer, message_key(self.fingerprint, self.lane));
        Transfer { group: self.group, rank, len, awaited_since: None, transfer }
    }

    /// A user's operator must not run under the engine's lock, so it gets copies on another thread.
    async fn fold_by_callback(&self, reducer: &Reducer, parts: &[Part], into: Span) {
        let (executor, chunk) = (self.group.executor(), QUANTUM.next_multiple_of(self.width));
        for index in 0..into.len.div_ceil(chunk) {
            let inputs = parts.iter().map(|part| self.memory.read(part.span.piece(index, chunk)));
            let result = executor.callbacks.run(reducer.on_copies(inputs.collect())).await;
            self.memory.write(into.piece(index, chunk), &result);
            executor.yield_now().await;
        }
    }

    /// Calls `work` on consecutive ranges of `0..len`, and yields to the engine in between.
    #[inline]
    async fn in_quanta(&self, len: usize, mut work: impl FnMut(Range<usize>)) {
        let step =
            if len <= QUANTUM { QUANTUM } else { QUANTUM.next_multiple_of(self.width.max(1)) };
        for start in (0..len).step_by(step) {
            if start > 0 {
                self.group.executor().yield_now().await;
            }
            work(start..len.min(start + step));
        }
    }
}

impl<'a> CollectiveContext for HostContext<'a> {
    type Transfer = Transfer<'a>;

    #[inline]
    fn rank(&self) -> usize {
        self.group.rank
    }

    #[inline]
    fn size(&self) -> usize {
        self.group.size()
    }

    fn lane(&self, lane: u8) -> Self {
        HostContext { lane, ..*self }
    }

    #[inline]
    fn send(&self, peer: usize, data: Span) -> Transfer<'a> {
        self.group.count_sent(peer, data.len);
        self.transfer(peer, data.len, |peer, key| peer.send(key, self.memory, data))
    }

    #[inline]
    fn recv(&self, peer: usize, into: Span) -> Transfer<'a> {
        self.transfer(peer, into.len, |peer, key| peer.recv(key, self.memory, into))
    }

    async fn copy(&self, from: Span, into: Span) {
        if from != into {
            let copy = |range: Range<usize>| {
                self.memory.copy(from.slice(range.clone()), into.slice(range))
            };
            self.in_quanta(into.len, copy).await;
        }
    }

    async fn fold(&self, parts: &[Part], into: Span) {
        let reducer = self.reducer.expect("a call that folds has an operator");
        if reducer.is_user_defined() {
            return Box::pin(self.fold_by_callback(reducer, parts, into)).await;
        }
        self.in_quanta(into.len, |range| {
            let address = |span: Span| self.memory.address(span.slice(range.clone()));
            let inputs: SmallVec<[_; 16]> =
                parts.iter().map(|part| address(part.span).cast_const()).collect();
            let weights: SmallVec<[_; 16]> = parts.iter().map(|part| part.ranks).collect();
            let weights = weights.iter().any(|&weight| weight != 1).then_some(&weights[..]);
            // SAFETY: each address was checked for this length, and `into` is a part or overlaps none.
            unsafe { reducer.fold(&inputs, weights, address(into), range.len()) };
        })
        .await;
    }

    #[inline]
    fn scratch(&self, len: usize) -> Fallible<Span> {
        self.memory.scratch(len)
    }
}

/// A send or receive that also measures how long the collective waits for its peer.
pub(crate) struct Transfer<'a> {
    group: &'a Group,
    rank: usize,
    /// The length that the message must have.
    len: usize,
    awaited_since: Option<Instant>,
    transfer: crate::transport::Transfer,
}

impl Future for Transfer<'_> {
    type Output = Fallible;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Fallible> {
        let (executor, mut poll) = (self.group.executor(), self.transfer.poll_unpin(cx));
        if poll.is_pending() {
            executor.spin(|| {
                // What has moved may be another lane's, and long data must not keep the engine's thread.
                let has_moved = executor.progress_sources();
                poll = self.transfer.poll_unpin(cx);
                poll.is_ready() || has_moved
            });
        }
        match (&poll, self.awaited_since) {
            (Poll::Pending, None) => self.awaited_since = Some(Instant::now()),
            (Poll::Ready(_), Some(since)) => {
                self.group.counters.add_wait(self.rank, since.elapsed())
            }
            _ => {}
        }
        poll.map(|outcome| expect_length(outcome, self.len, self.rank))
    }
}
