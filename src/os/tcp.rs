//! The calls that move data through TCP sockets.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::{self, RecvFlags, SendFlags};

/// Writes some of `parts` with one system call and returns how many bytes, without raising `SIGPIPE`.
#[inline]
pub(crate) fn write(socket: BorrowedFd, parts: [&[u8]; 2]) -> io::Result<usize> {
    let flags = SendFlags::NOSIGNAL;
    Ok(match parts {
        [only, []] | [[], only] => net::send(socket, only, flags)?,
        _ => net::sendmsg(socket, &parts.map(IoSlice::new), &mut Default::default(), flags)?,
    })
}

/// Fills `parts` in order with one system call, and returns the number of bytes.
#[inline]
pub(crate) fn read(socket: BorrowedFd, parts: [&mut [u8]; 2]) -> io::Result<usize> {
    let flags = RecvFlags::empty();
    Ok(match parts {
        [[], only] => net::recv(socket, only, flags)?.0,
        _ => {
            net::recvmsg(socket, &mut parts.map(IoSliceMut::new), &mut Default::default(), flags)?
                .bytes
        }
    })
}

/// How many of the bytes that were written the other end has not acknowledged.
pub(crate) fn unacknowledged_bytes(socket: BorrowedFd) -> io::Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: on a socket this request is `SIOCOUTQ`, which writes one integer.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut count) } {
        0 => Ok(count as usize),
        _ => Err(io::Error::last_os_error()),
    }
}

/// An edge-triggered epoll instance. A socket leaves it when it is closed.
pub(crate) struct SocketSet(OwnedFd);

impl SocketSet {
    pub fn new() -> io::Result<SocketSet> {
        Ok(SocketSet(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    pub fn add(&self, socket: BorrowedFd) -> io::Result<()> {
        let data = EventData::new_u64(socket.as_raw_fd() as u64);
        Ok(epoll::add(&self.0, socket, data, EventFlags::IN | EventFlags::OUT | EventFlags::ET)?)
    }

    pub fn remove(&self, socket: BorrowedFd) -> io::Result<()> {
        Ok(epoll::delete(&self.0, socket)?)
    }

    /// Visits each socket that has had an event, with whether a read and a write are worth trying.
    /// It does not wait.
    pub fn take_events(&self, mut visit: impl FnMut(RawFd, [bool; 2])) {
        let mut room = [MaybeUninit::uninit(); 64];
        while let Ok((events, unused)) = epoll::wait(&self.0, &mut room, Some(&Timespec::default()))
        {
            for &mut epoll::Event { flags, data, .. } in events {
                let has = |wanted| flags.intersects(wanted | EventFlags::ERR | EventFlags::HUP);
                visit(data.u64() as RawFd, [EventFlags::IN, EventFlags::OUT].map(has));
            }
            if !unused.is_empty() {
                break;
            }
        }
    }
}

impl AsFd for SocketSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
