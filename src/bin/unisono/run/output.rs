//! Passing the ranks' output on in whole lines.
//!
//! A task for each pipe cuts what it reads at line ends and queues it for a thread that writes.
//! The queues are bounded, so a slow reader holds up the ranks, but never the supervisor.
//!
//! A line that stays unfinished may be a prompt, so it is passed on after a short wait. Its task then
//! keeps the queue locked for a while, so that a line which is merely slow still comes out whole.

use std::io::{self, PipeReader};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use futures::future::OptionFuture;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::fstat;
use rustix::io::{Errno, ioctl_fionread, retry_on_intr};
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, MutexGuard, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

/// An unfinished line is held back until it has this many bytes, or for this long.
const LONGEST_LINE: usize = 1 << 20;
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
    /// Each writing thread holds a sender, so this closes when they have all finished.
    errors: mpsc::UnboundedReceiver<io::Error>,
    tasks: JoinSet<()>,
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
        let stderr = match identity(io::stdout())? == identity(io::stderr())? {
            true => stdout.clone(),
            false => start_writer(io::stderr(), label, report)?,
        };
        Ok(Self {
            stdout,
            stderr,
            errors,
            tasks: JoinSet::new(),
            draining: watch::Sender::new(false),
        })
    }

    pub fn attach(
        &mut self,
        rank: usize,
        stdout: PipeReader,
        stderr: PipeReader,
    ) -> io::Result<()> {
        for (pipe, queue) in [(stdout, &self.stdout), (stderr, &self.stderr)] {
            let pipe = pipe::Receiver::from_owned_fd(OwnedFd::from(pipe))?;
            self.tasks.spawn(relay(rank, pipe, queue.clone(), self.draining.subscribe()));
        }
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

fn identity(file: impl AsFd) -> io::Result<(u64, u64)> {
    Ok(fstat(file).map(|stat| (stat.st_dev, stat.st_ino))?)
}

fn ends_line(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

/// One pipe's way into a queue.
struct Relay<'a> {
    rank: usize,
    queue: &'a Queue,
    /// What has been read, and not yet passed on. It has no line end.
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

    /// Another rank's unfinished line goes first, and this one is then tried again later.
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
    let mut rest = vec![0; ioctl_fionread(&pipe).unwrap_or(0) as usize];
    let length = rustix::io::read(&pipe, &mut rest[..]).unwrap_or(0);
    relay.held.extend(&rest[..length]);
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
    let mut page = Page { label, rank: None, last: b'\n' };
    thread::Builder::new().name("output".into()).spawn(move || {
        while let Some(text) = queue.blocking_recv() {
            if let Err(error) = write_all(&file, &page.lay_out(text)) {
                // A reader that has seen enough, as `head` has, needs no comment.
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

/// Waits for room even if another user of the file has made it non-blocking.
fn write_all(file: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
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

/// Where the writing of one file stands: who wrote last, and which byte.
struct Page {
    label: bool,
    rank: Option<usize>,
    last: u8,
}

impl Page {
    /// Adds the labels, and a newline if another rank has left a line unfinished.
    fn lay_out(&mut self, text: Text) -> Vec<u8> {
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
