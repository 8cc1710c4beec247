//! A rank's part of the job's timeline, in the Trace Event Format that Perfetto opens.
//!
//! All ranks of a host append to one file. Each event is one line, written with one `write`, so the
//! ranks' lines never mix. Events are not buffered, and the format allows the closing bracket to be
//! missing, so the file is valid up to the moment at which a rank hangs or dies.
//!
//! In the format's terms a rank is a process, and each of its teams is a thread.

use std::cell::Cell;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::trace_start::{TRACE_START, is_a_trace};
use crate::engine::WriteQueue;
use crate::error::Error;

/// One rank's handle on the trace file.
pub(crate) struct Trace {
    file: Arc<File>,
    output: WriteQueue,
    /// Warnings have a queue of their own, because they may report that `output` is stuck.
    warnings: WriteQueue,
    /// The rank in the job, which stays the same when teams change.
    job_rank: usize,
    /// One moment on the monotonic clock and on the wall clock. Timestamps count on from the wall
    /// clock's reading, so that hosts can be compared and a jump of that clock does no harm.
    origin: (Instant, Duration),
    team_count: Cell<usize>,
    has_failed: Arc<AtomicBool>,
}

/// Where an operation is drawn. A team's collectives follow each other on one track. Its messages
/// may overlap, so each has a key that pairs its start with its end.
#[derive(Clone, Copy)]
pub(crate) enum Track {
    Collectives,
    Message(usize),
}

impl Trace {
    pub fn open(path: &Path, job_rank: usize, hostname: &str, pool: &Handle) -> io::Result<Trace> {
        let [output, warnings] = [(); 2].map(|()| WriteQueue::new(pool.clone()));
        let (file, (team_count, has_failed)) = (open_or_create(path)?.into(), Default::default());
        let origin = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let trace = Trace { file, output, warnings, job_rank, origin, team_count, has_failed };
        let name = format!("rank {job_rank} on {hostname}");
        trace.write(json!({ "ph": "M", "name": "process_name", "args": { "name": name } }));
        Ok(trace)
    }

    /// Names a track for a new team.
    pub fn add_team(self: &Rc<Self>, rank: usize, size: usize) -> Timeline {
        let number = self.team_count.replace(self.team_count.get() + 1);
        // Viewers merge threads that have the same number, even if their processes differ.
        let thread = (number + 1) * 100_000 + self.job_rank;
        let args = json!({ "name": format!("team {number}: rank {rank} of {size}") });
        self.write(json!({ "ph": "M", "name": "thread_name", "tid": thread, "args": args }));
        Timeline(Some((self.clone(), thread)))
    }

    fn write(&self, mut event: Value) {
        event["pid"] = self.job_rank.into();
        event["ts"] = ((self.origin.1 + self.origin.0.elapsed()).as_secs_f64() * 1e6).into();
        if self.has_failed.load(Relaxed) {
            return;
        }
        let (file, has_failed, rank) = (self.file.clone(), self.has_failed.clone(), self.job_rank);
        // A trace that cannot be written must neither fail the job nor delay it.
        let stop = move |reason: &dyn Display| format!("rank {rank} stops tracing: {reason}");
        let is_queued = self.output.write(move || {
            if let Err(error) = (&*file).write_all(format!("{event},\n").as_bytes())
                && !has_failed.swap(true, Relaxed)
            {
                crate::os::warn_user(stop(&error));
            }
        });
        if !is_queued && !self.has_failed.swap(true, Relaxed) {
            self.warnings.warn(stop(&"writing to its file does not return"));
        }
    }
}

/// Opens the trace for appending. Ranks that start together race to create the file, so each prepares
/// a temporary one and renames it. No rank can then see a file that lacks its first bytes.
fn open_or_create(path: &Path) -> io::Result<File> {
    if !path.exists() {
        let path = std::path::absolute(path)?;
        let mut fresh = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
        fresh.write_all(TRACE_START)?;
        match fresh.persist_noclobber(&path) {
            Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => {
                return Err(lost.error);
            }
            _ => {}
        }
    }
    let file = File::options().read(true).append(true).open(path)?;
    let mut last = [0; 2];
    file.read_at(&mut last, file.metadata()?.len().saturating_sub(2))?;
    if !is_a_trace(&file)? || last == *b"]\n" {
        return Err(io::Error::other(
            "it holds something else, or a finished trace. Name a new file",
        ));
    }
    Ok(file)
}

/// One team's part of the trace, with the number of its track. In a job without a trace
/// it is empty, and its methods do nothing.
#[derive(Default)]
pub(crate) struct Timeline(Option<(Rc<Trace>, usize)>);

impl Timeline {
    #[inline]
    pub fn is_recorded(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub fn start(&self, track: Track, name: &str, call: impl Display) {
        self.trace(track, ["B", "b"], name, || json!({ "call": call.to_string() }));
    }

    #[inline]
    pub fn end(&self, track: Track, name: &str, error: Option<&Error>) {
        let args = || error.map_or(json!({}), |error| json!({ "error": error.to_string() }));
        self.trace(track, ["E", "e"], name, args);
    }

    /// `phases` has the format's code for the event on a thread, and for an asynchronous event.
    #[inline]
    fn trace(&self, track: Track, phases: [&str; 2], name: &str, args: impl FnOnce() -> Value) {
        let Some((trace, thread)) = &self.0 else { return };
        let mut event = json!({ "ph": phases[0], "name": name, "tid": thread, "args": args() });
        if let Track::Message(key) = track {
            (event["ph"], event["cat"]) = (phases[1].into(), "message".into());
            event["id2"] = json!({ "local": format!("{thread}.{key}") });
        }
        trace.write(event);
    }
}
