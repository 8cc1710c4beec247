//! The UCX transport: tagged messages through libucp 1.13 or later, which is opened at run time.
//!
//! [`Worker`] and [`Connection`] wrap UCX's worker and endpoint, and `endpoint.rs` puts them behind the
//! transport interface. The calls on one worker never overlap, and its callbacks only record results.

mod connection;
#[cfg(feature = "cuda")]
mod device;
mod endpoint;
mod library;
mod request;
mod settings;
#[rustfmt::skip]
mod sys;
mod worker;

#[cfg(feature = "cuda")]
pub(crate) use device::DeviceWorker;
pub(crate) use endpoint::Ucx;
pub(crate) use library::describe;
pub(crate) use settings::check_devices;
