//! The board: a page of host memory that a team's hosts and GPUs all read and write.
//!
//! It holds each rank's abort word, its gate, and the report of its kernels' first failure. The hosts
//! also show there how far each has come with launching. A rank's *progress* counts its calls, and
//! within a call says whether the rank has arrived and how many launches it has made.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use super::layout::Entry;
use crate::error::{Fallible, Fault};
use crate::gpu::communicator::team_has_ended;
use crate::gpu::cuda::{Exclusive, Spinning};
use crate::gpu::topology::MAX_RANKS;
use crate::os::{Mapping, RobustMutex, Segment, ThreadClock};

/// The low bits of a rank's progress, which count within a call.
const WITHIN_CALL: u32 = 24;
/// A waiting thread spins for so long, and then sleeps for a part of the time that it has waited.
const SPIN: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);
/// A brief wait ends when the late ranks' threads have slept for this long, and after `MOST_BRIEF`.
const ASLEEP: Duration = Duration::from_millis(100);
const MOST_BRIEF: Duration = Duration::from_secs(5);

#[repr(C)]
struct Page {
    entries: [Entry; MAX_RANKS],
    /// Twice the number of calls for which a way of waiting has been chosen, plus one if the last of
    /// them waits in the stream.
    choice: AtomicU64,
    /// The number of calls up to the last one that spins.
    spinning: AtomicU64,
    /// Each rank's launch thread holds its own for as long as the rank is in the team.
    presence: [RobustMutex; MAX_RANKS],
}

/// One rank's view of the board.
pub(super) struct Board {
    mapping: Mapping,
    _file: Segment,
    pub rank: usize,
    pub size: usize,
}

/// A value of a rank's progress.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) struct Progress(pub u64);

impl Progress {
    /// How many calls the rank has launched in full.
    fn calls(self) -> u64 {
        self.0 >> WITHIN_CALL
    }

    /// The rank has arrived at its call, and has made so many of its launches.
    pub fn after_launches(self, launches: u64) -> Progress {
        Progress((self.calls() << WITHIN_CALL) + 1 + launches)
    }

    pub fn after_call(self) -> Progress {
        Progress((self.calls() + 1) << WITHIN_CALL)
    }
}

impl Board {
    pub const LEN: usize = size_of::<Page>();

    /// The file of a new board, which is zeroed.
    pub fn create() -> io::Result<Segment> {
        let file = Segment::create()?;
        file.extend(0).and_then(|()| file.commit(&(0..Board::LEN))).map(|()| file)
    }

    pub fn open(file: OwnedFd, (rank, size): (usize, usize)) -> io::Result<Board> {
        let file = Segment::open(file);
        let board = Board { mapping: file.map_to_write(0, Board::LEN)?, _file: file, rank, size };
        board.own().is_gate_open.store(1, SeqCst);
        Ok(board)
    }

    pub fn address(&self) -> *mut u8 {
        self.mapping.address()
    }

    fn page(&self) -> &Page {
        // SAFETY: the mapping is aligned and long enough, and all of the page may be shared.
        unsafe { &*self.address().cast() }
    }

    pub fn entries(&self) -> &[Entry] {
        &self.page().entries[..self.size]
    }

    pub fn own(&self) -> &Entry {
        &self.entries()[self.rank]
    }

    /// A kernel closes its gate and then reads the abort word, so the gate stays open after this.
    pub fn abort(&self) {
        self.own().is_aborted.store(1, SeqCst);
        self.own().is_gate_open.store(1, SeqCst);
    }

    pub fn presence(&self) -> &RobustMutex {
        &self.page().presence[self.rank]
    }

    /// Fails if a rank has died, unless it had aborted before, and so may have exited with an error.
    pub fn check_alive(&self) -> Fallible {
        let mut ranks = self.entries().iter().zip(&self.page().presence);
        let dead =
            ranks.position(|it| it.0.is_aborted.load(Relaxed) == 0 && it.1.has_holder_died());
        dead.map_or(Ok(()), |peer| {
            Err(Fault::Lost { peer, reason: "its process has ended".into() })?
        })
    }

    pub fn progress(&self) -> Progress {
        Progress(self.own().progress.load(Relaxed)) // only this rank writes it
    }

    /// Also publishes what this rank has written to its entry.
    pub fn advance(&self, progress: Progress) {
        self.own().progress.store(progress.0, Release); // pairs with `late`
    }

    fn late(&self, progress: Progress) -> impl Iterator<Item = &Entry> {
        self.entries().iter().filter(move |it| it.progress.load(Acquire) < progress.0)
    }

    pub fn have_all_reached(&self, progress: Progress) -> bool {
        self.late(progress).next().is_none()
    }

    /// Blocks until `is_over` says so, given the time that has gone by. Fails on an abort.
    pub fn wait(&self, mut is_over: impl FnMut(Duration) -> bool) -> Fallible {
        let (mut start, mut waited) = (None, Duration::ZERO);
        while !is_over(waited) {
            if self.own().is_aborted.load(Relaxed) != 0 {
                return Err(team_has_ended().into());
            } else if waited < SPIN / 50 {
                std::hint::spin_loop();
            } else if waited < SPIN {
                std::thread::yield_now();
            } else {
                std::thread::sleep(LONGEST_SLEEP.min(waited / 8));
            }
            waited = start.get_or_insert_with(Instant::now).elapsed();
        }
        Ok(())
    }

    pub fn wait_for_all(&self, progress: Progress) -> Fallible {
        self.wait(|_| self.have_all_reached(progress))
    }

    /// Waits for the ranks in this process for as long as they seem to be on their way, which is
    /// while their threads use the processor, or may be waiting for the library to load or free
    /// something. A rank on this thread is not on its way. Returns whether all ranks have come.
    pub fn wait_briefly(&self, progress: Progress) -> Fallible<bool> {
        let clock = |entry: &Entry| ThreadClock(entry.thread.load(Relaxed) as _);
        if self.late(progress).any(|it| clock(it) == ThreadClock::of_this_thread()) {
            return Ok(false);
        }
        let (mut used, mut used_at) = (Duration::ZERO, Duration::ZERO);
        self.wait(|waited| {
            if waited > SPIN {
                let now: Duration = self.late(progress).map(clock).map(ThreadClock::read).sum();
                if now.abs_diff(used) > ASLEEP / 100 || Exclusive::is_held() {
                    (used, used_at) = (now, waited);
                }
            }
            self.have_all_reached(progress) || waited - used_at > ASLEEP || waited > MOST_BRIEF
        })?;
        Ok(self.have_all_reached(progress))
    }

    /// Whether this rank's current call waits in the stream. The first rank to ask decides for all,
    /// by `can_spin`. No rank gets past a call that waits in the stream before all have asked.
    pub fn agree_on_waiting(&self, can_spin: impl FnOnce() -> bool) -> bool {
        let (Page { choice, spinning, .. }, calls) = (self.page(), self.progress().calls() + 1);
        let spins = 2 * calls;
        if choice.load(SeqCst) < spins {
            let can_spin = can_spin();
            Exclusive::with_spinning(|teams| {
                // The GPU has room for all blocks of two teams. With more, it might start some ranks
                // of each team, and have no room left for the rest of any.
                let can_spin = can_spin && (teams < 2 || self.is_spinning());
                if choice.load(SeqCst) < spins {
                    can_spin.then(|| spinning.store(calls, SeqCst));
                    choice.store(spins + u64::from(!can_spin), SeqCst);
                }
            });
        }
        choice.load(SeqCst) == spins + 1
    }

    /// Once one rank has aborted, all soon do, and the missing launches never come.
    fn has_abort(&self) -> bool {
        self.entries().iter().any(|entry| entry.is_aborted.load(Relaxed) != 0)
    }
}

impl Spinning for Board {
    fn is_half_launched(&self) -> bool {
        let calls = self.page().spinning.load(SeqCst);
        !self.have_all_reached(Progress(calls << WITHIN_CALL)) && !self.has_abort()
    }

    /// If a call has ended on one rank, the blocks of all have started.
    fn is_spinning(&self) -> bool {
        let calls = self.page().spinning.load(SeqCst);
        self.entries().iter().all(|it| it.ended.load(Relaxed) < calls) && !self.has_abort()
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    fn boards<const N: usize>() -> [Board; N] {
        let file = Board::create().unwrap();
        let descriptor = || file.as_fd().try_clone_to_owned().unwrap();
        std::array::from_fn(|rank| Board::open(descriptor(), (rank, N)).unwrap())
    }

    #[test]
    fn a_rank_that_lags_follows_the_choices_of_the_first() {
        let [first, second] = boards();
        let launch = |board: &Board, can_spin| {
            let waits = board.agree_on_waiting(|| can_spin);
            board.advance(board.progress().after_call());
            waits
        };
        assert_eq!([true, true].map(|it| launch(&first, it)), [false; 2]);
        assert!(second.is_half_launched());
        assert!(first.agree_on_waiting(|| false));
        assert_eq!([false, false, true].map(|it| launch(&second, it)), [false, false, true]);
        assert!(!second.is_half_launched() && second.is_spinning());
        first.own().ended.store(2, Relaxed);
        assert!(!second.is_spinning());
    }

    #[test]
    fn an_abort_ends_a_wait_and_a_brief_one_ends_by_itself() {
        let [first, _] = boards();
        let arrived = first.progress().after_launches(0);
        first.advance(arrived);
        assert!(!first.wait_briefly(arrived).unwrap());
        first.abort();
        assert!(first.wait_for_all(arrived).is_err());
    }
}
