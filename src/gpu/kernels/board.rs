//! The board: a page of host memory that a team's hosts and GPUs all read and write.
//!
//! It holds each rank's abort word, its gate, and the report of its kernels' first failure. The hosts
//! also show there how far each has come with launching. A rank's *progress* counts its calls, and
//! within a call says whether the rank has arrived and how many launches it has made.

use std::io;
use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use super::layout::Entry;
use crate::error::{Fallible, Fault};
use crate::gpu::communicator::team_has_ended;
use crate::gpu::topology::MAX_RANKS;
use crate::os::{Mapping, RobustMutex, Segment};

/// The low bits of a rank's progress, which count within a call.
const WITHIN_CALL: u32 = 24;
/// A waiting thread spins for so long, and then sleeps for a part of the time that it has waited.
const SPIN: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

#[repr(C)]
struct Page {
    entries: [Entry; MAX_RANKS],
    /// Twice the number of the latest call for which rank 0 has chosen, plus one unless it spins.
    choice: AtomicU64,
    /// Twice the number of the latest call that was launched to spin and has been decided, plus one
    /// if that launch has been withdrawn.
    verdict: AtomicU64,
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
    pub const VERDICT_AT: usize = offset_of!(Page, verdict);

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
        self.own().progress.store(progress.0, Release); // pairs with `have_all_reached`
    }

    pub fn have_all_reached(&self, progress: Progress) -> bool {
        self.entries().iter().all(|it| it.progress.load(Acquire) >= progress.0)
    }

    fn check_running(&self) -> Fallible {
        if self.own().is_aborted.load(SeqCst) == 0 { Ok(()) } else { Err(team_has_ended().into()) }
    }

    /// Blocks until `is_over` says so, given the time that has gone by. Fails on an abort.
    fn wait(&self, mut is_over: impl FnMut(Duration) -> bool) -> Fallible {
        let (mut start, mut waited) = (None, Duration::ZERO);
        while !is_over(waited) {
            self.check_running()?;
            if waited < SPIN / 50 {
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

    /// The number of the call that this rank is at. The first has number one.
    pub fn call_number(&self) -> u64 {
        self.progress().calls() + 1
    }

    /// Whether the current call spins. Rank 0 decides for all by `can_spin`, once all have arrived.
    pub fn choose_spinning(&self, can_spin: impl FnOnce() -> bool) -> Fallible<bool> {
        let (choice, spins) = (&self.page().choice, 2 * self.call_number());
        if self.rank == 0 {
            self.wait_for_all(self.progress())?;
            // Only the latest verdict is kept, and a withdrawn kernel has to find its own.
            let verdict = self.page().verdict.load(SeqCst);
            let is_read = verdict.is_multiple_of(2) || self.ended().all(|it| it >= verdict / 2);
            choice.store(spins + u64::from(!(is_read && can_spin())), SeqCst);
        }
        self.wait(|_| choice.load(SeqCst) >= spins)?;
        Ok(choice.load(SeqCst) == spins)
    }

    /// Calls `launch` for this rank's spinning kernel, and waits for the others to launch theirs.
    /// Returns true if they have, and false if some rank has run out of `patience` or has aborted.
    /// All ranks get the same answer, and so do their kernels. A rank that has aborted gets an error
    /// in place of false, as its kernel may have ended without the answer.
    ///
    /// The ranks launch in turn. Threads that launch at the same moment put each other to sleep on
    /// the driver's lock, which takes far longer than their launches.
    pub fn launch_and_commit(
        &self,
        patience: Duration,
        launch: impl FnOnce() -> Fallible,
    ) -> Fallible<bool> {
        let (verdict, committed) = (&self.page().verdict, 2 * self.call_number());
        let launched = self.progress().after_launches(1);
        let have_launched = |ranks: usize| {
            let have =
                || self.entries()[..ranks].iter().all(|it| it.progress.load(Relaxed) >= launched.0);
            // An abort only ends the wait early.
            let _ = self.wait(|it| have() || verdict.load(SeqCst) >= committed || it > patience);
            have()
        };
        let mut have_all = have_launched(self.rank);
        if have_all {
            launch()?;
            self.advance(launched);
            have_all = have_launched(self.size);
        }
        let own = committed + u64::from(!have_all);
        let decided = verdict.try_update(SeqCst, SeqCst, |it| (it < committed).then_some(own));
        match decided.err().unwrap_or(own) == committed {
            true => Ok(true),
            false => self.check_running().map(|()| false),
        }
    }

    /// For each rank, how many of its calls it has seen to end.
    fn ended(&self) -> impl Iterator<Item = u64> {
        self.entries().iter().map(|it| it.ended.load(Relaxed))
    }

    /// Whether blocks of the call of this `number` may still be waiting for others to start. If it has
    /// ended on one rank, all have started. Once one rank has aborted, all soon do.
    pub fn may_be_starting(&self, number: u64) -> bool {
        self.ended().all(|it| it < number)
            && self.entries().iter().all(|it| it.is_aborted.load(Relaxed) == 0)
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

    /// Takes a rank through one call. Returns whether that spins, and if so whether it is committed.
    fn call(board: &Board, patience: Duration, launch: impl FnOnce() -> Fallible) -> Option<bool> {
        board.advance(board.progress().after_launches(0));
        let verdict = board
            .choose_spinning(|| true)
            .unwrap()
            .then(|| board.launch_and_commit(patience, launch).unwrap());
        if verdict != Some(true) {
            board.advance(board.progress().after_launches(2));
            board.wait_for_all(board.progress()).unwrap();
        }
        board.advance(board.progress().after_call());
        verdict
    }

    #[test]
    fn a_blocked_launch_is_withdrawn_and_no_call_spins_until_its_kernels_have_seen_that() {
        let calls = |board: Board| {
            let (long, verdict) = (Duration::from_secs(20), &board.page().verdict);
            // This stands for a call to CUDA that waits for the peer's kernel.
            let block = || board.wait(|_| board.rank == 0 || verdict.load(SeqCst) == 5);
            assert_eq!(call(&board, long, || Ok(())), Some(true));
            assert_eq!(call(&board, Duration::from_millis(1), block), Some(false));
            assert_eq!((call(&board, long, || Ok(())), verdict.load(SeqCst)), (None, 5));
            board.own().ended.store(2, Relaxed);
            assert_eq!(call(&board, long, || Ok(())), Some(true));
            assert!(board.may_be_starting(4) && !board.may_be_starting(2));
        };
        std::thread::scope(|scope| drop(boards::<2>().map(|it| scope.spawn(move || calls(it)))));
    }

    /// Under a debugger, a launch can wait for its own kernel, and so for the verdict.
    #[test]
    fn a_rank_whose_turn_does_not_come_withdraws_the_launch() {
        let calls = |board: Board| {
            let block = || board.wait(|_| board.page().verdict.load(SeqCst) != 0);
            assert_eq!(call(&board, Duration::from_millis(1), block), Some(false));
        };
        std::thread::scope(|scope| drop(boards::<3>().map(|it| scope.spawn(move || calls(it)))));
    }

    #[test]
    fn ranks_agree_on_each_verdict_however_their_patience_races() {
        let calls = |board: Board| {
            Vec::from_iter((1..=300).map(|number| {
                let patience = Duration::from_nanos(number * (board.rank as u64 + 7) * 37 % 30_000);
                let verdict = call(&board, patience, || Ok(()));
                board.own().ended.store(number, Relaxed);
                verdict
            }))
        };
        let [first, second, third] = std::thread::scope(|scope| {
            boards().map(|it| scope.spawn(move || calls(it))).map(|it| it.join().unwrap())
        });
        assert_eq!([&first; 2], [&second, &third]);
    }

    #[test]
    fn an_abort_ends_a_wait_and_withdraws_a_launch() {
        let [first, _] = boards();
        first.advance(first.progress().after_launches(0));
        first.abort();
        assert!(first.choose_spinning(|| true).is_err());
        assert!(first.launch_and_commit(Duration::MAX, || Ok(())).is_err());
        assert_eq!(first.page().verdict.load(SeqCst), 3);
    }
}
