//! Collectives on host memory.

#[forbid(unsafe_code)]
pub(crate) mod algo;
mod context;
#[forbid(unsafe_code)]
pub(crate) mod hier;
pub(crate) mod shm;
pub(crate) mod ucc;

pub(crate) use context::{CollectiveContext, Part, SCRATCH};
