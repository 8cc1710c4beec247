//! A mutex in shared memory, by which other processes see at once that its holder has died.
//!
//! Linux marks a thread's robust mutexes as the thread exits. It closes a process's sockets only
//! after it has unmapped the memory, and for a process that uses a GPU that takes far longer.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;

/// All zeros are a valid value, which nobody holds.
#[repr(transparent)]
pub(crate) struct RobustMutex(UnsafeCell<libc::pthread_mutex_t>);

// SAFETY: only the C library's functions for mutexes touch the value.
unsafe impl Sync for RobustMutex {}

impl RobustMutex {
    /// # Safety
    /// Nobody has used the mutex yet or does so meanwhile, and it stays mapped until this thread has
    /// [unlocked](Self::unlock) it or has ended.
    pub unsafe fn lock_new(&self) {
        let mut attributes = MaybeUninit::uninit();
        // SAFETY: the attributes are initialised first, and the caller vouches for the mutex.
        unsafe {
            libc::pthread_mutexattr_init(attributes.as_mut_ptr());
            libc::pthread_mutexattr_setpshared(
                attributes.as_mut_ptr(),
                libc::PTHREAD_PROCESS_SHARED,
            );
            libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(self.0.get(), attributes.as_ptr());
            libc::pthread_mutex_lock(self.0.get());
        }
    }

    /// Does nothing unless this thread holds the mutex.
    pub fn unlock(&self) {
        // SAFETY: a robust mutex checks its owner.
        unsafe { libc::pthread_mutex_unlock(self.0.get()) };
    }

    /// Whether a thread has ended while it held the mutex. Only the first to ask is sure to be told.
    pub fn has_holder_died(&self) -> bool {
        // SAFETY: the mutex is valid.
        let status = unsafe { libc::pthread_mutex_trylock(self.0.get()) };
        if let 0 | libc::EOWNERDEAD = status {
            self.unlock();
        }
        matches!(status, libc::EOWNERDEAD | libc::ENOTRECOVERABLE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_holder_that_ends_without_unlocking_has_died() {
        for unlocks in [true, false] {
            let mutex = RobustMutex(libc::PTHREAD_MUTEX_INITIALIZER.into());
            let hold = || {
                // SAFETY: the mutex is new, and outlives the thread.
                unsafe { mutex.lock_new() };
                assert!(!mutex.has_holder_died());
                unlocks.then(|| mutex.unlock());
            };
            std::thread::scope(|scope| scope.spawn(hold).join()).unwrap();
            assert_eq!(mutex.has_holder_died(), !unlocks);
        }
    }
}
