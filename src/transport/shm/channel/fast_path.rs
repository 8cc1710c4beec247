//! The fast path: short messages that pass inside the user's call, without a transfer. It may be taken
//! only while no earlier message waits, so that the order is kept.

use super::matching::PacketKind;
use super::protocol::Channel;
use crate::transport::shm::ring::{PACKET, PAIR_BUFFER};

impl Channel {
    /// The longest message that can be sent eagerly, if this rank holds a pair buffer.
    pub const LONGEST_EAGER: usize = PAIR_BUFFER;
    /// The longest message that is always sent eagerly.
    pub const ALWAYS_EAGER: usize = PACKET;

    /// Sends all of these messages, each under its key and in two parts, or else none. Only the last
    /// may be longer than a few words.
    #[inline(always)]
    pub fn try_send<const N: usize>(&self, messages: [(u64, [&[u8]; 2]); N]) -> bool {
        let len = |[front, back]: [&[u8]; 2]| front.len() + back.len();
        if !self.state.borrow().runnable.is_empty()
            || !self.ring.is_ready(N, len(messages[N - 1].1))
        {
            return false;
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
        self.ring.wake_peer();
        true
    }

    /// Whether the next message under `key` is still in the ring, and no transfer waits for it.
    #[inline(always)]
    pub fn is_next_in_ring(&self, key: u64) -> bool {
        let state = self.state.borrow();
        !state.unexpected.has(key) && !state.posted.has(key)
    }

    /// Gives `read` the message that comes `ahead` places after the next, if it is eager, has this
    /// key and comes within `spins` polls. The messages before it must be eager too.
    #[inline(always)]
    pub fn peek<T>(
        &self,
        (ahead, key): (u64, u64),
        mut spins: u32,
        read: impl FnOnce(&[u8]) -> Option<T>,
    ) -> Option<T> {
        loop {
            if let Some((header, data)) = self.ring.peek(ahead).ok()? {
                let is_wanted = header.kind == PacketKind::Eager as u16 && header.word == key;
                // SAFETY: the ring checked the length, and the sender leaves the data alone.
                let data = unsafe { std::slice::from_raw_parts(data, header.len as usize) };
                return if is_wanted { read(data) } else { None };
            }
            spins = spins.checked_sub(1)?;
            std::hint::spin_loop();
        }
    }

    /// Removes that many eager messages, which [`peek`](Self::peek) has shown.
    #[inline(always)]
    pub fn consume(&self, messages: usize) -> bool {
        let has_passed = self.ring.consume(messages).is_ok();
        self.ring.wake_peer();
        has_passed
    }
}
