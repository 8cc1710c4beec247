//! The output folder: a checkpoint to resume from, and at the end the model.
//!
//! A checkpoint is one safetensors file of whole tensors, so it fits any number of ranks. Its
//! metadata has the format's version, the step, and the values that identify the job.
//! Users keep these files: a change of format takes a new version, and the old ones stay readable.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use candle_core::{Device, Tensor};
use safetensors::serialize_to_file;
use safetensors::tensor::Metadata;
use unisono_llm::pretrained::{CONFIG, FILES, Pretrained, TOKENIZER, WEIGHTS, lazily};

use crate::trainer::State;

const CHECKPOINT: &str = "checkpoint.safetensors";
pub const LOCK: &str = ".finetune-lock";
/// The prefix of the temporary folders in which files are written.
const UNFINISHED: &str = ".finetune-unfinished-";
const VERSION_KEY: &str = "unisono.finetune.version";
const VERSION: &str = "1";
/// Far more than the header of any GPT-2's checkpoint.
const MAX_HEADER_BYTES: u64 = 16 << 20;

/// What a job that resumes must have in common with the one that saved.
pub type JobIdentity = [(&'static str, String); 5];

pub struct Output {
    folder: PathBuf,
    identity: JobIdentity,
    lock: Option<File>,
}

impl Output {
    pub fn new(folder: &Path, identity: JobIdentity) -> Output {
        Output { folder: folder.into(), identity, lock: None }
    }

    /// Checks that the folder holds no other job's work. All ranks call this, because after a loss
    /// any of them may become the one that writes.
    pub fn check(&self) -> Result<()> {
        let folder = &self.folder;
        if self.load(&Device::Cpu)?.is_none()
            && let Some(file) = FILES.iter().find(|file| folder.join(file).exists())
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

    /// The checkpoint, if there is one. It is an error if that is not this job's.
    pub fn load(&self, device: &Device) -> Result<Option<State>> {
        let path = self.folder.join(CHECKPOINT);
        let read = || {
            let metadata = read_metadata(&path).context("it is damaged, or no checkpoint")?;
            let get = |key| metadata.get(key).with_context(|| format!("it has no {key}"));
            let version = get(VERSION_KEY)?;
            ensure!(version == VERSION, "it has format {version}, which takes a later release");
            for (key, ours) in &self.identity {
                let theirs = get(key)?;
                ensure!(theirs == ours || key.starts_with("--"), "it is of another {key}");
                ensure!(theirs == ours, "it was made with {key} {theirs}, not {ours}");
            }
            let tensors = lazily(&path, device).context("it is damaged")?;
            Ok(State { step: get("step")?.parse()?, tensors })
        };
        let explain = |cause: anyhow::Error| {
            anyhow!("cannot resume from {path:?}: {cause:#}. To start anew, name another --output")
        };
        path.exists().then(read).transpose().map_err(explain)
    }

    pub fn save(&self, step: u64, tensors: &HashMap<String, Tensor>) -> Result<()> {
        let own = [(VERSION_KEY, VERSION.into()), ("step", step.to_string())];
        let metadata =
            self.identity.iter().chain(&own).map(|(key, value)| (key.to_string(), value.clone()));
        self.replace(CHECKPOINT, |path| {
            Ok(serialize_to_file(tensors, Some(metadata.collect()), path)?)
        })
    }

    /// Makes the folder a model that `serve`, `finetune` and Hugging Face's libraries load.
    pub fn export(&self, pretrained: &Pretrained, weights: &HashMap<String, Tensor>) -> Result<()> {
        for (name, source) in [CONFIG, TOKENIZER].into_iter().zip(&pretrained.files) {
            self.replace(name, |path| Ok(fs::copy(source, path).map(drop)?))?;
        }
        let metadata = HashMap::from([("format".into(), "pt".into())]);
        self.replace(WEIGHTS, |path| Ok(serialize_to_file(weights, Some(metadata), path)?))
    }

    /// Whenever the process or the machine stops, the folder has the old file or the whole new one.
    fn replace(&self, name: &str, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let replace = || {
            // Remove what a killed rank has left. If that rank was only frozen, it then has no file
            // to rename over the newer one.
            for entry in fs::read_dir(&self.folder)? {
                let entry = entry?;
                if entry.file_name().as_encoded_bytes().starts_with(UNFINISHED.as_bytes()) {
                    fs::remove_dir_all(entry.path())?;
                }
            }
            let unfinished =
                tempfile::Builder::new().prefix(UNFINISHED).tempdir_in(&self.folder)?;
            let path = unfinished.path().join(name);
            let usual = File::create(&path)?.metadata()?.permissions();
            write(&path)?;
            fs::set_permissions(&path, usual)?;
            File::open(&path)?.sync_all()?;
            fs::rename(&path, self.folder.join(name))?;
            anyhow::Ok(File::open(&self.folder)?.sync_all()?)
        };
        replace().with_context(|| format!("cannot write {name} in {:?}", self.folder))
    }
}

/// A safetensors file starts with the length of its header, which is JSON.
fn read_metadata(path: &Path) -> Result<HashMap<String, String>> {
    let (mut file, mut len) = (File::open(path)?, [0; 8]);
    file.read_exact(&mut len)?;
    let header = file.take(u64::from_le_bytes(len).min(MAX_HEADER_BYTES));
    let header: Metadata = serde_json::from_reader(BufReader::new(header))?;
    Ok(header.metadata().clone().unwrap_or_default())
}
