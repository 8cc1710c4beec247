//! Sending and receiving one tagged message.
//!
//! Each message is announced by an envelope, and one sender's envelopes arrive in order. Matching
//! them here, not in a backend, makes a wrong type or length an error instead of a hang, and lets a
//! receiver learn a length that it does not know.

use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use bytemuck::Zeroable;
use futures::{FutureExt, TryFutureExt};

use super::account::{Envelope, INLINE, Letter, Listener, ON_DEVICE};
use super::{Errand, Part, Receipt};
use crate::buffer::{Memory, Span};
use crate::error::{Error, Fallible};
use crate::sys::digest;
use crate::team::{ElementType, Team};
use crate::transport::Wire;

/// Envelopes go under this serial number, which no message has.
const ENVELOPES: u64 = 0;

impl Team {
    fn key(&self, serial: u64) -> u64 {
        digest::chain(!self.id, serial)
    }

    /// Starts the sending half of the pending errand `key`.
    pub(super) fn send(
        &self,
        key: usize,
        errand: &Errand,
        (rank, data): (usize, Span),
        memory: &Rc<Memory>,
    ) -> Fallible {
        let mut serial =
            self.mailbox.account(rank).count_sent() + ON_DEVICE * u64::from(errand.is_on_device);
        if errand.is_unsized && data.len > self.world.config.max_message {
            // Its envelope still goes, so that the receiver is refused too and does not wait.
            serial = 0;
            self.refuse(key, errand, self.rank, data.len);
        }
        let (tag, element) = (errand.tag, errand.element.code());
        let mut envelope = Envelope { tag, element, len: data.len, serial, inline: [0; INLINE] };
        if data.len <= INLINE && !errand.is_on_device {
            memory.read_into(data, &mut envelope.inline[..data.len]);
        }
        let Some(peer) = self.peer(rank) else {
            return self
                .arrive(rank, (envelope, envelope.is_followed().then(|| memory.read(data))));
        };
        self.count_sent(rank, data.len);
        let announcement = memory.scratch_from(bytemuck::bytes_of(&envelope))?;
        self.track(Part::Sending(key), rank, peer.send(self.key(ENVELOPES), memory, announcement))?;
        if envelope.is_followed() {
            self.track(Part::Sending(key), rank, peer.send(self.key(serial), memory, data))?;
        } else if let Some(carrier) = self.mailbox.carrier(key) {
            let carrying = carrier.send(rank, self.key(serial), data);
            self.track(Part::Sending(key), rank, carrying.err_into())?;
        }
        Ok(())
    }

    /// Starts the receiving half of the pending errand `key`.
    pub(super) fn receive(&self, key: usize, rank: usize, tag: u64) -> Fallible {
        self.begin_part(Part::Claim(key));
        let letter = self.mailbox.account(rank).claim(tag, key);
        match letter {
            Some(letter) => self.open(key, rank, letter),
            None => self.listen_to(rank),
        }
    }

    fn arrive(&self, rank: usize, letter: Letter) -> Fallible {
        let claimed = self.mailbox.account(rank).arrive(letter);
        claimed.map_or(Ok(()), |(key, letter)| self.open(key, rank, letter))
    }

    /// Gives the errand `key` the message that it has matched.
    fn open(&self, key: usize, rank: usize, (envelope, own_data): Letter) -> Fallible {
        let (errand, ticket) = self.mailbox.errand(key);
        let memory = self.executor().tickets.memory(ticket);
        let into = match errand.recv.expect("only a receive claims").1 {
            Receipt::Into(span) => span,
            Receipt::Whatever if envelope.serial == 0 => {
                self.refuse(key, &errand, rank, envelope.len);
                Span::EMPTY
            }
            Receipt::Whatever => memory.adopt(envelope.len.min(self.world.config.max_message))?,
        };
        let is_refused = errand.is_unsized && envelope.serial == 0;
        let fits = (envelope.element, envelope.len) == (errand.element.code(), into.len)
            && envelope.is_on_device() == errand.is_on_device
            && envelope.serial != 0;
        if !fits && !is_refused {
            return Err(self.wrong_message(&errand, rank, &envelope).into());
        }
        self.mailbox.pending.borrow_mut()[key].received = into;
        match (self.peer(rank), own_data) {
            (Some(peer), _) if envelope.is_followed() => {
                self.track(
                    Part::Receiving(key),
                    rank,
                    peer.recv(self.key(envelope.serial), &memory, into),
                )?;
            }
            _ if let Some(carrier) = self.mailbox.carrier(key) => {
                let carrying = carrier.recv(rank, self.key(envelope.serial), into);
                self.track(Part::Receiving(key), rank, carrying.err_into())?;
            }
            (_, data) => {
                memory.write(into, data.as_deref().unwrap_or_else(|| &envelope.inline[..into.len]));
                self.mailbox.account(rank).tally.taken += 1;
            }
        }
        drop(memory);
        self.end_part(Part::Claim(key), rank);
        Ok(())
    }

    fn refuse(&self, key: usize, errand: &Errand, rank: usize, bytes: usize) {
        let (operation, limit) = (errand.to_string(), self.world.config.max_message);
        let refusal = Error::TooLarge { rank, operation, bytes, limit };
        self.mailbox.pending.borrow_mut()[key].refusal = Some(refusal.into());
    }

    fn wrong_message(&self, errand: &Errand, rank: usize, envelope: &Envelope) -> Error {
        let (&Envelope { len, tag, element, .. }, own) = (envelope, errand.element);
        let data = match element == own.code() {
            true => format!("{} × {own}", len / own.width.max(1)),
            false => format!("{len} bytes of {}", ElementType::name_of(element)),
        };
        let place = if envelope.is_on_device() { "on a GPU, " } else { "" };
        let theirs = format!("send({data} to rank {}, {place}tag {tag})", self.rank);
        Error::mismatch([self.rank, rank], [errand.to_string(), theirs])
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
                let memory = self.executor().tickets.new_memory();
                let span = memory.scratch(size_of::<Envelope>())?;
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
            outcome.map_err(|broken| broken.at(rank))?;
            let mut envelope = Envelope::zeroed();
            memory.read_into(span, bytemuck::bytes_of_mut(&mut envelope));
            self.mailbox.account(rank).is_listening = false;
            self.executor().note_progress();
            self.arrive(rank, (envelope, None))?;
            self.listen_to(rank)?;
        }
        Ok(())
    }

    /// Takes in and throws away those of a rank's messages that no receive has claimed.
    pub(super) fn discard_unclaimed(&self, rank: usize) -> Fallible {
        self.mailbox.account(rank).is_discarding = true;
        self.listen_to(rank)?;
        let unclaimed = self.mailbox.account(rank).unclaimed.drain();
        for (envelope, _) in unclaimed {
            if let Some(peer) = self.peer(rank).filter(|_| envelope.is_followed()) {
                let memory = self.executor().tickets.new_memory();
                let transfer =
                    peer.recv(self.key(envelope.serial), &memory, memory.adopt(envelope.len)?);
                self.track(Part::Discard, rank, transfer)?;
            } else if let Some(peer) = self.peer(rank).filter(|_| envelope.is_on_device()) {
                let memory = self.executor().tickets.new_memory();
                let answer =
                    peer.send(self.key(envelope.serial), &memory, memory.scratch_from(&[0])?);
                self.track(Part::Discard, rank, answer)?;
            }
        }
        Ok(())
    }
}
