//! One message from device memory to device memory.
//!
//! Its length and its [route](super::route) go first. Then a shared-memory peer reads the data where it lies,
//! and says when it has. Data that the shared-memory peer cannot map is first copied to where it can. Any
//! other rank gets it [from UCX](super::ucx), or through pinned memory, several pieces at a time, so
//! that copying overlaps with the network.

use std::cell::Cell;
use std::rc::Rc;

use bytemuck::Pod;
use futures::{StreamExt, TryStreamExt, stream};

use super::GpuRoute::{Direct, Pinned, Ucx};
use super::copies::{copy, copy_from_abroad, upload};
use super::device::Extents;
use super::issuer::Issuer;
use crate::buffer::{Memory, Ownership, RawBuffer, Span};
use crate::digest;
use crate::error::Fallible;
use crate::gpu::cuda::{Block, Location, Reached, Side};
use crate::team::Team;
use crate::transport::Peer;

/// The most that is staged on the device for one message.
const DEVICE_PIECE: usize = 64 << 20;
const PINNED_PIECE: usize = 1 << 20;
const PINNED_AT_ONCE: usize = 4;

/// The keys of a message's parts on the host's wire.
#[derive(serde::Serialize)]
pub(super) enum Part {
    /// Whether a tagged message is wanted.
    Answer,
    Heading,
    /// What the two ends need to try a route.
    Trial(usize),
    Piece(usize),
    Receipt(usize),
    /// That the sender of a tagged message had not given up when its data was read.
    Confirmation,
}

impl Part {
    pub fn under(self, key: u64) -> u64 {
        if let Part::Answer = self { key } else { digest::chain(key, self) }
    }
}

/// One end of a message. Its buffers are kept until the device has flushed its work, or has ended.
pub(super) struct Passage<'a> {
    pub team: &'a Team,
    pub issuer: &'a Issuer,
    pub extents: Extents,
    pub rank: usize,
    pub key: u64,
    pub standing: Rc<Standing>,
}

/// How far a message has got. The sooner an algorithm can go on from it, the more work the GPU gets
/// in one turn.
pub(super) struct Standing {
    /// One for its length and each byte, until the stream has been given the work for it.
    unsettled: Cell<usize>,
    pub is_lent: Cell<bool>,
    awaits_end: Cell<bool>,
}

impl Standing {
    /// One that `awaits_end` is not settled until the message is over.
    pub fn new(span: Span, awaits_end: bool) -> Rc<Standing> {
        let (unsettled, awaits_end) = (Cell::new(span.len + 1), awaits_end.into());
        Rc::new(Standing { unsettled, is_lent: Cell::new(false), awaits_end })
    }

    /// Whether later work on the stream may use the span, but for writing what is lent.
    pub fn is_settled(&self) -> bool {
        self.unsettled.get() == 0 && !self.awaits_end.get()
    }

    /// Whether the receiver may still be reading the span itself.
    pub fn is_lent(&self) -> bool {
        self.is_lent.get()
    }
}

impl Passage<'_> {
    pub async fn send(&self, data: Span) -> Fallible {
        let route = self.announce(data.len).await?;
        self.settle(1);
        match route {
            Direct => in_pieces(data, DEVICE_PIECE, 1, |index, it| self.offer(index, it)).await,
            Ucx => self.send_through_ucx(data).await,
            Pinned => in_pieces(data, PINNED_PIECE, PINNED_AT_ONCE, |i, it| self.ship(i, it)).await,
        }
    }

    /// Data that `is_part` of a fold, and is needed for nothing else, may never arrive in `into`.
    pub async fn recv(&self, into: Span, is_part: bool) -> Fallible {
        let route = self.heed(into.len).await?;
        self.settle(1);
        match route {
            Direct if is_part && (1..=DEVICE_PIECE).contains(&into.len) => {
                self.fetch(0, into, true).await
            }
            Direct => in_pieces(into, DEVICE_PIECE, 1, |i, it| self.fetch(i, it, false)).await,
            Ucx => self.recv_through_ucx(into).await,
            Pinned => in_pieces(into, PINNED_PIECE, PINNED_AT_ONCE, |i, it| self.land(i, it)).await,
        }
    }

    pub fn note_end(&self) {
        self.standing.awaits_end.set(false);
        self.team.executor().note_progress();
    }

    pub fn is_in_process(&self) -> bool {
        self.peer().shm_peer().is_some() && self.peer().is_in_process()
    }

    async fn offer(&self, index: usize, data: Span) -> Fallible {
        let (extents, is_in_process) = (self.extents, self.is_in_process());
        let exposed = self.issuer.ask(move |device| {
            let address = device.address(extents, data);
            let location = device.locate(address)?;
            if is_in_process || location.is_mappable() {
                return Ok((location, None));
            }
            let staged = device.allocate(Side::Device, data.len)?;
            // SAFETY: the span was checked, and the pool keeps the block.
            unsafe { copy(&device.stream(), address, staged.address, data.len) }?;
            Ok((device.locate(staged.address)?, Some(staged)))
        });
        let written = self.issuer.flush();
        let (location, staged) = exposed.await?;
        self.standing.is_lent.set(staged.is_none());
        self.settle(data.len);
        written.await?;
        self.post(Part::Piece(index), location).await?;
        self.collect::<u8>(Part::Receipt(index)).await?;
        self.standing.is_lent.set(false);
        self.team.executor().note_progress();
        Ok(())
    }

    async fn fetch(&self, index: usize, into: Span, is_part: bool) -> Fallible {
        let location: Location = self.collect(Part::Piece(index)).await?;
        let (extents, peer) = (self.extents, self.rank);
        self.issuer.tell(move |device| {
            let address = device.address(extents, into);
            let Reached { address: from, abroad } = device.reach(&location, peer)?;
            let Some(context) = abroad else {
                device.remote_parts.insert(address, from);
                return Ok(());
            };
            // SAFETY: the sender's piece is as long as this one, and a loan keeps it.
            unsafe { copy_from_abroad(&device.stream(), (from, context), address, into.len) }
        });
        if is_part {
            // If its fold comes at once, that reads it where it is.
            self.settle(into.len);
            self.team.executor().yield_now().await;
        }
        self.issuer.tell(move |device| {
            let address = device.address(extents, into);
            let Some(from) = device.remote_parts.remove(&address) else { return Ok(()) };
            // SAFETY: the sender's piece is as long as this one, and a loan or a mapping keeps it.
            unsafe { copy(&device.stream(), from, address, into.len) }
        });
        self.settle(if is_part { 0 } else { into.len });
        self.issuer.flush().await?;
        self.post(Part::Receipt(index), 0_u8).await
    }

    async fn ship(&self, index: usize, data: Span) -> Fallible {
        let extents = self.extents;
        let downloading = self.issuer.ask(move |device| {
            let (from, pinned) =
                (device.address(extents, data), device.allocate(Side::Host, data.len)?);
            // SAFETY: the span was checked, and the pool keeps the block.
            unsafe { copy(&device.stream(), from, pinned.address, data.len) }.map(|()| pinned)
        });
        let downloaded = self.issuer.flush();
        self.settle(data.len);
        let (memory, span) = self.on_host(&downloading.await?, data.len);
        downloaded.await?;
        self.transmit(Part::Piece(index), &memory, span).await
    }

    async fn land(&self, index: usize, into: Span) -> Fallible {
        let pinned = self.issuer.ask(move |it| Ok(it.allocate(Side::Host, into.len)?)).await?;
        let (memory, span) = self.on_host(&pinned, into.len);
        self.receive(Part::Piece(index), &memory, span).await?;
        let (extents, from) = (self.extents, pinned.address);
        self.issuer.tell(move |device| {
            let stream = device.stream();
            // SAFETY: the span is checked, and the pool keeps the block.
            unsafe { upload(&stream, from, device.address(extents, into), into.len) }
        });
        self.settle(into.len);
        self.issuer.flush().await
    }

    /// Pinned memory as the host's wire needs it.
    fn on_host(&self, pinned: &Block, len: usize) -> (Rc<Memory>, Span) {
        let memory = self.team.executor().requests.new_memory();
        let span = add_pinned(&memory, pinned, len);
        (memory, span)
    }

    pub async fn post<T: Pod>(&self, part: Part, value: T) -> Fallible {
        self.post_bytes(part, bytemuck::bytes_of(&value)).await
    }

    pub async fn post_bytes(&self, part: Part, bytes: &[u8]) -> Fallible {
        let memory = self.team.executor().requests.new_memory();
        self.transmit(part, &memory, memory.scratch_from(bytes)?).await
    }

    pub async fn collect<T: Pod>(&self, part: Part) -> Fallible<T> {
        Ok(bytemuck::pod_read_unaligned(&self.collect_bytes(part, size_of::<T>()).await?))
    }

    pub async fn collect_bytes(&self, part: Part, len: usize) -> Fallible<Vec<u8>> {
        let memory = self.team.executor().requests.new_memory();
        let span = memory.scratch(len)?;
        self.receive(part, &memory, span).await?;
        Ok(memory.read(span))
    }

    async fn transmit(&self, part: Part, memory: &Rc<Memory>, data: Span) -> Fallible {
        self.team.executor().note_progress();
        let transfer = self.peer().send(part.under(self.key), memory, data);
        crate::transport::expect_length(transfer.await, data.len, self.rank)
    }

    async fn receive(&self, part: Part, memory: &Rc<Memory>, into: Span) -> Fallible {
        self.team.executor().note_progress();
        let transfer = self.peer().recv(part.under(self.key), memory, into);
        crate::transport::expect_length(transfer.await, into.len, self.rank)
    }

    pub fn peer(&self) -> &Peer {
        self.team.peer(self.rank).expect("messages go only to other ranks")
    }

    pub fn settle(&self, steps: usize) {
        self.standing.unsettled.update(|left| left - steps);
        self.team.executor().note_progress();
    }
}

/// Makes the first `len` bytes of a block on the host a region of `memory`.
pub(super) fn add_pinned(memory: &Memory, pinned: &Block, len: usize) -> Span {
    assert!(len <= pinned.len);
    memory.keep([Box::new(pinned.clone()) as _]);
    // SAFETY: the memory keeps the block.
    unsafe {
        memory.add(RawBuffer::of(
            std::ptr::slice_from_raw_parts(pinned.address as *const u8, len),
            Ownership::Owned,
        ))
    }
}

async fn in_pieces<F: Future<Output = Fallible>>(
    span: Span,
    len: usize,
    at_once: usize,
    pass: impl Fn(usize, Span) -> F,
) -> Fallible {
    let pieces = stream::iter(0..span.len.div_ceil(len));
    pieces.map(|index| pass(index, span.piece(index, len))).buffered(at_once).try_collect().await
}
