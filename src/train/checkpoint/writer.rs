//! [`Writer`]: what each rank does in the background, from its snapshot to a committed checkpoint.
//!
//! Each step after the first ends with a collective, in which the ranks learn of each other's failures.
//!
//! 1. The ranks remove what killed jobs have left.
//! 2. Each rank writes its file, and syncs it.
//! 3. Each rank looks which of those files it sees. Ranks that see the same first file share a file
//!    system, and form a *store*. If there are several stores, each rank sends its file to a rank of
//!    another, so that the loss of any one store loses no file.
//! 4. The first rank of each store writes the index, by renaming. That commits the checkpoint.
//! 5. Those ranks remove the checkpoints that are no longer kept.
//!
//! So an index exists only if all files do, and an old checkpoint goes only after every store has the
//! new index. A failure of a disk makes all ranks remove the new checkpoint. After a fault of the team
//! it stays, because some rank may have seen it committed, and the next save clears up.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::folder::{self, INDEX, failed, file_of};
use super::index::{Index, SEGMENT_BYTES, StoredFile};
use crate::train::checks::{fail_together, share};
use crate::{Comm, Result};

/// The length of the messages in which a file goes to another store.
const MESSAGE_BYTES: usize = 4 << 20;

pub(super) struct Writer {
    /// A team that nothing else uses.
    pub team: Comm,
    /// The folder of the new checkpoint.
    pub checkpoint: PathBuf,
    /// The checkpoints that killed jobs have left.
    pub unfinished: Vec<PathBuf>,
    /// The checkpoints that go once the new one is committed.
    pub outdated: Vec<PathBuf>,
    /// The index, as yet without its files.
    pub index: Index,
    /// The contents of this rank's file.
    pub image: Bytes,
    pub header_bytes: usize,
}

impl Writer {
    pub async fn run(mut self) -> Result<()> {
        let checkpoint = self.checkpoint.clone();
        self.unfinished.iter().for_each(|it| folder::remove(it));
        match self.commit(&checkpoint).await {
            Ok(false) => {}
            Ok(true) => self.outdated.iter().for_each(|it| folder::remove(it)),
            Err(error) => {
                // No store removes a file while another has the index, as a kill would then leave a
                // latest checkpoint that lacks files. If the team has failed, so does the barrier.
                if self.team.barrier().await.is_ok() {
                    let is_uncommitted = folder::uncommit(&checkpoint);
                    if !self.team.allgather_value(&is_uncommitted).await?.contains(&false) {
                        folder::remove(&checkpoint);
                    }
                    self.team.barrier().await?;
                }
                return Err(error);
            }
        }
        // A rank that goes on to list the folder must not find a checkpoint that is being removed.
        self.team.barrier().await
    }

    /// Steps 2 to 4. The result says whether this rank is the first of its store.
    async fn commit(&mut self, checkpoint: &Path) -> Result<bool> {
        let (rank, path) = (self.team.rank(), file_of(checkpoint, self.team.rank()));
        let file = StoredFile {
            bytes: self.image.len(),
            header_bytes: self.header_bytes,
            checksums: self.image.chunks(SEGMENT_BYTES).map(crc32fast::hash).collect(),
        };
        let written = folder::create(checkpoint).and_then(|()| folder::write(&path, &self.image));
        let written = written.map_err(|error| failed(&self.team, "writing", &path, error));
        self.index.files = share(&mut self.team, written.map(|()| file)).await?;

        let store = (0..rank).find(|&it| file_of(checkpoint, it).exists()).unwrap_or(rank);
        let location = [store, self.team.first_on_host() as usize];
        let locations = self.team.allgather_value(&location).await?;
        self.exchange_copies(checkpoint, &partners(&locations)).await?;

        let is_first = locations.iter().position(|it| it[0] == store) == Some(rank);
        let path = checkpoint.join(INDEX);
        let written = match is_first {
            true => folder::write_atomically(&path, &self.index.encode(), rank),
            false => Ok(()),
        };
        let written = written.map_err(|error| failed(&self.team, "writing", &path, error));
        fail_together(&mut self.team, written.map(|()| is_first)).await
    }

    async fn exchange_copies(&mut self, checkpoint: &Path, partners: &[usize]) -> Result<()> {
        let rank = self.team.rank();
        let Some(&partner) = partners.get(rank) else { return Ok(()) };
        let messages = self.image.chunks(MESSAGE_BYTES).map(|it| self.image.slice_ref(it));
        let sends = Vec::from_iter(messages.map(|it| self.team.send(it, partner, 0)));

        let (mut buffer, mut outcome) = (Vec::new(), Ok(()));
        for sender in (0..partners.len()).filter(|&it| partners[it] == rank) {
            let (path, bytes) = (file_of(checkpoint, sender), self.index.files[sender].bytes);
            // After a failure the rest is still received, as the sender waits for that.
            let mut file = File::create(&path);
            for start in (0..bytes).step_by(MESSAGE_BYTES) {
                buffer.resize(MESSAGE_BYTES.min(bytes - start), 0_u8);
                buffer = self.team.recv(buffer, sender, 0).await?;
                file = file.and_then(|mut file| file.write_all(&buffer).map(|()| file));
            }
            let written = file.and_then(|file| folder::sync(file, &path));
            outcome = outcome.and(written.map_err(|it| failed(&self.team, "writing", &path, it)));
        }
        futures::future::try_join_all(sends).await?;
        fail_together(&mut self.team, outcome).await
    }
}

/// The rank that keeps a copy of each rank's file, or an empty list if all share one store.
/// `locations` has each rank's store and host. A copy goes to the next store that is on another host,
/// or else just to the next, and the ranks of that store take turns.
fn partners(locations: &[[usize; 2]]) -> Vec<usize> {
    let mut ranks = Vec::from_iter(0..locations.len());
    ranks.sort_by_key(|&rank| locations[rank][0]);
    let stores = Vec::from_iter(ranks.chunk_by(|&a, &b| locations[a][0] == locations[b][0]));
    let mut partners = vec![0; locations.len()];
    for (number, store) in stores.iter().enumerate() {
        let mut others = (1..stores.len()).map(|shift| stores[(number + shift) % stores.len()]);
        let is_far = |other: &&[usize]| locations[other[0]][1] != locations[store[0]][1];
        let Some(other) = others.clone().find(is_far).or(others.next()) else { return Vec::new() };
        store
            .iter()
            .zip(other.iter().cycle())
            .for_each(|(&rank, &partner)| partners[rank] = partner);
    }
    partners
}

#[cfg(test)]
mod tests {
    use std::fs;

    use futures::executor::block_on;
    use futures::future::join_all;

    use super::*;

    /// The writers of two ranks, each with its own checkpoint's folder.
    fn writers(checkpoints: [&Path; 2], outdated: &[PathBuf]) -> Vec<Writer> {
        let ranks = Comm::local(2).unwrap().into_iter().zip(checkpoints);
        Vec::from_iter(ranks.map(|(team, checkpoint)| Writer {
            team,
            checkpoint: checkpoint.into(),
            unfinished: Vec::new(),
            outdated: outdated.into(),
            index: Index::default(),
            image: Bytes::from_static(b"data"),
            header_bytes: 0,
        }))
    }

    /// A folder in the place of rank 0's index can be neither replaced nor removed.
    #[test]
    fn after_a_failure_no_store_removes_a_file_while_another_has_an_index() {
        let root = tempfile::tempdir().unwrap();
        let [first, second] = ["0", "1"].map(|it| root.path().join(it));
        fs::create_dir_all(first.join(INDEX)).unwrap();
        let ends = block_on(join_all(writers([&first, &second], &[]).into_iter().map(Writer::run)));
        assert!(ends.into_iter().all(|it| it.unwrap_err().to_string().contains(INDEX)));
        assert!(!second.join(INDEX).exists());
        assert!((0..2).all(|rank| file_of(&second, rank).exists()));
    }

    /// The ranks share a thread, so in one of the two orders rank 1 is the first to hear of the commit.
    #[test]
    fn no_rank_ends_before_the_outdated_checkpoints_are_gone() {
        for first in 0..2 {
            let root = tempfile::tempdir().unwrap();
            let [old, new] = ["old", "new"].map(|it| root.path().join(it));
            folder::create(&old).unwrap();
            let mut writers = writers([&new, &new], std::slice::from_ref(&old));
            writers.rotate_left(first);
            block_on(join_all(writers.into_iter().map(async |writer| {
                writer.run().await.unwrap();
                assert!(new.join(INDEX).exists() && !old.exists());
            })));
        }
    }
}
