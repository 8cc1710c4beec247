//! File descriptors: passing one to a child, their limit, and reads and writes that std lacks.

use std::io;
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::io::{Errno, FdFlags, fcntl_setfd, ioctl_fionread, retry_on_intr};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};

/// A duplicate of `file` that, unlike the descriptors that std opens, stays open across `exec`.
pub fn inheritable(file: impl AsFd) -> io::Result<OwnedFd> {
    Ok(rustix::io::dup(file)?)
}

/// Takes ownership of a descriptor that the parent passed on, and keeps it from this process's own
/// children. Returns `None` if no such descriptor is open.
///
/// # Safety
/// Nothing else in this process may own a descriptor of that number.
pub unsafe fn inherit(number: RawFd) -> io::Result<Option<OwnedFd>> {
    if number <= 2 || !std::fs::exists(format!("/proc/self/fd/{number}"))? {
        return Ok(None);
    }
    // SAFETY: the descriptor is open, and the caller guarantees that it has no other owner.
    let file = unsafe { OwnedFd::from_raw_fd(number) };
    fcntl_setfd(&file, FdFlags::CLOEXEC)?;
    Ok(Some(file))
}

/// Raises the soft limit on descriptors to the hard limit if it is below `wanted`. Returns the soft
/// limit that is then in force, and the hard limit.
pub fn raise_limit(wanted: u64) -> io::Result<(u64, u64)> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let (soft, hard) = (current.unwrap_or(u64::MAX), maximum.unwrap_or(u64::MAX));
    if soft >= wanted {
        return Ok((soft, hard));
    }
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    Ok((hard, hard))
}

pub fn are_same_file(one: impl AsFd, other: impl AsFd) -> io::Result<bool> {
    let (one, other) = (rustix::fs::fstat(one)?, rustix::fs::fstat(other)?);
    Ok((one.st_dev, one.st_ino) == (other.st_dev, other.st_ino))
}

/// Whether stdin is this process's terminal, and another job has its foreground.
pub fn is_in_background() -> bool {
    // SAFETY: neither call has preconditions.
    let (foreground, own) = unsafe { (libc::tcgetpgrp(libc::STDIN_FILENO), libc::getpgrp()) };
    foreground > 0 && foreground != own
}

/// Reads the bytes that a pipe holds now, without waiting for more.
pub fn read_available(pipe: impl AsFd) -> Vec<u8> {
    let mut bytes = vec![0; ioctl_fionread(&pipe).unwrap_or(0) as usize];
    let length = rustix::io::read(&pipe, &mut bytes[..]).unwrap_or(0);
    bytes.truncate(length);
    bytes
}

/// Writes all bytes, and waits for room even if another user of the file has made it non-blocking.
pub fn write_all(file: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match retry_on_intr(|| rustix::io::write(&file, bytes)) {
            Err(Errno::AGAIN) => {
                retry_on_intr(|| poll(&mut [PollFd::new(&file, PollFlags::OUT)], None))?;
            }
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}

/// Records the order in which processes close their ends of some pipes.
///
/// This is an epoll instance, whose ready list is in the order in which the events happened.
pub struct HangUpOrder(OwnedFd);

impl HangUpOrder {
    pub fn new() -> io::Result<HangUpOrder> {
        Ok(HangUpOrder(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    /// Watches the read end of a pipe whose write end `writer` holds.
    pub fn watch(&self, pipe: impl AsFd, writer: Pid) -> io::Result<()> {
        let key = epoll::EventData::new_u64(writer.as_raw_pid() as u64);
        Ok(epoll::add(&self.0, pipe, key, epoll::EventFlags::ONESHOT)?)
    }

    /// The writers that have hung up since the last call, earliest first, out of `watched` in all.
    pub fn take(&self, watched: usize) -> io::Result<Vec<Pid>> {
        let mut events = Vec::with_capacity(watched + 1);
        epoll::wait(&self.0, spare_capacity(&mut events), Some(&Timespec::default()))?;
        Ok(events.into_iter().filter_map(|event| Pid::from_raw(event.data.u64() as i32)).collect())
    }
}
