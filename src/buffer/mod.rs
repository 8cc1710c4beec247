//! Memory: what users hand in, and how operations name it.
//!
//! A typed [`Buffer`] enters a call as a [`RawBuffer`]. The call's request adds that to its
//! [`Memory`], a list of *regions*, where the operation later adds its scratch too. Algorithms never
//! hold an address. They hold a [`Span`], which is a range of a region, and [`Regions`] turns a span
//! into an address at the moment of use. So a borrowed buffer can be replaced by a staging buffer
//! between two polls, and the same algorithm can run on a GPU or in the simulator.
//!
//! Private scratch comes from the [`Pool`]. Memory that peers on the host can read, such as a
//! [`SharedBuf`], comes from the [`Heap`].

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
