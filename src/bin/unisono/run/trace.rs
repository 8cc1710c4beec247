//! The beginning and the end of the job's trace file. The ranks append the events between them.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use unisono::internal::{TRACE_START, is_a_trace};

use super::job::Job;

pub struct TraceFile {
    file: File,
    /// The path is absolute, because a rank may change its directory.
    path: PathBuf,
}

impl TraceFile {
    /// Creates the file if the job asks for one, and gives the job its full path.
    pub fn begin_for(job: &mut Job) -> Result<Option<TraceFile>> {
        let host = job.part.as_ref().map(|part| part.host);
        let trace = job.trace.as_ref().map(|path| TraceFile::begin(path, host)).transpose()?;
        job.trace = trace.as_ref().map(|trace| trace.path.clone());
        Ok(trace)
    }

    /// Each `host` gets a file of its own, because hosts may share a file system.
    fn begin(path: &Path, host: Option<usize>) -> Result<TraceFile> {
        let mut path = std::path::absolute(path)?;
        if let Some(host) = host {
            let extension = path.extension().unwrap_or("json".as_ref()).display();
            path.set_extension(format!("{host}.{extension}"));
        }
        let begin = || {
            // A user who forgets the file's name, as in `--trace ./program`, must not lose the program.
            if path.exists() {
                ensure!(path.is_file(), "it is not a plain file");
                let is_ours = path.metadata()?.len() == 0 || is_a_trace(&File::open(&path)?)?;
                ensure!(is_ours, "it holds something other than a trace; name a new file");
            }
            let mut file = File::create(&path)?;
            file.write_all(TRACE_START)?;
            Ok(file)
        };
        let file = begin().with_context(|| format!("cannot trace to {}", path.display()))?;
        Ok(TraceFile { file, path })
    }

    /// Makes the file strict JSON. One more event is needed, because the ranks' lines end in commas.
    pub fn finish(self) {
        let last = b"{\"ph\":\"M\",\"name\":\"end_of_job\",\"pid\":0,\"args\":{}}\n]\n";
        let finish = || self.file.write_all_at(last, self.file.metadata()?.len());
        if let Err(error) = finish() {
            // This is only a warning, so that the command still exits with the job's status.
            eprintln!("unisono: cannot finish {}: {error}", self.path.display());
        }
    }
}
