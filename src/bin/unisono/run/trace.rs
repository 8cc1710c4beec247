//! The two ends of the job's timeline. The ranks append the events between them.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use unisono::internal::{TRACE_START, is_a_trace};

pub struct Timeline {
    file: File,
    /// Absolute, as a rank may change its directory.
    pub path: PathBuf,
}

impl Timeline {
    /// In a job on several hosts, which may share a file system, each has a file of its own.
    pub fn begin(path: &Path, host: Option<u16>) -> Result<Timeline> {
        let mut path = std::path::absolute(path)?;
        if let Some(host) = host {
            let extension = path.extension().unwrap_or("json".as_ref()).display();
            path.set_extension(format!("{host}.{extension}"));
        }
        let begin = || {
            // `--trace ./program` without a file's name must not cost the program.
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
        Ok(Timeline { file, path })
    }

    /// Makes it strict JSON. An event stands last because each line before it ends in a comma.
    pub fn finish(self) {
        let last = b"{\"ph\":\"M\",\"name\":\"end_of_job\",\"pid\":0,\"args\":{}}\n]\n";
        let finish = || self.file.write_all_at(last, self.file.metadata()?.len());
        if let Err(error) = finish() {
            // The job's own status counts for more.
            eprintln!("unisono: cannot finish {}: {error}", self.path.display());
        }
    }
}
