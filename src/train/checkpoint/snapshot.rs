//! [`Snapshot`]: the choice of who saves what, and the one copy that training waits for.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, TryReserveError};

use super::header::{self, Entry, METADATA};
use super::index::{StoredBlock, StoredTensor};
use crate::permute::bounds::{runs, volume};
use crate::train::Source;
use crate::train::part::{Bounds, whole};
use crate::train::reshard::Catalog;

/// Where every block of a checkpoint goes. All ranks work out the same `tensors`.
pub(super) struct Snapshot {
    pub tensors: BTreeMap<String, StoredTensor>,
    /// The header of this rank's file.
    pub header: Vec<u8>,
    /// What follows the header: regions, each with the number of its block in the catalog.
    regions: Vec<(usize, Bounds)>,
    data_bytes: usize,
}

impl Snapshot {
    /// Gives each region of each tensor to one of the ranks that have it: the one with the least to
    /// write so far. Fails if the ranks do not have all of a tensor between them.
    pub fn plan(catalog: &Catalog, rank: usize, size: usize) -> Result<Snapshot, String> {
        if catalog.tensors.contains_key(METADATA) {
            return Err(format!("safetensors reserves the name {METADATA:?}. Give another"));
        }
        // Wide types come first, so that every tensor is aligned in its file.
        let mut listed = Vec::from_iter(&catalog.tensors);
        listed.sort_by_key(|(_, tensor)| Reverse(tensor.dtype.width()));
        let (mut tensors, mut entries) = (BTreeMap::new(), BTreeMap::new());
        let (mut lengths, mut regions) = (vec![0; size], Vec::new());
        for (name, tensor) in listed {
            let (dtype, all) = (tensor.dtype, whole(&tensor.shape));
            let covered = catalog.cover(&all, &tensor.blocks).map_err(|gap| {
                format!("no rank has {gap:?} of {name:?}. Give sources for all of it")
            })?;
            let mut blocks = Vec::new();
            for (block, bounds) in covered {
                let holders = catalog.blocks[block].holders.iter().copied();
                let file = holders.min_by_key(|&it| lengths[it]).expect("a block has a holder");
                let offset = lengths[file];
                lengths[file] += volume(&bounds) * dtype.width();
                if file == rank {
                    let mut key =
                        if bounds == all { name.clone() } else { format!("{name}{bounds:?}") };
                    while entries.contains_key(&key) {
                        key.push('\'');
                    }
                    let shape = bounds.iter().map(|range| range.len()).collect();
                    entries
                        .insert(key, Entry { dtype, shape, data_offsets: [offset, lengths[file]] });
                    regions.push((block, bounds.clone()));
                }
                blocks.push(StoredBlock { bounds, file, offset });
            }
            tensors
                .insert(name.clone(), StoredTensor { dtype, shape: tensor.shape.clone(), blocks });
        }
        Ok(Snapshot {
            tensors,
            header: header::encode(&entries),
            regions,
            data_bytes: lengths[rank],
        })
    }

    /// Makes `image` the contents of this rank's file. `places` has the place in `sources` of each
    /// block that this rank holds.
    pub fn copy(
        &self,
        catalog: &Catalog,
        places: &HashMap<usize, usize>,
        sources: &[Source<'_>],
        image: &mut Vec<u8>,
    ) -> Result<(), TryReserveError> {
        image.clear();
        image.try_reserve_exact(self.header.len() + self.data_bytes)?;
        crate::os::prefer_huge_pages(image.spare_capacity_mut());
        image.extend_from_slice(&self.header);
        for (number, region) in &self.regions {
            let (block, bytes) = (&catalog.blocks[*number], sources[places[number]].bytes);
            for [run, _] in runs(region, [&block.bounds, region], block.width) {
                image.extend_from_slice(&bytes[run]);
            }
        }
        Ok(())
    }
}
