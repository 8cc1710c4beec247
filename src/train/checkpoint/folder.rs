//! The names and the files in a folder of checkpoints, as one rank sees them.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::Reason;
use crate::{Comm, Error};

pub(super) const INDEX: &str = "index.json";

/// The name of one checkpoint's folder. Later checkpoints have higher serial numbers, even if the job
/// has gone back to an earlier step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Name {
    pub serial: u64,
    pub step: u64,
    /// It keeps apart two checkpoints whose hosts have never seen each other's.
    pub random: u32,
}

impl Name {
    pub fn parse(text: &str) -> Option<Name> {
        let (serial, rest) = text.strip_prefix("checkpoint-")?.split_once("-step-")?;
        let (step, random) = rest.split_once('-')?;
        let random = u32::from_str_radix(random, 16).ok()?;
        let name = Name { serial: serial.parse().ok()?, step: step.parse().ok()?, random };
        (name.to_string() == text).then_some(name)
    }

    pub fn within(&self, folder: &Path) -> PathBuf {
        folder.join(self.to_string())
    }
}

impl Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "checkpoint-{:06}-step-{}-{:08x}", self.serial, self.step, self.random)
    }
}

pub(super) fn file_of(checkpoint: &Path, rank: usize) -> PathBuf {
    checkpoint.join(format!("rank-{rank:05}.safetensors"))
}

/// The checkpoints in `folder`, each with whether it has its index. A missing folder has none.
pub(super) fn list(folder: &Path) -> io::Result<Vec<(Name, bool)>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut found = Vec::new();
    for entry in entries {
        if let Some(name) = entry?.file_name().to_str().and_then(Name::parse) {
            found.push((name, name.within(folder).join(INDEX).try_exists()?));
        }
    }
    Ok(found)
}

/// Creates a checkpoint's folder, and those that lead to it, so that they survive a loss of power.
///
/// Only this creates folders. A rank that comes late, after the others have given it up and removed
/// the checkpoint, then fails to write an index for files that are gone.
pub(super) fn create(checkpoint: &Path) -> io::Result<()> {
    let missing = checkpoint.ancestors().take_while(|it| !it.exists()).count();
    fs::create_dir_all(checkpoint)?;
    checkpoint.ancestors().skip(1).take(missing).try_for_each(sync_folder)
}

/// Makes a file, and its entry in its folder, survive a loss of power.
pub(super) fn sync(file: File, path: &Path) -> io::Result<()> {
    file.sync_all()?;
    sync_folder(parent(path))
}

pub(super) fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(bytes)?;
    sync(file, path)
}

/// As [`write`], but the file has its name only once it is whole. Several ranks may do so at once.
pub(super) fn write_atomically(path: &Path, bytes: &[u8], rank: usize) -> io::Result<()> {
    let unfinished = path.with_extension(format!("unfinished-{rank}"));
    write(&unfinished, bytes)?;
    fs::rename(&unfinished, path)?;
    sync_folder(parent(path))
}

/// Removes a checkpoint's index, so that it no longer counts. The result says whether that is done.
pub(super) fn uncommit(checkpoint: &Path) -> bool {
    is_removed(checkpoint, fs::remove_file(checkpoint.join(INDEX)))
}

/// Removes a checkpoint, starting with its index, so that a kill leaves none that lacks a file.
pub(super) fn remove(checkpoint: &Path) {
    if uncommit(checkpoint) {
        is_removed(checkpoint, fs::remove_dir_all(checkpoint));
    }
}

/// A failure to remove costs only room, so it is a warning.
fn is_removed(checkpoint: &Path, removal: io::Result<()>) -> bool {
    // With these, another rank is removing the folder too, and the last of them succeeds.
    let harmless = [ErrorKind::NotFound, ErrorKind::DirectoryNotEmpty];
    let Some(error) = removal.err().filter(|it| !harmless.contains(&it.kind())) else {
        return true;
    };
    crate::os::warn_user(format_args!("cannot remove the checkpoint {checkpoint:?}: {error}"));
    false
}

/// The error of a rank that was `doing` something, such as "writing", with a file.
pub(super) fn failed(team: &Comm, doing: &str, path: &Path, cause: impl Into<Reason>) -> Error {
    let rank = team.members()[team.rank()].in_job;
    Error::system(format_args!("{doing} {path:?} on rank {rank}"), cause)
}

fn parent(path: &Path) -> &Path {
    path.parent().expect("the file lies in a checkpoint's folder")
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        // Some file systems, as many of FUSE's, cannot sync a folder.
        Err(it) if matches!(it.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        synced => synced,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_rank_cannot_commit_a_checkpoint_that_has_been_removed() {
        let folder = tempfile::tempdir().unwrap();
        let checkpoint = Name::default().within(folder.path());
        create(&checkpoint).and_then(|()| write(&file_of(&checkpoint, 0), b"data")).unwrap();
        remove(&checkpoint);
        let error = write_atomically(&checkpoint.join(INDEX), b"{}", 0).unwrap_err();
        assert_eq!((error.kind(), list(folder.path()).unwrap()), (ErrorKind::NotFound, Vec::new()));
    }
}
