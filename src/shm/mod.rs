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
mod step;

pub(crate) use board::{Board, Seat};
pub(crate) use channel::{Channel, Transfer};
pub(crate) use host::{Host, Introduction, Neighbour, Place};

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
}

impl Meeting<'_> {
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
            Allreduce | Reduce | Scan | ExclusiveScan if self.is_small(call) => {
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

pub(crate) fn tune(name: &'static str, default: usize) -> usize {
    let _ = name;
    default
}
