//! The header of a rank's segment, which all its shared-memory peers read, whatever teams they form.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use slab::Slab;

use super::doorbell::{PublishFence, Sleep};
use super::flags::Counter;
use super::mapped::{CachePadded, Mapped};
use crate::buffer::{Heap, Published};
use crate::control::SharedMemory;
use crate::engine::Doorbell;
use crate::os::Segment;

/// The most shared-memory peers that a rank can have at once.
const MOST_PEERS: usize = 2032;

#[repr(C)]
struct Header {
    sleep: CachePadded<Sleep<AtomicU64>>,
    /// For each peer, the offset of this rank's ring to that peer. Zero until the ring is made.
    rings: [Counter<AtomicU64>; MOST_PEERS],
}

/// This rank's own header.
pub(super) struct OwnHeader {
    pub heap: Arc<Heap>,
    header: Mapped<Header>,
    block: Published,
    /// Which entries of `rings` are in use.
    entries: RefCell<Slab<()>>,
}

impl OwnHeader {
    pub fn new(heap: Arc<Heap>) -> io::Result<Rc<OwnHeader>> {
        let block = Published::new(heap.allocate(size_of::<Header>())?);
        // SAFETY: a header is all atomics.
        let header = unsafe { Mapped::new(heap.segment(), block.offset(), 0) }?;
        Ok(Rc::new(OwnHeader { heap, header, block, entries: RefCell::default() }))
    }

    pub fn sleep(&self) -> &Sleep<AtomicU64> {
        &self.header.sleep.0
    }

    /// Reserves an entry for a new peer.
    pub fn reserve(self: &Rc<Self>) -> io::Result<HeaderEntry> {
        let mut entries = self.entries.borrow_mut();
        if entries.len() == MOST_PEERS {
            return Err(io::Error::other(format!("a host takes at most {MOST_PEERS} ranks")));
        }
        Ok(HeaderEntry { own: self.clone(), index: entries.insert(()) })
    }
}

/// One peer's entry in this rank's header.
pub(super) struct HeaderEntry {
    pub own: Rc<OwnHeader>,
    index: usize,
}

impl HeaderEntry {
    /// What the peer needs to find the entry: the header's offset and the entry's index.
    pub fn position(&self) -> [usize; 2] {
        [self.own.block.offset(), self.index]
    }

    pub fn set_ring_offset(&self, offset: usize) {
        self.own.header.rings[self.index].advance_to(offset as u64);
    }

    /// Frees the entry for another peer. The process of the peer that had it must have ended.
    pub fn vacate(&self) {
        self.set_ring_offset(0);
        self.own.entries.borrow_mut().try_remove(self.index);
    }
}

/// Another rank on this host: its segment, its header and its doorbell.
pub(crate) struct ShmPeer {
    pub segment: Arc<Segment>,
    header: Mapped<Header>,
    /// This rank's entry in the peer's header.
    index: usize,
    doorbell: Arc<Doorbell>,
    last_rung: Cell<u64>,
}

impl ShmPeer {
    /// The array is the [position](HeaderEntry::position) that the peer has sent.
    pub(super) fn new(
        SharedMemory { segment, doorbell }: SharedMemory,
        [offset, index]: [usize; 2],
    ) -> io::Result<ShmPeer> {
        if index >= MOST_PEERS {
            return Err(io::ErrorKind::InvalidData.into());
        }
        // SAFETY: a header is all atomics.
        let header = unsafe { Mapped::new(&segment, offset, 0) }?;
        Ok(ShmPeer { segment, header, index, doorbell, last_rung: Cell::new(0) })
    }

    /// Rings the peer's doorbell if the peer is asleep.
    #[inline]
    pub fn wake(&self, fence: &PublishFence) {
        if self.header.sleep.0.needs_ringing(fence, &self.last_rung) {
            self.doorbell.ring();
        }
    }

    /// The offset of the peer's ring to this rank. Zero if the peer has not made it yet.
    pub(super) fn ring_offset(&self) -> usize {
        self.header.rings[self.index].get() as usize
    }
}
