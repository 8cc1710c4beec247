//! The same-host backend.
//!
//! Each rank owns a [segment](crate::sys::Segment) that only it writes and that its neighbours
//! map read-only. So every flag has one writer, no lock lives in shared memory, and a rank that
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
mod sizes;
mod sliced;
mod stages;
mod step;

pub(crate) use board::{Board, Seat};
pub(crate) use channel::{Channel, Transfer};
pub(crate) use host::{Host, Introduction, Neighbour, Place};

use self::exchange::Exchange;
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
                match self.reducer.is_some_and(Reducer::keeps_more_bits) {
                    true => self.scan_in_slices(call).await?,
                    false => self.scan_in_a_chain(call).await?,
                }
            }
            (None, _) => self.fold_in_slices(call).await?,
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
    /// again, and nothing else that it needs has changed.
    #[inline(always)]
    pub fn attempt(self, collective: Collective, call: &Call, spins: u32) -> bool {
        let (board, bytes) = (self.board, call.input.whole.len);
        if bytes.max(call.output.whole.len) < sizes::SHORT
            && let Some(exchange) = Exchange::of(collective, call, board)
            && exchange.is_one_round()
            && let posted = exchange.posted(board)
            // Posting cannot fail then.
            && (posted == 0 || board.stages_for(posted).exist())
            && let Some(step) = self.try_step(posted)
        {
            if exchange.attempt(step, spins) {
                board.ring();
                return true;
            }
            board.attempted.set(board.step.get() + 1);
        }
        false
    }
}
