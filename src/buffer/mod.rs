//! Memory: what users hand in, and how operations name it.

#[cfg(feature = "cuda")]
mod claim;
mod heap;
mod kinds;
mod memory;
mod pool;
mod regions;
mod shared;
mod span;

#[cfg(feature = "cuda")]
pub(crate) use claim::{Claim, Tenure};
pub(crate) use heap::{Block, Heap, Published};
pub use kinds::{Buffer, SendBuffer};
pub(crate) use kinds::{KeepAlive, Ownership, View, sealed};
pub(crate) use memory::Memory;
pub(crate) use pool::Pool;
pub(crate) use regions::{CallerBuffers, Regions};
pub use shared::SharedBuf;
pub(crate) use span::{Blocks, Region, Span};
