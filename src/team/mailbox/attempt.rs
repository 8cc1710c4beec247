//! Short messages between shared-memory peers, tried within the call: no request, no task, no allocation.

use bytemuck::bytes_of;

use super::account::Envelope;
use super::exchange::ENVELOPES;
use super::{P2pCall, RecvTarget};
use crate::buffer::{CallerBuffers, Regions, Span};
use crate::call::OperationKind;
use crate::team::Team;
use crate::transport::shm::Channel;

impl Team {
    /// Returns whether the point-to-point call is done, looking for its message `spins` times. If not, it must be
    /// [dispatched](Self::dispatch) next, and says whether its sending half is still to do.
    #[inline]
    pub fn attempt_p2p_call(
        &self,
        p2p_call: &mut P2pCall,
        memory: &CallerBuffers,
        spins: u32,
    ) -> bool {
        if self.group.has_fault()
            || self.timeline.is_recorded()
            || p2p_call.peers().any(|rank| rank >= self.size())
        {
            return false;
        }
        let mut bytes = 0;
        if let Some((rank, data)) = p2p_call.send {
            p2p_call.is_sent = self.attempt_send(p2p_call, rank, memory, data).is_some();
            if !p2p_call.is_sent {
                return false;
            }
            bytes = data.len;
        }
        if let Some((rank, receipt)) = p2p_call.recv {
            let RecvTarget::Into(into) = receipt else { return false };
            if self.attempt_recv(p2p_call, rank, (memory, into), spins).is_none() {
                return false;
            }
            bytes = bytes.max(into.len);
        }
        self.counters.count_call(OperationKind::Named(p2p_call.name()), bytes);
        true
    }

    #[inline(always)]
    fn attempt_send(
        &self,
        p2p_call: &P2pCall,
        rank: usize,
        memory: &CallerBuffers,
        data: Span,
    ) -> Option<()> {
        let channel = self.peer(rank)?.shm_channel()?;
        let mut account = self.mailbox.account(rank);
        let envelope = Envelope::new(p2p_call, account.tally.sent + 1, data.len);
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
        p2p_call: &P2pCall,
        rank: usize,
        (memory, into): (&CallerBuffers, Span),
        spins: u32,
    ) -> Option<()> {
        let (channel, key) = (self.peer(rank)?.shm_channel()?, self.key(ENVELOPES));
        let mut account = self.mailbox.account(rank);
        if into.len > Channel::SHORT || !account.is_quiet(p2p_call.tag) || !channel.is_quiet(key) {
            return None;
        }
        let fill = |data: &[u8]| {
            // SAFETY: the length is right, and the bytes are not the caller's.
            (data.len() == into.len).then(|| unsafe { memory.fill(into, data.as_ptr()) })
        };
        let messages = channel.look((0, key), spins, |letter| {
            let (envelope, data) = Envelope::open(letter)?;
            if envelope.tag != p2p_call.tag || !envelope.fits(p2p_call, into.len) {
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
