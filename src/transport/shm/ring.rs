//! A queue of packets in each direction between two ranks of a host.
//!
//! Each rank owns one *half* of the ring: the slots that it writes, and a count of the peer's slots that
//! it has read. To send a packet, a rank fills the next slot and then sets the slot's sequence flag to
//! the packet's number. The peer polls the flag of the next slot that it expects, and frees slots by
//! advancing its count. A few bytes travel in the slot itself. Longer data goes in a pair buffer if the
//! sender holds one, and otherwise in the payload area that belongs to the slot.
//!
//! In a stream of packets that go one way, each line would cost the writer one cache miss and the
//! reader another, one after the other. So the writer takes the lines of a later slot early, and a reader
//! that has found several packets waiting fetches the later ones early too. The reader publishes its
//! count only now and then, because a writer that waits for room keeps taking that line away.

use std::cell::{Cell, OnceCell, UnsafeCell};
use std::hint::cold_path;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::doorbell::after_publishing;
use super::flags::{Counter, Revocations, SequenceFlag};
use super::header::{HeaderEntry, ShmPeer};
use super::location::{BufferKind, LINE, Location};
use super::mapped::{CachePadded, Mapped};
use super::pair_buffers::PairBuffers;
use crate::buffer::{Heap, Published};
use crate::os::{prefetch, prefetch_to_write};

pub(super) const SLOTS: usize = 31;
/// The most data that a packet carries in one slot: a round number, and room for an envelope.
pub(super) const PACKET: usize = (16 << 10) + LINE;
/// The most slots that one packet takes. Longer copies are quicker, but the reader cannot begin until
/// the first packet is whole.
const MOST_SLOTS: usize = 4;
/// The most slots that a packet of the fast path takes. The next call's packet overlaps with its reading.
const MOST_FAST_SLOTS: usize = 9;
/// The reader publishes its count once it has read so many slots more.
const UNPUBLISHED: u64 = 6;
/// How many slots ahead lines are fetched.
const AHEAD: usize = 4;
/// After so many packets in a row that were already waiting, the writer is taken to be far ahead.
const STREAK: u32 = 8;
/// How much of the next packet's data the reader fetches early. The processor then sees the pattern.
const PREFETCHED: usize = 4 << 10;
/// The most data that a packet carries in a pair buffer. A rank that answers its peer mostly holds one.
pub(super) const PAIR_BUFFER: usize = 256 << 10;
/// The most data that a packet carries in its slot, beside its header.
const INLINE: usize = 104;
/// The peer's rank for [`PairBuffers`], which sees a ring as a team of two in which this rank is 0, and
/// whose steps are the slots that have been read.
const PEER: usize = 1;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct PacketHeader {
    pub kind: u16,
    /// How many slots the packet takes, because its data fills their payload areas.
    pub slots: u16,
    /// The length of the packet's own data.
    pub len: u32,
    /// A key or a transfer's id, depending on the kind.
    pub word: u64,
}

#[repr(C, align(128))]
struct Slot {
    flag: SequenceFlag<AtomicU64>,
    header: UnsafeCell<PacketHeader>,
    /// The data, or its [`Location`] if it is too long.
    body: UnsafeCell<[usize; INLINE / size_of::<usize>()]>,
}

/// One rank's half: what it sends, and how far it has read the other half. One page.
#[repr(C)]
struct Half {
    flags: CachePadded<Flags>,
    slots: [Slot; SLOTS],
}

#[repr(C)]
struct Flags {
    read: Counter<AtomicU64>,
    revocations: Revocations<AtomicU64>,
}

/// Both halves. Each is made or mapped on first use, as most pairs never exchange a message.
pub(super) struct Ring {
    entry: HeaderEntry,
    pub shm_peer: Rc<ShmPeer>,
    mine: OnceCell<(Mapped<Half>, Published)>,
    theirs: OnceCell<Mapped<Half>>,
    payloads: OnceCell<Published>,
    pair_buffers: PairBuffers,
    written: Cell<u64>,
    /// How many of the written slots the peer had read when this rank last looked.
    delivered: Cell<u64>,
    read: Cell<u64>,
    /// The count of read slots that the peer has been shown.
    published: Cell<u64>,
    /// How many packets with a payload have been read since this rank last wrote one or found none.
    streak: Cell<u32>,
}

impl Ring {
    pub fn new(entry: HeaderEntry, shm_peer: Rc<ShmPeer>) -> Ring {
        let (mine, theirs, payloads, written, delivered, read, published, streak) =
            Default::default();
        let pair_buffers = PairBuffers::new(PAIR_BUFFER, 0, 2);
        Ring {
            entry,
            shm_peer,
            mine,
            theirs,
            payloads,
            pair_buffers,
            written,
            delivered,
            read,
            published,
            streak,
        }
    }

    pub fn heap(&self) -> &Arc<Heap> {
        &self.entry.own.heap
    }

    #[inline]
    fn mine(&self) -> io::Result<&Half> {
        self.mine.get().map_or_else(|| self.make_mine(), |(half, _)| Ok(half))
    }

    #[cold]
    fn make_mine(&self) -> io::Result<&Half> {
        let heap = self.heap();
        let block = Published::new(heap.allocate(size_of::<Half>())?);
        // SAFETY: a half is atomics and cells of plain data.
        let half = unsafe { Mapped::new(heap.segment(), block.offset(), 0) }?;
        self.entry.set_ring_offset(block.offset());
        Ok(&self.mine.get_or_init(|| (half, block)).0)
    }

    #[inline]
    fn theirs(&self) -> io::Result<Option<&Half>> {
        if self.theirs.get().is_none()
            && let offset @ 1.. = self.shm_peer.ring_offset()
        {
            // SAFETY: a half is atomics and cells of plain data.
            let _ = self.theirs.set(unsafe { Mapped::new(&self.shm_peer.segment, offset, 0) }?);
        }
        Ok(self.theirs.get().map(|half| &**half))
    }

    /// The number of free slots. Reading the peer's count costs a cache miss, so that is done only if
    /// fewer than `wanted` are known to be free.
    #[inline]
    pub fn room(&self, wanted: usize) -> io::Result<usize> {
        let room = || SLOTS - (self.written.get() - self.delivered.get()) as usize;
        if room() < wanted
            && let Some(theirs) = self.theirs()?
        {
            let read = theirs.flags.0.read.get();
            self.delivered.set(read.clamp(self.delivered.get(), self.written.get()));
        }
        Ok(room())
    }

    /// The most data that the next packet can carry now.
    pub fn longest_packet(&self) -> io::Result<usize> {
        let wanted = MOST_SLOTS.min(SLOTS - self.written.get() as usize % SLOTS);
        Ok(match self.room(wanted)?.min(wanted) {
            1.. if self.pair_buffers.holds_one(PEER, self.read.get()) => PAIR_BUFFER,
            slots => slots * PACKET,
        })
    }

    /// Whether the next packet with `len` bytes would take only one slot.
    #[inline]
    pub fn fits_a_slot(&self, len: usize) -> bool {
        len <= PACKET || len <= PAIR_BUFFER && self.pair_buffers.holds_one(PEER, self.read.get())
    }

    /// How many slots a packet of `len` bytes would take on the fast path, if it can go that way.
    #[inline]
    pub fn slots_for(&self, len: usize) -> Option<usize> {
        let is_mapped =
            self.mine.get().is_some() && (len <= INLINE || self.payloads.get().is_some());
        let slots = if self.fits_a_slot(len) { 1 } else { len.div_ceil(PACKET) };
        (is_mapped && slots <= MOST_FAST_SLOTS).then_some(slots)
    }

    /// Sends a packet, for which there must be room. `fill` writes its `len` bytes of data.
    #[inline(always)]
    pub fn write(
        &self,
        kind: u16,
        word: u64,
        len: usize,
        fill: impl FnOnce(*mut u8),
    ) -> io::Result<()> {
        let (number, index) = (self.written.get(), self.written.get() as usize % SLOTS);
        let mine = self.mine()?;
        let slot = &mine.slots[index];
        let mut header = PacketHeader { kind, slots: 1, len: len as u32, word };
        let mut next_payload = None;
        if len <= INLINE {
            fill(slot.body.get().cast());
        } else {
            let payloads = self.payloads()?;
            let payload = |index| payloads.base().as_ptr().wrapping_add(index % SLOTS * PACKET);
            let pair_buffer = self.pair_buffers.hand_over(PEER, self.read.get(), len);
            let (location, room) = pair_buffer.unwrap_or_else(|| {
                header.slots = len.div_ceil(PACKET) as u16;
                assert!(usize::from(header.slots) <= MOST_FAST_SLOTS);
                // The next message is likely to be as long as this one.
                next_payload = (len <= PACKET).then(|| payload(index + 1));
                let offset = payloads.offset() + index * PACKET;
                (Location { offset, kind: BufferKind::STAGING_BUFFER }, payload(index))
            });
            fill(room);
            // SAFETY: as for the header, and a location fits the body.
            unsafe { slot.body.get().cast::<Location>().write(location) };
        }
        // SAFETY: only this rank writes the slot, and the peer has read it.
        unsafe { slot.header.get().write(header) };
        self.written.set(number + u64::from(header.slots));
        slot.flag.publish(number + 1);
        self.streak.set(0);
        if number + (AHEAD as u64) < self.delivered.get() + SLOTS as u64 {
            prefetch_to_write((&raw const mine.slots[(index + AHEAD) % SLOTS]).cast_mut().cast());
        }
        if let Some(next) = next_payload {
            (0..len).step_by(LINE).for_each(|at| prefetch_to_write(next.wrapping_add(at)));
        }
        Ok(())
    }

    #[inline]
    fn payloads(&self) -> io::Result<&Published> {
        if let Some(payloads) = self.payloads.get() {
            return Ok(payloads);
        }
        cold_path();
        self.pair_buffers.make(self.heap())?;
        // A packet that takes the last slots and the first ones has its data in one piece.
        let block = self.heap().allocate((SLOTS + MOST_FAST_SLOTS - 1) * PACKET)?;
        Ok(self.payloads.get_or_init(|| Published::new(block)))
    }

    /// The packet in the slot that is `ahead` of the next, and the address of its data, which is
    /// valid until it is [consumed](Self::consume).
    #[inline(always)]
    pub fn peek(&self, ahead: u64) -> io::Result<Option<(PacketHeader, *const u8)>> {
        let Some(theirs) = self.theirs()? else { return Ok(None) };
        let number = self.read.get() + ahead;
        let slot = &theirs.slots[number as usize % SLOTS];
        prefetch(slot.body.get().cast::<u8>().wrapping_add(INLINE - 1));
        if !slot.flag.shows(number + 1) {
            self.streak.set(0);
            return Ok(None);
        }
        // SAFETY: the peer leaves the slot alone until this rank consumes it.
        let (header, location) =
            unsafe { (slot.header.get().read(), slot.body.get().cast::<Location>().read()) };
        let data = match header.len as usize {
            ..=INLINE => {
                // If this reader is slow, the writer packs its short messages, which gains more.
                self.streak.set(0);
                slot.body.get().cast()
            }
            len if location.kind == BufferKind::STAGING_BUFFER => {
                self.locate(location.offset, len)?
            }
            len => {
                self.pair_buffers.receive((PEER, &self.shm_peer.segment), number, location, len)?
            }
        };
        Ok(Some((header, data)))
    }

    /// Frees so many slots. Returns whether the peer has been shown, and so must be woken.
    #[inline]
    pub fn consume(&self, slots: usize) -> io::Result<bool> {
        let (mine, read) = (self.mine()?, self.read.get() + slots as u64);
        self.read.set(read);
        self.streak.update(|streak| streak.saturating_add(1));
        if self.streak.get() >= STREAK {
            self.fetch_ahead(read);
        }
        let is_due = read - self.published.get() >= UNPUBLISHED;
        if is_due {
            self.published.set(read);
            mine.flags.0.read.advance_to(read);
        }
        Ok(is_due)
    }

    /// Prefetches a later slot, and the data of the packet with this number.
    fn fetch_ahead(&self, number: u64) {
        let Some(theirs) = self.theirs.get() else { return };
        let slot = |ahead| &theirs.slots[(number as usize + ahead) % SLOTS];
        prefetch((&raw const *slot(AHEAD)).cast());
        if slot(0).flag.shows(number + 1) {
            // SAFETY: the peer leaves the slot alone until this rank consumes it.
            let (header, location) = unsafe {
                (slot(0).header.get().read(), slot(0).body.get().cast::<Location>().read())
            };
            let len = (header.len as usize).min(PREFETCHED);
            if len > INLINE
                && location.kind == BufferKind::STAGING_BUFFER
                && let Ok(data) = self.locate(location.offset, len)
            {
                (0..len).step_by(LINE).for_each(|at| prefetch(data.wrapping_add(at)));
            }
        }
    }

    #[inline]
    pub fn locate(&self, offset: usize, len: usize) -> io::Result<*const u8> {
        Ok(self.shm_peer.segment.locate(offset, len)?.as_ptr())
    }

    pub fn own_revocations(&self) -> io::Result<&Revocations<AtomicU64>> {
        Ok(&self.mine()?.flags.0.revocations)
    }

    pub fn has_revoked_since(&self, count: u64) -> bool {
        !self.theirs.get().is_some_and(|theirs| theirs.flags.0.revocations.still(count))
    }

    /// Call this after writing or consuming, since the peer may be asleep waiting for either.
    #[inline]
    pub fn wake_peer(&self) {
        self.shm_peer.wake(&after_publishing::<AtomicU64>());
    }

    /// Lets the memory go when the ring is dropped. The peer's process must have ended.
    pub fn retire(&self) {
        self.entry.vacate();
        self.mine.get().inspect(|(_, block)| block.retire());
        self.payloads.get().inspect(|block| block.retire());
        self.pair_buffers.retire();
    }
}
