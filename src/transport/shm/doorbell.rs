//! How a rank that publishes data wakes a peer that sleeps, without a system call when none does.
//!
//! The sleeper writes its sleep word, and then looks for data. The publisher writes its data, and then
//! looks at the sleep word. With a full fence between the write and the look on both sides, at least one
//! of them sees the other's write: the sleeper stays up, or the publisher rings its doorbell.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::os::Word;

/// A word that is odd while its owner sleeps, and never takes a value twice.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Sleep<W>(W);

impl<W: Word> Sleep<W> {
    /// The owner must look for data once more after this.
    pub fn announce(&self) {
        self.0.store((self.0.load(Relaxed) + 1) | 1, Relaxed);
        W::fence(SeqCst); // pairs with `after_publishing`
    }

    pub fn retract(&self) {
        self.0.store((self.0.load(Relaxed) + 1) & !1, Relaxed);
    }

    /// Whether the owner has begun a sleep other than `last_rung`, which this updates.
    #[inline]
    pub fn needs_ringing(&self, _: &PublishFence, last_rung: &Cell<u64>) -> bool {
        let word = self.0.load(Relaxed);
        word % 2 == 1 && last_rung.replace(word) != word
    }
}

/// Proof that the publisher has made its fence. One fence serves for any number of sleepers.
pub(crate) struct PublishFence(());

#[inline]
pub(crate) fn after_publishing<W: Word>() -> PublishFence {
    W::fence(SeqCst); // pairs with `Sleep::announce`
    PublishFence(())
}

#[cfg(test)]
mod tests {
    use loom::sync::Arc;
    use loom::sync::atomic::AtomicU64;

    use super::*;

    #[test]
    fn published_data_is_seen_or_rung_for() {
        loom::model(|| {
            let shared = Arc::new((Sleep::<AtomicU64>::default(), AtomicU64::new(0)));
            // An earlier sleep, already rung, must not count for the next.
            let last_rung = Cell::new(0);
            shared.0.announce();
            assert!(shared.0.needs_ringing(&after_publishing::<AtomicU64>(), &last_rung));
            let sleeper = loom::thread::spawn({
                let shared = shared.clone();
                move || {
                    let (sleep, data) = &*shared;
                    sleep.retract();
                    sleep.announce();
                    data.load(Relaxed) == 1
                }
            });
            let (sleep, data) = &*shared;
            data.store(1, Relaxed);
            let rang = sleep.needs_ringing(&after_publishing::<AtomicU64>(), &last_rung);
            let saw_the_data = sleeper.join().unwrap();
            assert!(rang || saw_the_data);
        });
    }

    #[test]
    fn one_sleep_is_rung_once_and_a_waking_rank_never() {
        let (sleep, last_rung) = (Sleep::<std::sync::atomic::AtomicU64>::default(), Cell::new(0));
        let rings = || sleep.needs_ringing(&PublishFence(()), &last_rung);
        assert!(!rings());
        sleep.announce();
        assert_eq!([rings(), rings()], [true, false]);
        sleep.announce();
        sleep.retract();
        sleep.retract();
        assert!(!rings());
    }
}
