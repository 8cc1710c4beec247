//! GPUs, through [`cudarc`]: streams and events as futures, on any executor.
//!
//! ```no_run
//! # futures::executor::block_on(async {
//! let stream = unisono::cuda::open(0)?.default_stream();
//! let zeros = stream.alloc_zeros::<f32>(1 << 28)?;
//! unisono::cuda::finished(&stream).await?; // other tasks run meanwhile
//! # Ok::<_, Box<dyn std::error::Error>>(()) }).unwrap();
//! ```
//!
//! Collectives need nothing from here: give a `CudaSlice` to the methods of [`Comm`](crate::Comm).

mod alias;
mod buffers;
mod cache;
mod claim;
mod completion;
mod driver;
mod fold;
mod kernel;
mod mappings;
mod memory;
mod nvrtc;
mod off_progress_thread;
mod permute;
mod raw;
mod registered;
mod sharing;
mod stream;
mod tiles;

pub use cudarc;

pub(crate) use self::alias::Alias;
pub use self::completion::{finished, reached};
pub use self::driver::{count, open};
pub(crate) use self::driver::{describe_driver, describe_gpus, failure};
pub(crate) use self::fold::{Fold, FoldKernel};
pub(crate) use self::memory::{PoolBuffer, BufferPool, StreamCounter, MemoryKind, exportable_zeros, padded_len};
pub(crate) use self::nvrtc::describe as describe_nvrtc;
pub(crate) use self::off_progress_thread::DeferredDrop;
pub(crate) use self::permute::{Coding, Launch, Permuter};
pub use self::raw::RawSlice;
pub use self::registered::RegisteredSlice;
pub(crate) use self::sharing::{ExportedAddress, PeerAddress, PeerMemory};
pub(crate) use self::stream::{SideStream, is_idle, is_per_thread};
