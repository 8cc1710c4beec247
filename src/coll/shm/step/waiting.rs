//! Waiting for other ranks to publish, and to end a step.

use std::future::poll_fn;
use std::hint::cold_path;
use std::ops::Range;
use std::task::Poll;
use std::time::Instant;

use super::{ShmCollective, Step};
use crate::buffer::Regions;
use crate::coll::shm::control_block::INLINE;
use crate::coll::shm::sizes::Addressed;
use crate::engine::QUANTUM;
use crate::os::prefetch;

impl<M: Regions> ShmCollective<'_, M> {
    /// Waits until all ranks have ended `step`.
    #[inline]
    pub(super) fn until_past(self, step: u64) -> impl Future<Output = ()> {
        let control_block = self.control_block;
        let are_past = move || control_block.are_all_past(step);
        self.until(0..control_block.size(), are_past, move |rank| control_block.is_past(rank, step))
    }

    /// Waits until no peer reads this rank's buffer in place any more, because the user may write
    /// to that buffer as soon as the call has ended.
    pub(in crate::coll::shm) async fn wait_for_readers(self) {
        self.until_past(self.control_block.last_zero_copy.get()).await;
        self.control_block.wake_peers();
    }

    /// Waits until `are_ready`, after waking the peers that may be waiting for this rank. If a
    /// short spin is not enough, the time is added to the statistics of each of `ranks` that is not
    /// ready.
    #[inline]
    fn until(
        self,
        ranks: Range<usize>,
        are_ready: impl Fn() -> bool,
        is_ready: impl Fn(usize) -> bool,
    ) -> impl Future<Output = ()> {
        let (control_block, mut since) = (self.control_block, None::<Instant>);
        poll_fn(move |_| {
            let are_ready = are_ready() || {
                control_block.wake_peers();
                control_block.executor.spin(&are_ready)
            };
            let mut awaited = control_block.awaited.borrow_mut();
            if let Some(since) = since {
                for rank in awaited.extract_if(.., |&mut rank| are_ready || is_ready(rank)) {
                    control_block.waited[rank].update(|sum| sum + since.elapsed());
                }
            } else if !are_ready {
                since = Some(Instant::now());
                awaited.clear();
                awaited.extend(
                    control_block.peers_among(ranks.clone()).filter(|&rank| !is_ready(rank)),
                );
            }
            if are_ready { Poll::Ready(()) } else { Poll::Pending }
        })
    }

    /// Ends a round of a long collective that has moved `bytes`. After each quantum of bytes it
    /// yields, so that the engine can serve other operations.
    pub(in crate::coll::shm) async fn yield_now(self, bytes: usize) {
        let control_block = self.control_block;
        control_block.wake_peers();
        control_block.since_yield.update(|sum| sum + bytes);
        if control_block.since_yield.get() >= QUANTUM {
            control_block.since_yield.set(0);
            control_block.executor.yield_now().await;
        }
    }
}

impl<M: Regions> Step<'_, M> {
    /// Whether all of `senders`, apart from this rank, have published.
    #[inline(always)]
    fn have_published(&self, senders: Range<usize>, addressed: Addressed) -> bool {
        let control_block = self.coll.control_block;
        let mut have_published = true;
        // The loop has no early exit, so that its cache misses overlap.
        for sender in senders.clone().filter(|&sender| sender != control_block.rank) {
            let slot = self.slot(sender, addressed);
            prefetch(slot.body(INLINE));
            have_published &= slot.flag.shows(self.flag);
        }
        if have_published && senders.len() == control_block.size() {
            // A rank publishes only after it has ended the previous step.
            control_block.ended_by_all.set(control_block.ended_by_all.get().max(self.number - 1));
        }
        have_published
    }

    pub fn wait(&self, senders: Range<usize>, addressed: Addressed) -> impl Future<Output = ()> {
        self.wait_among(senders.clone(), senders, addressed)
    }

    /// Waits for `senders`, which are some of `all` the senders of this step. The time counts
    /// against each of `all` that has not published.
    pub async fn wait_among(&self, senders: Range<usize>, all: Range<usize>, addressed: Addressed) {
        let executor = &self.coll.control_block.executor;
        executor.note_progress();
        let have_published = || self.have_published(senders.clone(), addressed);
        let has_published = |sender| self.slot(sender, addressed).flag.shows(self.flag);
        self.coll.until(all, have_published, has_published).await;
        executor.note_progress();
    }

    /// As `wait`, but gives up [soon](crate::engine::Patience). The senders have about so many `bytes` to copy.
    /// Returns whether they have published.
    #[inline(always)]
    pub fn spin(&self, senders: Range<usize>, addressed: Addressed, bytes: usize) -> bool {
        let control_block = self.coll.control_block;
        if self.have_published(senders.clone(), addressed) {
            return true;
        }
        let mut patience = control_block.executor.pace.get().patience(bytes);
        while control_block.pause(&mut patience, 1) {
            if self.have_published(senders.clone(), addressed) {
                return true;
            }
        }
        cold_path();
        false
    }
}
