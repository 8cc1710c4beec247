//! Framing. A frame is a 32-bit little-endian length, then a value in postcard's encoding. Over TCP,
//! each frame is cut into the records of a [`Cipher`].

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::cipher::Cipher;
use crate::os::{self, CloseOnFork};

/// The length of the longest frame, which is the member list of the largest job.
const LONGEST_FRAME: usize = 64 << 20;

/// A Unix or TCP stream that carries frames. It never reads beyond the frame that it returns.
pub(crate) struct Socket {
    stream: CloseOnFork<AsyncFd<OwnedFd>>,
    cipher: Option<Box<Mutex<Cipher>>>,
}

impl Socket {
    /// `stream` must be non-blocking.
    pub(super) fn new(stream: impl Into<OwnedFd>) -> io::Result<Socket> {
        // SAFETY: the descriptor is owned, and never replaced.
        let stream = CloseOnFork::new(unsafe { AsyncFd::register(stream.into()) }?);
        Ok(Socket { stream, cipher: None })
    }

    /// Encrypts all frames from now on.
    pub(super) fn encrypt(&mut self, cipher: Cipher) {
        self.cipher = Some(Box::new(cipher.into()));
    }

    /// Takes the socket out of tokio's hands, for a caller that goes on with the same cipher.
    pub fn into_parts(self) -> (CloseOnFork<OwnedFd>, Option<Cipher>) {
        (self.stream.map(AsyncFd::into_inner), self.cipher.map(|it| it.into_inner()))
    }

    /// The address of this end of a TCP socket.
    pub fn local_ip(&self) -> io::Result<IpAddr> {
        Ok(os::socket::local_address(self)?.ip().to_canonical())
    }

    pub async fn send(&self, value: &impl Serialize) -> io::Result<()> {
        self.write_all(&self.seal(frame(value))).await
    }

    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        decode(&self.read_frame(&mut Vec::new()).await?)
    }

    /// Ends the stream, and waits until the other end has ended it too, and so has read all.
    pub async fn close(self) {
        os::socket::shut_down_writing(&self);
        while self.read_array::<4096>().await.is_ok() {}
    }

    /// The bytes to write for `frame`. They must be written in the order of the calls.
    pub(super) fn seal(&self, frame: Vec<u8>) -> Vec<u8> {
        let Some(cipher) = &self.cipher else { return frame };
        let (mut cipher, chunks) = (cipher.lock(), frame.chunks(Cipher::LONGEST_PLAINTEXT));
        let mut records = vec![0; frame.len() + chunks.len() * Cipher::OVERHEAD];
        chunks.fold(0, |filled, chunk| filled + cipher.seal(chunk, &mut records[filled..]));
        records
    }

    /// Returns the next frame without its length, and adds to `descriptors` those sent with it.
    pub(super) async fn read_frame(&self, descriptors: &mut Vec<OwnedFd>) -> io::Result<Vec<u8>> {
        if let Some(cipher) = &self.cipher {
            return self.read_sealed_frame(cipher).await;
        }
        let mut len = [0; 4];
        self.read_exact(&mut len, descriptors).await?;
        let len = checked_len(len)?;
        // The buffer grows with what has arrived, so a false length cannot make it large.
        let mut bytes = Vec::new();
        while bytes.len() < len {
            let filled = bytes.len();
            bytes.resize(len.min(2 * filled + 4096), 0);
            self.read_exact(&mut bytes[filled..], descriptors).await?;
        }
        Ok(bytes)
    }

    async fn read_sealed_frame(&self, cipher: &Mutex<Cipher>) -> io::Result<Vec<u8>> {
        let mut frame = Vec::new();
        loop {
            let mut record = self.read_array::<{ Cipher::HEADER }>().await?.to_vec();
            record.resize(Cipher::record_len(&record)?.expect("the header is whole"), 0);
            self.read_exact(&mut record[Cipher::HEADER..], &mut Vec::new()).await?;
            let filled = frame.len();
            frame.resize(filled + record.len(), 0);
            let added = cipher.lock().open(&record, &mut frame[filled..])?;
            frame.truncate(filled + added);
            if let Some((&len, bytes)) = frame.split_first_chunk()
                && bytes.len() >= checked_len(len)?
            {
                return Ok(frame.split_off(len.len()));
            }
        }
    }

    pub(super) async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let written = self.when_writable(|| os::socket::write(self, bytes, &[])).await?;
            bytes = &bytes[written..];
        }
        Ok(())
    }

    /// Calls `write` whenever the socket has room, until the result is not `WouldBlock`.
    pub(super) async fn when_writable<T>(
        &self,
        mut write: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        self.stream.async_io(Interest::WRITABLE, |_| write()).await
    }

    pub(super) async fn read_array<const N: usize>(&self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes, &mut Vec::new()).await?;
        Ok(bytes)
    }

    async fn read_exact(&self, mut into: &mut [u8], passed: &mut Vec<OwnedFd>) -> io::Result<()> {
        while !into.is_empty() {
            let read = |socket: &OwnedFd| os::socket::read(socket, into, passed);
            match self.stream.async_io(Interest::READABLE, read).await? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => into = &mut into[count..],
            }
        }
        Ok(())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

fn checked_len(len: [u8; 4]) -> io::Result<usize> {
    Some(u32::from_le_bytes(len) as usize)
        .filter(|&len| len <= LONGEST_FRAME)
        .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "a message is too long"))
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

pub(crate) fn frame(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(value, vec![0; 4]).expect("our messages can be encoded");
    let len = bytes.len() as u32 - 4;
    bytes[..4].copy_from_slice(&len.to_le_bytes());
    bytes
}
