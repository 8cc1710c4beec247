//! Sending and receiving one tagged message.
//!
//! Each message is announced by an envelope, and one sender's envelopes arrive in order. Matching
//! them here, not in a backend, makes a wrong type or length an error instead of a hang, and lets a
//! receiver learn a length that it does not know.

use std::rc::Rc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{OptionFuture, try_join};

use super::account::{Envelope, INLINE};
use super::{Errand, Receipt};
use crate::buffer::{Memory, Span};
use crate::engine::Made;
use crate::error::{Error, Fallible, Result};
use crate::sys::digest;
use crate::team::{ElementType, Team};
use crate::transport::Wire;

/// Envelopes go under this serial number, which no message has.
const ENVELOPES: u64 = 0;

impl Team {
    /// Starts the errand's halves at once, and returns what finishes them.
    pub(super) fn exchange(
        self: &Rc<Self>,
        errand: Errand,
        memory: Rc<Memory>,
    ) -> impl Future<Output = Fallible<Made>> + use<> {
        let sent = errand.send.map(|(rank, data)| self.send(&errand, rank, data, &memory));
        let received =
            errand.recv.map(|(rank, receipt)| self.receive(errand, rank, receipt, memory));
        async move {
            let sent = OptionFuture::from(sent).map(Option::transpose);
            let received = OptionFuture::from(received).map(Option::transpose);
            let (sent, received) = try_join(sent, received).await?;
            let made = received.or(sent).filter(|_| errand.is_unsized);
            Ok(made.map(|made| Box::new(made) as _))
        }
    }

    fn key(&self, serial: u64) -> u64 {
        digest::chain(!self.id, serial)
    }

    fn too_large(&self, errand: &Errand, rank: usize, bytes: usize) -> Error {
        Error::TooLarge {
            rank,
            operation: errand.to_string(),
            bytes,
            limit: self.world.config.max_message,
        }
    }

    fn send(
        &self,
        errand: &Errand,
        rank: usize,
        data: Span,
        memory: &Rc<Memory>,
    ) -> impl Future<Output = Fallible<Result<Bytes>>> + use<> {
        let mut account = self.mailbox.account(rank);
        account.tally.sent += 1;
        // Its envelope still goes, so that the receiver is refused too and does not wait.
        let is_too_large = errand.is_unsized && data.len > self.world.config.max_message;
        let refusal = is_too_large.then(|| self.too_large(errand, self.rank, data.len));
        let serial = if is_too_large { 0 } else { account.tally.sent };
        let (tag, element) = (errand.tag, errand.element.code());
        let mut envelope = Envelope { tag, element, len: data.len, serial, inline: [0; INLINE] };
        if data.len <= INLINE {
            memory.read_into(data, &mut envelope.inline[..data.len]);
        }
        let follows = data.len > INLINE && !is_too_large;
        let transfers = match self.peer(rank) {
            Some(peer) => memory.scratch_from(bytemuck::bytes_of(&envelope)).map(|envelope| {
                let first = peer.send(self.key(ENVELOPES), memory, envelope);
                [Some(first), follows.then(|| peer.send(self.key(serial), memory, data))]
            }),
            None => {
                account.arrive((envelope, follows.then(|| memory.read(data))));
                Ok([None, None])
            }
        };
        async move {
            for transfer in transfers?.into_iter().flatten() {
                transfer.await.map_err(|broken| broken.at(rank))?;
            }
            Ok(refusal.map_or(Ok(Bytes::new()), Err))
        }
    }

    fn receive(
        self: &Rc<Self>,
        errand: Errand,
        rank: usize,
        receipt: Receipt,
        memory: Rc<Memory>,
    ) -> impl Future<Output = Fallible<Result<Bytes>>> + use<> {
        let letter = self.mailbox.account(rank).claim(errand.tag);
        self.listen_to(rank);
        let team = self.clone();
        async move {
            let (envelope, own_data) = letter.await.expect("an account outlives its claims");
            let into = match receipt {
                Receipt::Whatever if envelope.serial == 0 => {
                    team.mailbox.account(rank).tally.taken += 1;
                    return Ok(Err(team.too_large(&errand, rank, envelope.len)));
                }
                Receipt::Whatever if envelope.len <= team.world.config.max_message => {
                    memory.adopt(envelope.len)?
                }
                Receipt::Whatever => Span::EMPTY,
                Receipt::Into(span) => span,
            };
            if (envelope.element, envelope.len) != (errand.element.code(), into.len)
                || envelope.serial == 0
            {
                return Err(team.wrong_message(&errand, rank, &envelope).into());
            }
            match (team.peer(rank), own_data) {
                (_, Some(data)) => memory.write(into, &data),
                (Some(peer), _) if into.len > INLINE => {
                    let transfer = peer.recv(team.key(envelope.serial), &memory, into);
                    transfer.await.map_err(|broken| broken.at(rank))?;
                }
                _ => memory.write(into, &envelope.inline[..into.len]),
            }
            team.mailbox.account(rank).tally.taken += 1;
            Ok(Ok(if errand.is_unsized { memory.disown(into).into() } else { Bytes::new() }))
        }
    }

    fn wrong_message(&self, errand: &Errand, rank: usize, envelope: &Envelope) -> Error {
        let (&Envelope { len, tag, element, .. }, own) = (envelope, errand.element);
        let data = match element == own.code() {
            true => format!("{} × {own}", len / own.width.max(1)),
            false => format!("{len} bytes of {}", ElementType::name_of(element)),
        };
        let theirs = format!("send({data} to rank {}, tag {tag})", self.rank);
        Error::mismatch([self.rank, rank], [errand.to_string(), theirs])
    }

    /// Takes in a rank's envelopes for as long as a receive waits for one.
    fn listen_to(self: &Rc<Self>, rank: usize) {
        let mut account = self.mailbox.account(rank);
        let Some(peer) =
            self.peer(rank).filter(|_| account.wants_envelopes() && !account.is_listening)
        else {
            return;
        };
        account.is_listening = true;
        let (team, peer) = (self.clone(), peer.clone());
        let listening = async move {
            let memory = team.executor().tickets.new_memory();
            let span = memory.scratch(size_of::<Envelope>())?;
            while team.mailbox.account(rank).wants_envelopes() {
                peer.recv(team.key(ENVELOPES), &memory, span)
                    .await
                    .map_err(|broken| broken.at(rank))?;
                let mut envelope: Envelope = bytemuck::Zeroable::zeroed();
                memory.read_into(span, bytemuck::bytes_of_mut(&mut envelope));
                team.mailbox.account(rank).arrive((envelope, None));
                team.executor().note_progress();
            }
            team.mailbox.account(rank).is_listening = false;
            Ok(None)
        };
        self.run_aside(listening);
    }

    /// Takes in and throws away those of a rank's messages that no receive has claimed.
    pub(super) fn discard_unclaimed(self: &Rc<Self>, rank: usize) {
        self.mailbox.account(rank).is_discarding = true;
        self.listen_to(rank);
        while let Some((envelope, _)) = self.mailbox.account(rank).unclaimed.pop_any() {
            let Envelope { len, serial, .. } = envelope;
            let Some(peer) = self.peer(rank).filter(|_| len > INLINE && serial != 0).cloned()
            else {
                continue;
            };
            let (team, memory) = (self.clone(), self.executor().tickets.new_memory());
            self.mailbox.discards.update(|count| count + 1);
            self.run_aside(async move {
                // If the sender is gone by now, so much the better.
                let _ = peer.recv(team.key(serial), &memory, memory.adopt(len)?).await;
                team.mailbox.discards.update(|count| count - 1);
                Ok(None)
            });
        }
    }

    /// Runs work that belongs to no errand.
    fn run_aside(&self, work: impl Future<Output = Fallible<Made>> + 'static) {
        self.mailbox.futures.borrow().push(work.map(|outcome| (None, outcome)).boxed_local());
        self.executor().note_progress();
    }
}
