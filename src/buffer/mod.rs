//! Memory: what users hand in, and how operations name it.

#[cfg(feature = "cuda")]
mod claim;
mod heap;
mod kinds;
mod memory;
mod pool;
mod raw;
mod regions;
mod shared;
mod span;

#[cfg(feature = "cuda")]
pub(crate) use claim::{Claim, Tenure};
pub(crate) use heap::{Block, Heap, Published};
pub(crate) use kinds::sealed;
pub use kinds::{Buffer, SendBuffer};
pub(crate) use memory::Memory;
pub(crate) use pool::Pool;
pub use raw::RawBuffer;
pub(crate) use raw::{BufferLocation, KeepAlive, Ownership};
pub(crate) use regions::{CallerBuffers, Regions};
pub use shared::SharedBuf;
pub(crate) use span::{Blocks, Region, Span};
