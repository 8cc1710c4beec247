//! The native path: moving device memory between ranks without NCCL.
//!
//! One [message] goes by one of three [routes](route): [direct], through [UCX](ucx), or through
//! [pinned] host memory. On top of messages, [`context`] lets the host's collective algorithms run
//! on device memory unchanged, [`permute`] runs transposes, and [`p2p`] serves `send` and `recv`.

mod context;
mod direct;
mod message;
mod p2p;
mod permute;
mod pinned;
mod route;
mod ucx;

pub(super) use context::{DeviceContext, run_on_device};
pub use message::GpuRoute;
pub(super) use message::{Link, Routes, add_pinned};
pub(super) use p2p::transfer;
pub(super) use permute::permute;
