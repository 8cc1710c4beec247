//! How a call on the fast path waits for its peers, and when it gives up.
//!
//! A rank with a core of its own spins for a few microseconds, and for as long again as its peers need
//! to copy their data. A rank that shares its core yields the core a few times. If the peers are still
//! late, the call returns and the engine takes it over.

use std::hint::spin_loop;
use std::time::{Duration, Instant};

/// So many pauses of the processor take a few microseconds.
const PAUSES: usize = 128;
/// A peer copies about so many bytes during one pause.
const BYTES_A_PAUSE: usize = 128;
/// A rank gives up after so many yields, since its peers are then more likely asleep than runnable.
const YIELDS: usize = 16;
/// It also gives up if its yields have taken this long, since its peers are then computing.
const YIELDED: Duration = Duration::from_micros(200);

/// What limits how long a waiting rank may spin.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pace {
    /// Ranks outnumber cores, so a peer may need this core.
    pub is_crowded: bool,
    /// Peers may be tasks on this very thread.
    pub shares_threads: bool,
}

impl Pace {
    /// How often a rank that must not yield polls for its peers. That takes a few microseconds.
    #[inline]
    pub fn spins(self) -> u32 {
        if self.is_crowded { 0 } else { 100 }
    }

    /// Begins a wait for peers that have about so many `bytes` to copy.
    #[inline(always)]
    pub fn patience(self, bytes: usize) -> Patience {
        Patience { pace: self, bytes, pauses: 0, yields: 0, first_yield: None }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Patience {
    pace: Pace,
    bytes: usize,
    pauses: usize,
    yields: usize,
    first_yield: Option<Instant>,
}

impl Patience {
    /// Lets a moment go by after a poll that has failed. Returns false if it is time to give up.
    #[inline]
    pub fn wait(&mut self) -> bool {
        self.wait_for(1, || true)
    }

    /// As `wait`, for so many `pauses`. A rank that shares its core spins before it yields, unless
    /// `is_core_wanted` says that another rank would get further on it.
    #[inline]
    pub fn wait_for(&mut self, pauses: usize, is_core_wanted: impl FnOnce() -> bool) -> bool {
        let has_spun = self.pauses >= PAUSES + self.bytes / BYTES_A_PAUSE;
        if self.pace.is_crowded && (has_spun || is_core_wanted()) {
            // A yield does not let the other tasks of this thread run.
            return !self.pace.shares_threads && self.yield_core();
        }
        self.pauses += pauses;
        (0..pauses).for_each(|_| spin_loop());
        !has_spun
    }

    #[inline(never)]
    fn yield_core(&mut self) -> bool {
        let now = Instant::now();
        if self.yields == YIELDS || now - *self.first_yield.get_or_insert(now) > YIELDED {
            return false;
        }
        (self.pauses, self.yields) = (0, self.yields + 1);
        std::thread::yield_now();
        true
    }
}
