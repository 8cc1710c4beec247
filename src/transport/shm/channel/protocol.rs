//! Starting transfers, and moving them through the ring.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll};

use super::matching::{Entry, PacketKind, Phase, TransferId, Transfers, Unexpected, Words};
use crate::buffer::{Memory, Regions, Span};
use crate::engine::{Executor, QUANTUM};
use crate::error::{Fault, Loss};
use crate::transport::interface::Endpoint;
use crate::transport::shm::header::ShmPeer;
use crate::transport::shm::ring::{PACKET, Ring, SLOTS};
use crate::transport::transfer::{Outcome, Transfer, TransferTable};

/// What all channels of a rank share.
pub(crate) struct Channels {
    pub executor: Rc<Executor>,
    /// The length from which a message in a `SharedBuf` is read in place.
    zero_copy_from: usize,
    /// The channels that have transfers. Only those are polled, so idle peers cost nothing.
    busy: RefCell<Vec<Weak<Channel>>>,
}

impl Channels {
    pub fn new(executor: Rc<Executor>, zero_copy_from: usize) -> Rc<Channels> {
        Rc::new(Channels { executor, zero_copy_from, busy: RefCell::default() })
    }

    /// Moves all transfers on. Returns whether anything moved.
    #[inline]
    pub fn progress(&self) -> bool {
        let mut moved = false;
        self.busy.borrow_mut().retain(|it| it.upgrade().is_some_and(|it| it.progress(&mut moved)));
        moved
    }
}

/// The shared-memory endpoint to one peer.
pub(crate) struct Channel {
    pub(super) ring: Ring,
    pub(super) state: RefCell<Transfers>,
    channels: Rc<Channels>,
    /// Whether the peer's process is known to have ended, so that the ring's memory may be reused.
    has_peer_ended: Cell<bool>,
}

impl Endpoint for Channel {
    fn send(self: Rc<Self>, key: u64, memory: &Rc<Memory>, data: Span) -> Transfer {
        let mut state = self.state.borrow_mut();
        self.mark_busy(&mut state);
        let id = state.insert(key, memory, data, Phase::Unsent);
        state.runnable.push_back(id);
        if state.runnable.len() == 1 {
            self.run(&mut state, Channel::write);
        }
        drop(state);
        Transfer::running(self, id.0)
    }

    fn recv(self: Rc<Self>, key: u64, memory: &Rc<Memory>, into: Span) -> Transfer {
        let mut state = self.state.borrow_mut();
        self.mark_busy(&mut state);
        let id = state.insert(key, memory, into, Phase::Posted);
        match state.unexpected.pop(key) {
            Some(Unexpected::Eager(bytes)) => state.match_eager(id, &bytes),
            Some(Unexpected::Rts(rts)) => state.match_rts(id, rts),
            None => {
                state.posted.push(key, id);
                self.run(&mut state, Channel::read);
            }
        }
        drop(state);
        Transfer::running(self, id.0)
    }

    /// Unexpected packets are kept for as long as the channel lasts, which can be many teams' lives.
    fn discard(&self, key: u64) {
        let state = &mut *self.state.borrow_mut();
        // A peer that keeps writing for other teams must not keep this rank here.
        _ = (0..SLOTS).all(|_| self.run(state, Channel::read));
        while state.unexpected.pop(key).is_some() {}
    }

    fn route(&self) -> Option<String> {
        Some("shared memory".into())
    }

    fn fail(&self, loss: Loss) {
        self.has_peer_ended.set(loss != Loss::Silent);
    }
}

impl Channel {
    pub(in crate::transport::shm) fn new(ring: Ring, channels: Rc<Channels>) -> Rc<Channel> {
        let (state, has_peer_ended) = Default::default();
        Rc::new(Channel { ring, state, channels, has_peer_ended })
    }

    pub fn shm_peer(&self) -> &Rc<ShmPeer> {
        &self.ring.shm_peer
    }

    /// Has the channel polled from now on, for a transfer that is starting.
    fn mark_busy(self: &Rc<Self>, state: &mut Transfers) {
        if !std::mem::replace(&mut state.is_listed, true) {
            self.channels.busy.borrow_mut().push(Rc::downgrade(self));
        }
        self.channels.executor.note_progress();
    }

    /// Moves this channel's transfers on, and sets `moved` if any did. Returns whether it has any.
    fn progress(&self, moved: &mut bool) -> bool {
        let state = &mut *self.state.borrow_mut();
        state.is_listed = !state.entries.is_empty();
        if state.is_listed {
            *moved |= self.run(state, |it, state| Ok(it.read(state)? | it.write(state)?));
        }
        state.is_listed
    }

    /// Runs `action`, which says whether it moved anything, and then wakes the peer. An error from
    /// `action` means that shared memory cannot be had or is corrupt, and ends every transfer.
    fn run(
        &self,
        state: &mut Transfers,
        action: fn(&Channel, &mut Transfers) -> io::Result<bool>,
    ) -> bool {
        let moved = action(self, state).unwrap_or_else(|error| {
            state.runnable.clear();
            self.ring.own_revocations().iter().for_each(|revocations| revocations.revoke());
            let fault = Fault::system("use shared memory", error);
            for (_, entry) in &mut state.entries {
                entry.finish(Err(fault.clone().into()));
            }
            true
        });
        if moved {
            self.ring.wake_peer();
        }
        moved
    }

    /// Handles the packets that have arrived, up to a quantum of bytes.
    fn read(&self, state: &mut Transfers) -> io::Result<bool> {
        let mut moved = 0;
        while moved < QUANTUM
            && let Some((header, data)) = self.ring.peek(0)?
        {
            let was_awaited = state.posted.len() > 0;
            state.receive(header, data)?;
            self.ring.consume(header.slots.into())?;
            moved += PACKET.max(header.len as usize);
            if was_awaited && state.posted.len() == 0 {
                // The next receive is likely to start now, and then its data is copied only once.
                break;
            }
        }
        Ok(moved > 0)
    }

    /// Works through the runnable transfers in order, as far as the ring has room.
    fn write(&self, state: &mut Transfers) -> io::Result<bool> {
        let mut moved = 0;
        while moved < QUANTUM
            && let Some(&id) = state.runnable.front()
            && let longest @ 1.. = self.ring.longest_packet()?
        {
            let entry = state.entry(id);
            moved += entry.as_ref().map_or(0, |entry| entry.span.len).clamp(PACKET, longest);
            if !entry.map_or(Ok(false), |entry| self.advance(entry, longest))? {
                state.runnable.pop_front();
            }
        }
        Ok(moved > 0)
    }

    /// Moves a packet of at most `longest` bytes. Returns whether the transfer is still runnable.
    fn advance(&self, entry: &mut Entry, longest: usize) -> io::Result<bool> {
        let Entry { id, key, ref memory, span, .. } = *entry;
        let write_data = |kind: PacketKind, word, data: Span| {
            // SAFETY: `write` gives room for the data, outside the operation's regions.
            self.ring.write(kind as u16, word, data.len, |room| unsafe { memory.drain(data, room) })
        };
        let write_words = |kind: PacketKind, word, more: Words| {
            // SAFETY: `write` gives room for them.
            let fill = |room: *mut u8| unsafe { room.cast::<Words>().write_unaligned(more) };
            self.ring.write(kind as u16, word, size_of::<Words>(), fill)
        };
        let (packet, rest) = (span.piece(0, longest), span.slice(span.len.min(longest)..span.len));
        match entry.phase {
            Phase::Unsent if self.ring.fits_a_slot(span.len) => {
                write_data(PacketKind::Eager, key, span)?;
                entry.succeed();
            }
            Phase::Unsent => {
                let offset = memory.shared_offset(span, self.ring.heap());
                let offset =
                    offset.filter(|_| span.len >= self.channels.zero_copy_from).unwrap_or(0);
                let revocations = self.ring.own_revocations()?.count();
                write_words(
                    PacketKind::Rts,
                    key,
                    [span.len as u64, id.0, offset as u64, revocations],
                )?;
                entry.phase = Phase::Announced { is_in_place: offset != 0 };
            }
            Phase::Streaming { receive } => {
                write_data(PacketKind::Fragment, receive.0, packet)?;
                entry.moved_all_but(rest);
            }
            Phase::Pulling { rts, whole } => {
                let [offset, revocations] =
                    rts.in_place.expect("only an RTS with an offset is pulled");
                let from =
                    self.ring.locate(offset as usize + (whole.len - span.len), packet.len)?;
                // SAFETY: `locate` checked the length, and the bytes are another rank's.
                unsafe { memory.fill(packet, from) };
                entry.span = rest;
                if rest.is_empty() {
                    // The sender may have revoked another buffer. A CTS then still gets this message.
                    let has_data = !self.ring.has_revoked_since(revocations);
                    entry.span = whole;
                    entry.phase = Phase::Answering { send: rts.send, has_data };
                }
            }
            Phase::Answering { send, has_data: true } => {
                write_data(PacketKind::Fin, send.0, Span::EMPTY)?;
                entry.succeed();
            }
            Phase::Answering { send, has_data: false } => {
                write_words(PacketKind::Cts, send.0, [id.0, 0, 0, 0])?;
                entry.phase = Phase::Filling;
            }
            _ => {}
        }
        Ok(matches!(
            entry.phase,
            Phase::Streaming { .. } | Phase::Pulling { .. } | Phase::Answering { .. }
        ))
    }
}

impl TransferTable for Channel {
    fn poll(&self, id: u64, cx: &mut Context<'_>) -> Poll<Outcome> {
        let state = &mut *self.state.borrow_mut();
        let entry = state.entry(TransferId(id)).expect("an entry lives as long as its transfer");
        match &mut entry.phase {
            Phase::Done(outcome) => Poll::Ready(std::mem::replace(outcome, Ok(0))),
            _ => {
                entry.waker = Some(cx.waker().clone());
                Poll::Pending
            }
        }
    }

    fn release(&self, id: u64) {
        let state = &mut *self.state.borrow_mut();
        let entry = state.entries.remove(TransferId(id).index());
        match entry.phase {
            Phase::Announced { is_in_place: true } => {
                self.ring.own_revocations().iter().for_each(|revocations| revocations.revoke());
            }
            Phase::Posted => state.posted.remove(entry.key, &entry.id),
            _ => {}
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if self.has_peer_ended.get() {
            self.ring.retire();
        }
    }
}
