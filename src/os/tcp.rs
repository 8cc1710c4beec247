//! The calls that move data through TCP sockets.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

/// Writes some of `parts` with one system call, without raising `SIGPIPE`. Returns how many bytes, or
/// `None` if the socket is full.
#[inline(always)]
pub(crate) fn write(socket: BorrowedFd, parts: [&[u8]; 2]) -> io::Result<Option<usize>> {
    let flags = SendFlags::NOSIGNAL;
    unless_blocked(match parts {
        [only, []] | [[], only] => net::send(socket, only, flags),
        _ => net::sendmsg(socket, &parts.map(IoSlice::new), &mut Default::default(), flags),
    })
}

/// Fills `parts` in order with one system call. Returns the number of bytes, or `None` if there are none yet.
#[inline(always)]
pub(crate) fn read(socket: BorrowedFd, parts: [&mut [u8]; 2]) -> io::Result<Option<usize>> {
    let flags = RecvFlags::empty();
    unless_blocked(match parts {
        [[], only] => net::recv(socket, only, flags).map(|(count, _)| count),
        _ => net::recvmsg(socket, &mut parts.map(IoSliceMut::new), &mut Default::default(), flags)
            .map(|message| message.bytes),
    })
}

#[inline(always)]
fn unless_blocked(outcome: Result<usize, Errno>) -> io::Result<Option<usize>> {
    match outcome {
        Err(Errno::AGAIN) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

/// Lets the socket take more only while it holds fewer than `bytes` that it has not sent yet.
pub(crate) fn limit_unsent_bytes(socket: BorrowedFd, bytes: libc::c_int) -> io::Result<()> {
    super::socket::set_option(socket, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, bytes)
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

/// Chooses Reno, which every Linux has and allows, if the system's congestion control is BBR.
pub(crate) fn replace_bbr(socket: BorrowedFd) -> io::Result<()> {
    if net::sockopt::tcp_congestion(socket)?.starts_with("bbr") {
        net::sockopt::set_tcp_congestion(socket, "reno")?;
    }
    Ok(())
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
