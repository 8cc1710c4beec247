//! A Unix or TCP stream that carries length-prefixed messages and, over Unix, descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::os::CloseOnFork;

/// The longest message: a roster of the largest job.
const LONGEST: usize = 64 << 20;

pub(crate) struct Socket(CloseOnFork<AsyncFd<OwnedFd>>);

impl Socket {
    /// `stream` must be non-blocking.
    pub(super) fn new(stream: impl Into<OwnedFd>) -> io::Result<Socket> {
        // SAFETY: the descriptor is owned, and never replaced.
        Ok(Socket(CloseOnFork::new(unsafe { AsyncFd::register(stream.into()) }?)))
    }

    pub async fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.write_all(&frame(message)).await
    }

    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        let len = u32::from_le_bytes(self.read_array().await?) as usize;
        if len > LONGEST {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "a message is too long"));
        }
        // Memory grows with what arrives, not with what is announced.
        let mut bytes = Vec::new();
        while bytes.len() < len {
            let filled = bytes.len();
            bytes.resize(len.min(2 * filled + 4096), 0);
            self.read_exact(&mut bytes[filled..]).await?;
        }
        decode(&bytes)
    }

    pub(super) async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let written = self.0.async_io(Interest::WRITABLE, |_| self.try_write(bytes)).await?;
            bytes = &bytes[written..];
        }
        Ok(())
    }

    /// Whether the other end has closed the connection, and all that it sent has been read.
    pub(super) fn is_closed(&self) -> bool {
        match net::recv(&self.0, &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Ok((_, length)) => length == 0,
            Err(error) => error != rustix::io::Errno::AGAIN,
        }
    }

    pub(super) fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(&self.0, bytes, SendFlags::NOSIGNAL)?)
    }

    pub(super) async fn when_writable<T>(
        &self,
        mut write: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        self.0.async_io(Interest::WRITABLE, |_| write()).await
    }

    pub(super) async fn read_array<const N: usize>(&self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes).await?;
        Ok(bytes)
    }

    async fn read_exact(&self, mut bytes: &mut [u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let read = |socket: &OwnedFd| Ok(rustix::io::read(socket, &mut *bytes)?);
            match self.0.async_io(Interest::READABLE, read).await? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => bytes = &mut bytes[count..],
            }
        }
        Ok(())
    }

    /// Linux lets a user have no more descriptors on their way than a process may have open, which a
    /// large host reaches as it starts. This then waits, so the caller must go on receiving.
    pub async fn send_descriptors(&self, descriptors: [BorrowedFd<'_>; 2]) -> io::Result<()> {
        let send = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
            Ok(net::sendmsg(&self.0, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?)
        };
        loop {
            match self.when_writable(send).await {
                Err(error) if error.raw_os_error() == Some(libc::ETOOMANYREFS) => {
                    tokio::time::sleep(Duration::from_millis(2)).await
                }
                sent => return sent.map(drop),
            }
        }
    }

    pub async fn receive_descriptors(&self) -> io::Result<[OwnedFd; 2]> {
        let receive = |socket: &OwnedFd| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::CMSG_CLOEXEC;
            if net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?.bytes
                == 0
            {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let descriptors: Vec<_> = match control.drain().next() {
                Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
                _ => Vec::new(),
            };
            // The kernel drops those for which this process has no room.
            descriptors.try_into().map_err(|_| rustix::io::Errno::MFILE.into())
        };
        self.0.async_io(Interest::READABLE, receive).await
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether it is this process or its machine that lacks something, and not the other end.
pub(crate) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM))
}

/// Who is at the other end of a Unix socket. The id of a process in another namespace is zero,
/// which rustix's type for this cannot hold.
pub(super) fn peer_of(socket: RawFd) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (into, mut len) = ((&raw mut peer).cast(), size_of_val(&peer) as libc::socklen_t);
    // SAFETY: it writes at most `len` bytes, and fails harmlessly for a number that is no socket.
    match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len) } {
        0 => Ok(peer),
        _ => Err(io::Error::last_os_error()),
    }
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

pub(crate) fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(message, vec![0; 4]).expect("our messages can be encoded");
    let len = bytes.len() as u32 - 4;
    bytes[..4].copy_from_slice(&len.to_le_bytes());
    bytes
}
