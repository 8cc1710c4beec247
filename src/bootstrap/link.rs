//! The lasting connection between two ranks.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use super::socket::{Socket, frame};

pub(crate) struct Link {
    socket: Socket,
    backlog: Mutex<Vec<u8>>,
    has_backlog: Notify,
    /// The kernel reports a broken connection once, to a writer if it comes first.
    breakage: Mutex<Option<io::ErrorKind>>,
}

impl Link {
    pub fn new(socket: Socket) -> Arc<Link> {
        let (backlog, has_backlog, breakage) = Default::default();
        Arc::new(Link { socket, backlog, has_backlog, breakage })
    }

    /// Never blocks. As a rule the message is with the kernel on return, so that a rank's last
    /// words arrive even if it exits at once.
    pub fn send(&self, message: &impl Serialize) {
        self.backlog.lock().extend_from_slice(&frame(message));
        if self.flush().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            self.has_backlog.notify_one();
        }
    }

    fn flush(&self) -> io::Result<()> {
        let mut backlog = self.backlog.lock();
        while !backlog.is_empty() {
            let written = self.socket.try_write(&backlog).inspect_err(|error| {
                if !matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::BrokenPipe) {
                    self.breakage.lock().get_or_insert(error.kind());
                }
            })?;
            backlog.drain(..written);
        }
        Ok(())
    }

    /// Tells the other end at once that this one has gone.
    pub fn hang_up(&self) {
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write);
    }

    /// Delivers messages until the link breaks, and says why it did.
    pub async fn run<T: DeserializeOwned>(&self, mut deliver: impl FnMut(T)) -> io::Error {
        let reading = async {
            loop {
                match self.socket.receive().await {
                    Ok(message) => deliver(message),
                    Err(error) => {
                        let _no_writer = self.backlog.lock();
                        return self.breakage.lock().map_or(error, io::Error::from);
                    }
                }
            }
        };
        // An error in writing is left to the reader, who first gets what the peer had sent.
        let writing = async {
            loop {
                self.has_backlog.notified().await;
                let _ = self.socket.when_writable(|| self.flush()).await;
            }
        };
        tokio::select! {
            error = reading => error,
            never = writing => never,
        }
    }
}
