//! What a rank shares with all its shared-memory peers, whatever teams they form.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Deref;
use std::ptr::NonNull;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::Channel;
use super::doorbell::{Posted, Sleep};
use super::flags::Counter;
use crate::bootstrap::PeerInfo;
use crate::buffer::{Heap, Published};
use crate::config::Config;
use crate::control::{self, PeerId, SharedMemory};
use crate::engine::{Doorbell, Executor, Source};
use crate::error::{Error, Result};
use crate::os::Segment;
use crate::os::socket::too_many_open_files;
use crate::transport::interface::{Endpoint, EndpointAddress, Resources, Transport};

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
    /// The rank in the job, for error messages.
    rank: usize,
    header: Mapped<Header>,
    block: Published,
    places: RefCell<Slab<()>>,
    /// The places of the peers that have been sent an address, and whose own has not come yet.
    reserved: RefCell<FxHashMap<PeerId, usize>>,
    /// Channels with transfers under way.
    pub(crate) busy_channels: RefCell<Vec<Weak<Channel>>>,
}

/// A shared-memory peer's entry in this rank's header.
pub(crate) struct Place {
    pub(crate) host: Rc<Host>,
    index: usize,
}

impl Host {
    fn new(Resources { config, info, executor, heap }: &Resources) -> io::Result<Host> {
        let block = Published::new(heap.allocate(size_of::<Header>())?);
        // SAFETY: a header is all atomics.
        let header = unsafe { Mapped::new(heap.segment(), block.offset(), 0) }?;
        // A message is a broadcast between two ranks, except that a long one has its closing round anyway.
        let in_place = config.algorithms.shm_sizes(crate::call::Collective::Broadcast, 2).in_place;
        Ok(Host {
            heap: heap.clone(),
            executor: executor.clone(),
            messages_in_place: in_place.unwrap_or(crate::os::Caches::here().victim),
            rank: info.borrow().rank,
            header,
            block,
            places: RefCell::default(),
            reserved: RefCell::default(),
            busy_channels: RefCell::default(),
        })
    }

    fn connect_error(&self, cause: io::Error) -> Error {
        Error::system(format_args!("connecting rank {}", self.rank), cause)
    }
}

impl Transport for Host {
    fn reaches(own: &PeerInfo, peer: &PeerInfo, config: &Config) -> bool {
        own.is_shm_peer(peer, config)
    }

    fn start(resources: &Resources) -> Result<Rc<Host>> {
        let host =
            Host::new(resources).map_err(|it| resources.system_error("sharing memory", it))?;
        let host = Rc::new(host);
        host.executor.add_source(host.clone());
        Ok(host)
    }

    /// The shared-memory collectives read every peer's memory from a team's first call on.
    fn connects_in_advance(&self) -> bool {
        true
    }

    fn address(&self, peer: &PeerInfo) -> Result<EndpointAddress> {
        let mut places = self.places.borrow_mut();
        if places.len() == SHM_PEERS {
            let problem = format!("a host takes at most {SHM_PEERS} ranks");
            return Err(self.connect_error(io::Error::other(problem)));
        }
        let place = places.insert(());
        self.reserved.borrow_mut().insert(peer.identity, place);
        let (segment, doorbell) =
            (self.heap.segment().clone(), self.executor.alarm.doorbell.clone());
        Ok(EndpointAddress {
            bytes: bytemuck::bytes_of(&[self.block.offset(), place]).to_vec(),
            shared_memory: Some(SharedMemory { segment, doorbell }),
        })
    }

    fn connect(
        self: Rc<Self>,
        peer: &PeerInfo,
        address: EndpointAddress,
        _: &Rc<control::Channel>,
    ) -> Result<Rc<dyn Endpoint>> {
        let index = self.reserved.borrow_mut().remove(&peer.identity);
        let index = index.ok_or_else(|| Error::system("connecting", "a rank came twice"))?;
        let shm_peer = ShmPeer::new(address).map_err(|error| self.connect_error(error))?;
        Ok(Channel::new(Place { host: self, index }, shm_peer.into()))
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
    fn new(EndpointAddress { bytes, shared_memory }: EndpointAddress) -> io::Result<ShmPeer> {
        // The kernel drops the descriptors if this process has no room for them.
        let SharedMemory { segment, doorbell } = shared_memory.ok_or_else(too_many_open_files)?;
        let [header, place]: [usize; 2] =
            bytemuck::try_pod_read_unaligned(&bytes).or(Err(io::ErrorKind::InvalidData))?;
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
