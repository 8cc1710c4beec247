//! The protocols of collectives in shared memory.
//!
//! Each rank owns a [segment](crate::os::Segment) that its peers on the host map read-only, except
//! for the pair buffers. Every flag therefore has a single writer, no lock lives in shared memory,
//! and a rank that dies leaves nothing half done that the others depend on.
//!
//! A collective is a sequence of *steps* on the team's [`ControlBlock`], and all ranks count the
//! same steps. In a step a rank publishes data for some readers, waits for the senders that it
//! needs, copies or folds their data, and ends the step. Readers always pull. To publish, a rank
//! fills one of its slots and then sets the slot's sequence flag to a value derived from the step's
//! number and the call's fingerprint, so a reader never accepts data from another step, or from a
//! call that differs from its own. Short data travels in the slot. For longer data the slot gives a
//! location: a staging buffer, a pair buffer, or, without any copy, the sender's own `SharedBuf`.
//!
//! A rank spins only briefly. Before it sleeps it says so in shared memory, and whichever peer
//! publishes next rings its doorbell.
//!
//! Most collectives are a [`PullExchange`], with one step in each round. Long reductions are
//! [sliced], long scans are in [scans], and array transposes in [transpose]. The fast path runs the
//! same steps inside the user's call, without a future. If a peer is late it returns a [`Resume`],
//! and the engine carries on from there. [turns] says how the fast path waits.

mod control_block;
mod exchange;
mod scans;
mod sizes;
mod sliced;
mod staging;
mod step;
mod transpose;
mod turns;

pub(crate) use control_block::{ControlBlock, RankBlock};
pub(crate) use step::ShmCollective;

use std::hint::cold_path;

use self::exchange::PullExchange;
use crate::buffer::{CallerBuffers, Memory};
use crate::call::{Call, Collective, Resume};
use crate::error::Fallible;

impl ShmCollective<'_, Memory> {
    /// Runs a call, or the part of it that the fast path has left.
    pub async fn run(mut self, call: &Call) -> Fallible {
        self.published_step = call.resume.has_published.then(|| self.control_block.step.get() + 1);
        match (PullExchange::of(call.collective, call, self.control_block), call.collective) {
            (Some(exchange), _) => exchange.run(&self, call.resume.steps.into()).await?,
            (None, Collective::Scan | Collective::ExclusiveScan) => {
                match self.may_scan_in_a_chain() {
                    true => self.scan_in_a_chain(call).await?,
                    false => self.scan_in_slices(call).await?,
                }
            }
            (None, Collective::Reduce) => self.reduce_in_slices(call).await?,
            (None, _) => self.allreduce_in_slices(call).await?,
        }
        self.wait_for_readers().await;
        Ok(())
    }
}

impl ShmCollective<'_, CallerBuffers> {
    /// The fast path: finishes a short call without suspending, if the peers publish [soon](crate::engine::Patience).
    /// Otherwise the call must be [run](ShmCollective::run) with the value returned, before any other
    /// call on the team.
    #[inline(always)]
    pub fn try_fast(self, collective: Collective, call: &Call) -> Result<(), Resume> {
        let (control_block, [input, output]) =
            (self.control_block, [call.input.whole, call.output.whole]);
        if input.len.max(output.len) >= control_block.sizes.of(collective).thresholds.fast_path {
            cold_path();
            return Err(Resume::default());
        }
        match PullExchange::of(collective, call, control_block) {
            Some(exchange) if exchange.is_one_round() => exchange.try_whole(self)?,
            Some(_) if collective == Collective::Broadcast => {
                self.try_broadcast_in_rounds(input, call.root)?
            }
            None if collective == Collective::Allreduce => {
                self.try_allreduce_in_slices(input, output, call.width)?
            }
            None if collective == Collective::Scan && self.may_scan_in_a_chain() => {
                self.try_scan_in_a_chain(input, call.width)?
            }
            _ => {
                cold_path();
                return Err(Resume::default());
            }
        }
        control_block.wake_peers();
        Ok(())
    }
}
