//! [`Index`]: the file that says where each box of each tensor lies. It is what commits a checkpoint.
//!
//! Users keep these files, so a change of format takes a new number, and the old ones stay readable.
//! Format 1 had no index: it is one safetensors file of whole tensors.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::permute::bounds::{fits, volume};
use crate::train::checks::count_elements;
use crate::train::part::Bounds;
use crate::train::reshard::Dtype;

const FORMAT: u32 = 2;
/// Each checksum covers this many bytes of a file, so a rank can check a part without reading all.
pub(super) const SEGMENT_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Index {
    pub step: u64,
    pub notes: BTreeMap<String, String>,
    pub tensors: BTreeMap<String, StoredTensor>,
    /// The file of each rank that saved.
    pub files: Vec<StoredFile>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct StoredTensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Disjoint boxes that cover the tensor.
    pub blocks: Vec<StoredBlock>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct StoredBlock {
    pub bounds: Bounds,
    pub file: usize,
    /// Where its bytes start, counted from the end of the file's header.
    pub offset: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct StoredFile {
    pub bytes: usize,
    pub header_bytes: usize,
    /// The CRC-32 of each segment, the header included. A plain safetensors file has none.
    pub checksums: Vec<u32>,
}

/// The JSON in the file. The checksum is that of the index when it is written without white space.
#[derive(Serialize, Deserialize)]
struct Envelope<I> {
    format: u32,
    checksum: u32,
    checkpoint: I,
}

impl Index {
    pub fn checksum(&self) -> u32 {
        crc32fast::hash(&to_json(self))
    }

    pub fn encode(&self) -> Vec<u8> {
        to_json(&Envelope { format: FORMAT, checksum: self.checksum(), checkpoint: self })
    }

    pub fn decode(json: &[u8]) -> Result<Index, String> {
        #[derive(Deserialize)]
        struct Format {
            format: u32,
        }
        let damaged = |error| format!("it is damaged: {error}");
        let Format { format } = serde_json::from_slice(json).map_err(damaged)?;
        if format != FORMAT {
            return Err(format!("it has format {format}, and this release reads format {FORMAT}"));
        }
        let Envelope::<Index> { checksum, checkpoint, .. } =
            serde_json::from_slice(json).map_err(damaged)?;
        if checkpoint.checksum() != checksum {
            return Err("it is damaged: its checksum is wrong".into());
        }
        checkpoint.check().map(|()| checkpoint)
    }

    /// Checks that every block lies within its tensor and within its file.
    pub fn check(&self) -> Result<(), String> {
        for (name, StoredTensor { dtype, shape, blocks }) in &self.tensors {
            count_elements(name, shape)?;
            let is_within = |StoredBlock { bounds, file, offset }: &StoredBlock| {
                let file = self.files.get(*file).filter(|_| fits(bounds, shape))?;
                let data = file.bytes.checked_sub(file.header_bytes)?;
                data.checked_sub(*offset)?.checked_sub(volume(bounds) * dtype.width())
            };
            if !blocks.iter().all(|block| is_within(block).is_some()) {
                return Err(format!("it is damaged: {name:?} reaches beyond its data"));
            }
        }
        Ok(())
    }
}

pub(super) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("all keys are strings")
}
