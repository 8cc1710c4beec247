//! The same-host backend.
//!
//! Each rank owns a [segment](crate::os::Segment) that its shared-memory peers map read-only, but for
//! the [pair buffers] that it lends them. So every flag has one writer, no lock lives in shared memory, and a rank that
//! dies leaves nothing half-done that others depend on.
//!
//! - A team's collectives run on its [`ControlBlock`], as steps in which ranks post data and read what
//!   the others posted.
//! - Messages between two ranks go through their [`Channel`].
//! - A rank that is about to sleep says so, and whoever posts next rings its [doorbell].

mod control_block;
mod exchange;
mod scans;
mod sizes;
mod sliced;
mod stages;
mod step;
mod transpose;

pub(crate) use control_block::{ControlBlock, RankBlock};

use std::hint::cold_path;

use self::exchange::Exchange;
use self::step::Step;
use crate::buffer::{CallerBuffers, Memory};
use crate::call::{Call, Collective};
use crate::error::Fallible;
use crate::reduce::Reducer;

/// One collective on a control block.
pub(crate) struct ShmCollective<'a, M> {
    pub control_block: &'a ControlBlock,
    pub memory: &'a M,
    pub reducer: Option<&'a Reducer>,
    /// The digest of this call and all before it. Ranks see only posts that bear the same.
    pub fingerprint: u64,
}

impl<M> Clone for ShmCollective<'_, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M> Copy for ShmCollective<'_, M> {}

impl ShmCollective<'_, Memory> {
    pub async fn run(self, call: &Call) -> Fallible {
        match (Exchange::of(call.collective, call, self.control_block), call.collective) {
            (Some(exchange), _) => exchange.run(&self).await?,
            (None, Collective::Scan | Collective::ExclusiveScan) => {
                // The chain passes a result on within its step, which a user's operator is too late for.
                match self.reducer.is_some_and(|it| it.keeps_more_bits() || it.is_user_defined()) {
                    true => self.scan_in_slices(call).await?,
                    false => self.scan_in_a_chain(call).await?,
                }
            }
            (None, Collective::Reduce) => self.reduce_in_slices(call).await?,
            (None, _) => self.allreduce_in_slices(call).await?,
        }
        self.outwait_readers().await;
        Ok(())
    }

    /// The caller may write to its buffer as soon as its call has ended.
    async fn outwait_readers(self) {
        self.until_past(self.control_block.exposed.get()).await;
        self.control_block.ring();
    }
}

impl ShmCollective<'_, CallerBuffers> {
    /// Runs a call without ever suspending, if it is short and the peers come within `spins` looks.
    /// If not, it can be [run](ShmCollective::run) from its start: the posts that stand are not made
    /// again, nor is a step that has ended, and nothing else that it needs has changed.
    #[inline(always)]
    pub fn attempt(self, collective: Collective, call: &Call, spins: u32) -> bool {
        let (control_block, bytes) = (self.control_block, call.input.whole.len);
        if bytes.max(call.output.whole.len) < control_block.sizes.of(collective).short
            && match Exchange::of(collective, call, control_block) {
                Some(exchange) => {
                    exchange.is_one_round()
                        && self.attempt_step(
                            exchange.posted(control_block),
                            #[inline(always)]
                            |step| exchange.attempt(step, spins),
                        )
                }
                None => {
                    let [input, output] = [call.input.whole, call.output.whole];
                    collective == Collective::Allreduce
                        && self.attempt_in_slices(input, output, call.width, spins)
                }
            }
        {
            control_block.ring();
            return true;
        }
        cold_path();
        false
    }

    /// Tries a step that posts at most `bytes`. `work` makes all its posts, and says if it ended it.
    #[inline(always)]
    fn attempt_step(self, bytes: usize, work: impl FnOnce(Step<CallerBuffers>) -> bool) -> bool {
        // Posting cannot fail once there are stages.
        if (bytes == 0 || self.control_block.stages_for(bytes).exist())
            && let Some(step) = self.try_step(bytes)
        {
            if work(step) {
                return true;
            }
            cold_path();
            self.control_block.attempted.set(self.control_block.step.get() + 1);
        }
        cold_path();
        false
    }
}
