//! Sending and receiving a short message at once, with no transfer.
//!
//! The frames are the ordinary ones, so the peer may take either way. Both methods decline unless the
//! connection is idle, and so they overtake nothing.

use super::connection::Connection;
use super::frame::{Frame, Header};
use super::reader::SHORT;

impl Connection {
    /// Sends `data` as an eager message. Returns false if it has done nothing.
    #[inline]
    pub fn try_send(&mut self, key: u64, data: &[u8]) -> bool {
        let len = data.len();
        if !self.is_idle(len) || !self.outgoing.charge(len) {
            return false;
        }
        let header =
            Header { frame: Frame::Eager { key, len }, len, credit: self.incoming.report_credit() };
        if let Err(error) = self.paths[0].stream.write_frame(header, data) {
            self.note_failure(0, error);
        }
        true
    }

    /// Gives `take` the next message, if that has `key` and `len` bytes and comes within so many `polls`.
    /// Returns false if it has taken no message.
    #[inline]
    pub fn try_recv(
        &mut self,
        (key, len): (u64, usize),
        polls: u32,
        take: impl FnOnce(&[u8]),
    ) -> bool {
        if !self.is_idle(len) || self.incoming.has_unexpected(key) {
            return false;
        }
        let path = &mut self.paths[0];
        let Some(reader) = &mut path.reader else { return false };
        let outcome =
            reader.take_whole(&mut path.stream, (key, len), polls, take).and_then(|credit| {
                let Some(credit) = credit else { return Ok(false) };
                self.incoming.note_taken(len);
                self.outgoing.note_credit(credit).map(|()| true)
            });
        outcome.unwrap_or_else(|error| {
            self.paths[0].reader = None;
            self.note_failure(0, error);
            false
        })
    }

    #[inline]
    fn is_idle(&self, len: usize) -> bool {
        len <= SHORT
            && self.streams() > 0
            && !self.has_stopped_writing
            && !self.wants_input()
            && !self.has_output()
    }
}
