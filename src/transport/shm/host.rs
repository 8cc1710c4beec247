//! What a rank shares with all its shared-memory peers, whatever teams they form.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Deref;
use std::ptr::NonNull;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use serde::{Deserialize, Serialize};
use slab::Slab;

use super::Channel;
use super::doorbell::{Posted, Sleep};
use super::flags::Counter;
use crate::buffer::{Heap, Published};
use crate::engine::{Doorbell, Executor, Source};
use crate::os::Segment;
use crate::select::Rules;

/// The most shared-memory peers that a rank can have at once.
const SHM_PEERS: usize = 2032;

#[repr(C)]
struct Header {
    sleep: Apart<Sleep<AtomicU64>>,
    /// For each shared-memory peer, the offset of this rank's ring of messages to it, once there is one.
    rings: [Counter<AtomicU64>; SHM_PEERS],
}

/// Keeps a flag out of the pair of cache lines that the processor fetches with another's.
#[repr(C, align(128))]
pub(crate) struct Apart<T>(pub T);

/// A structure of flags in a segment.
pub(crate) struct Mapped<T> {
    address: NonNull<T>,
    segment: Arc<Segment>,
}

impl<T> Mapped<T> {
    /// The first `len` bytes at `offset`, which start with a `T`.
    ///
    /// # Safety
    /// `T` must be made of atomics and `UnsafeCell`s of plain data.
    pub unsafe fn new(segment: &Arc<Segment>, offset: usize, len: usize) -> io::Result<Mapped<T>> {
        let address = segment.locate(offset, len.max(size_of::<T>()))?.cast::<T>();
        if !address.is_aligned() {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "a shared offset is misaligned",
            ));
        }
        Ok(Mapped { address, segment: segment.clone() })
    }

    pub fn address(&self) -> NonNull<T> {
        self.address
    }

    pub fn segment(&self) -> &Segment {
        &self.segment
    }
}

impl<T> Deref for Mapped<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `new` checked bounds and alignment, any bits are a `T`, and we hold the segment.
        unsafe { self.address.as_ref() }
    }
}

pub(crate) struct Host {
    pub heap: Arc<Heap>,
    pub(crate) executor: Rc<Executor>,
    /// The shortest message that is offered where it lies.
    pub(crate) messages_in_place: usize,
    header: Mapped<Header>,
    block: Published,
    places: RefCell<Slab<()>>,
    /// Channels with transfers under way.
    pub(crate) busy_channels: RefCell<Vec<Weak<Channel>>>,
}

/// What a shared-memory peer needs, besides two descriptors, to reach this rank.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Introduction {
    header: usize,
    place: usize,
}

/// A shared-memory peer's entry in this rank's header.
pub(crate) struct Place {
    pub(crate) host: Rc<Host>,
    index: usize,
}

impl Host {
    pub fn new(heap: Arc<Heap>, executor: Rc<Executor>, rules: Rules) -> io::Result<Rc<Host>> {
        let block = Published::new(heap.allocate(size_of::<Header>())?);
        // SAFETY: a header is all atomics.
        let header = unsafe { Mapped::new(heap.segment(), block.offset(), 0) }?;
        let (places, busy_channels) = Default::default();
        // A message is a broadcast between two ranks, except that a long one has its closing round anyway.
        let in_place = rules.shm_sizes(crate::call::Collective::Broadcast, 2).in_place;
        let messages_in_place = in_place.unwrap_or(crate::os::Caches::here().victim);
        let host = Rc::new(Host {
            heap,
            executor,
            messages_in_place,
            header,
            block,
            places,
            busy_channels,
        });
        host.executor.add_source(host.clone());
        Ok(host)
    }

    pub fn reserve_place(self: &Rc<Self>) -> io::Result<Place> {
        let mut places = self.places.borrow_mut();
        if places.len() == SHM_PEERS {
            return Err(io::Error::other(format!("a host takes at most {SHM_PEERS} ranks")));
        }
        Ok(Place { host: self.clone(), index: places.insert(()) })
    }
}

impl Source for Host {
    #[inline]
    fn progress(&self) -> bool {
        let mut moved = false;
        self.busy_channels.borrow_mut().retain(|channel| {
            channel.upgrade().is_some_and(|channel| channel.progress(&mut moved))
        });
        moved
    }

    fn arm(&self) -> bool {
        self.header.sleep.0.announce();
        true
    }

    fn disarm(&self) {
        self.header.sleep.0.retract();
    }
}

impl Place {
    pub fn introduction(&self) -> Introduction {
        Introduction { header: self.host.block.offset(), place: self.index }
    }

    pub(crate) fn own_ring(&self) -> &Counter<AtomicU64> {
        &self.host.header.rings[self.index]
    }

    /// Frees the entry for another shared-memory peer. The one that had it must have gone.
    pub(crate) fn vacate(&self) {
        self.own_ring().advance_to(0);
        self.host.places.borrow_mut().try_remove(self.index);
    }
}

/// Another rank on this host.
pub(crate) struct ShmPeer {
    pub(crate) segment: Arc<Segment>,
    header: Mapped<Header>,
    place: usize,
    doorbell: Arc<Doorbell>,
    last_rung: Cell<u64>,
}

impl ShmPeer {
    pub fn new(
        segment: Arc<Segment>,
        doorbell: Arc<Doorbell>,
        Introduction { header, place }: Introduction,
    ) -> io::Result<ShmPeer> {
        if place >= SHM_PEERS {
            return Err(io::ErrorKind::InvalidData.into());
        }
        // SAFETY: a header is all atomics.
        let header = unsafe { Mapped::new(&segment, header, 0) }?;
        Ok(ShmPeer { segment, header, place, doorbell, last_rung: Cell::new(0) })
    }

    #[inline]
    pub(crate) fn wake(&self, posted: &Posted) {
        if self.header.sleep.0.needs_ringing(posted, &self.last_rung) {
            self.doorbell.ring();
        }
    }

    /// Where its ring of messages to this rank lies. Zero if it has none yet.
    pub(crate) fn ring_offset(&self) -> usize {
        self.header.rings[self.place].get() as usize
    }
}
