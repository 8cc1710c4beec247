//! The lasting connection between two ranks, and what its end says about the peer.

use std::collections::VecDeque;
use std::io;
use std::io::ErrorKind::{
    BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof, WouldBlock,
};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::address::Address;
use super::message::{Message, SharedMemory};
use super::socket::{Socket, decode, frame};
use super::timer::timeout;
use crate::engine::Doorbell;
use crate::error::Loss;
use crate::os::socket::has_too_many_in_transit;
use crate::os::{self, Segment};

/// How long a peer's machine gets to confirm that the peer's listener is gone.
const CONFIRM_TIMEOUT: Duration = Duration::from_millis(500);

/// A socket to which any thread can send without blocking, while the progress thread [runs](Self::run) it.
pub(crate) struct Connection {
    socket: Socket,
    backlog: Mutex<Backlog>,
    has_backlog: Notify,
}

#[derive(Default)]
struct Backlog {
    /// The frames that the kernel has not taken yet. The first may be partly written.
    frames: VecDeque<(Vec<u8>, Option<SharedMemory>)>,
    /// The kernel reports a broken connection only once. If a write got the report, it is kept here
    /// for the reader.
    breakage: Option<io::ErrorKind>,
}

impl Connection {
    pub fn new(socket: Socket) -> Arc<Connection> {
        Arc::new(Connection { socket, backlog: Mutex::default(), has_backlog: Notify::new() })
    }

    /// Unless the socket is full, the message is with the kernel on return. So a rank's last messages
    /// arrive even if its process exits at once.
    pub fn send(&self, mut message: Message) {
        let shared_memory = message.shared_memory.take();
        self.send_frame(&message, shared_memory);
    }

    pub(super) fn send_frame(&self, value: &impl Serialize, shared_memory: Option<SharedMemory>) {
        // The lock keeps the frames in the order in which they are sealed.
        let mut backlog = self.backlog.lock();
        backlog.frames.push_back((self.socket.seal(frame(value)), shared_memory));
        drop(backlog);
        if self.flush().is_err_and(|error| is_temporary(&error)) {
            self.has_backlog.notify_one();
        }
    }

    fn flush(&self) -> io::Result<()> {
        let Backlog { frames, breakage } = &mut *self.backlog.lock();
        while let Some((bytes, shared_memory)) = frames.front_mut() {
            let descriptors =
                shared_memory.iter().flat_map(|it| [it.segment.as_fd(), it.doorbell.0.as_fd()]);
            let written = os::socket::write(&self.socket, bytes, &Vec::from_iter(descriptors));
            let written = written.inspect_err(|error| {
                if !is_temporary(error) && error.kind() != BrokenPipe {
                    breakage.get_or_insert(error.kind());
                }
            })?;
            *shared_memory = None;
            bytes.drain(..written);
            frames.pop_front_if(|(bytes, _)| bytes.is_empty());
        }
        Ok(())
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.backlog.lock().frames.is_empty()
    }

    /// Tells the peer at once that this rank has gone.
    pub(super) fn close(&self) {
        os::socket::shut_down_writing(&self.socket);
    }

    /// Passes messages to `deliver` until the connection ends, or `deliver` cannot read one. Returns
    /// what that means for the peer, whose listener is at `listener`, and the reason in words.
    pub async fn run(
        &self,
        listener: Option<Address>,
        mut deliver: impl FnMut(Message) -> io::Result<()>,
    ) -> (Loss, String) {
        let reading = async {
            loop {
                if let Err(error) = self.receive().await.and_then(&mut deliver) {
                    return self.backlog.lock().breakage.map_or(error, io::Error::from);
                }
            }
        };
        // A failed write does not end the connection. The reader ends it, once it has delivered what
        // the peer sent before.
        let writing = async {
            loop {
                self.has_backlog.notified().await;
                // A large host reaches Linux's limit on descriptors in transit as it starts. No event
                // says when there is room again.
                while let Err(error) = self.socket.when_writable(|| self.flush()).await
                    && has_too_many_in_transit(&error)
                {
                    sleep(Duration::from_millis(2)).await;
                }
            }
        };
        let error = tokio::select! {
            error = reading => error,
            never = writing => never,
        };
        match diagnose(&error, listener).await {
            Loss::Silent => (Loss::Silent, format!("the connection to it broke ({error})")),
            loss => (loss, "its process ended without closing its Comm".into()),
        }
    }

    async fn receive(&self) -> io::Result<Message> {
        let mut descriptors = Vec::new();
        let mut message: Message = decode(&self.socket.read_frame(&mut descriptors).await?)?;
        if let Ok([segment, doorbell]) = <[_; 2]>::try_from(descriptors) {
            let (segment, doorbell) = (Segment::open(segment).into(), Doorbell(doorbell).into());
            message.shared_memory = Some(SharedMemory { segment, doorbell });
        }
        Ok(message)
    }
}

fn is_temporary(error: &io::Error) -> bool {
    error.kind() == WouldBlock || has_too_many_in_transit(error)
}

async fn diagnose(error: &io::Error, listener: Option<Address>) -> Loss {
    match (error.kind(), listener) {
        (UnexpectedEof, _) | (ConnectionReset, Some(Address::Unix(_))) => Loss::Ended,
        // Over TCP, either the peer died with unread messages, or it is alive and its machine has
        // forgotten a connection that was cut for long. Only a dead peer's port refuses connections.
        (ConnectionReset, Some(listener)) => {
            match timeout(CONFIRM_TIMEOUT, listener.connect()).await {
                Ok(Err(error)) if error.kind() == ConnectionRefused => Loss::Reset,
                _ => Loss::Silent,
            }
        }
        _ => Loss::Silent,
    }
}
