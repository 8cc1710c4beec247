//! The three kinds of flag by which ranks order their reads and writes. Each has one writer.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::os::Word;

/// Says that the data which it guards is ready. Its value says for which packet or step.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct SequenceFlag<W>(W);

impl<W: Word> SequenceFlag<W> {
    #[inline]
    pub fn publish(&self, value: u64) {
        self.0.store(value, Release); // pairs with `shows`
    }

    #[inline]
    pub fn shows(&self, value: u64) -> bool {
        self.0.load(Acquire) == value // pairs with `publish`
    }
}

/// Counts the packets or steps that its owner has finished reading, so that their writer may reuse them.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Counter<W>(W);

impl<W: Word> Counter<W> {
    #[inline]
    pub fn advance_to(&self, count: u64) {
        self.0.store(count, Release); // pairs with `get`
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Acquire) // pairs with `advance_to`
    }
}

/// Counts the times that its owner took a buffer back without waiting for its readers.
///
/// It works as a sequence lock: a reader copies first and checks afterwards, and throws the copy
/// away if the count has moved.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Revocations<W>(W);

impl<W: Word> Revocations<W> {
    /// The owner's own view, to be sent along with a buffer's offset.
    #[inline]
    pub fn count(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Call this before the user gets the buffer back.
    pub fn revoke(&self) {
        self.0.store(self.count() + 1, Relaxed);
        W::fence(Release); // pairs with `still`: whoever saw a later write sees the count
    }

    /// Whether all that was read so far was read before any revocation beyond `count`.
    #[inline]
    pub fn still(&self, count: u64) -> bool {
        W::fence(Acquire); // pairs with `revoke`
        self.count() == count
    }
}

#[cfg(test)]
mod tests {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;
    use loom::sync::atomic::AtomicU64;
    use loom::thread::{spawn, yield_now};

    use super::*;

    /// One slot, used twice. Loom fails the test if a read of it can race with a write.
    #[test]
    fn a_slot_is_read_whole_and_not_rewritten_early() {
        loom::model(|| {
            let flags = (SequenceFlag::<AtomicU64>::default(), Counter::<AtomicU64>::default());
            let shared = Arc::new((flags, UnsafeCell::new(0)));
            let writer = spawn({
                let shared = shared.clone();
                move || {
                    let ((flag, progress), data) = &*shared;
                    for step in 1..=2 {
                        while progress.get() < step - 1 {
                            yield_now();
                        }
                        // SAFETY: loom checks that nobody reads meanwhile.
                        data.with_mut(|data| unsafe { *data = 10 * step });
                        flag.publish(step);
                    }
                }
            });
            let ((flag, progress), data) = &*shared;
            for step in 1..=2 {
                while !flag.shows(step) {
                    yield_now();
                }
                // SAFETY: loom checks that nobody writes meanwhile.
                assert_eq!(data.with(|data| unsafe { *data }), 10 * step);
                progress.advance_to(step);
            }
            writer.join().unwrap();
        });
    }

    #[test]
    fn data_from_a_revoked_buffer_is_never_trusted() {
        loom::model(|| {
            let shared = Arc::new((Revocations::<AtomicU64>::default(), AtomicU64::new(7)));
            let owner = spawn({
                let shared = shared.clone();
                move || {
                    shared.0.revoke();
                    shared.1.store(666, Relaxed);
                }
            });
            let read = shared.1.load(Relaxed);
            assert!(!shared.0.still(0) || read == 7);
            owner.join().unwrap();
        });
    }
}
