//! The native path: moving device memory between ranks without NCCL.
//!
//! One [message] goes by one of three [routes](route): [direct], through [UCX](ucx), or through
//! [pinned] host memory. On top of messages, [`context`] lets the host's collective algorithms run
//! on device memory unchanged, and [`permute()`] runs transposes.

mod context;
mod direct;
mod message;
mod permute;
mod pinned;
pub(super) mod route;
mod ucx;

pub(super) use context::{DeviceContext, run_on_device};
pub use message::GpuRoute;
pub(super) use message::{DeviceMessage, Link, Phase, Routes, add_pinned};
pub(super) use permute::permute;
