//! Memory: what users hand in, and how operations name it.

mod heap;
mod kinds;
mod memory;
mod pool;
mod raw;
mod regions;
mod shared;
mod span;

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
