//! Passing descriptors to another process of this user, with no thread waiting at either end.
//!
//! A mailbox is a listening Unix socket with a random, abstract name. A sender connects, writes a
//! label with the descriptor, and closes. It then tells the receiver the label by other means, and
//! the receiver accepts the connections that are waiting.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::{process, random, socket};

/// How long a sender may take between connecting and writing.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Mailbox {
    pub name: MailboxName,
    listener: UnixListener,
    arrived: HashMap<u64, OwnedFd>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct MailboxName(u64);

impl Mailbox {
    pub fn new() -> io::Result<Mailbox> {
        let (name, listener) = (MailboxName(u64::from_ne_bytes(random())), new_socket()?);
        net::bind(&listener, &name.address()?)?;
        net::listen(&listener, libc::SOMAXCONN)?;
        Ok(Mailbox { name, listener: listener.into(), arrived: HashMap::new() })
    }

    /// The descriptor that has been sent with `label`.
    pub fn take(&mut self, label: u64) -> io::Result<OwnedFd> {
        loop {
            if let Some(descriptor) = self.arrived.remove(&label) {
                return Ok(descriptor);
            }
            let (sender, _) = self.listener.accept()?;
            if check_user(&sender).is_ok() {
                let (mut label, mut descriptors) = ([0; 8], Vec::new());
                sender.set_read_timeout(Some(WRITE_TIMEOUT))?;
                socket::read(&sender, &mut label, &mut descriptors)?;
                self.arrived.extend(descriptors.pop().map(|it| (u64::from_ne_bytes(label), it)));
            }
        }
    }
}

impl MailboxName {
    /// This never blocks.
    pub fn send(self, label: u64, descriptor: BorrowedFd) -> io::Result<()> {
        let connection = new_socket()?;
        net::connect(&connection, &self.address()?)?;
        check_user(&connection)?;
        socket::write(&connection, &label.to_ne_bytes(), &[descriptor]).map(drop)
    }

    fn address(self) -> io::Result<SocketAddrUnix> {
        Ok(SocketAddrUnix::new_abstract_name(format!("mailbox-unisono-{:x}", self.0).as_bytes())?)
    }
}

fn new_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?)
}

fn check_user(connection: &impl AsRawFd) -> io::Result<()> {
    match socket::other_end(connection.as_raw_fd())?.user == process::user_id() {
        true => Ok(()),
        false => Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is another user's")),
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn descriptors_are_taken_by_label_in_any_order() {
        let mut mailbox = Mailbox::new().unwrap();
        for label in 0..40 {
            let (reader, mut writer) = io::pipe().unwrap();
            writer.write_all(&[label]).unwrap();
            mailbox.name.send(label.into(), reader.as_fd()).unwrap();
        }
        for label in (0..40).rev() {
            let mut read = Vec::new();
            let descriptor = mailbox.take(label.into()).unwrap();
            io::PipeReader::from(descriptor).read_to_end(&mut read).unwrap();
            assert_eq!(read, [label]);
        }
        assert!(mailbox.take(0).is_err());
    }
}
