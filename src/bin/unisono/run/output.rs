//! Passing the ranks' output on in whole lines.
//!
//! For each pipe from a rank, a task cuts what it reads at line ends and queues the lines. For each
//! of the job's two output files, a thread takes from the queue and writes. The queues are bounded,
//! so a slow reader holds up the ranks, but never the supervisor.
//!
//! A line that stays unfinished may be a prompt, so its task passes it on after a short wait. The
//! task then keeps the queue locked for a while, so that a line which is merely slow still comes out
//! whole, with no other rank's output in the middle.

use std::io::{self, PipeReader};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use futures::future::OptionFuture;
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, MutexGuard, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::os::descriptors::{are_same_file, read_available, write_all};

/// An unfinished line is passed on when it has this many bytes.
const LONGEST_LINE: usize = 1 << 20;
/// An unfinished line is passed on when it has waited this long.
const PROMPT_DELAY: Duration = Duration::from_millis(100);
/// How long other output waits for the end of a line whose beginning has been passed on.
const LONGEST_LOCK: Duration = Duration::from_secs(2);
const READ_SIZE: usize = 1 << 16;
const QUEUE_LENGTH: usize = 8;

type Queue = Arc<Mutex<mpsc::Sender<Text>>>;

/// The job's stdout and stderr.
pub struct Output {
    stdout: Queue,
    stderr: Queue,
    /// Each writing thread holds a sender, so the channel closes when all have finished.
    errors: mpsc::UnboundedReceiver<io::Error>,
    tasks: JoinSet<()>,
    /// Tells the tasks to pass on what their pipes hold, and to stop.
    draining: watch::Sender<bool>,
}

struct Text {
    /// `None` for the supervisor's own messages.
    rank: Option<usize>,
    bytes: Vec<u8>,
}

impl Output {
    pub fn new(label: bool) -> io::Result<Self> {
        let (report, errors) = mpsc::unbounded_channel();
        let stdout = start_writer(io::stdout(), label, report.clone())?;
        // Two threads that wrote to the same file could split each other's lines.
        let stderr = match are_same_file(io::stdout(), io::stderr())? {
            true => stdout.clone(),
            false => start_writer(io::stderr(), label, report)?,
        };
        let (tasks, draining) = (JoinSet::new(), watch::Sender::new(false));
        Ok(Self { stdout, stderr, errors, tasks, draining })
    }

    /// Begins to pass on a pipe from a rank, to stdout or to stderr.
    pub fn attach(&mut self, rank: usize, is_stderr: bool, pipe: PipeReader) -> io::Result<()> {
        let queue = if is_stderr { &self.stderr } else { &self.stdout };
        let pipe = pipe::Receiver::from_owned_fd(pipe.into())?;
        self.tasks.spawn(relay(rank, pipe, queue.clone(), self.draining.subscribe()));
        Ok(())
    }

    /// Queues a line of the supervisor's own for stderr.
    pub fn say(&mut self, message: &str) {
        let (queue, text) = (self.stderr.clone(), Text::own(message));
        self.tasks.spawn(async move { drop(queue.lock().await.send(text).await) });
    }

    /// Waits until stdout or stderr cannot be written. What is sent there afterwards is dropped.
    pub async fn error(&mut self) -> Option<io::Error> {
        self.errors.recv().await
    }

    /// Writes all that the pipes hold by now, and then a last message.
    pub async fn finish(mut self, message: Option<String>) -> io::Result<()> {
        self.draining.send_replace(true);
        self.tasks.join_all().await;
        if let Some(message) = message {
            let _ = self.stderr.lock().await.send(Text::own(&message)).await;
        }
        drop((self.stdout, self.stderr));
        let mut outcome = Ok(());
        while let Some(error) = self.errors.recv().await {
            outcome = outcome.and(Err(error));
        }
        outcome
    }
}

impl Text {
    fn own(message: &str) -> Self {
        Self { rank: None, bytes: format!("unisono: {message}\n").into() }
    }
}

fn ends_line(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

/// The state of the task that moves one pipe's bytes into a queue.
struct Relay<'a> {
    rank: usize,
    queue: &'a Queue,
    /// The bytes that have been read and not yet passed on. They contain no line end.
    held: Vec<u8>,
    /// When to pass `held` on although its line is unfinished.
    due: Option<Instant>,
    /// Whether a part of the current line has been passed on. Only the first part takes the lock.
    is_mid_line: bool,
    /// The lock on the queue while the line is unfinished, and when to give it up.
    lock: Option<(MutexGuard<'a, mpsc::Sender<Text>>, Instant)>,
}

impl Relay<'_> {
    /// Passes on the first `length` bytes that are held.
    async fn send(&mut self, length: usize) {
        let rest = self.held.split_off(length);
        let text = Text { rank: Some(self.rank), bytes: mem::replace(&mut self.held, rest) };
        self.is_mid_line = !text.bytes.last().is_some_and(ends_line);
        let _ = match &self.lock {
            Some((queue, _)) => queue.send(text).await,
            None => self.queue.lock().await.send(text).await,
        };
        self.lock.take_if(|_| !self.is_mid_line);
        self.due = None;
    }

    /// Passes on an unfinished line. If another rank's unfinished line holds the lock, this does
    /// nothing, and the task tries again later.
    async fn send_unfinished(&mut self) {
        if !self.is_mid_line {
            self.due = None;
            let Ok(queue) = self.queue.try_lock() else { return };
            self.lock = Some((queue, Instant::now() + LONGEST_LOCK));
        }
        self.send(self.held.len()).await;
    }
}

async fn relay(
    rank: usize,
    pipe: pipe::Receiver,
    queue: Queue,
    mut draining: watch::Receiver<bool>,
) {
    let mut relay =
        Relay { rank, queue: &queue, held: Vec::new(), due: None, is_mid_line: false, lock: None };
    loop {
        if !relay.held.is_empty() {
            relay.due.get_or_insert_with(|| Instant::now() + PROMPT_DELAY);
        }
        let unlock = OptionFuture::from(relay.lock.as_ref().map(|lock| sleep_until(lock.1)));
        tokio::select! {
            biased;
            _ = draining.changed() => break,
            Some(()) = unlock => relay.lock = None,
            Some(()) = OptionFuture::from(relay.due.map(sleep_until)) => relay.send_unfinished().await,
            _ = pipe.readable() => {}
        }
        let searched = relay.held.len();
        relay.held.reserve(READ_SIZE);
        match pipe.try_read_buf(&mut relay.held) {
            Ok(1..) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
            _ => break,
        }
        if let Some(end) = relay.held[searched..].iter().rposition(ends_line) {
            relay.send(searched + end + 1).await;
        } else if relay.held.len() >= LONGEST_LINE {
            relay.send(relay.held.len()).await;
        }
    }
    // Take only what is there: a process outside the job may keep the pipe open for ever.
    relay.held.extend(read_available(&pipe));
    if !relay.held.is_empty() {
        relay.send(relay.held.len()).await;
    }
}

fn start_writer(
    file: impl AsFd + Send + 'static,
    label: bool,
    errors: mpsc::UnboundedSender<io::Error>,
) -> io::Result<Queue> {
    let (sender, mut queue) = mpsc::channel(QUEUE_LENGTH);
    let mut formatter = LineFormatter { label, rank: None, last: b'\n' };
    thread::Builder::new().name("output".into()).spawn(move || {
        while let Some(text) = queue.blocking_recv() {
            if let Err(error) = write_all(&file, &formatter.format(text)) {
                // A reader may leave early, as `head` does. That deserves no message.
                if error.kind() != io::ErrorKind::BrokenPipe {
                    let message = Text::own(&format!("cannot write the job's output: {error}"));
                    let _ = write_all(io::stderr(), &message.bytes);
                }
                let _ = errors.send(error);
                break;
            }
        }
    })?;
    Ok(Arc::new(Mutex::new(sender)))
}

/// Formats the text for one output file.
struct LineFormatter {
    label: bool,
    /// The rank that wrote last.
    rank: Option<usize>,
    /// The byte that was written last.
    last: u8,
}

impl LineFormatter {
    /// Adds the labels, and a newline if another rank has left a line unfinished.
    fn format(&mut self, text: Text) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(text.bytes.len() + 1);
        if mem::replace(&mut self.rank, text.rank) != text.rank && !ends_line(&self.last) {
            bytes.push(b'\n');
            self.last = b'\n';
        }
        let label = text.rank.filter(|_| self.label).map(|rank| format!("[{rank}] "));
        for line in text.bytes.split_inclusive(ends_line) {
            let starts_line = ends_line(&self.last) && [self.last, line[0]] != *b"\r\n";
            if let Some(label) = label.as_ref().filter(|_| starts_line) {
                bytes.extend(label.as_bytes());
            }
            bytes.extend(line);
            self.last = line[line.len() - 1];
        }
        bytes
    }
}
