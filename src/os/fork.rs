//! Protection against children that are forked without `exec`, such as a data loader's workers.
//!
//! Such a child has a copy of every rank's state, but no progress thread, and locks that other
//! threads held at the fork are never released. Its shared mappings are still the parent's. So the
//! child must neither use nor drop that state. Each owner of such state keeps the
//! [`ForkGeneration`] in which it was made, and checks it before acting.
//!
//! The child also inherits the parent's sockets, and while any copy of a socket is open, peers do
//! not see the parent die. Linux has no close-on-fork flag, so [`CloseOnFork`] keeps a set of
//! descriptors, which a `pthread_atfork` handler closes in the child. The forking thread holds the
//! set's lock across the fork, so that the child sees a consistent set.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

/// How many forks lie between the first process and this one. Only a new child writes it.
static GENERATION: AtomicU32 = AtomicU32::new(0);
static CLOSE_ON_FORK: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

type Descriptors = MutexGuard<'static, BTreeSet<RawFd>>;

thread_local!(static FORKING: Cell<Option<Descriptors>> = const { Cell::new(None) });

/// Identifies the process in which a value was made. Comparing it is cheaper than `getpid`.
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

    /// Whether the value was made in an ancestor of this process.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }
}

/// A socket that is closed in a forked child. Only engines and the progress thread's tasks may own
/// one, because a child neither uses nor drops those.
pub(crate) struct CloseOnFork<T: AsFd>(T);

impl<T: AsFd> CloseOnFork<T> {
    pub fn new(socket: T) -> CloseOnFork<T> {
        descriptors().insert(socket.as_fd().as_raw_fd());
        CloseOnFork(socket)
    }

    /// Changes the owner of the descriptor. `change` must keep the descriptor itself.
    pub fn map<U: AsFd>(self, change: impl FnOnce(T) -> U) -> CloseOnFork<U> {
        let old = std::mem::ManuallyDrop::new(self);
        // SAFETY: `old` is neither used nor dropped again.
        CloseOnFork(change(unsafe { std::ptr::read(&old.0) }))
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
    CLOSE_ON_FORK.lock().unwrap_or_else(PoisonError::into_inner)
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
        // The set is leaked, because not every allocator works in a child that has just been
        // forked.
        let inherited = std::mem::ManuallyDrop::new(std::mem::take(&mut *descriptors));
        for &descriptor in inherited.iter() {
            // SAFETY: the descriptor is open, and its owner is never used or dropped in this
            // process.
            unsafe { rustix::io::close(descriptor) };
        }
    }
}
