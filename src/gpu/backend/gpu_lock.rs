//! Letting one team at a time into NCCL on a GPU, as two could each wait for the other.

use std::cell::Cell;
use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::Work;
use super::layout::Layout;
use crate::engine::until;
use crate::error::Fallible;
use crate::team::Operation;

/// The GPUs on which a team of this process has its turn.
static TAKEN: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

pub(super) struct Turn(usize);

impl Turn {
    fn try_take(gpu: usize) -> Option<Turn> {
        TAKEN.lock().insert(gpu).then(|| Turn(gpu))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        TAKEN.lock().remove(&self.0);
    }
}

impl Operation<'_> {
    /// Returns once the team has its turn on all of its GPUs. All ranks must be ready to use it.
    pub(super) async fn take_turn(&self, layout: &Layout, work: &Work) -> Fallible<Option<Turn>> {
        // NCCL can be forced to accept such ranks, which would wait for each other here.
        if layout.shares_a_gpu_in_a_process {
            return Ok(None);
        }
        let gpu = work.claims[0].stream.context().ordinal();
        let turn = Turn::try_take(gpu);
        if !self.allgather(u8::from(turn.is_some())).await?.contains(&0) {
            return Ok(turn);
        }
        drop(turn);
        // All teams now take their GPUs in one order, so one of them gets all that it needs.
        let turn = Cell::new(None);
        for &rank in &layout.precedence {
            if rank == self.team.rank {
                until(|| Turn::try_take(gpu).map(|taken| turn.set(Some(taken))).is_some()).await;
            }
            self.agree().await?;
        }
        Ok(turn.into_inner())
    }
}
