//! Protection against children that are forked without `exec`, such as a data loader's workers.
//!
//! Such a child has a copy of every rank's state, but no progress thread, and locks that other
//! threads held at the fork are never released. So the child must neither use nor drop that state.
//! Each owner of such state keeps the [`ForkGeneration`] in which it was made, and checks it before
//! acting.
//!
//! A `pthread_atfork` handler takes two more things from the child, for which Linux has no flag:
//!
//! - While any copy of a socket is open, peers do not see the parent die. So the child closes every
//!   [`CloseOnFork`].
//! - A write to a shared mapping would change the parent's `SharedBuf`, which under PyTorch may hold
//!   its gradients. So the child maps every [`PrivateOnFork`] again, as copy-on-write.
//!
//! The forking thread holds the lock on those two lists across the fork, so that the child finds
//! them consistent.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

/// How many forks lie between the first process and this one. Only a new child writes it.
static GENERATION: AtomicU32 = AtomicU32::new(0);
static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { sockets: BTreeSet::new(), mappings: BTreeMap::new() });

/// What a child must not share with its parent.
#[derive(Default)]
struct Registry {
    sockets: BTreeSet<RawFd>,
    /// The file and the range in it, by the address at which that range is mapped.
    mappings: BTreeMap<usize, (RawFd, Range<usize>)>,
}

thread_local!(static FORKING: Cell<Option<MutexGuard<'static, Registry>>> = const { Cell::new(None) });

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
        registry().sockets.insert(socket.as_fd().as_raw_fd());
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
        registry().sockets.remove(&self.0.as_fd().as_raw_fd());
    }
}

/// While this exists, a forked child's writes to one shared mapping stay in the child. Pages that the
/// child has not written go on showing the parent's.
pub(super) struct PrivateOnFork(usize);

impl PrivateOnFork {
    /// # Safety
    /// `range` of `file` is mapped at `address`. The mapping and the descriptor outlast the result.
    pub unsafe fn new(address: *mut u8, file: BorrowedFd, range: Range<usize>) -> PrivateOnFork {
        let address = address.expose_provenance();
        registry().mappings.insert(address, (file.as_raw_fd(), range));
        PrivateOnFork(address)
    }
}

impl Drop for PrivateOnFork {
    fn drop(&mut self) {
        registry().mappings.remove(&self.0);
    }
}

fn registry() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before() {
    let _ = FORKING.try_with(|forking| forking.set(Some(registry())));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(Cell::take);
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    let Ok(Some(mut registry)) = FORKING.try_with(Cell::take) else { return };
    // The lists are leaked, because not every allocator works in a child that has just been forked.
    let inherited = std::mem::ManuallyDrop::new(std::mem::take(&mut *registry));
    for &socket in &inherited.sockets {
        // SAFETY: the descriptor is open, and its owner is never used or dropped in this process.
        unsafe { rustix::io::close(socket) };
    }
    for (&address, (file, range)) in &inherited.mappings {
        let (address, len) = (std::ptr::with_exposed_provenance_mut(address), range.len());
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the new mapping has the same bytes at the same address as the one that it replaces.
        // These are direct system calls, as UCX's hooks in libc take locks.
        unsafe {
            let (file, writable) =
                (BorrowedFd::borrow_raw(*file), ProtFlags::READ | ProtFlags::WRITE);
            // A kernel that does not overcommit may refuse. A write then kills the child instead.
            if mm::mmap(address, len, writable, flags, file, range.start as u64).is_err() {
                let _ = mm::mprotect(address, len, MprotectFlags::READ);
            }
        }
    }
}
