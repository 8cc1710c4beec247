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

mod cache;
mod claim;
mod completion;
mod driver;
mod fold;
mod kernel;
mod memory;
mod nvrtc;
mod permute;
mod raw;
mod sharing;
mod stream;
mod tiles;

pub use cudarc;

pub(crate) use self::claim::{Claim, OffHelper, Tenure, keepsake};
pub use self::completion::{finished, reached};
pub use self::driver::{count, open};
pub(crate) use self::driver::{describe_driver, describe_gpus, failure};
pub(crate) use self::fold::{Fold, FoldKernel};
pub(crate) use self::memory::{Block, BlockPool, Counter, Side, exportable_zeros};
pub(crate) use self::nvrtc::describe as describe_nvrtc;
pub(crate) use self::permute::{Coding, Launch, Permuter};
pub use self::raw::RawSlice;
pub(crate) use self::sharing::{Location, Sharing};
pub(crate) use self::stream::{SideStream, is_idle};
