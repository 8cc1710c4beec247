//! The [`CollectiveContext`] over device memory, on which the host's algorithms run unchanged.
//!
//! All work goes onto the team's stream, in the order in which the algorithm asks for it. So a
//! copy, a fold or a transfer counts as done as soon as it is on the stream, and the host waits for
//! the GPU only where another rank must be told something. There is one hazard that the stream does
//! not cover: a peer may still be reading a send buffer. So every write first waits for such
//! readers.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::{FusedFuture, LocalBoxFuture};
use rustc_hash::FxHashMap;

use super::message::{DeviceMessage, Link, MessageState};
use super::route;
use crate::buffer::{Region, Span};
use crate::coll::{CollectiveContext, Part};
use crate::digest;
use crate::engine::until;
use crate::error::Fallible;
use crate::gpu::call::GpuCall;
use crate::gpu::cuda::copy;
use crate::gpu::device::FIRST_NATIVE_SCRATCH;

/// Runs `algorithm`. Returns when the GPU has finished its work, and no peer reads this rank's
/// buffers any more. With `completes_transfers`, a transfer counts as done only once it has ended.
pub(crate) async fn run_on_device<'a>(
    (link, call, fingerprint): (Link<'a>, &'a Arc<GpuCall>, u64),
    completes_transfers: bool,
    algorithm: impl AsyncFnOnce(&DeviceContext<'_, 'a>) -> Fallible,
) -> Fallible {
    if call.is_empty {
        return Ok(());
    }
    let run = Run {
        link,
        call,
        fingerprint,
        completes_transfers,
        messages: RefCell::default(),
        sequence_numbers: RefCell::default(),
        sends: RefCell::default(),
        next_scratch: Cell::new(FIRST_NATIVE_SCRATCH),
    };
    let work = async {
        algorithm(&DeviceContext { run: &run, lane: 0 }).await?;
        link.thread.synchronize().await
    };
    let mut work = pin!(work.fuse());
    poll_fn(|context| {
        let _ = run.poll_messages(context)?;
        let _ = work.poll_unpin(context)?;
        if work.is_terminated() { run.poll_messages(context) } else { Poll::Pending }
    })
    .await
}

/// The state that all lanes of one operation share.
struct Run<'a> {
    link: Link<'a>,
    call: &'a Arc<GpuCall>,
    fingerprint: u64,
    completes_transfers: bool,
    /// The unfinished messages, which go on after the algorithm has counted them as done.
    messages: RefCell<Vec<LocalBoxFuture<'a, Fallible>>>,
    /// How many messages there have been, by lane, sender and receiver.
    sequence_numbers: RefCell<FxHashMap<(u8, usize, usize), u64>>,
    /// The sends whose buffers a peer reads, or may come to read.
    sends: RefCell<Vec<(Span, Rc<MessageState>)>>,
    next_scratch: Cell<usize>,
}

impl Run<'_> {
    /// Ready once all messages have ended, or one has failed.
    fn poll_messages(&self, context: &mut Context) -> Poll<Fallible> {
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

pub(crate) struct DeviceContext<'r, 'a> {
    run: &'r Run<'a>,
    lane: u8,
}

impl<'a> DeviceContext<'_, 'a> {
    /// Ends when no peer reads any part of `span` for the sends that have been started so far.
    pub(super) fn wait_for_readers(&self, span: Span) -> impl Future<Output = ()> + use<> {
        let mut sends = self.run.sends.borrow_mut();
        sends.retain(|(_, state)| !state.has_ended.get());
        let overlaps = |it: Span| {
            it.region == span.region
                && it.offset < span.offset + span.len
                && span.offset < it.offset + it.len
        };
        let states = sends.iter().filter(|it| overlaps(it.0)).map(|it| it.1.clone());
        let states = Vec::from_iter(states);
        until(move || !states.iter().any(|state| state.is_being_read.get()))
    }

    fn start(
        &self,
        (from, to): (usize, usize),
        protocol: impl AsyncFnOnce(&DeviceMessage<'a>) -> Fallible + 'a,
    ) -> DeviceTransfer {
        let Run { link, fingerprint, completes_transfers, .. } = *self.run;
        let mut numbers = self.run.sequence_numbers.borrow_mut();
        let number = numbers.entry((self.lane, from, to)).or_default();
        *number += 1;
        let key = digest::chain(fingerprint, (self.lane, from, to, *number));
        let (rank, state) = (if from == self.rank() { to } else { from }, Rc::default());
        let message = DeviceMessage { link, rank, key, state: Rc::clone(&state) };
        message.note_progress();
        self.run.messages.borrow_mut().push(Box::pin(async move {
            protocol(&message).await?;
            message.state.has_ended.set(true);
            message.note_progress();
            Ok(())
        }));
        DeviceTransfer { state, waits_for_end: completes_transfers }
    }

    fn start_recv(&self, peer: usize, into: Span, is_only_folded: bool) -> DeviceTransfer {
        let readers = self.wait_for_readers(into);
        self.start((peer, self.rank()), async move |message| {
            readers.await;
            route::recv(message, into, is_only_folded).await
        })
    }
}

impl CollectiveContext for DeviceContext<'_, '_> {
    type Transfer = DeviceTransfer;

    const WEIGHS: bool = false;

    fn scratch_limit(&self) -> usize {
        256 << 20
    }

    fn rank(&self) -> usize {
        self.run.link.group.rank
    }

    fn size(&self) -> usize {
        self.run.link.group.size()
    }

    fn lane(&self, lane: u8) -> Self {
        DeviceContext { lane, ..*self }
    }

    fn send(&self, peer: usize, data: Span) -> DeviceTransfer {
        let transfer = self.start((self.rank(), peer), async move |it| route::send(it, data).await);
        self.run.sends.borrow_mut().push((data, transfer.state.clone()));
        transfer
    }

    fn recv(&self, peer: usize, into: Span) -> DeviceTransfer {
        self.start_recv(peer, into, false)
    }

    fn recv_part(&self, peer: usize, into: Span) -> DeviceTransfer {
        self.start_recv(peer, into, true)
    }

    async fn copy(&self, from: Span, into: Span) {
        self.wait_for_readers(into).await;
        let Link { thread, extents, .. } = self.run.link;
        thread.submit(move |device| {
            let [from, to] = [from, into].map(|span| device.address(extents, span));
            // SAFETY: `address` has checked both spans, and the operation keeps its buffers.
            unsafe { copy(&device.stream(), from, to, into.len) }
        });
    }

    async fn fold(&self, parts: &[Part], into: Span) {
        self.wait_for_readers(into).await;
        let (call, parts) = (self.run.call.clone(), Vec::from_iter(parts.iter().map(|it| it.span)));
        // SAFETY: the operation keeps its buffers, and algorithms cut only between elements.
        self.run.link.thread.launch(move |device, stream| unsafe {
            device.fold(stream, &call, parts.into_iter(), into)
        });
    }

    fn scratch(&self, len: usize) -> Fallible<Span> {
        let region = Region(self.run.next_scratch.replace(self.run.next_scratch.get() + 1));
        self.run.link.thread.submit(move |device| device.reserve_scratch(region, len).map(drop));
        Ok(Span { region, offset: 0, len })
    }
}

/// The algorithm's handle on a message. It never fails: [`run_on_device`] polls the message itself,
/// and an error there ends the whole operation.
pub(crate) struct DeviceTransfer {
    state: Rc<MessageState>,
    waits_for_end: bool,
}

impl Future for DeviceTransfer {
    type Output = Fallible;

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Fallible> {
        let is_done =
            self.state.has_ended.get() || self.state.is_submitted() && !self.waits_for_end;
        if is_done { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}
