//! What a child that was forked without `exec` must not do to its parent.
//!
//! It has copies of the ranks' state, but no progress thread, and locks that may never be released.
//! So it leaves all of that alone. It also closes its copies of the sockets at once: as long as they
//! are open, peers do not see the parent die.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

/// How many forks lie between the first process and this one. Only a new child writes it.
static GENERATION: AtomicU32 = AtomicU32::new(0);
static PRIVATE: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

type Descriptors = MutexGuard<'static, BTreeSet<RawFd>>;

thread_local!(static FORKING: Cell<Option<Descriptors>> = const { Cell::new(None) });

/// The process in which something was made.
#[derive(Clone, Copy)]
pub(crate) struct ForkGeneration(u32);

impl ForkGeneration {
    pub fn here() -> ForkGeneration {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers do not unwind, and the child's takes no lock.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        });
        ForkGeneration(GENERATION.load(Relaxed))
    }

    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }
}

/// A socket that children do not keep. Only the progress thread's tasks and engines may own one, as a child
/// neither uses nor drops those.
pub(crate) struct CloseOnFork<T: AsFd>(T);

impl<T: AsFd> CloseOnFork<T> {
    pub fn new(socket: T) -> CloseOnFork<T> {
        descriptors().insert(socket.as_fd().as_raw_fd());
        CloseOnFork(socket)
    }
}

impl<T: AsFd> std::ops::Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> AsFd for CloseOnFork<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T: AsFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        descriptors().remove(&self.0.as_fd().as_raw_fd());
    }
}

fn descriptors() -> Descriptors {
    PRIVATE.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before() {
    let _ = FORKING.try_with(|forking| forking.set(Some(descriptors())));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(Cell::take);
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    if let Ok(Some(mut descriptors)) = FORKING.try_with(Cell::take) {
        // The set is not freed, as not every allocator works here.
        let inherited = std::mem::ManuallyDrop::new(std::mem::take(&mut *descriptors));
        for &descriptor in inherited.iter() {
            // SAFETY: it is open, and its owner is never used or dropped in this process.
            unsafe { rustix::io::close(descriptor) };
        }
    }
}
