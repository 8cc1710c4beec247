//! A rank's part of the job's timeline, in the Trace Event Format that Perfetto opens.
//!
//! All ranks append to one file, an event a line and a write. Nothing is held back, so the file is
//! whole up to the moment that a rank hangs or dies. The format lets its closing bracket be missing.

use std::cell::Cell;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::trace_start::{TRACE_START, is_a_trace};
use crate::bootstrap::PeerInfo;
use crate::engine::WriteQueue;
use crate::error::Error;
use std::rc::Rc;

pub(crate) struct Trace {
    file: Arc<File>,
    output: WriteQueue,
    log: WriteQueue,
    /// The rank's number from its launcher, which stays when teams change.
    process: usize,
    /// One moment on both clocks. Hosts share only the one that may jump.
    origin: (Instant, Duration),
    teams: Cell<usize>,
    has_failed: Arc<AtomicBool>,
}

/// Collectives follow each other on their team's track. Messages overlap, and so have a key.
#[derive(Clone, Copy)]
pub(crate) enum Track {
    Collectives,
    Message(usize),
}

impl Trace {
    pub fn open(path: &Path, info: &PeerInfo, pool: &Handle) -> io::Result<Trace> {
        let [output, log] = [(); 2].map(|()| WriteQueue::new(pool.clone()));
        let (file, teams, has_failed) = (open_or_begin(path)?.into(), Cell::new(0), Arc::default());
        let origin = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let trace = Trace { file, output, log, process: info.rank, origin, teams, has_failed };
        let name = format!("rank {} on {}", info.rank, info.hostname);
        trace.write(json!({ "ph": "M", "name": "process_name", "args": { "name": name } }));
        Ok(trace)
    }

    /// Names a track for a new team.
    pub fn add_team(self: &Rc<Self>, rank: usize, size: usize) -> Timeline {
        let number = self.teams.replace(self.teams.get() + 1);
        // Viewers take threads of one number for one thread, whatever their process.
        let thread = (number + 1) * 100_000 + self.process;
        let args = json!({ "name": format!("team {number}: rank {rank} of {size}") });
        self.write(json!({ "ph": "M", "name": "thread_name", "tid": thread, "args": args }));
        Timeline(Some((self.clone(), thread)))
    }

    fn write(&self, mut event: Value) {
        event["pid"] = self.process.into();
        event["ts"] = ((self.origin.1 + self.origin.0.elapsed()).as_secs_f64() * 1e6).into();
        if self.has_failed.load(Relaxed) {
            return;
        }
        let (file, has_failed, rank) = (self.file.clone(), self.has_failed.clone(), self.process);
        // A job should not die of its timeline, nor wait for it.
        let stop = move |reason: &dyn Display| format!("rank {rank} stops tracing: {reason}");
        let is_queued = self.output.write(move || {
            if let Err(error) = (&*file).write_all(format!("{event},\n").as_bytes())
                && !has_failed.swap(true, Relaxed)
            {
                crate::os::warn_user(stop(&error));
            }
        });
        if !is_queued && !self.has_failed.swap(true, Relaxed) {
            self.log.warn(stop(&"writing to its file does not return"));
        }
    }
}

/// Of ranks that start together one begins the file, and the others see it whole or not at all.
fn open_or_begin(path: &Path) -> io::Result<File> {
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

/// One team's part of the trace, with the number of its track. It is empty if the job has no trace.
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
