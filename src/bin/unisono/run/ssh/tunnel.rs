//! Messages and byte streams over the stdin and stdout of one ssh session.
//!
//! A stream's bytes travel in chunks, and the receiver acknowledges each chunk when it has written it.
//! Only a few may be unacknowledged. So both ends can always read the session without holding much, and
//! a stream that nobody reads holds up neither the other streams nor a signal.
//!
//! An end that has nothing to send sends a heartbeat, so silence means that the session is broken.

use std::io::ErrorKind::{Interrupted, WouldBlock};
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::run::link::{frame, read_frame};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// The shortest silence that counts as a break, however short the job's timeout is.
const SHORTEST_SILENCE: Duration = HEARTBEAT.saturating_mul(4);
const CHUNK: usize = 32 << 10;
/// How many chunks of a stream may be unacknowledged.
const WINDOW: usize = 32;

#[derive(Serialize, Deserialize)]
enum Frame<T> {
    Message(T),
    /// A chunk of the stream with this number. An empty one ends the stream.
    Chunk(usize, Vec<u8>),
    Acknowledgement(usize),
    Heartbeat,
}

/// One end of a tunnel, which sends messages of type `S` and up to two streams.
pub struct Tunnel<S> {
    outbox: mpsc::UnboundedSender<Frame<S>>,
    windows: Arc<[Semaphore; 2]>,
}

/// Takes the chunks of one incoming stream.
pub struct Sink(mpsc::UnboundedSender<Vec<u8>>);

/// Why no more will come from the other end.
pub enum Break {
    Closed,
    Silent(Duration),
}

impl<S> Clone for Tunnel<S> {
    fn clone(&self) -> Self {
        Tunnel { outbox: self.outbox.clone(), windows: self.windows.clone() }
    }
}

impl<S: Serialize + Send + 'static> Tunnel<S> {
    /// Writes `preamble` and then frames to `session`. The returned task ends when the tunnel and its
    /// streams have been dropped, and all has been written.
    pub fn open(
        mut session: impl AsyncWrite + Unpin + Send + 'static,
        preamble: Vec<u8>,
    ) -> (Tunnel<S>, JoinHandle<()>) {
        let (outbox, mut frames) = mpsc::unbounded_channel();
        let writing = tokio::spawn(async move {
            let mut bytes = preamble;
            while session.write_all(&bytes).await.and(session.flush().await).is_ok() {
                let next = timeout(HEARTBEAT, frames.recv()).await;
                let Some(next) = next.unwrap_or(Some(Frame::Heartbeat)) else { break };
                bytes = frame(&next);
            }
        });
        (Tunnel { outbox, windows: Arc::new([(); 2].map(|()| Semaphore::new(WINDOW))) }, writing)
    }

    pub fn send(&self, message: S) {
        let _ = self.outbox.send(Frame::Message(message));
    }

    /// Sends all that `source` gives, as the stream with this `number`.
    pub fn send_stream(
        &self,
        number: usize,
        mut source: impl AsyncRead + Unpin + Send + 'static,
    ) -> JoinHandle<()> {
        let Tunnel { outbox, windows } = self.clone();
        tokio::spawn(async move {
            loop {
                let mut chunk = Vec::with_capacity(CHUNK);
                let room = windows[number].acquire().await;
                match source.read_buf(&mut chunk).await {
                    // Another user of the launcher's stdin may have made it non-blocking.
                    Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => {
                        sleep(Duration::from_millis(20)).await;
                    }
                    _ => {
                        let is_last = chunk.is_empty();
                        room.into_iter().for_each(|room| room.forget());
                        if outbox.send(Frame::Chunk(number, chunk)).is_err() || is_last {
                            return;
                        }
                    }
                }
            }
        })
    }

    /// Lets the streams send what is left without waiting for acknowledgements.
    pub fn lift_limits(&self) {
        self.windows.iter().for_each(Semaphore::close);
    }

    /// Makes the sink for the other end's stream with this `number`. The task closes `file` and ends
    /// when the stream has ended, or the sink has been dropped, and all has been written.
    pub fn sink(
        &self,
        number: usize,
        mut file: impl AsyncWrite + Unpin + Send + 'static,
    ) -> (Sink, JoinHandle<()>) {
        let ((sink, mut chunks), outbox) =
            (mpsc::unbounded_channel::<Vec<u8>>(), self.outbox.downgrade());
        let writing = tokio::spawn(async move {
            while let Some(chunk) = chunks.recv().await.filter(|chunk| !chunk.is_empty())
                && file.write_all(&chunk).await.is_ok()
            {
                _ = outbox.upgrade().map(|outbox| outbox.send(Frame::Acknowledgement(number)));
            }
        });
        (Sink(sink), writing)
    }

    /// Reads `session` until the next message, and gives the chunks before it to `sinks`. It is not
    /// safe to cancel.
    pub async fn receive<R: DeserializeOwned>(
        &self,
        session: &mut (impl AsyncRead + Unpin),
        sinks: &[Sink],
        longest_silence: Duration,
    ) -> Result<R, Break> {
        let limit = longest_silence.max(SHORTEST_SILENCE);
        loop {
            let frame = timeout(limit, read_frame(session)).await.or(Err(Break::Silent(limit)))?;
            match frame.or(Err(Break::Closed))? {
                Frame::Message(message) => return Ok(message),
                Frame::Chunk(number, chunk) => _ = sinks.get(number).map(|sink| sink.0.send(chunk)),
                Frame::Acknowledgement(number) => {
                    self.windows.get(number).ok_or(Break::Closed)?.add_permits(1);
                }
                Frame::Heartbeat => {}
            }
        }
    }
}
