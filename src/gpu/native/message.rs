//! One end of one message from device memory to device memory.
//!
//! The two ends coordinate through small messages on the host's transport. Each of those has a key
//! of its own, which is derived from the message's key and a [`Phase`].

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use bytemuck::Pod;
use futures::{StreamExt, TryStreamExt, stream};
use rustc_hash::FxHashMap;
use strum::FromRepr;

use crate::buffer::{Memory, RawBuffer, Span};
use crate::digest;
use crate::error::Fallible;
use crate::gpu::call::Extents;
use crate::gpu::cuda::PoolBuffer;
use crate::gpu::thread::LaunchThread;
use crate::group::Group;
use crate::transport::{Peer, expect_length};

/// How device memory gets to another rank without NCCL. See
/// [`Comm::gpu_route`](crate::Comm::gpu_route).
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[non_exhaustive]
pub enum GpuRoute {
    /// That rank's GPU reads the data, where it lies if both are in one process, and else from a copy
    /// on this GPU.
    Direct,
    /// UCX takes the data from this GPU to that one.
    Ucx,
    /// The data is copied through pinned memory on both hosts.
    Pinned,
}

/// What a team has found out about reaching its ranks' device memory.
#[derive(Default)]
pub(crate) struct Routes {
    /// The route to each rank that has been sent a long message.
    pub by_rank: RefCell<FxHashMap<usize, GpuRoute>>,
}

/// What the messages of one operation have in common.
#[derive(Clone, Copy)]
pub(crate) struct Link<'a> {
    pub group: &'a Group,
    pub thread: &'a LaunchThread,
    pub routes: &'a Routes,
    /// The operation keeps these buffers until the GPU has finished with them.
    pub extents: Extents,
}

/// The host messages that accompany one device message.
#[derive(serde::Serialize)]
pub(crate) enum Phase {
    Header,
    /// The steps of trying a route.
    Probe(usize),
    Piece(usize),
    /// To the sender: the receiver has finished reading a piece.
    Ack(usize),
    /// To the receiver of a tagged message: the sender had not aborted when its data was read.
    Confirmation,
}

/// How far a message has got, as the algorithm that started it needs to know.
///
/// The algorithm may go on as soon as the message's copies are on the team's stream, because its
/// later work goes onto the same stream. The earlier it does, the more work the GPU gets at once.
#[derive(Default)]
pub(crate) struct MessageState {
    /// The bytes whose copies are not on the stream yet. `None` until the header has passed.
    pub unsubmitted: Cell<Option<usize>>,
    /// The receiver reads the send buffer itself and has not finished, so nothing may overwrite it.
    pub is_being_read: Cell<bool>,
    pub has_ended: Cell<bool>,
}

impl MessageState {
    pub fn is_submitted(&self) -> bool {
        self.unsubmitted.get() == Some(0)
    }
}

pub(crate) struct DeviceMessage<'a> {
    pub link: Link<'a>,
    /// The rank at the other end.
    pub rank: usize,
    pub key: u64,
    pub state: Rc<MessageState>,
}

impl DeviceMessage<'_> {
    pub fn peer(&self) -> &Peer {
        self.link.group.peer(self.rank).expect("messages go only to other ranks")
    }

    pub fn is_in_process(&self) -> bool {
        self.peer().shm_peer().is_some() && self.peer().is_in_process()
    }

    /// Notes that the header has passed, and that `len` bytes are to follow.
    pub fn begin(&self, len: usize) {
        self.state.unsubmitted.set(Some(len));
        self.note_progress();
    }

    /// Notes that the work for `len` more bytes has been sent to the launch thread.
    pub fn note_submitted(&self, len: usize) {
        self.state.unsubmitted.update(|left| left.map(|left| left - len));
        self.note_progress();
    }

    pub fn set_being_read(&self, is_being_read: bool) {
        self.state.is_being_read.set(is_being_read);
        self.note_progress();
    }

    pub fn note_progress(&self) {
        self.link.group.executor().note_progress();
    }

    pub fn new_memory(&self) -> Rc<Memory> {
        self.link.group.executor().requests.new_memory()
    }

    pub async fn send_value<T: Pod>(&self, phase: Phase, value: T) -> Fallible {
        self.send_bytes(phase, bytemuck::bytes_of(&value)).await
    }

    pub async fn recv_value<T: Pod>(&self, phase: Phase) -> Fallible<T> {
        Ok(bytemuck::pod_read_unaligned(&self.recv_bytes(phase, size_of::<T>()).await?))
    }

    pub async fn send_bytes(&self, phase: Phase, bytes: &[u8]) -> Fallible {
        let memory = self.new_memory();
        self.send_from_host(phase, &memory, memory.scratch_from(bytes)?).await
    }

    pub async fn recv_bytes(&self, phase: Phase, len: usize) -> Fallible<Vec<u8>> {
        let memory = self.new_memory();
        let span = memory.scratch(len)?;
        self.recv_on_host(phase, &memory, span).await?;
        Ok(memory.read(span))
    }

    pub async fn send_from_host(&self, phase: Phase, memory: &Rc<Memory>, data: Span) -> Fallible {
        self.note_progress();
        expect_length(
            self.peer().send(digest::chain(self.key, phase), memory, data).await,
            data.len,
            self.rank,
        )
    }

    pub async fn recv_on_host(&self, phase: Phase, memory: &Rc<Memory>, into: Span) -> Fallible {
        self.note_progress();
        expect_length(
            self.peer().recv(digest::chain(self.key, phase), memory, into).await,
            into.len,
            self.rank,
        )
    }
}

/// Adds the first `len` bytes of a pinned buffer to `memory` as a region.
pub(crate) fn add_pinned(memory: &Memory, pinned: &PoolBuffer, len: usize) -> Span {
    assert!(len <= pinned.len);
    // SAFETY: the guard keeps the buffer allocated, and the pool gives it to nobody else meanwhile.
    unsafe { memory.add(RawBuffer::host(pinned.address as _, len, pinned.clone())) }
}

/// Calls `transfer` on each piece of `span`, with up to `at_once` pieces under way.
pub(super) async fn in_pieces<F: Future<Output = Fallible>>(
    span: Span,
    (piece_len, at_once): (usize, usize),
    transfer: impl Fn(usize, Span) -> F,
) -> Fallible {
    let pieces = stream::iter(0..span.len.div_ceil(piece_len));
    let transfers = pieces.map(|index| transfer(index, span.piece(index, piece_len)));
    transfers.buffered(at_once).try_collect().await
}
