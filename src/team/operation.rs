//! A running collective's view of its team: the choice of backend, and the [`CollectiveContext`].

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Instant;

use futures::FutureExt;
use futures::future::OptionFuture;
use smallvec::SmallVec;

use super::{Peer, Team};
use crate::buffer::{Memory, Regions, Span};
use crate::call::{Call, Collective};
use crate::coll::algo::{self, Choice, Place};
use crate::coll::shm::ShmCollective;
use crate::coll::{CollectiveContext, Part};
use crate::engine::QUANTUM;
use crate::error::Fallible;
use crate::reduce::Reducer;
use crate::transport::Wire;

#[derive(Clone, Copy)]
pub(crate) struct Operation<'a> {
    pub team: &'a Team,
    pub memory: &'a Rc<Memory>,
    /// The same on all ranks, and for no other operation.
    pub fingerprint: u64,
    pub(super) reducer: Option<&'a Reducer>,
    /// The size of an element.
    pub(super) width: usize,
    pub(super) lane: u8,
}

impl<'a> Operation<'a> {
    /// Carries out a collective on host memory. An operation may run several in turn.
    #[inline]
    pub async fn run(&self, call: &Call) -> Fallible {
        let Operation { team, memory, reducer, fingerprint, .. } = *self;
        let control_block = team.control_block.get();
        let place = if control_block.is_some() { Place::SameHost } else { Place::Network };
        let bytes = algo::agreed_bytes(call, team.size());
        let count = |choice| team.counters.count_run(call.collective, choice);
        if let Some(rails) = self.rails_for(0, call, bytes) {
            count(Choice::Levels(rails));
            return Box::pin(self.run_on_levels(call, rails)).await;
        }
        if self.is_for_ucc(call, bytes) && Box::pin(self.offload(None, self, call)).await? {
            count(Choice::Ucc);
            return Ok(());
        }
        match (
            team.context.config.algorithms.choose(call.collective, bytes, team.size(), place),
            control_block,
        ) {
            (Choice::Messages(algorithm), _) => {
                count(Choice::Messages(algorithm.fit_for(call, team.size())));
                algo::run(self, call, algorithm).await
            }
            (_, Some(control_block)) => {
                count(Choice::SHARED_MEMORY);
                ShmCollective { control_block, memory: &**memory, reducer, fingerprint }
                    .run(call)
                    .await?;
                if call.collective == Collective::Gatherv {
                    Box::pin(self.gather_tails(call, control_block.gatherv_head())).await?;
                }
                Ok(())
            }
            (choice, None) => unreachable!("the table chose {choice} for a network"),
        }
    }

    /// Sends the root what lies beyond the first `head` bytes of each block.
    async fn gather_tails(&self, call: &Call, head: usize) -> Fallible {
        let tail = |block: Span| (block.len > head).then(|| block.slice(head..block.len));
        let (rank, mine) = (self.team.rank, tail(call.input.whole));
        if rank != call.root {
            return OptionFuture::from(mine.map(|mine| self.send(call.root, mine)))
                .await
                .unwrap_or(Ok(()));
        }
        let others = (0..self.team.size()).filter(|&peer| peer != rank);
        let receives: Vec<_> =
            others.filter_map(|peer| Some(self.recv(peer, tail(call.output.get(peer))?))).collect();
        if let Some((from, into)) = mine.zip(tail(call.output.get(rank))) {
            self.copy(from, into).await;
        }
        for receive in receives {
            receive.await?;
        }
        Ok(())
    }

    /// Returns once all ranks are known to have made the same calls up to this one.
    pub async fn agree(&self) -> Fallible {
        self.run(&Call::signal(Collective::Barrier)).await
    }

    #[inline]
    fn transfer(
        &self,
        rank: usize,
        start: impl FnOnce(&Peer, u64) -> <Peer as Wire>::Transfer,
    ) -> Transfer<'a> {
        let peer = self.team.peer(rank).expect("algorithms send only to other ranks");
        self.team.executor().note_progress();
        let wire = start(peer, Peer::key(self.fingerprint, self.lane));
        Transfer { team: self.team, rank, awaited_since: None, wire }
    }

    async fn fold_by_callback(&self, reducer: &Reducer, parts: &[Part], into: Span) {
        let (executor, chunk) = (self.team.executor(), QUANTUM.next_multiple_of(self.width));
        for index in 0..into.len.div_ceil(chunk) {
            let inputs = parts.iter().map(|part| self.memory.read(part.span.piece(index, chunk)));
            let result = executor.callbacks.run(reducer.on_copies(inputs.collect())).await;
            self.memory.write(into.piece(index, chunk), &result);
            executor.yield_now().await;
        }
    }

    /// Calls `work` on consecutive ranges of `0..len`, breathing in between.
    #[inline]
    async fn in_quanta(&self, len: usize, mut work: impl FnMut(std::ops::Range<usize>)) {
        let step =
            if len <= QUANTUM { QUANTUM } else { QUANTUM.next_multiple_of(self.width.max(1)) };
        for start in (0..len).step_by(step) {
            if start > 0 {
                self.team.executor().yield_now().await;
            }
            work(start..len.min(start + step));
        }
    }
}

impl<'a> CollectiveContext for Operation<'a> {
    type Transfer = Transfer<'a>;

    #[inline]
    fn rank(&self) -> usize {
        self.team.rank
    }

    #[inline]
    fn size(&self) -> usize {
        self.team.size()
    }

    fn lane(&self, lane: u8) -> Self {
        Operation { lane, ..*self }
    }

    #[inline]
    fn send(&self, peer: usize, data: Span) -> Transfer<'a> {
        self.team.count_sent(peer, data.len);
        self.transfer(peer, |peer, key| peer.send(key, self.memory, data))
    }

    #[inline]
    fn recv(&self, peer: usize, into: Span) -> Transfer<'a> {
        self.transfer(peer, |peer, key| peer.recv(key, self.memory, into))
    }

    async fn copy(&self, from: Span, into: Span) {
        if from != into {
            let copy = |range: std::ops::Range<usize>| {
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

pub(crate) struct Transfer<'a> {
    team: &'a Team,
    rank: usize,
    awaited_since: Option<Instant>,
    wire: <Peer as Wire>::Transfer,
}

impl Future for Transfer<'_> {
    type Output = Fallible;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Fallible> {
        let (executor, mut poll) = (self.team.executor(), self.wire.poll_unpin(cx));
        if poll.is_pending() {
            executor.spin(|| {
                executor.progress_sources();
                poll = self.wire.poll_unpin(cx);
                poll.is_ready()
            });
        }
        match (&poll, self.awaited_since) {
            (Poll::Pending, None) => self.awaited_since = Some(Instant::now()),
            (Poll::Ready(_), Some(since)) => {
                self.team.counters.add_wait(self.rank, since.elapsed())
            }
            _ => {}
        }
        poll.map_err(|broken| broken.at(self.rank))
    }
}
