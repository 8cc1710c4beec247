//! [`Checkpoint`]: one saved state, and loading it into any layout.
//!
//! Loading is a resharding whose sources are files. A block's holders are the ranks that see its file,
//! so with a common file system each rank reads its own parts, and nothing is sent. A rank that fails
//! to read still sends what its peers expect, and reports the file afterwards. Every holder then
//! checks its copy of that file, and the load starts over with the copies that are sound.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::folder::{INDEX, failed, file_of};
use super::header;
use super::index::{Index, StoredBlock};
use super::reader::Reader;
use crate::error::WireError;
use crate::permute::bounds::runs;
use crate::train::Target;
use crate::train::checks::{check_agreement, invalid};
use crate::train::reshard::{Catalog, plan, transfer};
use crate::{Comm, Error, Result};

const REMEDY: &str = "Put a sound copy there, or remove that checkpoint to use the one before it";

/// A saved state, whose tensors can be loaded on any mesh. It comes from
/// [`Checkpoints`](super::Checkpoints), or from plain [safetensors files](Self::of_safetensors).
#[derive(Clone)]
pub struct Checkpoint {
    index: Index,
    /// Where this rank looks for each file, and whether it may use what it finds there.
    paths: Vec<(PathBuf, bool)>,
}

impl Checkpoint {
    /// Reads the index in a checkpoint's own folder, from any rank that has a sound one.
    pub(super) async fn read(team: &mut Comm, folder: &Path) -> Result<Checkpoint> {
        let (index, _) = read_anywhere(team, &folder.join(INDEX), |path| {
            let json = std::fs::read(path)?;
            Index::decode(&json).map_err(|it| std::io::Error::other(format!("{it}. {REMEDY}")))
        })
        .await?;
        let paths = (0..index.files.len()).map(|rank| (file_of(folder, rank), true)).collect();
        Ok(Checkpoint { index, paths })
    }

    /// Takes safetensors files of whole tensors as a checkpoint of step 0, with their metadata as its
    /// notes. They may be a published model, or a checkpoint of format 1. Collective.
    ///
    /// One rank is enough to see a file. Such files have no checksums, so where hosts have files of
    /// their own, the lowest rank's counts, and the others get its data. Tensors whose type is no
    /// [`Scalar`](crate::train::Scalar) are left out.
    ///
    /// # Errors
    /// [`Error::System`] with the name of a file that no rank can read, and
    /// [`Error::InvalidArgument`] if two files have the same tensor. Both leave the team usable.
    ///
    /// # Cancel safety
    /// Dropping it ends the team if a peer still needs this rank.
    pub async fn of_safetensors(comm: &mut Comm, files: &[impl AsRef<Path>]) -> Result<Checkpoint> {
        let (call, mut team) = ("Checkpoint::of_safetensors", comm.split_internal(0).await?);
        check_agreement(&mut team, call, vec![format!("{} files", files.len())]).await?;
        let (mut all, mut paths) = (Index::default(), Vec::new());
        for (file, path) in files.iter().map(AsRef::as_ref).enumerate() {
            // Two models of one shape have the same header, so only the very same file is a copy.
            let read = |path: &Path| {
                let file = path.metadata()?;
                Ok((header::read_index(path)?, (file.ino(), file.mtime(), file.mtime_nsec())))
            };
            let ((index, _), is_here) = read_anywhere(&mut team, path, read).await?;
            paths.push((path.to_owned(), is_here));
            all.notes.extend(index.notes);
            all.files.extend(index.files);
            for (name, mut tensor) in index.tensors {
                if all.tensors.contains_key(&name) {
                    let problem = format!("{path:?} repeats {name:?}. List the files of one model");
                    return Err(invalid(comm, call, problem));
                }
                tensor.blocks[0].file = file;
                all.tensors.insert(name, tensor);
            }
        }
        Ok(Checkpoint { index: all, paths })
    }

    /// The step that was given to [`save`](super::Checkpoints::save).
    pub fn step(&self) -> u64 {
        self.index.step
    }

    /// The notes that were given to [`save`](super::Checkpoints::save).
    pub fn notes(&self) -> &BTreeMap<String, String> {
        &self.index.notes
    }

    /// Each tensor's name, its whole shape, and its type as safetensors names it, such as `"BF16"`.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &[usize], &'static str)> {
        self.index.tensors.iter().map(|(name, it)| (&name[..], &it.shape[..], it.dtype.into()))
    }

    /// Fills each rank's `targets`, which may be any parts of any of the tensors. Collective, in a team
    /// of any size. It reads files while it is polled, and so blocks its thread.
    ///
    /// # Errors
    /// [`Error::System`] with the name of a file of which no rank has a sound copy. The targets then
    /// hold unspecified values, and the team stays usable. Otherwise as for [`Comm::reshard`].
    ///
    /// # Cancel safety
    /// As for [`Comm::reshard`].
    pub async fn load(&self, comm: &mut Comm, targets: &mut [Target<'_>]) -> Result<()> {
        let (call, team) = ("Checkpoint::load", &mut comm.split_internal(0).await?);
        let terms = format!("step {} and index {:08x}", self.step(), self.index.checksum());
        check_agreement(team, call, vec![terms]).await?;
        // For each file, why this rank cannot read it.
        let mut failures = Vec::from_iter(self.paths.iter().map(|(path, is_usable)| {
            let is_here = *is_usable && path.exists();
            (!is_here).then_some(Unreadable::Missing)
        }));
        loop {
            let (catalog, blocks) = self.catalog(&self.find_holders(team, &failures).await?);
            let plan = plan(team, call, &catalog, targets).await?;
            let (mut open, mut errors) = (None::<(usize, Reader)>, BTreeMap::new());
            let moving = transfer(team, plan, targets, |number, region, (into, into_bounds)| {
                let StoredBlock { bounds, file, offset } = blocks[number];
                let start = self.index.files[*file].header_bytes + offset;
                let mut read = || {
                    let reader = match &mut open {
                        Some((number, reader)) if number == file => reader,
                        _ => &mut open.insert((*file, self.open(*file)?)).1,
                    };
                    let mut runs =
                        runs(region, [bounds, into_bounds], catalog.blocks[number].width);
                    runs.try_for_each(|[from, to]| reader.read(start + from.start, &mut into[to]))
                };
                if !errors.contains_key(file) {
                    errors.extend(read().err().map(|error| (*file, error)));
                }
            });
            moving.await?;
            let suspects = team.allgather_value(&Vec::from_iter(errors.keys().copied())).await?;
            let suspects = BTreeSet::from_iter(suspects.concat());
            if suspects.is_empty() {
                return Ok(());
            }
            for file in suspects {
                if failures[file].is_none() {
                    let error = errors.remove(&file);
                    let error =
                        error.or_else(|| self.open(file).and_then(|mut it| it.check_all()).err());
                    failures[file] = error.map(|error| {
                        let cause = crate::error::Reason::from(error)
                            .reword(|it| format!("{it}. {REMEDY}"));
                        Unreadable::Failed(
                            failed(team, "reading", &self.paths[file].0, cause).into(),
                        )
                    });
                }
            }
        }
    }

    fn open(&self, file: usize) -> std::io::Result<Reader<'_>> {
        Reader::open(&self.paths[file].0, &self.index.files[file])
    }

    /// The ranks that can read each file. Fails if there is none for a file with data. Collective.
    async fn find_holders(
        &self,
        team: &mut Comm,
        own: &Vec<Option<Unreadable>>,
    ) -> Result<Vec<Arc<[usize]>>> {
        let all = team.allgather_value(own).await?;
        let holders = self.index.files.iter().enumerate().map(|(file, stored)| {
            let holders = Arc::from_iter((0..all.len()).filter(|&rank| all[rank][file].is_none()));
            if holders.is_empty() && stored.bytes > stored.header_bytes {
                return Err(why_unreadable(&self.paths[file].0, all.iter().map(|it| &it[file])));
            }
            Ok(holders)
        });
        holders.collect()
    }

    /// The catalog, and where each of its blocks is stored. Blocks are numbered in the order of the
    /// files, in which they are then read.
    fn catalog(&self, holders: &[Arc<[usize]>]) -> (Catalog, Vec<&StoredBlock>) {
        let (mut catalog, mut blocks) = (Catalog::default(), Vec::new());
        for (name, tensor) in &self.index.tensors {
            catalog.add_tensor(name, tensor.dtype, &tensor.shape);
            blocks.extend(tensor.blocks.iter().map(|block| (name, block)));
        }
        blocks.sort_by_key(|(_, block)| (block.file, block.offset));
        for (name, block) in &blocks {
            catalog.add_block(name, block.bounds.clone(), holders[block.file].clone());
        }
        (catalog, blocks.into_iter().map(|(_, block)| block).collect())
    }
}

/// Why a rank cannot read a file.
#[derive(Serialize, Deserialize)]
enum Unreadable {
    Missing,
    Failed(WireError),
}

/// The error for a file that no rank can read, from each rank's reason.
fn why_unreadable<'a>(path: &Path, ranks: impl Iterator<Item = &'a Option<Unreadable>>) -> Error {
    for reason in ranks {
        if let Some(Unreadable::Failed(error)) = reason {
            return error.clone().into();
        }
    }
    Error::system(format_args!("reading {path:?}"), "no rank finds that file. Check the hosts")
}

/// What the lowest rank that can `read` the file at `path` finds there, and whether this rank has
/// found the same. Collective.
async fn read_anywhere<T: PartialEq + Serialize + DeserializeOwned>(
    team: &mut Comm,
    path: &Path,
    read: impl FnOnce(&Path) -> std::io::Result<T>,
) -> Result<(T, bool)> {
    let own = read(path);
    let failure = own.as_ref().err().map(|error| match error.kind() {
        std::io::ErrorKind::NotFound => Unreadable::Missing,
        _ => Unreadable::Failed(failed(team, "reading", path, error.to_string()).into()),
    });
    let failures = team.allgather_value(&failure).await?;
    let Some(root) = failures.iter().position(Option::is_none) else {
        return Err(why_unreadable(path, failures.iter()));
    };
    let found = team.broadcast_value(own.as_ref().ok(), root).await?;
    let is_same = own.is_ok_and(|own| own == found);
    Ok((found, is_same))
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint")
            .field("step", &self.index.step)
            .field("tensors", &self.index.tensors.len())
            .field("files", &self.index.files.len())
            .finish_non_exhaustive()
    }
}
