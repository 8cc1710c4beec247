//! Sharded checkpoints: a safetensors file for each rank, and an index that is committed last.
//!
//! `snapshot` copies a rank's share of the state, `writer` commits it in the background, and `saved`
//! loads it. Every call makes a team of its own, so a call that is dropped leaves none out of step.

mod folder;
mod header;
mod index;
mod reader;
mod saved;
mod snapshot;
mod survey;
mod writer;

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::thread::JoinHandle;

use bytes::Bytes;
use futures::channel::oneshot;

use self::folder::Name;
use self::index::Index;
pub use self::saved::Checkpoint;
use self::snapshot::Snapshot;
use self::survey::Survey;
use self::writer::Writer;
use super::Source;
use super::checks::{check_agreement, fail_together, invalid};
use super::reshard::{Catalog, share_parts};
use crate::{Comm, Error, Result};

/// A folder of checkpoints.
///
/// A kill at any moment leaves the earlier checkpoints whole, and the new one whole or absent. The
/// ranks need no common file system, and may name different paths. Without one, each file is also
/// written on a second host, so any one host may be lost.
///
/// ```
/// use unisono::train::{Checkpoints, Part};
///
/// # futures::executor::block_on(async {
/// # let (mut comm, folder) = (unisono::Comm::local(1)?.remove(0), tempfile::tempdir().unwrap());
/// let (part, mut weights) = (Part::whole("weights", [3])?, [1.0_f32, 2.0, 3.0]);
/// let mut checkpoints = Checkpoints::open(&mut comm, &folder).await?;
/// checkpoints.save(50, &[part.source(&weights)], []).await?;
/// weights.fill(0.0); // training goes on while the files are written
/// checkpoints.flush().await?;
///
/// let latest = checkpoints.latest().await?.unwrap();
/// latest.load(&mut comm, &mut [part.target(&mut weights)]).await?;
/// assert_eq!((latest.step(), weights), (50, [1.0, 2.0, 3.0]));
/// # unisono::Result::<()>::Ok(()) }).unwrap();
/// ```
///
/// # Errors
/// A file that cannot be read or written gives every rank an [`Error::System`] that names it, and
/// leaves the team usable. After a fault of the team, open the folder again in the new one.
///
/// # Dropping
/// Dropping it blocks until a save that is under way has ended, and warns if that has failed.
pub struct Checkpoints {
    team: Comm,
    folder: PathBuf,
    keep: usize,
    /// The latest checkpoint that this value has listed or saved. It is `None` until it has looked.
    known: Option<Name>,
    /// The contents of this rank's last file. The next save reuses the memory, since copying into new
    /// pages takes several times as long.
    image: Bytes,
    saving: Option<(JoinHandle<()>, oneshot::Receiver<Result<()>>)>,
    /// How the last save has ended, until the user has been told.
    outcome: Result<()>,
}

impl Checkpoints {
    /// Names the folder, which is made at the first save. Collective.
    ///
    /// # Errors
    /// As for [any collective](Comm#errors).
    ///
    /// # Cancel safety
    /// Dropping it detaches it, and the peers' next call on the folder fails.
    pub async fn open(comm: &mut Comm, folder: impl AsRef<std::path::Path>) -> Result<Checkpoints> {
        // The files are written later, when the working directory may be another.
        let folder = std::path::absolute(std::path::Path::new(".").join(folder));
        let mut team = comm.split_internal(0).await?;
        let folder = folder.map_err(|error| Error::system("finding the working directory", error));
        let folder = fail_together(&mut team, folder).await?;
        Ok(Checkpoints {
            team,
            folder,
            keep: 2,
            known: None,
            image: Bytes::new(),
            saving: None,
            outcome: Ok(()),
        })
    }

    /// How many of the latest checkpoints stay when a new one has been committed. The default is 2.
    #[must_use]
    pub fn keep(mut self, count: NonZeroUsize) -> Checkpoints {
        self.keep = count.get();
        self
    }

    /// Copies this rank's share of `sources`, and starts to write it in the background. Collective.
    ///
    /// The ranks must have all of each tensor between them. Replicas share the writing, so each
    /// element is saved once. `notes` is any text that belongs to the state, such as the job's
    /// settings. A save that is still under way is waited for first. The memory of the copy is kept
    /// for the next save.
    ///
    /// # Errors
    /// That of the previous save, unless [`flush`](Self::flush) has given it, and then nothing is
    /// saved. [`Error::Mismatch`] if the ranks' steps or notes differ, and as for [`Comm::reshard`].
    ///
    /// Saves remove older checkpoints, so two cases that would lose another job's work give
    /// [`Error::InvalidArgument`]: another job has saved in the folder since this one last did, or the
    /// folder has a later step, and this job has not looked at it. To go back to an earlier step on
    /// purpose, call [`latest`](Self::latest) or [`list`](Self::list) first.
    ///
    /// # Cancel safety
    /// Dropping it ends the team if a peer still needs this rank. Earlier checkpoints stay.
    pub async fn save(
        &mut self,
        step: u64,
        sources: &[Source<'_>],
        notes: impl IntoIterator<Item = (String, String)>,
    ) -> Result<()> {
        let (call, notes) = ("Checkpoints::save", BTreeMap::from_iter(notes));
        let mut team = self.begin().await?;
        fail_together(&mut team, std::mem::replace(&mut self.outcome, Ok(()))).await?;
        check_agreement(&mut team, call, vec![format!("step {step} and notes {notes:?}")]).await?;
        let parts = share_parts(&mut team, call, sources).await?;
        let (catalog, places) = Catalog::of_parts(&parts, |_| true).map_err(Error::plan)?;
        let snapshot = Snapshot::plan(&catalog, team.rank(), team.size())
            .map_err(|problem| invalid(&team, call, problem))?;

        let seen = Survey::take(&mut team, &self.folder).await?;
        if let Some(problem) = seen.conflict(self.known, step) {
            return Err(invalid(&team, call, format!("{:?} {problem}", self.folder)));
        }
        let name = seen.next_name(&mut team, &self.folder, step).await?;
        self.known = Some(name);

        let spare = std::mem::take(&mut self.image).try_into_mut();
        let mut image = spare.map(Vec::from).unwrap_or_default();
        let copied = snapshot.copy(&catalog, &places[team.rank()], sources, &mut image);
        let copied = copied.map_err(|it| folder::failed(&team, "copying for", &self.folder, it));
        fail_together(&mut team, copied).await?;
        self.image = image.into();
        self.start(Writer {
            team,
            checkpoint: name.within(&self.folder),
            unfinished: seen.unfinished().map(|it| it.within(&self.folder)).collect(),
            outdated: seen
                .committed()
                .skip(self.keep - 1)
                .map(|it| it.within(&self.folder))
                .collect(),
            index: Index { step, notes, tensors: snapshot.tensors, files: Vec::new() },
            image: self.image.clone(),
            header_bytes: snapshot.header.len(),
        })?;
        // Once every rank's thread runs, `drop` can block without waiting for a task of its own thread.
        self.team.barrier().await
    }

    /// Waits until the last save has been committed on all hosts, or has failed. Not collective.
    ///
    /// # Errors
    /// That of the save, once. The earlier checkpoints stay.
    ///
    /// # Cancel safety
    /// It is safe to cancel: the save goes on.
    pub async fn flush(&mut self) -> Result<()> {
        self.settle().await;
        std::mem::replace(&mut self.outcome, Ok(()))
    }

    /// The latest checkpoint that any rank finds, if there is one. Collective.
    ///
    /// # Errors
    /// As for [`read`](Self::read). A damaged checkpoint is an error, and is never passed over.
    ///
    /// # Cancel safety
    /// Dropping it ends the team if a peer still needs this rank.
    pub async fn latest(&mut self) -> Result<Option<Checkpoint>> {
        let Some(name) = self.list().await?.into_iter().next() else { return Ok(None) };
        self.read(&name).await.map(Some)
    }

    /// The names of the checkpoints that any rank finds, the latest first. Collective.
    ///
    /// # Cancel safety
    /// Dropping it ends the team if a peer still needs this rank.
    pub async fn list(&mut self) -> Result<Vec<String>> {
        let seen = Survey::take(&mut self.begin().await?, &self.folder).await?;
        self.known = Some(seen.last());
        Ok(seen.committed().map(ToString::to_string).collect())
    }

    /// The checkpoint with one of the names that [`list`](Self::list) gives. Collective.
    ///
    /// # Errors
    /// [`Error::System`] if no rank finds its index sound and of a known format, and
    /// [`Error::Mismatch`] if the ranks' names differ.
    ///
    /// # Cancel safety
    /// Dropping it ends the team if a peer still needs this rank.
    pub async fn read(&mut self, name: &str) -> Result<Checkpoint> {
        let mut team = self.begin().await?;
        check_agreement(&mut team, "Checkpoints::read", vec![format!("{name:?}")]).await?;
        Checkpoint::read(&mut team, &self.folder.join(name)).await
    }

    /// Waits for a save that is under way, and makes a team for the next call.
    async fn begin(&mut self) -> Result<Comm> {
        self.settle().await;
        self.team.split_internal(0).await
    }

    async fn settle(&mut self) {
        if let Some((_, ended)) = &mut self.saving {
            let died = |_| Err(Error::system("saving a checkpoint", "its thread has panicked"));
            self.outcome = ended.await.unwrap_or_else(died);
            self.saving = None;
        }
    }

    fn start(&mut self, writer: Writer) -> Result<()> {
        let failed = |error| Error::system("starting the thread that saves a checkpoint", error);
        let (sender, ended) = oneshot::channel();
        let thread = std::thread::Builder::new().name("unisono-save".into()).spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().build().map_err(failed);
            let _ = sender.send(runtime.and_then(|runtime| runtime.block_on(writer.run())));
        });
        self.saving = Some((thread.map_err(failed)?, ended));
        Ok(())
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        // The process may be about to exit, which would lose the checkpoint.
        if let Some((thread, mut ended)) = self.saving.take() {
            let _ = thread.join();
            self.outcome = ended.try_recv().ok().flatten().unwrap_or(Ok(()));
        }
        if let Err(error) = &self.outcome {
            crate::os::warn_user(format_args!("the last checkpoint was not saved: {error}"));
        }
    }
}

impl fmt::Debug for Checkpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoints").field("folder", &self.folder).finish_non_exhaustive()
    }
}

/// For the fuzzer, which would never get past the checksums and the length of a header on its own.
#[cfg(fuzzing)]
pub(crate) fn read_any_index(json: &[u8]) {
    _ = Index::decode(json);
    _ = folder::Name::parse(&String::from_utf8_lossy(json));
    if let Ok(index) = serde_json::from_slice::<Index>(json) {
        assert_eq!(Index::decode(&index.encode()), index.check().map(|()| index));
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, [&json.len().to_le_bytes(), json, &[0; 64]].concat()).unwrap();
    _ = header::read_index(file.path());
}
