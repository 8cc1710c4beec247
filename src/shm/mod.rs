//! The same-host backend.
//!
//! Each rank owns a [segment](crate::sys::Segment) that its neighbours map read-only, but for
//! the [trays] that it lends them. So every flag has one writer, no lock lives in shared memory, and a rank that
//! dies leaves nothing half-done that others depend on.
//!
//! - A team's collectives run on its [`Board`], as steps in which ranks post data and read what
//!   the others posted.
//! - Messages between two ranks go through their [`Channel`].
//! - A rank that is about to sleep says so, and whoever posts next rings its [doorbell].

mod board;
mod channel;
mod doorbell;
mod exchange;
mod flags;
mod host;
mod permuting;
mod ring;
mod scans;
mod sizes;
mod sliced;
mod stages;
mod step;
mod trays;

pub(crate) use board::{Board, Seat};
pub(crate) use channel::{Channel, Transfer};
pub(crate) use host::{Host, Introduction, Neighbour, Place};

use std::hint::cold_path;

use self::exchange::Exchange;
use self::step::Step;
use crate::buffer::{AtHand, Memory};
use crate::call::{Call, Collective};
use crate::error::Fallible;
use crate::reduce::Reducer;

/// One collective on a board.
pub(crate) struct Meeting<'a, M> {
    pub board: &'a Board,
    pub memory: &'a M,
    pub reducer: Option<&'a Reducer>,
    /// The digest of this call and all before it. Ranks see only posts that bear the same.
    pub fingerprint: u64,
}

impl<M> Clone for Meeting<'_, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M> Copy for Meeting<'_, M> {}

impl Meeting<'_, Memory> {
    pub async fn run(self, call: &Call) -> Fallible {
        match (Exchange::of(call.collective, call, self.board), call.collective) {
            (Some(exchange), _) => exchange.run(&self).await?,
            (None, Collective::Scan | Collective::ExclusiveScan) => {
                // The chain passes a result on within its step, which a user's operator is too late for.
                match self.reducer.is_some_and(|it| it.keeps_more_bits() || it.is_users()) {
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
        self.until_past(self.board.exposed.get()).await;
        self.board.ring();
    }
}

impl Meeting<'_, AtHand> {
    /// Runs a call without ever suspending, if it is short and the peers come within `spins` looks.
    /// If not, it can be [run](Meeting::run) from its start: the posts that stand are not made
    /// again, nor is a step that has ended, and nothing else that it needs has changed.
    #[inline(always)]
    pub fn attempt(self, collective: Collective, call: &Call, spins: u32) -> bool {
        let (board, bytes) = (self.board, call.input.whole.len);
        if bytes.max(call.output.whole.len) < board.sizes.of(collective).short
            && match Exchange::of(collective, call, board) {
                Some(exchange) => {
                    exchange.is_one_round()
                        && self.attempt_step(
                            exchange.posted(board),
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
            board.ring();
            return true;
        }
        cold_path();
        false
    }

    /// Tries a step that posts at most `bytes`. `work` makes all its posts, and says if it ended it.
    #[inline(always)]
    fn attempt_step(self, bytes: usize, work: impl FnOnce(Step<AtHand>) -> bool) -> bool {
        // Posting cannot fail once there are stages.
        if (bytes == 0 || self.board.stages_for(bytes).exist())
            && let Some(step) = self.try_step(bytes)
        {
            if work(step) {
                return true;
            }
            cold_path();
            self.board.attempted.set(self.board.step.get() + 1);
        }
        cold_path();
        false
    }
}
