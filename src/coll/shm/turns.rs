//! Waiting on the fast path, and taking turns on a shared core.
//!
//! A switch between ranks costs far more than a short call does, so a call should take each rank one
//! turn on its core. A waiting rank therefore yields the core only if another rank of the team last ran
//! on it, and has not yet come to wait in the same step. Otherwise a switch would get nothing done, and
//! the rank spins for the ranks on other cores. It then finishes the call and starts its next one in
//! the same turn.

use super::control_block::ControlBlock;
use crate::engine::Patience;
use crate::os::current_cpu;

/// A poll of a rank's step counter takes the line from that rank, which writes it in every step. So
/// there are so many pauses between two polls.
const PAUSES_A_POLL: usize = 16;

impl ControlBlock {
    /// Waits on the fast path until all ranks have ended `step`. Returns whether they have.
    #[inline(never)]
    pub(super) fn spin_until_past(&self, step: u64) -> bool {
        let mut patience = self.executor.pace.get().patience(0);
        while !self.are_all_past(step) {
            if !self.pause(&mut patience, PAUSES_A_POLL) {
                return false;
            }
        }
        true
    }

    /// Waits for so many `pauses` on the fast path. Returns false if it is time to give up.
    #[inline(never)]
    pub(super) fn pause(&self, patience: &mut Patience, pauses: usize) -> bool {
        self.wake_peers();
        patience.wait_for(pauses, || self.is_core_wanted())
    }

    /// Shows the team where this rank waits. Returns whether another rank may get further on this core.
    fn is_core_wanted(&self) -> bool {
        let (cpu, step) = (current_cpu() as u64, self.step.get() + 1);
        let own = &self.headers[self.rank];
        // The CPU has a line of its own that is seldom written, so reading the others' costs no miss.
        if own.cpu.0.get() != cpu {
            own.cpu.0.advance_to(cpu);
        }
        own.counts.0.waits_in.advance_to(step);
        let mut neighbours = self.headers.iter().filter(|header| header.cpu.0.get() == cpu);
        neighbours.any(|header| header.counts.0.waits_in.get() != step)
    }
}
