//! Keyed messages between two shared-memory peers, over their [`Ring`].
//!
//! A message that fits a slot or a pair buffer is sent `Whole` at once. A longer one is only `Offer`ed, so that it
//! takes no memory at a receiver who is not ready. Once matched, the receiver either reads it from
//! the sender's `SharedBuf` and says `Taken`, or says `Ready` and gets it in `Fragment`s.

mod at_once;
mod matching;
mod queues;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use slab::Slab;
use strum::FromRepr;

use self::queues::Queues;
use super::host::{Place, ShmPeer};
use super::ring::{PACKET, Ring};
use crate::buffer::{Memory, Regions, Span};
use crate::engine::QUANTUM;
use crate::error::{Fault, Loss};
use crate::transport::interface::Endpoint;
use crate::transport::transfer::{Outcome, Transfer, TransferTable};

/// The data of a packet that has more to say than the word in its header.
type Words = [u64; 4];

/// The kinds of packet, and what their words hold.
#[derive(Clone, Copy, FromRepr)]
#[repr(u16)]
enum Kind {
    /// Key.
    Whole,
    /// Key, length, the send's name, its offset if it can be read in place or else zero, recalls.
    Offer,
    /// The send's name, the receive's name.
    Ready,
    /// The receive's name.
    Fragment,
    /// The send's name.
    Taken,
}

/// Names a transfer for good: its place in the slab, and a serial number against reuse.
#[derive(Clone, Copy, PartialEq)]
struct Name(u64);

struct Entry {
    name: Name,
    key: u64,
    memory: Rc<Memory>,
    /// The length of the message, or of the buffer until a receive has matched.
    len: usize,
    /// What is left to move.
    span: Span,
    stage: Stage,
    waker: Option<Waker>,
}

enum Stage {
    Unsent,
    Offered { is_in_place: bool },
    Streaming { receive: Name },
    Unmatched,
    Pulling { offer: Offer, whole: Span },
    Answering { send: Name, has_taken: bool },
    Filling,
    Done(Outcome),
}

#[derive(Clone, Copy)]
struct Offer {
    send: Name,
    len: usize,
    /// The offset of the data, and the sender's count of recalls when it made the offer.
    in_place: Option<[u64; 2]>,
}

enum Early {
    Whole(Vec<u8>),
    Offer(Offer),
}

#[derive(Default)]
struct State {
    entries: Slab<Entry>,
    serial: u32,
    /// Transfers that can get further by themselves, given room in the ring.
    runnable: VecDeque<Name>,
    unmatched: Queues<Name>,
    early: Queues<Early>,
    is_listed: bool,
}

pub(crate) struct Channel {
    ring: Ring,
    state: RefCell<State>,
    /// Whether the peer's process is known to have ended, so that the ring's memory may be reused.
    has_peer_ended: Cell<bool>,
}

impl Endpoint for Channel {
    fn send(self: Rc<Self>, key: u64, memory: &Rc<Memory>, data: Span) -> Transfer {
        let mut state = self.state.borrow_mut();
        let name = self.start(&mut state, key, memory, data, Stage::Unsent);
        state.runnable.push_back(name);
        if state.runnable.len() == 1 {
            self.attempt(&mut state, Channel::work);
        }
        drop(state);
        Transfer::running(self, name.0)
    }

    fn recv(self: Rc<Self>, key: u64, memory: &Rc<Memory>, into: Span) -> Transfer {
        let mut state = self.state.borrow_mut();
        let name = self.start(&mut state, key, memory, into, Stage::Unmatched);
        match state.early.pop(key) {
            Some(Early::Whole(bytes)) => state.accept_whole(name, bytes.as_ptr(), bytes.len()),
            Some(Early::Offer(offer)) => state.accept_offer(name, offer),
            None => {
                state.unmatched.push(key, name);
                self.attempt(&mut state, Channel::read);
            }
        }
        drop(state);
        Transfer::running(self, name.0)
    }

    fn fail(&self, loss: Loss) {
        self.has_peer_ended.set(loss != Loss::Silent);
    }
}

impl Channel {
    pub(super) fn new(place: Place, shm_peer: Rc<ShmPeer>) -> Rc<Channel> {
        let (state, has_peer_ended) = Default::default();
        Rc::new(Channel { ring: Ring::new(place, shm_peer), state, has_peer_ended })
    }

    pub fn shm_peer(&self) -> &Rc<ShmPeer> {
        &self.ring.shm_peer
    }

    fn start(
        self: &Rc<Self>,
        state: &mut State,
        key: u64,
        memory: &Rc<Memory>,
        span: Span,
        stage: Stage,
    ) -> Name {
        let host = &self.ring.place().host;
        if !std::mem::replace(&mut state.is_listed, true) {
            host.busy_channels.borrow_mut().push(Rc::downgrade(self));
        }
        host.executor.note_progress();
        state.serial = state.serial.wrapping_add(1);
        let name = Name(u64::from(state.serial) << 32 | state.entries.vacant_key() as u64);
        let memory = memory.clone();
        state.entries.insert(Entry { name, key, memory, len: span.len, span, stage, waker: None });
        name
    }

    /// Moves all transfers on. Returns whether there are any.
    pub(super) fn progress(&self, moved: &mut bool) -> bool {
        let state = &mut *self.state.borrow_mut();
        state.is_listed = !state.entries.is_empty();
        if state.is_listed {
            *moved |= self.attempt(state, |it, state| Ok(it.read(state)? | it.work(state)?));
        }
        state.is_listed
    }

    /// Runs `action`, which says whether it moved anything. Its error ends every transfer.
    fn attempt(
        &self,
        state: &mut State,
        action: fn(&Channel, &mut State) -> io::Result<bool>,
    ) -> bool {
        let moved = action(self, state).unwrap_or_else(|error| {
            state.runnable.clear();
            self.ring.own_recalls().iter().for_each(|recalls| recalls.recall());
            let fault = Fault::system("use shared memory", error);
            for (_, entry) in &mut state.entries {
                entry.finish(Err(fault.clone().into()));
            }
            true
        });
        if moved {
            self.ring.wake_shm_peer();
        }
        moved
    }

    fn read(&self, state: &mut State) -> io::Result<bool> {
        let mut moved = 0;
        while moved < QUANTUM
            && let Some((header, data)) = self.ring.peek(0)?
        {
            let was_awaited = state.unmatched.len() > 0;
            state.receive(header, data)?;
            self.ring.consume(header.slots.into())?;
            moved += PACKET.max(header.carried as usize);
            if was_awaited && state.unmatched.len() == 0 {
                // The next receive is likely to start now, and then its data is copied only once.
                break;
            }
        }
        Ok(moved > 0)
    }

    /// Works through the runnable transfers in order, as far as the ring has room.
    fn work(&self, state: &mut State) -> io::Result<bool> {
        let mut moved = 0;
        while moved < QUANTUM
            && let Some(&name) = state.runnable.front()
            && let longest @ 1.. = self.ring.longest_packet()?
        {
            let entry = state.entry(name);
            moved += entry.as_ref().map_or(0, |entry| entry.span.len).clamp(PACKET, longest);
            if !entry.map_or(Ok(false), |entry| self.advance(entry, longest))? {
                state.runnable.pop_front();
            }
        }
        Ok(moved > 0)
    }

    /// Moves a packet of at most `longest` bytes. Returns whether the transfer is still runnable.
    fn advance(&self, entry: &mut Entry, longest: usize) -> io::Result<bool> {
        let Entry { name, key, ref memory, span, .. } = *entry;
        let carry = |kind: Kind, word, data: Span| {
            // SAFETY: `write` gives room for the data, outside the operation's regions.
            self.ring.write(kind as u16, word, data.len, |room| unsafe { memory.drain(data, room) })
        };
        let tell = |kind: Kind, word, more: Words| {
            // SAFETY: `write` gives room for them.
            let fill = |room: *mut u8| unsafe { room.cast::<Words>().write_unaligned(more) };
            self.ring.write(kind as u16, word, size_of::<Words>(), fill)
        };
        let (packet, rest) = (span.piece(0, longest), span.slice(span.len.min(longest)..span.len));
        match entry.stage {
            Stage::Unsent if self.ring.fits_a_slot(span.len) => {
                carry(Kind::Whole, key, span)?;
                entry.succeed();
            }
            Stage::Unsent => {
                let host = &self.ring.place().host;
                let offset = memory.shared_offset(span, &host.heap);
                let offset = offset.filter(|_| span.len >= host.messages_in_place).unwrap_or(0);
                let recalls = self.ring.own_recalls()?.count();
                tell(Kind::Offer, key, [span.len as u64, name.0, offset as u64, recalls])?;
                entry.stage = Stage::Offered { is_in_place: offset != 0 };
            }
            Stage::Streaming { receive } => {
                carry(Kind::Fragment, receive.0, packet)?;
                entry.moved_all_but(rest);
            }
            Stage::Pulling { offer, whole } => {
                let [offset, recalls] = offer.in_place.expect("only such an offer is pulled");
                let from =
                    self.ring.locate(offset as usize + (whole.len - span.len), packet.len)?;
                // SAFETY: `locate` checked the length, and the bytes are another rank's.
                unsafe { memory.fill(packet, from) };
                entry.span = rest;
                if rest.is_empty() {
                    // The recall may have been of another buffer. If so, asking gets this one.
                    let has_taken = !self.ring.has_recalled_since(recalls);
                    entry.span = whole;
                    entry.stage = Stage::Answering { send: offer.send, has_taken };
                }
            }
            Stage::Answering { send, has_taken: true } => {
                carry(Kind::Taken, send.0, Span::EMPTY)?;
                entry.succeed();
            }
            Stage::Answering { send, has_taken: false } => {
                tell(Kind::Ready, send.0, [name.0, 0, 0, 0])?;
                entry.stage = Stage::Filling;
            }
            _ => {}
        }
        Ok(matches!(
            entry.stage,
            Stage::Streaming { .. } | Stage::Pulling { .. } | Stage::Answering { .. }
        ))
    }
}

impl TransferTable for Channel {
    fn poll(&self, id: u64, cx: &mut Context<'_>) -> Poll<Outcome> {
        let state = &mut *self.state.borrow_mut();
        let entry = state.entry(Name(id)).expect("an entry lives as long as its transfer");
        match &mut entry.stage {
            Stage::Done(outcome) => Poll::Ready(std::mem::replace(outcome, Ok(0))),
            _ => {
                entry.waker = Some(cx.waker().clone());
                Poll::Pending
            }
        }
    }

    fn release(&self, id: u64) {
        let state = &mut *self.state.borrow_mut();
        let entry = state.entries.remove(id as u32 as usize);
        match entry.stage {
            Stage::Offered { is_in_place: true } => {
                self.ring.own_recalls().iter().for_each(|recalls| recalls.recall());
            }
            Stage::Unmatched => state.unmatched.remove(entry.key, &entry.name),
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
