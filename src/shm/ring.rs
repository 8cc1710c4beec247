//! A queue of packets from one rank to one neighbour.

use std::cell::{Cell, OnceCell, UnsafeCell};
use std::io;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;

use super::board::LINE;
use super::doorbell::after_posting;
use super::flags::{Counter, Recalls, Stamp};
use super::host::{Apart, Mapped, Neighbour, Place};
use crate::buffer::{Memory, Published, Regions, Span};
use crate::sys::{prefetch, prefetch_to_write};

const SLOTS: usize = 31;
/// The most data that one packet carries.
pub(super) const PACKET: usize = 16 << 10;
const INLINE: usize = 72;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Header {
    pub kind: u32,
    /// The length of the packet's own data.
    pub carried: u32,
    /// Their meaning depends on the kind.
    pub words: [u64; 5],
}

#[repr(C, align(128))]
struct Slot {
    stamp: Stamp<AtomicU64>,
    header: UnsafeCell<Header>,
    /// The data, or its offset if it is too long.
    body: UnsafeCell<[usize; INLINE / size_of::<usize>()]>,
}

/// One rank's half: what it sends, and how far it has read the other half. One page.
#[repr(C)]
struct Half {
    flags: Apart<Flags>,
    slots: [Slot; SLOTS],
}

#[repr(C)]
struct Flags {
    read: Counter<AtomicU64>,
    recalls: Recalls<AtomicU64>,
}

/// Both halves. Each is made or mapped on first use, as most pairs never exchange a message.
pub(super) struct Ring {
    place: Place,
    neighbour: Rc<Neighbour>,
    mine: OnceCell<(Mapped<Half>, Published)>,
    theirs: OnceCell<Mapped<Half>>,
    payloads: OnceCell<Published>,
    written: Cell<u64>,
    /// How many of those the neighbour was last seen to have read.
    delivered: Cell<u64>,
    read: Cell<u64>,
}

impl Ring {
    pub fn new(place: Place, neighbour: Rc<Neighbour>) -> Ring {
        let (mine, theirs, payloads, written, delivered, read) = Default::default();
        Ring { place, neighbour, mine, theirs, payloads, written, delivered, read }
    }

    pub fn place(&self) -> &Place {
        &self.place
    }

    fn mine(&self) -> io::Result<&Half> {
        if let Some((half, _)) = self.mine.get() {
            return Ok(half);
        }
        let heap = &self.place.host.heap;
        let block = Published::new(heap.allocate(size_of::<Half>())?);
        // SAFETY: a half is atomics and cells of plain data.
        let half = unsafe { Mapped::new(heap.segment(), block.offset(), 0) }?;
        self.place.own_ring().advance_to(block.offset() as u64);
        Ok(&self.mine.get_or_init(|| (half, block)).0)
    }

    fn theirs(&self) -> io::Result<Option<&Half>> {
        if self.theirs.get().is_none()
            && let offset @ 1.. = self.neighbour.ring_offset()
        {
            // SAFETY: a half is atomics and cells of plain data.
            let _ = self.theirs.set(unsafe { Mapped::new(&self.neighbour.segment, offset, 0) }?);
        }
        Ok(self.theirs.get().map(|half| &**half))
    }

    pub fn has_room(&self) -> io::Result<bool> {
        let is_full = || self.written.get() - self.delivered.get() >= SLOTS as u64;
        if is_full()
            && let Some(theirs) = self.theirs()?
        {
            self.delivered.set(theirs.flags.0.read.get().min(self.written.get()));
        }
        Ok(!is_full())
    }

    /// Sends a packet, for which there must be room.
    pub fn write(&self, kind: u32, words: &[u64], data: Option<(&Memory, Span)>) -> io::Result<()> {
        let index = self.written.get() as usize % SLOTS;
        let slot = &self.mine()?.slots[index];
        let carried = data.map_or(0, |(_, span)| span.len);
        assert!(carried <= PACKET);
        let mut header = Header { kind, carried: carried as u32, ..Header::default() };
        header.words[..words.len()].copy_from_slice(words);
        let payloads = (carried > INLINE).then(|| self.payloads()).transpose()?;
        // SAFETY: only this rank writes the slot and its payload, and the neighbour has read both.
        unsafe {
            let into = payloads
                .map_or(slot.body.get().cast(), |it| it.base().as_ptr().add(index * PACKET));
            data.inspect(|(memory, span)| memory.drain(*span, into));
            payloads.inspect(|it| (*slot.body.get())[0] = it.offset() + index * PACKET);
            slot.header.get().write(header);
        }
        self.written.set(self.written.get() + 1);
        slot.stamp.publish(self.written.get());
        if let Some(payloads) = payloads {
            // A message is two packets, and the next message is likely to be as long as this one.
            let next = payloads.base().as_ptr().wrapping_add((index + 2) % SLOTS * PACKET);
            (0..carried).step_by(LINE).for_each(|at| prefetch_to_write(next.wrapping_add(at)));
        }
        Ok(())
    }

    fn payloads(&self) -> io::Result<&Published> {
        if let Some(payloads) = self.payloads.get() {
            return Ok(payloads);
        }
        let block = self.place.host.heap.allocate(SLOTS * PACKET)?;
        Ok(self.payloads.get_or_init(|| Published::new(block)))
    }

    /// The next packet and the address of its data, which is valid until [`consume`](Self::consume).
    pub fn peek(&self) -> io::Result<Option<(Header, *const u8)>> {
        let Some(theirs) = self.theirs()? else { return Ok(None) };
        let slot = &theirs.slots[self.read.get() as usize % SLOTS];
        prefetch(slot.body.get().cast::<u8>().wrapping_add(INLINE - 1));
        if !slot.stamp.shows(self.read.get() + 1) {
            return Ok(None);
        }
        // SAFETY: the neighbour leaves the slot alone until this rank consumes it.
        let (header, offset) = unsafe { (slot.header.get().read(), (*slot.body.get())[0]) };
        let data = match header.carried as usize {
            ..=INLINE => slot.body.get().cast(),
            carried => self.locate(offset, carried)?,
        };
        Ok(Some((header, data)))
    }

    pub fn consume(&self) -> io::Result<()> {
        self.read.set(self.read.get() + 1);
        self.mine()?.flags.0.read.advance_to(self.read.get());
        Ok(())
    }

    pub fn locate(&self, offset: usize, len: usize) -> io::Result<*const u8> {
        Ok(self.neighbour.segment.locate(offset, len)?.as_ptr())
    }

    pub fn own_recalls(&self) -> io::Result<&Recalls<AtomicU64>> {
        Ok(&self.mine()?.flags.0.recalls)
    }

    pub fn has_recalled_since(&self, count: u64) -> bool {
        !self.theirs.get().is_some_and(|theirs| theirs.flags.0.recalls.still(count))
    }

    /// Call it after writing or consuming.
    pub fn wake_neighbour(&self) {
        self.neighbour.wake(&after_posting::<AtomicU64>());
    }

    /// Lets the memory go when the ring is dropped. The neighbour must have gone.
    pub fn retire(&self) {
        self.place.vacate();
        self.mine.get().inspect(|(_, block)| block.retire());
        self.payloads.get().inspect(|block| block.retire());
    }
}
