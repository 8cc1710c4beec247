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
mod flags;
mod fold;
mod host;
mod moves;
mod ring;
mod sizes;
mod step;

pub(crate) use board::{Board, Seat};
pub(crate) use channel::{Channel, Transfer};
pub(crate) use host::{Host, Introduction, Neighbour, Place};

use futures::FutureExt;

use self::moves::Side;
use self::step::Exposure;
use crate::buffer::Memory;
use crate::call::{Call, Collective};
use crate::error::Fallible;
use crate::reduce::Reducer;

/// One collective on a board.
pub(crate) struct Meeting<'a> {
    pub board: &'a Board,
    pub memory: &'a Memory,
    pub reducer: Option<&'a Reducer>,
    /// The digest of this call and all before it. Ranks see only posts that bear the same.
    pub fingerprint: u64,
    /// How often to look for a flag before handing back to the engine.
    pub spins: u32,
}

impl Meeting<'_> {
    /// Runs a call of at most `bytes` a rank on the caller's stack, if it takes one step and the
    /// peers come in time. If not, the call can be run again from its start: a post that stands is
    /// not made twice, and nothing that it was made from has changed.
    #[inline(always)]
    pub fn attempt(&self, call: &Call, bytes: usize) -> bool {
        use Collective::*;
        let Board { sizes, step, attempted, .. } = self.board;
        let is_one_step = match call.collective {
            Gatherv | Scatterv | Alltoallv => false,
            Allreduce | Reduce | Scan | ExclusiveScan => bytes <= sizes.whole_fold,
            _ => bytes < sizes.in_place.min(sizes.lone_piece).min(sizes.share / 2),
        };
        if !is_one_step || !self.board.can_post(bytes) {
            return false;
        }
        let is_done = matches!(self.run(call).now_or_never(), Some(Ok(())));
        if !is_done {
            attempted.set(step.replace(step.get() - 1));
        }
        is_done
    }

    #[inline]
    pub async fn run(&self, call: &Call) -> Fallible {
        use Collective::*;
        let Call { collective, root, input, output, .. } = call;
        let (all, only_root) = (0..self.board.size(), *root..root + 1);
        let from_root = Side::Only(*root, output.whole);
        let (senders, incoming) = match collective {
            Fanout | Broadcast | Scatter => (only_root.clone(), from_root),
            Scatterv => (all.clone(), from_root),
            _ => (all.clone(), Side::Each(output)),
        };
        match collective {
            Barrier | Fanin | Fanout | Broadcast | Allgather | Allgatherv | Gather => {
                let readers = if matches!(collective, Fanin | Gather) { only_root } else { all };
                self.share(input.whole, incoming, senders, readers).await?;
            }
            Alltoall | AlltoallInPlace | Alltoallv | Scatter | Scatterv | Gatherv => {
                let (outgoing, exposure) = match collective {
                    Gatherv => (Side::Only(*root, input.whole), self.exposure(input.whole)),
                    AlltoallInPlace => (Side::Each(input), Exposure::Copy),
                    _ => (Side::Each(input), self.exposure(input.whole)),
                };
                self.deal(outgoing, incoming, senders, exposure).await?;
            }
            ReduceScatter | ReduceScatterv => self.reduce_scatter(call).await?,
            Allreduce | Reduce | Scan | ExclusiveScan
                if input.whole.len <= self.board.sizes.whole_fold =>
            {
                self.fold_whole(call).await?;
            }
            Allreduce | Reduce => self.fold_in_slices(call).await?,
            Scan | ExclusiveScan => self.scan_in_slices(call).await?,
        }
        // The caller may write to its buffer as soon as this returns.
        self.all_past(self.board.exposed.get()).await;
        self.board.ring();
        Ok(())
    }
}
