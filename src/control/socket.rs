//! Framing. A frame is a 32-bit little-endian length, then a value in postcard's encoding.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::os::{self, CloseOnFork};

/// The length of the longest frame, which is the member list of the largest job.
const LONGEST_FRAME: usize = 64 << 20;

/// A Unix or TCP stream that carries frames.
pub(crate) struct Socket(CloseOnFork<AsyncFd<OwnedFd>>);

impl Socket {
    /// `stream` must be non-blocking.
    pub(super) fn new(stream: impl Into<OwnedFd>) -> io::Result<Socket> {
        // SAFETY: the descriptor is owned, and never replaced.
        Ok(Socket(CloseOnFork::new(unsafe { AsyncFd::register(stream.into()) }?)))
    }

    pub async fn send(&self, value: &impl Serialize) -> io::Result<()> {
        self.write_all(&frame(value)).await
    }

    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        decode(&self.read_frame(&mut Vec::new()).await?)
    }

    /// Returns the next frame without its length, and adds to `descriptors` those sent with it.
    pub(super) async fn read_frame(&self, descriptors: &mut Vec<OwnedFd>) -> io::Result<Vec<u8>> {
        let mut len = [0; 4];
        self.read_exact(&mut len, descriptors).await?;
        let len = u32::from_le_bytes(len) as usize;
        if len > LONGEST_FRAME {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "a message is too long"));
        }
        // The buffer grows with what has arrived, so a false length cannot make it large.
        let mut bytes = Vec::new();
        while bytes.len() < len {
            let filled = bytes.len();
            bytes.resize(len.min(2 * filled + 4096), 0);
            self.read_exact(&mut bytes[filled..], descriptors).await?;
        }
        Ok(bytes)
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
        self.0.async_io(Interest::WRITABLE, |_| write()).await
    }

    pub(super) async fn read_array<const N: usize>(&self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes, &mut Vec::new()).await?;
        Ok(bytes)
    }

    async fn read_exact(&self, mut into: &mut [u8], passed: &mut Vec<OwnedFd>) -> io::Result<()> {
        while !into.is_empty() {
            let read = |socket: &OwnedFd| os::socket::read(socket, into, passed);
            match self.0.async_io(Interest::READABLE, read).await? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => into = &mut into[count..],
            }
        }
        Ok(())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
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
