//! The [`CollectiveContext`] over device memory, on which the host's algorithms run unchanged.
//!
//! All work goes onto one stream in the order in which the algorithm asks for it. So a copy, a fold
//! or a transfer counts as done once it is on the stream, and the GPU is waited for only where
//! another rank must be told something. Only a write to what a peer is still reading is held back.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::{FusedFuture, LocalBoxFuture};
use rustc_hash::FxHashMap;

use super::Work;
use super::copies::copy;
use super::issuer::Issuer;
use super::wire::{Passage, Standing};
use crate::buffer::{Region, Span};
use crate::call::Call;
use crate::coll::algo;
use crate::coll::{CollectiveContext, Part};
use crate::digest;
use crate::engine::until;
use crate::error::Fallible;
use crate::gpu::nccl::SCRATCH;
use crate::select::{Algorithm, Implementation};
use crate::team::Operation;

impl<'a> Operation<'a> {
    pub(super) async fn run_natively(
        &self,
        issuer: &'a Issuer,
        work: &'a Arc<Work>,
        algorithm: Algorithm,
    ) -> Fallible {
        let call = Call { folds_once: work.call.folds_once || work.is_mean(), ..work.call.clone() };
        if work.permuting.is_none() {
            let ran = Implementation::Messages(algorithm.adapted(
                call.collective,
                call.folds_once,
                self.team.size(),
            ));
            self.team.counters.count_run(call.collective, ran);
        }
        let steps = async |on: &OnDevice<'_, 'a>| match work.permuting {
            Some(_) => self.permute_natively((issuer, work), on, |it| on.run.vacate(it)).await,
            None => algo::run(on, &call, algorithm).await,
        };
        self.run_on_device(issuer, work, false, steps).await
    }

    /// Returns when the GPU has finished `steps`, and no peer reads this rank's buffers any more.
    /// If it `ends_transfers`, one counts as done only once it is over.
    pub(super) async fn run_on_device(
        &self,
        issuer: &'a Issuer,
        work: &'a Arc<Work>,
        ends_transfers: bool,
        steps: impl AsyncFnOnce(&OnDevice<'_, 'a>) -> Fallible,
    ) -> Fallible {
        if work.is_empty {
            return Ok(());
        }
        let run = Run {
            operation: *self,
            issuer,
            work,
            ends_transfers,
            messages: RefCell::default(),
            counts: RefCell::default(),
            sends: RefCell::default(),
            // A captured graph may hold the address of NCCL's.
            regions: Cell::new(SCRATCH.0 + 1),
        };
        let transport = OnDevice { run: &run, lane: 0 };
        let mut steps = pin!(
            async {
                steps(&transport).await?;
                issuer.flush().await
            }
            .fuse()
        );
        poll_fn(|context| {
            let _ = run.pass_messages(context)?;
            let _ = steps.poll_unpin(context)?;
            if steps.is_terminated() { run.pass_messages(context) } else { Poll::Pending }
        })
        .await
    }
}

struct Run<'a> {
    operation: Operation<'a>,
    issuer: &'a Issuer,
    work: &'a Arc<Work>,
    ends_transfers: bool,
    messages: RefCell<Vec<LocalBoxFuture<'a, Fallible>>>,
    /// How many messages there have been on a lane, from one rank to another.
    counts: RefCell<FxHashMap<(u8, usize, usize), u64>>,
    sends: RefCell<Vec<(Span, Rc<Standing>)>>,
    regions: Cell<usize>,
}

impl Run<'_> {
    /// Ends when no peer reads any of `span` for a send so far.
    fn vacate(&self, span: Span) -> impl Future<Output = ()> + use<> {
        let mut sends = self.sends.borrow_mut();
        sends.retain(|(_, standing)| standing.is_lent() || !standing.is_settled());
        let overlaps = |it: Span| {
            it.region == span.region
                && it.offset < span.offset + span.len
                && span.offset < it.offset + it.len
        };
        let lent = Vec::from_iter(sends.iter().filter(|it| overlaps(it.0)).map(|it| it.1.clone()));
        until(move || !lent.iter().any(|standing| standing.is_lent()))
    }

    /// Ready once all have ended, or one has failed.
    fn pass_messages(&self, context: &mut Context) -> Poll<Fallible> {
        let (mut messages, mut outcome) = (self.messages.borrow_mut(), Ok(()));
        messages.retain_mut(|message| match message.poll_unpin(context) {
            Poll::Pending => true,
            Poll::Ready(ended) => {
                outcome = std::mem::replace(&mut outcome, Ok(())).and(ended);
                false
            }
        });
        if outcome.is_err() || messages.is_empty() { Poll::Ready(outcome) } else { Poll::Pending }
    }
}

pub(super) struct OnDevice<'r, 'a> {
    run: &'r Run<'a>,
    lane: u8,
}

impl<'a> OnDevice<'_, 'a> {
    fn transfer(
        &self,
        (from, to): (usize, usize),
        span: Span,
        pass: impl AsyncFnOnce(&Passage<'a>) -> Fallible + 'a,
    ) -> Transfer {
        let Run { operation, issuer, work, .. } = *self.run;
        let (team, fingerprint) = (operation.team, operation.fingerprint);
        let mut counts = self.run.counts.borrow_mut();
        let count = counts.entry((self.lane, from, to)).or_default();
        *count += 1;
        let key = digest::chain(fingerprint, (self.lane, from, to, *count));
        let rank = if from == team.rank { to } else { from };
        let transfer = Transfer(Standing::new(span, self.run.ends_transfers));
        let (extents, standing) = (work.extents(), transfer.0.clone());
        let passage = Passage { team, issuer, extents, rank, key, standing };
        let message = async move { pass(&passage).await.map(|()| passage.note_end()) };
        self.run.messages.borrow_mut().push(message.boxed_local());
        team.executor().note_progress();
        transfer
    }

    fn receive(&self, peer: usize, into: Span, is_part: bool) -> Transfer {
        let vacated = self.run.vacate(into);
        self.transfer((peer, self.rank()), into, async move |passage| {
            vacated.await;
            passage.recv(into, is_part).await
        })
    }
}

impl CollectiveContext for OnDevice<'_, '_> {
    type Transfer = Transfer;

    fn scratch_limit(&self) -> usize {
        256 << 20
    }
    const WEIGHS: bool = false;

    fn rank(&self) -> usize {
        self.run.operation.rank()
    }

    fn size(&self) -> usize {
        self.run.operation.size()
    }

    fn lane(&self, lane: u8) -> Self {
        OnDevice { lane, ..*self }
    }

    fn send(&self, peer: usize, data: Span) -> Transfer {
        let send = async move |passage: &Passage| passage.send(data).await;
        let transfer = self.transfer((self.rank(), peer), data, send);
        self.run.sends.borrow_mut().push((data, transfer.0.clone()));
        transfer
    }

    fn recv(&self, peer: usize, into: Span) -> Transfer {
        self.receive(peer, into, false)
    }

    fn recv_part(&self, peer: usize, into: Span) -> Transfer {
        self.receive(peer, into, true)
    }

    async fn copy(&self, from: Span, into: Span) {
        self.run.vacate(into).await;
        let extents = self.run.work.extents();
        self.run.issuer.tell(move |device| {
            let [from, to] = [from, into].map(|span| device.address(extents, span));
            // SAFETY: both spans were checked, and the operation keeps its buffers.
            unsafe { copy(&device.stream(), from, to, into.len) }
        });
    }

    async fn fold(&self, parts: &[Part], into: Span) {
        self.run.vacate(into).await;
        let (work, parts) = (self.run.work.clone(), Vec::from_iter(parts.iter().map(|it| it.span)));
        self.run.issuer.tell(move |device| {
            let stream = device.stream();
            // SAFETY: the operation keeps its buffers, and algorithms cut only between elements.
            unsafe { device.fold(&stream, &work, parts.into_iter(), into) }
        });
    }

    fn scratch(&self, len: usize) -> Fallible<Span> {
        let region = self.run.regions.replace(self.run.regions.get() + 1);
        self.run.issuer.tell(move |device| device.provide(region, len));
        Ok(Span { region: Region(region), offset: 0, len })
    }
}

/// Its message is polled in every pass, and fails the whole operation if it fails.
pub(super) struct Transfer(Rc<Standing>);

impl Future for Transfer {
    type Output = Fallible;

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Fallible> {
        if self.0.is_settled() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}
