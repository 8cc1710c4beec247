//! How a rank that posts wakes a rank that sleeps, without a system call when nobody does.
//!
//! The sleeper writes its word, then looks for posts. The publisher posts, then looks at the word.
//! With a full fence between write and look on both sides, at least one sees the other's write: the
//! sleeper stays up, or the publisher rings.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::os::Word;

/// A word that is odd while its owner sleeps, and never takes a value twice.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Sleep<W>(W);

impl<W: Word> Sleep<W> {
    /// The owner must look for posts once more after this.
    pub fn announce(&self) {
        self.0.store((self.0.load(Relaxed) + 1) | 1, Relaxed);
        W::fence(SeqCst); // pairs with `after_posting`
    }

    pub fn retract(&self) {
        self.0.store((self.0.load(Relaxed) + 1) & !1, Relaxed);
    }

    /// Whether the owner has begun a sleep other than `last_rung`, which this updates.
    #[inline]
    pub fn needs_ringing(&self, _: &Posted, last_rung: &Cell<u64>) -> bool {
        let word = self.0.load(Relaxed);
        word % 2 == 1 && last_rung.replace(word) != word
    }
}

/// Proof of the publisher's fence. One serves for any number of sleepers.
pub(crate) struct Posted(());

#[inline]
pub(crate) fn after_posting<W: Word>() -> Posted {
    W::fence(SeqCst); // pairs with `Sleep::announce`
    Posted(())
}

#[cfg(test)]
mod tests {
    use loom::sync::Arc;
    use loom::sync::atomic::AtomicU64;

    use super::*;

    #[test]
    fn no_post_goes_unseen_and_unrung() {
        loom::model(|| {
            let shared = Arc::new((Sleep::<AtomicU64>::default(), AtomicU64::new(0)));
            // An earlier sleep, already rung, must not count for the next.
            let last_rung = Cell::new(0);
            shared.0.announce();
            assert!(shared.0.needs_ringing(&after_posting::<AtomicU64>(), &last_rung));
            let sleeper = loom::thread::spawn({
                let shared = shared.clone();
                move || {
                    let (sleep, post) = &*shared;
                    sleep.retract();
                    sleep.announce();
                    post.load(Relaxed) == 1
                }
            });
            let (sleep, post) = &*shared;
            post.store(1, Relaxed);
            let rang = sleep.needs_ringing(&after_posting::<AtomicU64>(), &last_rung);
            let saw_the_post = sleeper.join().unwrap();
            assert!(rang || saw_the_post);
        });
    }

    #[test]
    fn one_sleep_is_rung_once_and_a_waking_rank_never() {
        let (sleep, last_rung) = (Sleep::<std::sync::atomic::AtomicU64>::default(), Cell::new(0));
        let rings = || sleep.needs_ringing(&Posted(()), &last_rung);
        assert!(!rings());
        sleep.announce();
        assert_eq!([rings(), rings()], [true, false]);
        sleep.announce();
        sleep.retract();
        sleep.retract();
        assert!(!rings());
    }
}
