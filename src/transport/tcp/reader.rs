//! Parsing the frames of one stream, and putting their data in its place.

use std::io;
use std::ops::Range;

use super::buffer::Buffer;
use super::frame::{Frame, HEADER, Header, violation};
use super::incoming::Incoming;
use super::outgoing::Outgoing;
use super::stream::Stream;

/// A frame with up to this much data takes one system call and a copy. The rest of a longer one is read
/// straight into its place.
pub(super) const SHORT: usize = 32 << 10;
/// How much a read asks for when the next frame is unknown.
const READ_AHEAD: usize = HEADER + SHORT;

#[derive(Default)]
pub(super) struct Reader {
    buffer: Buffer,
    /// The serial number of the message whose data comes next, and the range of it that does.
    serial: u64,
    range: Range<usize>,
    /// Set while a part of a probe has come on this stream, to the number of its parts.
    pub probe: Option<usize>,
}

impl Reader {
    /// Handles one header, or makes one copy or one read. Returns false if that must wait.
    #[inline(always)]
    pub fn step(
        &mut self,
        stream: &mut Stream,
        incoming: &mut Incoming,
        outgoing: &mut Outgoing,
    ) -> io::Result<bool> {
        if !self.range.is_empty() {
            return self.read_data(stream, incoming);
        }
        let Some(&bytes) = self.buffer.bytes().first_chunk() else {
            return Ok(stream.read(&mut [], &mut self.buffer, READ_AHEAD)?.is_some());
        };
        let Header { frame, len, credit } = Header::decode(bytes)?;
        outgoing.note_credit(credit)?;
        match frame {
            Frame::Eager { key, len: whole } => {
                (self.serial, self.range) = (incoming.open(key, whole, true)?, 0..len)
            }
            Frame::Rts { key, len } => _ = incoming.open(key, len, false)?,
            Frame::Cts { serial } => outgoing.clear(serial),
            Frame::Fragment { serial, .. } if !incoming.has_opened(serial) => return Ok(false),
            Frame::Fragment { serial, offset } => {
                let end = offset.checked_add(len).ok_or_else(|| violation("a wild offset"))?;
                (self.serial, self.range) = (serial, offset..end);
            }
            Frame::Credit => {}
            Frame::Probe { streams } => self.probe = Some(streams),
        }
        self.buffer.consume(HEADER);
        Ok(true)
    }

    /// If the next frame is a whole message with that `key` and `len`, this gives its data to `take`
    /// and returns its credit. It gives up after so many `polls` that bring nothing.
    #[inline(always)]
    pub fn take_whole(
        &mut self,
        stream: &mut Stream,
        (key, len): (u64, usize),
        mut polls: u32,
        take: impl FnOnce(&[u8]),
    ) -> io::Result<Option<u64>> {
        while self.range.is_empty() && polls > 0 {
            if let Some((&bytes, rest)) = self.buffer.bytes().split_first_chunk() {
                let header = Header::decode(bytes)?;
                if header.frame != (Frame::Eager { key, len }) || header.len != len {
                    break;
                }
                if let Some(data) = rest.get(..len) {
                    take(data);
                    self.buffer.consume(HEADER + len);
                    return Ok(Some(header.credit));
                }
            }
            polls -= u32::from(stream.read(&mut [], &mut self.buffer, READ_AHEAD)?.is_none());
        }
        Ok(None)
    }

    #[inline]
    fn read_data(&mut self, stream: &mut Stream, incoming: &mut Incoming) -> io::Result<bool> {
        let place = incoming.place_of(self.serial, self.range.clone())?;
        let count = if self.buffer.is_empty() {
            // Reading the next header too saves a system call, but more of that frame would cost a copy.
            let ahead = if place.is_some() { HEADER } else { READ_AHEAD };
            match stream.read(place.unwrap_or_default(), &mut self.buffer, ahead)? {
                Some(count) => count,
                None => return Ok(false),
            }
        } else {
            let count = self.range.len().min(self.buffer.bytes().len());
            if let Some(place) = place {
                place[..count].copy_from_slice(&self.buffer.bytes()[..count]);
            }
            self.buffer.consume(count);
            count
        };
        self.range.start += count;
        incoming.note_arrival(self.serial, count);
        Ok(true)
    }
}
