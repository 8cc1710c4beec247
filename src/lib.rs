//! Collective communication as Rust futures.
//!
//! ```
//! use unisono::{Comm, Reduce};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> unisono::Result<()> {
//! let mut comm = Comm::from_env().await?; // under `unisono run -n 4`; alone, a team of one
//! let gradients = vec![comm.rank() as f32; 1024];
//! let pending = comm.allreduce(gradients, Reduce::Avg); // already running
//! // ... compute something else ...
//! let gradients = pending.await?;
//! assert_eq!(gradients[0], (comm.size() - 1) as f32 / 2.0);
//! comm.close().await
//! # }
//! ```
//!
//! Start at [`Comm`], which lists every call. [`Op`] says what awaiting and dropping do, [`Buffer`]
//! what can be passed, and [`Config`] what can be set. [`train`] and [`pencil`] build on those calls.
//!
//! | Feature | Adds |
//! |---|---|
//! | `cli`, the default | The `unisono` command |
//! | `cuda` | Collectives on GPUs, and the module `cuda` |
//! | `candle`, `candle-cuda` | The module `train::candle`, on the CPU and on GPUs |
//! | `compression` | The codecs `Lz4` and `Zfp` |
//! | `prometheus` | `Job::metrics`, for Prometheus to scrape |

#![warn(missing_docs)]
// Some of what the lower layers offer is used only by `gpu`. A build with it finds dead code.
#![cfg_attr(not(feature = "cuda"), allow(dead_code, unused_imports))]

mod api;
mod bootstrap;
mod buffer;
mod call;
#[forbid(unsafe_code)]
pub mod codec;
mod coll;
mod config;
mod control;
mod diagnosis;
mod digest;
mod element;
mod engine;
mod error;
#[forbid(unsafe_code)]
mod fault;
#[cfg(fuzzing)]
pub mod fuzzing;
#[cfg(feature = "cuda")]
mod gpu;
#[cfg(not(feature = "cuda"))]
mod gpu {
    mod absent;
    pub(crate) mod pod_forms;
    pub(crate) use absent::*;
}
mod group;
mod notation;
mod observe;
mod os;
mod p2p;
#[forbid(unsafe_code)]
mod pattern;
pub mod pencil;
mod permute;
#[cfg(test)]
mod random;
mod reduce;
#[forbid(unsafe_code)]
mod select;
#[forbid(unsafe_code)]
pub mod service;
#[cfg(test)]
#[forbid(unsafe_code)]
mod sim;
mod team;
pub mod train;
mod transport;

pub use api::{
    AbortHandle, Comm, Failure, Job, JobStatus, Keyed, Op, Outcome, Received, Succession, Window,
    raw, status,
};
pub use bootstrap::launcher;
pub use buffer::{Buffer, SendBuffer, SharedBuf};
pub use call::Counts;
pub use config::{Config, EncryptChoice, GpuChoice, PodSize, Secret, TransportChoice};
pub use diagnosis::Diagnosis;
pub use element::{Element, Locatable, Located};
pub use error::{Error, LibraryError, Result};
pub use float8::{F8E4M3, F8E5M2};
#[cfg(feature = "cuda")]
pub use gpu::{GpuRoute, cuda};
pub use half::{bf16, f16};
pub use num_complex::Complex;
pub use observe::{Queues, Stats, Usage};
pub use reduce::{Operator, Reduce};
pub use select::{ParseRulesError, PodAllreduce, Rules};
pub use team::preload;

/// What the `unisono` command shares with the library. This is no part of the public interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::api::routes::{HostOfRank, hosts_of_ranks, route};
    pub use crate::bootstrap::launcher_address::{
        RUN_FAILURES, RUN_ID, RUN_REPLACEMENT, RUN_RESTARTS, launcher_address,
    };
    /// Only for the doctests which show that the state cannot leave the lock.
    pub use crate::engine::Engine;
    pub use crate::notation::{bare, parse_size, parse_time, show_size};
    pub use crate::observe::{TRACE_START, is_a_trace};
    pub use crate::os::Cpu;
    pub use crate::os::machine::{hostname, machine_id};
}

/// The programs in the manual are doctests. A page has an item of its own, so that a failure names it.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/arrays.md")]
    struct Arrays;
    #[doc = include_str!("../docs/failures.md")]
    struct Failures;
    #[doc = include_str!("../docs/from-mpi.md")]
    struct FromMpi;
    #[doc = include_str!("../docs/guide.md")]
    struct Guide;
    #[doc = include_str!("../docs/services.md")]
    struct Services;
    #[doc = include_str!("../docs/settings.md")]
    struct Settings;
    #[cfg(feature = "cuda")]
    #[doc = include_str!("../docs/gpus.md")]
    struct Gpus;
    #[cfg(feature = "candle")]
    #[doc = include_str!("../docs/meshes.md")]
    struct Meshes;
    #[cfg(feature = "prometheus")]
    #[doc = include_str!("../docs/observing.md")]
    struct Observing;
    #[cfg(feature = "candle")]
    #[doc = include_str!("../docs/training.md")]
    struct Training;
}
