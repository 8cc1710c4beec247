//! The fast path: short messages that pass inside the user's call, without a transfer. It may be taken
//! only while no earlier message waits, so that the order is kept.

use super::matching::PacketKind;
use super::protocol::Channel;
use crate::transport::shm::ring::{PACKET, PAIR_BUFFER, SLOTS};

impl Channel {
    /// The most packets that the ring holds.
    pub const SLOTS: usize = SLOTS;
    /// The longest message that can be sent eagerly, if this rank holds a pair buffer.
    pub const LONGEST_EAGER: usize = PAIR_BUFFER;
    /// The longest message that is always sent eagerly.
    pub const ALWAYS_EAGER: usize = PACKET;

    /// Sends all of these messages, each under its key and in two parts, or else none. Only the last
    /// may be longer than a few words. If the ring is full, it looks again for as long as `wait` says.
    #[inline(always)]
    pub fn try_send<const N: usize>(
        &self,
        messages: [(u64, [&[u8]; 2]); N],
        mut wait: impl FnMut() -> bool,
    ) -> bool {
        let len = |[front, back]: [&[u8]; 2]| front.len() + back.len();
        let slots = self.ring.slots_for(len(messages[N - 1].1)).map(|last| N - 1 + last);
        let Some(slots) = slots.filter(|_| self.state.borrow().runnable.is_empty()) else {
            return false;
        };
        while !self.ring.room(slots).is_ok_and(|room| room >= slots) {
            if !wait() {
                return false;
            }
        }
        for (key, parts @ [front, back]) in messages {
            // SAFETY: `write` gives room for both parts.
            let fill = |room: *mut u8| unsafe {
                room.copy_from_nonoverlapping(front.as_ptr(), front.len());
                room.add(front.len()).copy_from_nonoverlapping(back.as_ptr(), back.len());
            };
            let written = self.ring.write(PacketKind::Eager as u16, key, len(parts), fill);
            written.expect("a ring that is ready needs no more memory");
        }
        true
    }

    /// Must follow [`try_send`](Self::try_send). It stalls until the packets' lines are this core's,
    /// so a rank that also receives should look for its own message first.
    #[inline(always)]
    pub fn wake_receiver(&self) {
        self.ring.wake_peer();
    }

    /// Whether the next message under `key` is still in the ring, and no transfer waits for it.
    #[inline(always)]
    pub fn is_next_in_ring(&self, key: u64) -> bool {
        let state = self.state.borrow();
        !state.unexpected.has(key) && !state.posted.has(key)
    }

    /// Gives `read` the message that comes `ahead` slots after the next, if it is eager, has this key
    /// and comes before `wait` gives up. Also returns the number of slots that the message takes.
    #[inline(always)]
    pub fn peek<T>(
        &self,
        (ahead, key): (u64, u64),
        mut wait: impl FnMut() -> bool,
        read: impl FnOnce(&[u8]) -> Option<T>,
    ) -> Option<(T, usize)> {
        loop {
            if let Some((header, data)) = self.ring.peek(ahead).ok()? {
                let is_wanted = header.kind == PacketKind::Eager as u16 && header.word == key;
                // SAFETY: the ring checked the length, and the sender leaves the data alone.
                let data = unsafe { std::slice::from_raw_parts(data, header.len as usize) };
                return Some((is_wanted.then(|| read(data))??, header.slots.into()));
            }
            wait().then_some(())?;
        }
    }

    /// Frees the slots of messages that [`peek`](Self::peek) has shown.
    #[inline(always)]
    pub fn consume(&self, slots: usize) -> bool {
        self.ring.consume(slots).map(|is_shown| is_shown.then(|| self.ring.wake_peer())).is_ok()
    }
}
