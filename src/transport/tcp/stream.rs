//! One socket as a stream of bytes, plain or encrypted, and the frame that is being written to it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use super::buffer::Buffer;
use super::frame::{HEADER, Header};
use super::outgoing::Piece;
use super::readiness::{Direction, Readiness};
use crate::bootstrap::DataStream;
use crate::buffer::{Regions, Span};
use crate::control::Cipher;
use crate::os::{self, CloseOnFork};

/// Data up to this length is copied behind its header, which costs less than a vectored write or a
/// record of its own.
const COPIED: usize = 2 << 10;
/// How much ciphertext one read may bring.
const RECORDS: usize = 4 * (Cipher::LONGEST_PLAINTEXT + Cipher::OVERHEAD);
/// Room for the headers and tags of the records in one read.
const SLACK: usize = 256;
/// How much a socket may hold beside what is on the wire. A short message waits behind that much, and
/// a stream on a slow interface cannot take more than its share.
const UNSENT: i32 = 256 << 10;

pub(super) struct Stream {
    socket: Socket,
    cipher: Option<Cipher>,
    /// The name of the interface, for errors.
    pub interface: String,
    /// The ciphertext that has been read and not yet decrypted.
    records: Buffer,
    /// The frame that is being written is what is left in `output`, and then `in_place` of `piece`.
    output: Buffer,
    in_place: Span,
    piece: Option<Piece>,
}

impl Stream {
    pub fn new(
        DataStream { socket, cipher, interface }: DataStream,
        readiness: Rc<Readiness>,
    ) -> Stream {
        readiness.admit(socket.as_fd());
        // A stream works without the option, and a sandbox may lack it.
        let _ = os::tcp::limit_unsent_bytes(socket.as_fd(), UNSENT);
        let (records, output) = Default::default();
        let socket = Socket { descriptor: socket, readiness, received: 0 };
        Stream { socket, cipher, interface, records, output, in_place: Span::EMPTY, piece: None }
    }

    pub fn is_encrypted(&self) -> bool {
        self.cipher.is_some()
    }

    #[inline]
    pub fn is_writing(&self) -> bool {
        !self.output.is_empty() || !self.in_place.is_empty()
    }

    /// Makes a frame the next to be written. The stream must not be writing another.
    #[inline]
    pub fn begin_frame(&mut self, header: Header, piece: Option<Piece>) {
        // SAFETY: a send's data has been written, and nothing moves it during this call.
        let data = piece.as_ref().map_or(&[][..], |it| unsafe { it.memory.bytes(it.span) });
        let rest = self.put(header, data).len();
        self.in_place = piece.as_ref().map_or(Span::EMPTY, |it| it.span.slice(0..rest));
        self.piece = piece;
    }

    /// Writes a frame at once. What the socket does not take is copied, to be written later.
    #[inline(always)]
    pub fn write_frame(&mut self, header: Header, data: &[u8]) -> io::Result<()> {
        let rest = self.put(header, data);
        let count = self.socket.write([self.output.bytes(), rest])?;
        let of_rest = count - self.output.consume(count);
        if of_rest < rest.len() {
            self.output.append(&rest[of_rest..]);
        }
        Ok(())
    }

    /// Puts a frame into the output. Returns its data if that is to be written from where it lies.
    #[inline]
    fn put<'a>(&mut self, header: Header, data: &'a [u8]) -> &'a [u8] {
        let (copied, rest) = if data.len() <= COPIED { (data, &[][..]) } else { (&[][..], data) };
        let Some(cipher) = &mut self.cipher else {
            self.output.append(&header.encode());
            self.output.append(copied);
            return rest;
        };
        let mut first = [0; HEADER + COPIED];
        first[..HEADER].copy_from_slice(&header.encode());
        first[HEADER..][..copied.len()].copy_from_slice(copied);
        let first = &first[..HEADER + copied.len()];
        for plain in [first].into_iter().chain(rest.chunks(Cipher::LONGEST_PLAINTEXT)) {
            let len = cipher.seal(plain, self.output.room(plain.len() + Cipher::OVERHEAD));
            self.output.fill(len);
        }
        &[]
    }

    /// Writes as much of the frame as the socket takes, and returns how much that was.
    #[inline(always)]
    pub fn write(&mut self) -> io::Result<usize> {
        let front = self.output.bytes();
        // SAFETY: as in `begin_frame`.
        let back =
            self.piece.as_ref().map_or(&[][..], |it| unsafe { it.memory.bytes(self.in_place) });
        let count = self.socket.write([front, back])?;
        self.in_place.take(count - self.output.consume(count));
        Ok(count)
    }

    /// The piece whose frame has just been written to its end.
    #[inline]
    pub fn take_written(&mut self) -> Option<Piece> {
        if self.is_writing() { None } else { self.piece.take() }
    }

    /// Stops using the memory of that `send`. The rest of its frame is written from a copy.
    #[inline]
    pub fn let_go_of(&mut self, send: usize) {
        if let Some(Piece { memory, .. }) = self.piece.take_if(|piece| piece.send == send) {
            // SAFETY: as in `begin_frame`.
            self.output.append(unsafe { memory.bytes(self.in_place) });
            self.in_place = Span::EMPTY;
        }
    }

    /// Drops the unwritten frame, and makes the peer read the end of the stream.
    pub fn stop_writing(&mut self) {
        (self.output, self.in_place, self.piece) = (Buffer::default(), Span::EMPTY, None);
        os::socket::shut_down_writing(&self.socket.descriptor);
    }

    /// Whether the peer's kernel has acknowledged all that was written.
    pub fn is_acknowledged(&self) -> bool {
        os::tcp::unacknowledged_bytes(self.socket.descriptor.as_fd()).is_ok_and(|count| count == 0)
    }

    /// Reads the next bytes into `place`, and those that follow into `buffer`. A plain stream reads at
    /// most `ahead` bytes into `buffer`, and an encrypted one may put all that it reads there.
    ///
    /// Returns how many bytes went to `place`, or `None` if nothing has arrived.
    #[inline(always)]
    pub fn read(
        &mut self,
        place: &mut [u8],
        buffer: &mut Buffer,
        ahead: usize,
    ) -> io::Result<Option<usize>> {
        let Some(cipher) = &mut self.cipher else { return self.socket.read(place, buffer, ahead) };
        let records = &mut self.records;
        let len = Cipher::record_len(records.bytes())?.unwrap_or(Cipher::HEADER);
        if let missing @ 1.. = len.saturating_sub(records.bytes().len()) {
            // Reading no further than is needed keeps the buffer small for a peer with short messages.
            let wanted = (place.len() + ahead).saturating_sub(records.bytes().len());
            return self.socket.read(&mut [], records, missing.max(wanted.min(RECORDS)) + SLACK);
        }
        let (record, room) = (&records.bytes()[..len], len - Cipher::HEADER);
        let placed = match place.get_mut(..room) {
            Some(place) => cipher.open(record, place)?,
            None => {
                let count = cipher.open(record, buffer.room(room))?;
                buffer.fill(count);
                0
            }
        };
        records.consume(len);
        Ok(Some(placed))
    }

    /// Counts the bytes that have arrived.
    #[inline]
    pub fn received(&self) -> u64 {
        self.socket.received
    }
}

struct Socket {
    descriptor: CloseOnFork<OwnedFd>,
    readiness: Rc<Readiness>,
    received: u64,
}

// A system call makes the processor mispredict every return that follows, so all from the engine's pass
// down to here is inlined.
impl Socket {
    #[inline(always)]
    fn read(
        &mut self,
        place: &mut [u8],
        buffer: &mut Buffer,
        ahead: usize,
    ) -> io::Result<Option<usize>> {
        let (socket, parts) = (self.descriptor.as_fd(), [&mut *place, buffer.room(ahead)]);
        let count = match self.readiness.call(
            socket,
            Direction::Read,
            #[inline(always)]
            || os::tcp::read(socket, parts),
        )? {
            None => return Ok(None),
            Some(0) => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it was closed")),
            Some(count) => count,
        };
        self.received += count as u64;
        buffer.fill(count.saturating_sub(place.len()));
        Ok(Some(count.min(place.len())))
    }

    #[inline(always)]
    fn write(&self, parts: [&[u8]; 2]) -> io::Result<usize> {
        let socket = self.descriptor.as_fd();
        Ok(self
            .readiness
            .call(
                socket,
                Direction::Write,
                #[inline(always)]
                || os::tcp::write(socket, parts),
            )?
            .unwrap_or(0))
    }
}
