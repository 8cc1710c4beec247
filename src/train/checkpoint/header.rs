//! The header of a safetensors file: its length as a little-endian `u64`, and then a JSON object with
//! each tensor's type, shape and range of bytes. The tensors follow, with no gaps.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::index::{Index, StoredBlock, StoredFile, StoredTensor, to_json};
use crate::train::checks::count_elements;
use crate::train::part::whole;
use crate::train::reshard::Dtype;

/// The longest JSON that safetensors' own readers take.
const LONGEST: u64 = 100_000_000;
/// The key that holds text, and that no tensor can have.
pub(super) const METADATA: &str = "__metadata__";

#[derive(Serialize, Deserialize)]
pub(super) struct Entry<D = Dtype> {
    pub dtype: D,
    pub shape: Vec<usize>,
    pub data_offsets: [usize; 2],
}

#[derive(Deserialize)]
struct Header {
    #[serde(rename = "__metadata__")]
    metadata: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    entries: BTreeMap<String, Entry<serde_json::Value>>,
}

/// The header for these tensors. It is padded with spaces, so that the data is aligned.
pub(super) fn encode(entries: &BTreeMap<String, Entry>) -> Vec<u8> {
    let mut json = to_json(entries);
    json.resize(json.len().next_multiple_of(8), b' ');
    [&(json.len() as u64).to_le_bytes()[..], &json].concat()
}

/// The index of a file of whole tensors. It leaves out tensors whose type is no `Scalar`.
pub(super) fn read_index(path: &Path) -> io::Result<Index> {
    let (mut file, mut len, mut json) = (File::open(path)?, [0; 8], Vec::new());
    let bytes = file.metadata()?.len() as usize;
    file.read_exact(&mut len)?;
    file.take(u64::from_le_bytes(len).min(LONGEST)).read_to_end(&mut json)?;
    let Header { metadata, entries } = serde_json::from_slice(&json)
        .map_err(|error| io::Error::other(format!("it has no safetensors header: {error}")))?;

    let files = vec![StoredFile { bytes, header_bytes: 8 + json.len(), checksums: Vec::new() }];
    let mut index = Index { notes: metadata.unwrap_or_default(), files, ..Index::default() };
    for (name, Entry { dtype, shape, data_offsets: [offset, end] }) in entries {
        let Ok(dtype) = Dtype::deserialize(dtype) else { continue };
        let len = count_elements(&name, &shape).map_err(io::Error::other)?;
        if end.checked_sub(offset) != Some(len * dtype.width()) {
            return Err(io::Error::other(format!("it is damaged: {name:?} has a wrong length")));
        }
        let blocks = vec![StoredBlock { bounds: whole(&shape), file: 0, offset }];
        index.tensors.insert(name, StoredTensor { dtype, shape, blocks });
    }
    index.check().map_err(io::Error::other)?;
    Ok(index)
}
