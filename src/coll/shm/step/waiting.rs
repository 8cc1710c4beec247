//! Waiting for other ranks' posts, and for them to end a step.

use std::future::poll_fn;
use std::hint::cold_path;
use std::ops::Range;
use std::task::Poll;
use std::time::Instant;

use super::{Addressed, Step};
use crate::buffer::Regions;
use crate::coll::shm::ShmCollective;
use crate::coll::shm::control_block::INLINE;
use crate::engine::QUANTUM;
use crate::os::prefetch;

impl<M: Regions> ShmCollective<'_, M> {
    /// Waits until all ranks have ended `step`.
    #[inline]
    pub(in crate::coll::shm) fn until_past(self, step: u64) -> impl Future<Output = ()> {
        let control_block = self.control_block;
        let are_past = move || control_block.are_all_past(step);
        self.until(0..control_block.size(), are_past, move |rank| control_block.is_past(rank, step))
    }

    /// Waits until `are_ready`, and first wakes those who may be waiting for this rank.
    /// Once a short spin has not been enough, it times each of `ranks` that is not ready.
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
                control_block.ring();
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

    /// Ends a round of a long collective that moved `bytes`, and now and then lets the engine look up.
    pub(in crate::coll::shm) async fn yield_now(self, bytes: usize) {
        let control_block = self.control_block;
        control_block.ring();
        control_block.since_yield.update(|sum| sum + bytes);
        if control_block.since_yield.get() >= QUANTUM {
            control_block.since_yield.set(0);
            control_block.executor.yield_now().await;
        }
    }
}

impl<M: Regions> Step<'_, M> {
    /// Whether all of `senders`, but for this rank, have posted.
    #[inline(always)]
    fn have_posted(&self, senders: Range<usize>, addressed: Addressed) -> bool {
        let control_block = self.coll.control_block;
        let mut have_posted = true;
        // No early exit, so that the cache misses overlap.
        for sender in senders.clone().filter(|&sender| sender != control_block.rank) {
            let cell = self.cell(sender, addressed);
            prefetch(cell.body(INLINE));
            have_posted &= cell.stamp.shows(self.stamp);
        }
        if have_posted && senders.len() == control_block.size() {
            // A rank posts only after it has ended the step before.
            control_block.horizon.set(control_block.horizon.get().max(self.number - 1));
        }
        have_posted
    }

    pub fn wait(&self, senders: Range<usize>, addressed: Addressed) -> impl Future<Output = ()> {
        self.wait_among(senders.clone(), senders, addressed)
    }

    /// Waits for some of `all` the step's senders. The time counts against each that has not posted.
    pub async fn wait_among(&self, senders: Range<usize>, all: Range<usize>, addressed: Addressed) {
        let executor = &self.coll.control_block.executor;
        executor.note_progress();
        let have_posted = || self.have_posted(senders.clone(), addressed);
        let has_posted = |sender| self.cell(sender, addressed).stamp.shows(self.stamp);
        self.coll.until(all, have_posted, has_posted).await;
        executor.note_progress();
    }

    /// As `wait`, but gives up after `spins` looks. Returns whether they have posted.
    #[inline(always)]
    pub fn spin(&self, senders: Range<usize>, addressed: Addressed, mut spins: u32) -> bool {
        while !self.have_posted(senders.clone(), addressed) {
            self.coll.control_block.ring();
            if spins == 0 {
                cold_path();
                return false;
            }
            spins -= 1;
            std::hint::spin_loop();
        }
        true
    }
}
