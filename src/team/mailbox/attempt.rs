//! Short messages between neighbours, tried within the call: no ticket, no task, no allocation.

use bytemuck::bytes_of;

use super::account::Envelope;
use super::exchange::ENVELOPES;
use super::{Errand, Receipt};
use crate::buffer::{AtHand, Regions, Span};
use crate::shm::Channel;
use crate::team::{Team, Verb};

impl Team {
    /// Returns whether the errand is done, looking for its message `spins` times. If not, it must be
    /// [dispatched](Self::dispatch) next, and says whether its sending half is still to do.
    #[inline]
    pub fn attempt_errand(&self, errand: &mut Errand, memory: &AtHand, spins: u32) -> bool {
        if self.health.has_fault()
            || self.world.trace.is_some()
            || errand.peers().any(|rank| rank >= self.size())
        {
            return false;
        }
        let mut bytes = 0;
        if let Some((rank, data)) = errand.send {
            errand.is_sent = self.attempt_send(errand, rank, memory, data).is_some();
            if !errand.is_sent {
                return false;
            }
            bytes = data.len;
        }
        if let Some((rank, receipt)) = errand.recv {
            let Receipt::Into(into) = receipt else { return false };
            if self.attempt_recv(errand, rank, (memory, into), spins).is_none() {
                return false;
            }
            bytes = bytes.max(into.len);
        }
        self.count_call(Verb::Named(errand.name()), bytes);
        true
    }

    #[inline(always)]
    fn attempt_send(
        &self,
        errand: &Errand,
        rank: usize,
        memory: &AtHand,
        data: Span,
    ) -> Option<()> {
        let channel = self.peer(rank)?.channel()?;
        let mut account = self.mailbox.account(rank);
        let envelope = Envelope::new(errand, account.tally.sent + 1, data.len);
        // SAFETY: it is the caller's input, and the call has not returned.
        let (data, key) = (unsafe { memory.bytes(data) }, self.key(ENVELOPES));
        let has_gone = match envelope.is_followed() {
            true => channel.send_at_once([
                (key, [&[], bytes_of(&envelope)]),
                (self.key(envelope.serial), [data, &[]]),
            ]),
            false => channel.send_at_once([(key, [data, bytes_of(&envelope)])]),
        };
        has_gone.then(|| account.tally.sent += 1)
    }

    /// Takes nothing unless the next message is the right one. The task finds what is wrong with it.
    #[inline(always)]
    fn attempt_recv(
        &self,
        errand: &Errand,
        rank: usize,
        (memory, into): (&AtHand, Span),
        spins: u32,
    ) -> Option<()> {
        let (channel, key) = (self.peer(rank)?.channel()?, self.key(ENVELOPES));
        let mut account = self.mailbox.account(rank);
        if into.len > Channel::SHORT || !account.is_quiet(errand.tag) || !channel.is_quiet(key) {
            return None;
        }
        let fill = |data: &[u8]| {
            // SAFETY: the length is right, and the bytes are not the caller's.
            (data.len() == into.len).then(|| unsafe { memory.fill(into, data.as_ptr()) })
        };
        let messages = channel.look((0, key), spins, |letter| {
            let (envelope, data) = Envelope::open(letter)?;
            if envelope.tag != errand.tag || !envelope.fits(errand, into.len) {
                return None;
            }
            match envelope.is_followed() {
                true => channel.look((1, self.key(envelope.serial)), spins, fill).map(|()| 2),
                false => fill(data).map(|()| 1),
            }
        })?;
        channel.pass_over(messages).then(|| account.count_taken_at_once())
    }
}
