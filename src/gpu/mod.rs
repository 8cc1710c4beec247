//! Collectives and messages on GPU memory.
//!
//! A call on device buffers is checked and issued by the same code as any other, and comes here
//! through [`issue`]. A collective then takes its place on the team's work queue. When the engine
//! reaches it, [`collective`] compares it with the other ranks' calls, asks the selector, and runs
//! a [`backend`]: NCCL, the [`native`] path, pods, or staging through the host. The team's first
//! collective also [connects](connect). A caller may instead [`enqueue`] a collective on its own
//! stream, and the engine then only follows it. A [`stream_backend`] compares the calls on the GPU,
//! so the ranks do not meet on the host for it at all.
//!
//! Three kinds of thread are involved, and one rule keeps a dead peer from hanging the job: **the
//! engine never calls CUDA or NCCL**, because any such call can block behind a kernel that is
//! waiting for that peer.
//!
//! | Thread | Uses | For |
//! |---|---|---|
//! | The engine's | [`TeamGpu`], the backends | protocols, host messages, noticing failures |
//! | The team's launch [`thread`] | the [`device`] | the CUDA and NCCL calls that the engine asks for |
//! | The caller's | the same device, under its lock | enqueued and captured calls |
//!
//! [`cuda`] and [`nccl`] wrap the libraries, and know nothing of teams. Without the feature `cuda`,
//! `absent.rs` stands in for [`TeamGpu`], so that the rest of the crate needs no conditions.

mod backend;
mod call;
mod collective;
mod communicator;
mod connect;
pub mod cuda;
mod device;
mod enqueue;
mod issue;
mod kernels;
mod libraries;
mod native;
mod nccl;
mod p2p;
mod permute;
#[forbid(unsafe_code)]
pub(crate) mod pod_forms;
mod shared_device;
mod stream_backend;
mod team;
mod thread;
mod timeline;
mod topology;
mod ucx;

pub(crate) use enqueue::{Capture, Enqueuing, RETRY_INTERVAL};
pub(crate) use issue::{Accepted, DeviceBuffers, DeviceCountBuffers, Work};
pub(crate) use libraries::{allocate_registered, describe_libraries};
pub use native::GpuRoute;
pub(crate) use permute::permute_scratch_bytes;
pub(crate) use team::TeamGpu;
