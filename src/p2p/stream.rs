//! The two streams of frames between this rank and one peer, over the peer's transport.

use std::collections::VecDeque;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use futures::FutureExt;

use super::frame::{Envelope, PACKET};
use crate::buffer::{Memory, Span};
use crate::digest;
use crate::engine::Requests;
use crate::error::Fallible;
use crate::transport::{Peer, Transfer};

/// How many packets the transport gets at a time. Later frames are packed together meanwhile.
const PACKETS_IN_FLIGHT: usize = 8;

/// An eager send ends as soon as its frame is here, so the stream owns a copy of each frame until
/// the transport has taken it. Credits bound how many there are.
pub(super) struct Stream {
    pub peer: Rc<Peer>,
    /// The peer's rank, for errors.
    rank: usize,
    scope_id: u64,
    /// The transport's key for packets.
    pub key: u64,
    in_flight: VecDeque<(Transfer, Rc<Memory>)>,
    backlog: VecDeque<Vec<u8>>,
    /// The memory of a packet that has gone, for the next one.
    spare: Option<Rc<Memory>>,
    /// The posted receive of the next packet.
    listener: Option<Transfer>,
    receive_buffer: Option<(Rc<Memory>, Span)>,
    /// How much of the next packet the fast path has taken, while the packet was in the ring.
    pub bytes_taken: usize,
}

/// The transport's key for the data of the message with that serial number. Packets have number 0.
#[inline]
pub(crate) fn key_of(scope_id: u64, serial: u64) -> u64 {
    digest::chain_word(!scope_id, serial)
}

/// The matcher polls its streams in every pass of the engine, so they need no waker.
fn poll_now(transfer: &mut Transfer, rank: usize) -> Fallible<Option<usize>> {
    match transfer.poll_unpin(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome.map(Some).map_err(|error| error.at(rank)),
        Poll::Pending => Ok(None),
    }
}

impl Stream {
    pub fn new(peer: Rc<Peer>, rank: usize, scope_id: u64) -> Stream {
        let (in_flight, backlog, spare, listener, receive_buffer) = Default::default();
        let key = key_of(scope_id, 0);
        Stream {
            peer,
            rank,
            scope_id,
            key,
            in_flight,
            backlog,
            spare,
            listener,
            receive_buffer,
            bytes_taken: 0,
        }
    }

    #[inline]
    pub fn data_key(&self, serial: u64) -> u64 {
        key_of(self.scope_id, serial)
    }

    /// Whether the transport has taken every frame.
    #[inline]
    pub fn is_flushed(&self) -> bool {
        self.in_flight.is_empty()
    }

    #[inline]
    pub fn is_listening(&self) -> bool {
        self.listener.is_some()
    }

    /// Appends a frame to the outgoing stream.
    pub fn write(&mut self, requests: &Requests, envelope: &Envelope, data: &[u8]) -> Fallible {
        let frame = [bytemuck::bytes_of(envelope), data];
        if self.is_flushed()
            && let Some(channel) = self.peer.shm_channel()
            && channel.try_send([(self.key, frame)], || false)
        {
            channel.wake_receiver();
            return Ok(());
        }
        if self.backlog.is_empty() && self.in_flight.len() < PACKETS_IN_FLIGHT {
            self.start_packet(requests, frame)?;
        } else {
            let len = frame[0].len() + data.len();
            if self.backlog.back().is_none_or(|packet| packet.len() + len > PACKET) {
                self.backlog.push_back(Vec::with_capacity(PACKET));
            }
            let packet = self.backlog.back_mut().expect("a packet has just been added");
            frame.iter().for_each(|part| packet.extend_from_slice(part));
        }
        self.flush(requests).map(drop)
    }

    fn start_packet(&mut self, requests: &Requests, [front, back]: [&[u8]; 2]) -> Fallible {
        let memory = self.spare.take().unwrap_or_else(|| requests.new_memory());
        let packet = memory.scratch(front.len() + back.len())?;
        memory.write(packet.slice(0..front.len()), front);
        memory.write(packet.slice(front.len()..packet.len), back);
        self.in_flight.push_back((self.peer.send(self.key, &memory, packet), memory));
        Ok(())
    }

    /// Hands the transport as many packets as it takes. Returns whether it has finished with any.
    pub fn flush(&mut self, requests: &Requests) -> Fallible<bool> {
        let mut has_moved = false;
        while let Some((transfer, _)) = self.in_flight.front_mut()
            && poll_now(transfer, self.rank)?.is_some()
        {
            has_moved = true;
            let memory = self.in_flight.pop_front().map(|(_, memory)| memory);
            self.spare = memory.filter(|memory| Rc::strong_count(memory) == 1);
            self.spare.iter().for_each(|memory| memory.clear());
            if let Some(packet) = self.backlog.pop_front() {
                self.start_packet(requests, [&packet, &[]])?;
            }
        }
        Ok(has_moved)
    }

    /// Returns the next packet if it has arrived. It stays valid until the next call.
    pub fn read(&mut self, requests: &Requests) -> Fallible<Option<(Rc<Memory>, Span)>> {
        if self.receive_buffer.is_none() {
            let memory = requests.new_memory();
            // Scratch would stay in the pool, one for each team that ever lived at the same time.
            let buffer = memory.adopt(PACKET)?;
            self.receive_buffer = Some((memory, buffer));
        }
        let (memory, buffer) = self.receive_buffer.as_ref().expect("it has just been allocated");
        let listener =
            self.listener.get_or_insert_with(|| self.peer.recv(self.key, memory, *buffer));
        let received = poll_now(listener, self.rank);
        if !matches!(received, Ok(None)) {
            self.listener = None;
        }
        Ok(received?
            .map(|len| (memory.clone(), buffer.slice(std::mem::take(&mut self.bytes_taken)..len))))
    }

    /// Gives up the frames that have not gone out.
    pub fn abandon_output(&mut self) {
        self.in_flight.clear();
        self.backlog.clear();
    }

    /// Gives up both directions.
    pub fn abandon(&mut self) {
        self.abandon_output();
        self.listener = None;
    }
}
