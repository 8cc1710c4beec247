//! The output folder: checkpoints to resume from, and at the end the model.
//!
//! Checkpoints are the library's, with the values that identify the job as their notes. Format 1 was one
//! safetensors file of whole tensors, whose metadata has the format's version, the step and those
//! values. Users keep such files, so they stay readable.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use memmap2::Mmap;
use safetensors::SafeTensors;
use unisono::Comm;
use unisono::train::{Checkpoint, Checkpoints};
use unisono_llm::pretrained::{CONFIG, INDEX, OPTIONAL, TOKENIZER, WEIGHTS};

use crate::team::{fail_together, print_once};

pub const LOCK: &str = ".finetune-lock";
/// What the names of the checkpoints' folders start with.
const CHECKPOINTS: &str = "checkpoint-";
const FORMAT_1: &str = "checkpoint.safetensors";
const VERSION_KEY: &str = "unisono.finetune.version";

/// What a job that resumes must have in common with the one that saved.
pub type JobIdentity = [(&'static str, String); 5];

pub struct Output {
    folder: PathBuf,
    pub identity: JobIdentity,
    lock: Option<File>,
}

impl Output {
    pub fn new(folder: &Path, identity: JobIdentity) -> Output {
        Output { folder: folder.into(), identity, lock: None }
    }

    /// Checks that the folder holds no model but a job's. All ranks call this, because after a loss any
    /// of them may become the one that writes the model.
    pub fn check(&self) -> Result<()> {
        let folder = &self.folder;
        let mut entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path());
        let is_ours = folder.join(LOCK).exists() && entries.any(|it| is_checkpoint(&it));
        if self.step_of_format_1()?.is_none()
            && !is_ours
            && let Some(file) = model_files().find(|file| folder.join(file).exists())
        {
            bail!("{folder:?} has a {file} but no checkpoint. Name another --output, to keep it");
        }
        Ok(())
    }

    /// Checks that no other job is running in the folder, and locks it. One rank calls this.
    pub fn claim(&mut self) -> Result<()> {
        let folder = self.folder.clone();
        match self.lock()?.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another job is using {folder:?}. Stop it, or name another --output")
            }
            locked => locked?,
        }
        self.hold()
    }

    /// Shares the lock. All ranks call this after `claim`, so that the lock outlives any one rank.
    pub fn hold(&mut self) -> Result<()> {
        Ok(self.lock()?.lock_shared()?)
    }

    fn lock(&mut self) -> Result<&File> {
        let open = || {
            fs::create_dir_all(&self.folder)?;
            File::options().read(true).append(true).create(true).open(self.folder.join(LOCK))
        };
        let failed = || format!("cannot write to {:?}. Name another --output", self.folder);
        let lock = self.lock.take().map_or_else(open, Ok).with_context(failed)?;
        Ok(self.lock.insert(lock))
    }

    /// The latest checkpoint on any host, and its step. It is an error if the folder has another job's,
    /// which a save would remove. Collective.
    pub async fn latest(
        &self,
        comm: &mut Comm,
        checkpoints: &mut Checkpoints,
    ) -> Result<Option<(Checkpoint, u64)>> {
        let mut latest = None;
        for name in checkpoints.list().await? {
            let read = checkpoints.read(&name).await;
            // Damage matters only in the one that is loaded.
            if latest.is_none() || read.is_ok() {
                let checkpoint = fail_together(comm, read.map_err(Into::into)).await?;
                let checked = self.compare(checkpoint.notes());
                checked
                    .map_err(|it| print_once(comm, cannot_resume(&self.folder.join(name), it)))?;
                latest.get_or_insert((checkpoint.clone(), checkpoint.step()));
            }
        }
        if latest.is_some() {
            return Ok(latest);
        }
        let own = fail_together(comm, self.step_of_format_1()).await?;
        let Some(step) = comm.allgather_value(&own).await?.into_iter().flatten().max() else {
            return Ok(None);
        };
        // A rank whose host has an older one must not offer that.
        let path = if own == Some(step) { self.folder.join(FORMAT_1) } else { PathBuf::new() };
        let read = Checkpoint::of_safetensors(comm, &[path]).await;
        Ok(Some((fail_together(comm, read.map_err(Into::into)).await?, step)))
    }

    fn step_of_format_1(&self) -> Result<Option<u64>> {
        let path = self.folder.join(FORMAT_1);
        let read = || {
            // SAFETY: nothing writes such a file any more.
            let bytes = unsafe { Mmap::map(&File::open(&path)?) }?;
            let (_, header) =
                SafeTensors::read_metadata(&bytes).context("it is damaged, or no checkpoint")?;
            let metadata = BTreeMap::from_iter(header.metadata().clone().unwrap_or_default());
            let version = note(&metadata, VERSION_KEY)?;
            ensure!(version == "1", "it has format {version}, which takes a later release");
            self.compare(&metadata)?;
            Ok(note(&metadata, "step")?.parse()?)
        };
        path.exists().then(read).transpose().map_err(|cause| cannot_resume(&path, cause))
    }

    fn compare(&self, notes: &BTreeMap<String, String>) -> Result<()> {
        for (key, ours) in &self.identity {
            let theirs = note(notes, key)?;
            ensure!(theirs == ours || key.starts_with("--"), "it is of another {key}");
            ensure!(theirs == ours, "it was made with {key} {theirs}, not {ours}");
        }
        Ok(())
    }
}

/// Whether any rank holds the folder's lock.
pub fn is_in_use(folder: &Path) -> bool {
    File::open(folder.join(LOCK)).is_ok_and(|lock| lock.try_lock().is_err())
}

/// Whether a job could have written this, if it is in an output folder.
pub fn is_of_a_job(path: &Path) -> bool {
    is_checkpoint(path) || model_files().any(|file| path.ends_with(file))
}

fn model_files() -> impl Iterator<Item = &'static str> {
    [CONFIG, TOKENIZER, WEIGHTS, INDEX].into_iter().chain(OPTIONAL)
}

fn is_checkpoint(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    name.as_encoded_bytes().starts_with(CHECKPOINTS.as_bytes()) && path.is_dir()
}

fn note<'a>(notes: &'a BTreeMap<String, String>, key: &str) -> Result<&'a String> {
    notes.get(key).with_context(|| format!("it has no {key}"))
}

fn cannot_resume(path: &Path, cause: anyhow::Error) -> anyhow::Error {
    anyhow!("cannot resume from {path:?}: {cause:#}. To start anew, name another --output")
}
