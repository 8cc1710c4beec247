//! A sparse memory file that one rank writes and its shared-memory peers read.
//!
//! The file is a memfd, so it has no name in `/dev/shm` and leaves nothing behind after a crash.
//! Its owner passes the descriptor to each peer once, over a Unix socket, and from then on refers
//! to data by its offset in the file.
//!
//! The file is divided into *arenas*, each twice as long as the one before, and a process maps an
//! arena when it first needs an offset in it. So the one descriptor reaches whatever the owner
//! allocates later, addresses never move, and address space stays in proportion to use.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::fork::PrivateOnFork;

const FIRST_ARENA: usize = 16 << 20;
/// The most that one call of `fallocate` commits.
const PIECE: usize = 512 << 10;

/// One process's handle on the file, with the arenas that this process has mapped so far.
pub(crate) struct Segment {
    /// One for each arena that is mapped for writing. They are dropped before the fields below.
    private_on_fork: [OnceLock<PrivateOnFork>; Segment::ARENAS],
    file: OwnedFd,
    protection: ProtFlags,
    arenas: [OnceLock<Mapping>; Segment::ARENAS],
}

impl Segment {
    pub const ARENAS: usize = 20;

    /// An empty segment that this process may write.
    pub fn create() -> io::Result<Segment> {
        let file = fs::memfd_create("unisono", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        // A file that cannot shrink cannot raise SIGBUS in a reader who has checked its length.
        fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok(Segment { protection: ProtFlags::READ | ProtFlags::WRITE, ..Segment::open(file) })
    }

    /// A shared-memory peer's segment, to be read only.
    pub fn open(file: OwnedFd) -> Segment {
        let (private_on_fork, arenas) = Default::default();
        Segment { private_on_fork, file, protection: ProtFlags::READ, arenas }
    }

    /// The offsets that make up an arena.
    pub fn arena(index: usize) -> Range<usize> {
        (FIRST_ARENA << index) - FIRST_ARENA..(FIRST_ARENA << (index + 1)) - FIRST_ARENA
    }

    pub fn arena_of(offset: usize) -> usize {
        (offset / FIRST_ARENA + 1).ilog2() as usize
    }

    /// Lengthens the file to the end of an arena. The file is sparse, so this takes no memory.
    pub fn extend(&self, arena: usize) -> io::Result<()> {
        let len = Segment::arena(arena).end as u64;
        // Beyond the limit, `ftruncate` would kill the process with SIGXFSZ.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < len) {
            return Err(io::Error::other(format!(
                "shared memory needs a file of {len} bytes, and the limit is {limit}. Raise `ulimit -f`"
            )));
        }
        Ok(fs::ftruncate(&self.file, len)?)
    }

    /// Allocates zeroed memory for `range`, so that a shortage is an error now and not a SIGBUS
    /// later.
    pub fn commit(&self, range: &Range<usize>) -> io::Result<()> {
        // In older kernels any signal undoes a whole `fallocate`, so under a sampling profiler a
        // long call would never finish.
        let mut pieces = range.clone().step_by(PIECE).map(|at| at..range.end.min(at + PIECE));
        Ok(pieces.try_for_each(|piece| {
            let (offset, len) = (piece.start as u64, piece.len() as u64);
            rustix::io::retry_on_intr(|| {
                fs::fallocate(&self.file, FallocateFlags::empty(), offset, len)
            })
        })?)
    }

    /// Gives the memory behind `range` back to the system. Where that is refused, as under gVisor
    /// or for locked pages, the memory stays and is zeroed.
    ///
    /// This calls libc, and not the kernel directly, because UCX learns from its hooks in libc that
    /// pages have gone. Its registration cache would otherwise have a NIC send the old pages.
    ///
    /// # Safety
    /// Nothing may use the range. Unless it `is_committed`, it must never have been written.
    pub unsafe fn discard(&self, range: &Range<usize>, is_committed: bool) {
        // An arena that cannot be mapped has never been written.
        let Ok(base) = self.locate(range.start, range.len()) else { return };
        // SAFETY: `locate` has checked the range, and the caller promises that it is unused.
        unsafe {
            if libc::madvise(base.as_ptr().cast(), range.len(), libc::MADV_REMOVE) != 0
                && is_committed
            {
                base.write_bytes(0, range.len());
            }
        }
    }

    /// The address of `len` bytes at `offset`, valid as long as the segment. Both numbers are
    /// checked, because they may come from another process.
    #[inline]
    pub fn locate(&self, offset: usize, len: usize) -> io::Result<NonNull<u8>> {
        let index = Segment::arena_of(offset);
        let mapping = match self.arenas.get(index).and_then(OnceLock::get) {
            Some(mapping) => mapping,
            None => self.map(index)?,
        };
        let within = offset - Segment::arena(index).start;
        if len > mapping.len - within {
            return Err(outside());
        }
        // SAFETY: `within` is less than the length of the mapping.
        Ok(unsafe { mapping.base.add(within) })
    }

    /// The offset of the `len` bytes at `address`, if they lie in this process's mapping of an arena.
    pub fn offset_of(&self, address: *const u8, len: usize) -> Option<usize> {
        self.arenas.iter().enumerate().find_map(|(index, arena)| {
            let mapping = arena.get()?;
            let within = address.addr().checked_sub(mapping.base.addr().get())?;
            (len <= mapping.len.checked_sub(within)?).then(|| Segment::arena(index).start + within)
        })
    }

    #[cold]
    fn map(&self, index: usize) -> io::Result<&Mapping> {
        let slot = self.arenas.get(index).ok_or_else(outside)?;
        let mapping = self.map_range(Segment::arena(index), self.protection)?;
        let mapping = slot.get_or_init(|| mapping);
        if self.protection.contains(ProtFlags::WRITE) {
            // SAFETY: the segment keeps its file and its arenas until it has dropped this.
            self.private_on_fork[index].get_or_init(|| unsafe {
                PrivateOnFork::new(mapping.address(), self.file.as_fd(), Segment::arena(index))
            });
        }
        Ok(mapping)
    }

    /// Maps for writing `len` bytes that the segment's owner has set aside for this process. The
    /// rest of their pages becomes writable too. The result must not outlive the segment.
    #[cold]
    pub fn map_to_write(&self, offset: usize, len: usize) -> io::Result<Mapping> {
        if self.protection.contains(ProtFlags::WRITE) {
            // The owner is a rank in this process. Using its mapping saves one for each pair of
            // ranks.
            return Ok(Mapping { base: self.locate(offset, len)?, len: 0, skipped: 0 });
        }
        let end = offset.checked_add(len).ok_or_else(outside)?;
        self.map_range(offset..end, ProtFlags::READ | ProtFlags::WRITE)
    }

    fn map_range(&self, range: Range<usize>, protection: ProtFlags) -> io::Result<Mapping> {
        if (fs::fstat(&self.file)?.st_size as usize) < range.end {
            return Err(outside());
        }
        let skipped = range.start % rustix::param::page_size();
        let (len, offset) = (skipped + range.len(), (range.start - skipped) as u64);
        // SAFETY: a new mapping, at an address that the kernel picks.
        let base = unsafe {
            mm::mmap(ptr::null_mut(), len, protection, MapFlags::SHARED, &self.file, offset)
        }?;
        Ok(Mapping { base: NonNull::new(base.cast()).ok_or_else(outside)?, len, skipped })
    }
}

impl AsFd for Segment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn outside() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the offset lies outside the shared segment")
}

/// A mapped range of a segment, which is unmapped on drop.
pub(crate) struct Mapping {
    base: NonNull<u8>,
    /// The bytes to unmap. Zero if the range is borrowed from an arena's mapping.
    len: usize,
    /// The bytes between the start of the first page and the range. Zero for an arena.
    skipped: usize,
}

impl Mapping {
    #[inline(always)]
    pub fn address(&self) -> *mut u8 {
        self.base.as_ptr().wrapping_add(self.skipped)
    }
}

// SAFETY: a mapping is valid in all threads of the process. It hands out only raw pointers, whose
// users must synchronise their accesses.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: addresses in it are valid only as long as the mapping, which is ending.
            // The call is libc's for the reason given at `Segment::discard`.
            unsafe { libc::munmap(self.base.as_ptr().cast(), self.len) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_another_process_needs_a_mapping_of_its_own_to_write() {
        let owner = Segment::create().unwrap();
        owner.extend(0).unwrap();
        let guest = Segment::open(owner.as_fd().try_clone_to_owned().unwrap());
        let own = owner.locate(5000, 1).unwrap();
        assert_eq!(owner.map_to_write(5000, 1).unwrap().address(), own.as_ptr());
        // SAFETY: one byte that has been checked, in a segment that no one else uses.
        unsafe {
            guest.map_to_write(5000, 1).unwrap().address().write(7);
            assert_eq!(own.read(), 7);
        }
        assert!(guest.map_to_write(Segment::arena(0).end - 1, 2).is_err());
    }

    #[test]
    fn a_reader_sees_the_writer_and_rejects_offsets_out_of_range() {
        let writer = Segment::create().unwrap();
        let reader = Segment::open(writer.as_fd().try_clone_to_owned().unwrap());
        writer.extend(1).unwrap();
        let Range { start, end } = Segment::arena(1);
        // SAFETY: one byte that `locate` has checked, in a segment that no one else uses.
        unsafe {
            writer.locate(end - 1, 1).unwrap().write(7);
            assert_eq!(reader.locate(end - 1, 1).unwrap().read(), 7);
        }
        for (offset, len) in [(end - 1, 2), (start - 1, 2), (end, 1), (usize::MAX, 1), (0, !0)] {
            assert!(reader.locate(offset, len).is_err(), "{offset} {len}");
        }
    }
}
