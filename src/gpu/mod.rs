//! Collectives and messages on GPU memory.

pub mod cuda;
pub(crate) mod nccl;
