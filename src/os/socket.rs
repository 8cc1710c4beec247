//! The socket calls that the standard library and tokio lack.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

/// Room for the two descriptors that one write can carry.
const ANCILLARY_SPACE: usize = rustix::cmsg_space!(ScmRights(2));

/// Writes some of `bytes` and returns how many, without raising `SIGPIPE`. Over a Unix socket, up
/// to two `descriptors` travel with the first byte.
pub(crate) fn write(
    socket: impl AsFd,
    bytes: &[u8],
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); ANCILLARY_SPACE];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    Ok(net::sendmsg(socket, &[IoSlice::new(bytes)], &mut ancillary, SendFlags::NOSIGNAL)?)
}

/// Reads into `bytes` and returns the count. Descriptors that came with those bytes are added to
/// `descriptors`. The kernel silently drops any for which this process has no room.
pub(crate) fn read(
    socket: impl AsFd,
    bytes: &mut [u8],
    descriptors: &mut Vec<OwnedFd>,
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); ANCILLARY_SPACE];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    let count = net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut ancillary, flags)?.bytes;
    if let Some(RecvAncillaryMessage::ScmRights(received)) = ancillary.drain().next() {
        descriptors.extend(received);
    }
    Ok(count)
}

/// Whether the other end has closed the connection, and all that it sent has been read.
pub(crate) fn is_closed(socket: impl AsFd) -> bool {
    match net::recv(socket, &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
        Ok((_, length)) => length == 0,
        Err(error) => error != Errno::AGAIN,
    }
}

/// Sets an option that rustix lacks.
pub(super) fn set_option(
    socket: BorrowedFd,
    level: c_int,
    name: c_int,
    value: c_int,
) -> io::Result<()> {
    let (bytes, len) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the call reads `len` bytes.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, bytes, len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Lets [`has_icmp_error`] work on an IPv6 socket too. Turn it off once the socket is connected, or any
/// ICMP error would end the connection.
pub(crate) fn record_icmp_errors(socket: impl AsFd, is_on: bool) {
    let _ = set_option(socket.as_fd(), libc::IPPROTO_IPV6, libc::IPV6_RECVERR, is_on.into());
}

/// Whether an ICMP message has ended a TCP socket's attempt to connect. Old kernels do not record that.
pub(crate) fn has_icmp_error(socket: impl AsFd) -> bool {
    net::recv(socket, &mut [0; 1], RecvFlags::ERRQUEUE | RecvFlags::DONTWAIT).is_ok()
}

/// Makes the other end read the end of the stream. A connection that is already broken stays so.
pub(crate) fn shut_down_writing(socket: impl AsFd) {
    let _ = net::shutdown(socket, net::Shutdown::Write);
}

/// Makes the kernel end an idle TCP connection whose other machine has been silent for about `limit`,
/// which is whole seconds. It does nothing to a Unix socket.
pub(crate) fn probe_when_idle(socket: impl AsFd, limit: std::time::Duration) {
    let _ = net::sockopt::set_tcp_keepidle(&socket, limit / 3)
        .and_then(|()| net::sockopt::set_tcp_keepintvl(&socket, limit / 6))
        .and_then(|()| net::sockopt::set_tcp_keepcnt(&socket, 4))
        .and_then(|()| net::sockopt::set_socket_keepalive(&socket, true));
}

/// Lets an IPv6 listener accept IPv4 connections too, whatever the machine's default.
pub(crate) fn accept_ipv4_too(socket: impl AsFd) -> io::Result<()> {
    Ok(net::sockopt::set_ipv6_v6only(socket, false)?)
}

pub(crate) fn local_address(socket: impl AsFd) -> io::Result<std::net::SocketAddr> {
    Ok(net::getsockname(socket)?.try_into()?)
}

/// Claims a TCP port that a library is about to bind, if it is free on all interfaces. Until the second
/// value is dropped, other processes that ask here pass the port over.
pub(crate) fn claim_port(port: u16) -> Option<(u16, UnixDatagram)> {
    let name = SocketAddr::from_abstract_name(format!("unisono/port/{port}")).ok()?;
    let claim = UnixDatagram::bind_addr(&name).ok()?;
    let address = std::net::SocketAddr::new(super::network::any_address(), port);
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let trial = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None).ok()?;
    net::bind(&trial, &address).ok().map(|()| (port, claim))
}

/// The process at the other end of a Unix socket.
pub(crate) struct OtherEnd {
    /// Zero for a process in another process namespace.
    pub pid: u32,
    pub user: u32,
}

/// This calls libc, because rustix's type for a process id cannot hold zero.
pub(crate) fn other_end(socket: RawFd) -> io::Result<OtherEnd> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (into, mut len) = ((&raw mut peer).cast(), size_of_val(&peer) as libc::socklen_t);
    // SAFETY: the call writes at most `len` bytes, and fails harmlessly if `socket` is no socket.
    match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len) } {
        0 => Ok(OtherEnd { pid: peer.pid as u32, user: peer.uid }),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The names of the abstract Unix sockets in this network namespace that start with `prefix`.
pub(crate) fn abstract_names(prefix: &str) -> io::Result<BTreeSet<String>> {
    let table = std::fs::read("/proc/net/unix")?;
    let table = String::from_utf8_lossy(&table);
    // The table repeats a listener's name for each of its connections.
    let names = table.lines().filter_map(|line| Some(line.split_once(" @")?.1));
    Ok(names.filter(|name| name.starts_with(prefix)).map(Into::into).collect())
}

/// Whether this process or its machine has run out of something, so the other end is not to blame.
pub(crate) fn is_shortage(error: &io::Error) -> bool {
    let errno = Errno::from_io_error(error);
    matches!(errno, Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM))
}

/// Whether a write was refused because this user has as many descriptors in transit as a process
/// may have open. The write succeeds once receivers have taken some of them.
pub(crate) fn has_too_many_in_transit(error: &io::Error) -> bool {
    Errno::from_io_error(error) == Some(Errno::TOOMANYREFS)
}

pub(crate) fn too_many_open_files() -> io::Error {
    Errno::MFILE.into()
}

pub(crate) fn address_in_use() -> io::Error {
    Errno::ADDRINUSE.into()
}
