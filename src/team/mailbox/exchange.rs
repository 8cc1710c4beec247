//! Sending and receiving one tagged message.
//!
//! Each message is announced by an envelope, and one sender's envelopes arrive in order. Matching
//! them here, not in a backend, makes a wrong type or length an error instead of a hang, and lets a
//! receiver learn a length that it does not know.

use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use futures::{FutureExt, TryFutureExt};

use super::account::{Envelope, LONGEST_LETTER, Listener, ON_DEVICE};
use super::{P2pCall, Part, RecvTarget};
use crate::buffer::{Memory, Regions, Span};
use crate::call::ElementType;
use crate::digest;
use crate::error::{Error, Fallible, Fault};
use crate::team::Team;

/// Envelopes go under this serial number, which no message has.
pub(super) const ENVELOPES: u64 = 0;

impl Team {
    #[inline]
    pub(super) fn key(&self, serial: u64) -> u64 {
        digest::chain_word(!self.id, serial)
    }

    /// Starts the sending half of the pending point-to-point call `key`.
    pub(super) fn send(
        &self,
        key: usize,
        p2p_call: &P2pCall,
        (rank, data): (usize, Span),
        memory: &Rc<Memory>,
    ) -> Fallible {
        let mut serial =
            self.mailbox.account(rank).count_sent() + ON_DEVICE * u64::from(p2p_call.is_on_device);
        if p2p_call.is_unsized && data.len > self.context.config.max_message {
            // Its envelope still goes, so that the receiver is refused too and does not wait.
            serial = 0;
            self.refuse(key, p2p_call, self.rank, data.len);
        }
        let envelope = Envelope::new(p2p_call, serial, data.len);
        let Some(peer) = self.peer(rank) else {
            let own = if envelope.is_followed() { data.len } else { envelope.enclosed() };
            // SAFETY: it is the caller's input, which nothing writes or stages meanwhile.
            return self.arrive(rank, envelope, unsafe { memory.bytes(data.piece(0, own)) });
        };
        self.count_sent(rank, data.len);
        let enclosed = data.piece(0, envelope.enclosed());
        let announcement = memory.scratch(enclosed.len + size_of::<Envelope>())?;
        memory.copy(enclosed, announcement.slice(0..enclosed.len));
        memory.write(
            announcement.slice(enclosed.len..announcement.len),
            bytemuck::bytes_of(&envelope),
        );
        self.track(Part::Sending(key), rank, peer.send(self.key(ENVELOPES), memory, announcement))?;
        if envelope.is_followed() {
            self.track(Part::Sending(key), rank, peer.send(self.key(serial), memory, data))?;
        } else if let Some(device_transfer) = self.mailbox.device_transfer(key) {
            let carrying = device_transfer.send(rank, self.key(serial), data);
            self.track(Part::Sending(key), rank, carrying.err_into())?;
        }
        Ok(())
    }

    /// Starts the receiving half of the pending point-to-point call `key`.
    pub(super) fn receive(&self, key: usize, rank: usize, tag: u64) -> Fallible {
        self.begin_part(Part::Claim(key));
        let letter = self.mailbox.account(rank).claim(tag, key);
        match letter {
            Some((envelope, data)) => self.open(key, rank, envelope, &data),
            None => self.listen_to(rank),
        }
    }

    fn arrive(&self, rank: usize, envelope: Envelope, data: &[u8]) -> Fallible {
        let claim = self.mailbox.account(rank).arrive(envelope.tag);
        let Some(key) = claim else {
            self.mailbox.account(rank).unclaimed.push(envelope.tag, (envelope, data.to_vec()));
            return Ok(());
        };
        self.open(key, rank, envelope, data)
    }

    /// Gives the point-to-point call `key` the message that it has matched.
    fn open(&self, key: usize, rank: usize, envelope: Envelope, data: &[u8]) -> Fallible {
        let (p2p_call, request) = self.mailbox.p2p_call(key);
        let memory = self.executor().requests.memory(request);
        let into = match p2p_call.recv.expect("only a receive claims").1 {
            RecvTarget::Into(span) => span,
            RecvTarget::Whatever if envelope.serial == 0 => {
                self.refuse(key, &p2p_call, rank, envelope.len);
                Span::EMPTY
            }
            RecvTarget::Whatever => {
                memory.adopt(envelope.len.min(self.context.config.max_message))?
            }
        };
        let is_refused = p2p_call.is_unsized && envelope.serial == 0;
        if !envelope.fits(&p2p_call, into.len) && !is_refused {
            return Err(self.wrong_message(&p2p_call, rank, &envelope).into());
        }
        self.mailbox.pending.borrow_mut()[key].received = into;
        match self.peer(rank) {
            Some(peer) if envelope.is_followed() => {
                self.track(
                    Part::Receiving(key),
                    rank,
                    peer.recv(self.key(envelope.serial), &memory, into),
                )?;
            }
            _ if let Some(device_transfer) = self.mailbox.device_transfer(key) => {
                let carrying = device_transfer.recv(rank, self.key(envelope.serial), into);
                self.track(Part::Receiving(key), rank, carrying.err_into())?;
            }
            _ => {
                memory.write(into, data);
                self.mailbox.account(rank).tally.taken += 1;
            }
        }
        drop(memory);
        self.end_part(Part::Claim(key), rank);
        Ok(())
    }

    fn refuse(&self, key: usize, p2p_call: &P2pCall, rank: usize, bytes: usize) {
        let (operation, limit) = (p2p_call.to_string(), self.context.config.max_message);
        let refusal = Error::TooLarge { rank, operation, bytes, limit };
        self.mailbox.pending.borrow_mut()[key].refusal = Some(refusal.into());
    }

    fn wrong_message(&self, p2p_call: &P2pCall, rank: usize, envelope: &Envelope) -> Error {
        let (&Envelope { len, tag, element, .. }, own) = (envelope, p2p_call.element);
        let data = match element == own.code() {
            true => format!("{} × {own}", len / own.width.max(1)),
            false => format!("{len} bytes of {}", ElementType::name_of(element)),
        };
        let place = if envelope.is_on_device() { "on a GPU, " } else { "" };
        let theirs = format!("send({data} to rank {}, {place}tag {tag})", self.rank);
        self.mismatch(rank, [p2p_call.to_string(), theirs])
    }

    /// Starts receiving a rank's next envelope, if one is wanted and that has not been done.
    fn listen_to(&self, rank: usize) -> Fallible {
        let mut account = self.mailbox.account(rank);
        let Some(peer) =
            self.peer(rank).filter(|_| account.wants_envelopes() && !account.is_listening)
        else {
            return Ok(());
        };
        let (memory, span) = match account.letterbox.clone() {
            Some(letterbox) => letterbox,
            None => {
                let memory = self.executor().requests.new_memory();
                // Not from the pool, which would keep one for each team that ever lived at once.
                let span = memory.adopt(LONGEST_LETTER)?;
                account.letterbox.insert((memory, span)).clone()
            }
        };
        account.is_listening = true;
        let transfer = peer.recv(self.key(ENVELOPES), &memory, span);
        self.mailbox.listeners.borrow_mut().push(Listener { rank, transfer, memory, span });
        Ok(())
    }

    /// Hands the envelopes that have come to their receives.
    pub(super) fn take_in_envelopes(&self) -> Fallible {
        let (listeners, mut index) = (&self.mailbox.listeners, 0);
        while index < listeners.borrow().len() {
            let polled = listeners.borrow_mut()[index]
                .transfer
                .poll_unpin(&mut Context::from_waker(Waker::noop()));
            let Poll::Ready(outcome) = polled else {
                index += 1;
                continue;
            };
            let Listener { rank, memory, span, .. } = listeners.borrow_mut().swap_remove(index);
            let len = outcome.map_err(|broken| broken.at(rank))?;
            // SAFETY: so many bytes have come, and the letterbox is not used again before `listen_to`.
            let (envelope, data) = Envelope::open(unsafe { memory.bytes(span.slice(0..len)) })
                .ok_or_else(|| Fault::system("read a message", "its envelope is damaged"))?;
            self.mailbox.account(rank).is_listening = false;
            self.executor().note_progress();
            self.arrive(rank, envelope, data)?;
            self.listen_to(rank)?;
        }
        Ok(())
    }

    /// The keys of what a rank may have sent to this failed team in vain.
    pub(in crate::team) fn unreceived_keys(&self, rank: usize) -> impl Iterator<Item = u64> {
        let serials = self.mailbox.account(rank).drain_unreceived();
        serials.chain([ENVELOPES]).map(|serial| self.key(serial))
    }

    /// Takes in and throws away those of a rank's messages that no receive has claimed.
    pub(super) fn discard_unclaimed(&self, rank: usize) -> Fallible {
        self.mailbox.account(rank).is_discarding = true;
        self.listen_to(rank)?;
        let unclaimed = self.mailbox.account(rank).unclaimed.drain();
        for (envelope, _) in unclaimed {
            if let Some(peer) = self.peer(rank).filter(|_| envelope.is_followed()) {
                let memory = self.executor().requests.new_memory();
                let transfer =
                    peer.recv(self.key(envelope.serial), &memory, memory.adopt(envelope.len)?);
                self.track(Part::Discard, rank, transfer)?;
            } else if let Some(peer) = self.peer(rank).filter(|_| envelope.is_on_device()) {
                let memory = self.executor().requests.new_memory();
                let answer =
                    peer.send(self.key(envelope.serial), &memory, memory.scratch_from(&[0])?);
                self.track(Part::Discard, rank, answer)?;
            }
        }
        Ok(())
    }
}
