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
//! A future polls its event for 1 ms, yielding to other tasks every 50 µs, and then sleeps until CUDA
//! wakes it.
//!
//! Collectives need nothing from here: give a `CudaSlice` to the methods of [`Comm`](crate::Comm).

mod alias;
mod buffers;
mod cache;
mod completion;
mod copy;
mod deferred_drop;
mod driver;
mod kernels;
mod location;
mod memory;
mod nvrtc;
mod peer_memory;
mod raw;
mod registered;
mod stream;
mod tiles;
mod virtual_memory;
mod wheels;

pub use cudarc;

pub(super) use self::alias::Alias;
pub use self::completion::{finished, reached};
pub(super) use self::copy::{copy, copy_between_contexts, upload};
pub(super) use self::deferred_drop::DeferredDrop;
pub use self::driver::{count, open};
pub(super) use self::driver::{describe_driver, describe_gpus, failure, gpu_error, make_current};
pub(super) use self::kernels::{
    ArrayKernel, Coding, CollectiveKernels, CollectiveVariant, Fold, Kernels,
};
pub(super) use self::location::{DeviceLocation, free_spare_events};
pub(crate) use self::memory::unpooled_zeros;
pub(super) use self::memory::{
    Allocation, BufferPool, MemoryKind, PoolBuffer, StreamCounter, padded_len,
};
pub(super) use self::nvrtc::describe as describe_nvrtc;
pub(super) use self::peer_memory::{ExportedAddress, PeerAddress, PeerMemory};
pub use self::raw::RawSlice;
pub use self::registered::RegisteredSlice;
#[cfg(feature = "candle-cuda")]
pub(crate) use self::stream::is_per_thread;
pub(super) use self::stream::{SideStream, is_idle, thread_of};
pub(super) use self::virtual_memory::{
    DeviceMapping, Shareable, SharedId, check_peer_access, new_mailbox,
};
pub(super) use self::wheels::wheel_folders;
