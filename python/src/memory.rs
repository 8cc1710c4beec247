//! Memory for tensors that the ranks of a host read with no copy.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use unisono::SharedBuf;

/// Keeps freed blocks, for callers that allocate the same lengths in every step. A new block costs a
/// page fault for each page, on this rank and on each rank that reads it.
///
/// The blocks that are kept and in use together take at most twice what has ever been in use at once.
/// So a model whose layers all differ in size does not come to have a buffer for each.
#[derive(Default)]
pub struct Pool(Mutex<Blocks>);

#[derive(Default)]
struct Blocks {
    /// The one that was freed first comes first.
    kept: VecDeque<SharedBuf<u8>>,
    bytes_in_use: usize,
    most_bytes_in_use: usize,
    is_closed: bool,
}

impl Pool {
    /// Every caller holds the GIL, and runs no Python code meanwhile. So a fork never finds this locked.
    fn blocks(&self) -> MutexGuard<'_, Blocks> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A kept block of that length. If there is none, this makes room for a new one.
    pub fn take(&self, len: usize) -> Option<SharedBuf<u8>> {
        let mut blocks = self.blocks();
        if let Some(index) = blocks.kept.iter().rposition(|it| it.len() == len) {
            return blocks.kept.remove(index);
        }
        let in_use = blocks.bytes_in_use.saturating_add(len);
        let room = blocks.most_bytes_in_use.max(in_use).saturating_mul(2) - in_use;
        let mut kept = blocks.kept.iter().map(|it| it.len()).sum::<usize>();
        while kept > room {
            kept -= blocks.kept.pop_front().map_or(kept, |it| it.len());
        }
        None
    }

    pub fn close(&self) {
        let mut blocks = self.blocks();
        (blocks.kept, blocks.is_closed) = (VecDeque::new(), true);
    }
}

/// The owner of a tensor's memory.
#[pyclass(frozen, module = "unisono._native")]
pub struct Block {
    #[pyo3(get)]
    address: usize,
    /// `None` only while the block is being dropped.
    buffer: Option<SharedBuf<u8>>,
    pool: Option<Arc<Pool>>,
}

impl Block {
    pub fn new(mut buffer: SharedBuf<u8>, pool: Option<&Arc<Pool>>) -> Block {
        if let Some(mut blocks) = pool.map(|it| it.blocks()) {
            blocks.bytes_in_use += buffer.len();
            blocks.most_bytes_in_use = blocks.most_bytes_in_use.max(blocks.bytes_in_use);
        }
        Block { address: buffer.as_mut_ptr() as usize, buffer: Some(buffer), pool: pool.cloned() }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some((pool, buffer)) = self.pool.as_ref().zip(self.buffer.take()) {
            let mut blocks = pool.blocks();
            blocks.bytes_in_use -= buffer.len();
            if !blocks.is_closed {
                blocks.kept.push_back(buffer);
            }
        }
    }
}
